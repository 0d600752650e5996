CFLAGS ?= -O3

gemm: gemm.c gemm-config.h
	$(CC) $(CFLAGS) -o $@ gemm.c

clean:
	rm -f gemm

.PHONY: clean
