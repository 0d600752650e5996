PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PIP := $(BIN)/python $(PIP_INSTALL)
PYTEST := $(BIN)/python -m pytest -q
NEWEST_TRITON := 3.9.0
# Those of torch 2.11, 2.13 and 2.14.1, and the newest.
TRITONS := 3.6.0 3.7.1 3.8.0 $(NEWEST_TRITON)
LIBRARIES := build/libraries
# Installed without their dependencies, which would replace torch and Triton.
LIBRARY_PINS := fla-core==0.6.2 liger-kernel==0.8.5 einops==0.8.2
CUDA := build/cuda
# 5.5 GB installed, and the wheels while pip unpacks them.
CUDA_DISK_GB := 9

COMPILED = -n 3 --dist loadfile -m "not interpreter and not tilelang and not examples"
# Nearly all their time goes into starting processes that import torch, which would take `make test` past five minutes.
COMMAND_TESTS = tests/releases $(addprefix tests/test_autotune/,batch precompile recording/test_replay.py cli/test_gate.py)

.PHONY: demo test test-compiled test-interpreted test-commands test-tritons test-oldest-triton test-cuda test-tilelang test-libraries test-examples test-packaging lint bench bench-trust gpu-check compiler

demo: compiler .venv/installed
	$(BIN)/autotune demo

# Triton chooses between compiling and interpreting as it is imported, so the tests take two runs.
# They start many interpreters, each of which would compile the package again where bytecode is not written.
test: compiler .venv/installed
	@$(BIN)/python -m compileall -q autotune profiler kernels
	@$(MAKE) --no-print-directory -j2 -o compiler test-compiled test-interpreted

test-compiled: compiler .venv/installed
	$(PYTEST) $(COMPILED) $(COMMAND_TESTS:%=--ignore %)

test-commands: compiler .venv/installed
	$(PYTEST) $(COMPILED) $(COMMAND_TESTS)

test-interpreted: .venv/installed
	TRITON_INTERPRET=1 $(PYTEST) -m "interpreter and not libraries" -p no:cacheprovider

# Every release but the one in .venv, which `make test` covers.
test-tritons: .venv/installed
	@own=$$($(BIN)/python -c "import triton; print(triton.__version__)"); \
	$(MAKE) --no-print-directory -j2 --output-sync $$(printf 'test-triton-%s\n' $(TRITONS) | grep -vxF "test-triton-$$own")

test-oldest-triton: test-triton-$(firstword $(TRITONS))

$(TRITONS:%=test-triton-%): test-triton-%: compiler build/triton-%/installed
	PYTHONPATH=$(CURDIR)/build/triton-$* $(BIN)/python -c "import triton; assert triton.__version__ == '$*'"
	PYTHONPATH=$(CURDIR)/build/triton-$* $(PYTEST) -m standin -p no:cacheprovider
	PYTHONPATH=$(CURDIR)/build/triton-$* TRITON_INTERPRET=1 $(PYTEST) -m "interpreter and not libraries" -p no:cacheprovider

# Bytecode is written as modules are imported, since pip would take minutes to compile all of torch.
test-cuda: compiler
	@mkdir -p build; free=$$(df -Pk build | awk 'NR == 2 {print int($$4 / 1e6)}'); \
	if [ ! -e $(CUDA)/installed ] && [ "$$free" -lt $(CUDA_DISK_GB) ]; then \
	  echo "SKIPPED test-cuda: a CUDA build of torch needs $(CUDA_DISK_GB) GB of disk, and $$free GB are free."; exit 0; \
	fi; \
	set -e; unset PYTHONDONTWRITEBYTECODE; \
	$(MAKE) --no-print-directory $(CUDA)/installed; \
	$(CUDA)/bin/python -m tests.emulation -c "import fla, liger_kernel, torch; assert torch.cuda.device_count() == 2"; \
	$(CUDA)/bin/python -m tests.emulation -m pytest -q -rsfE -n 2 --dist worksteal --gpu tests/gpu

test-tilelang: compiler .venv/installed
	$(PIP) -r requirements-dev.txt tilelang==0.1.16
	$(PYTEST) -m tilelang

test-libraries: $(LIBRARIES)/installed
	PYTHONPATH=$(CURDIR)/$(LIBRARIES) $(BIN)/python -c "import fla, liger_kernel"
	PYTHONPATH=$(CURDIR)/$(LIBRARIES) TRITON_INTERPRET=1 $(PYTEST) -m libraries

# The TileLang example is run by test-tilelang.
test-examples: .venv/installed
	$(PYTEST) -m "examples and not tilelang"

test-packaging: compiler .venv/installed
	bash .ci/packaging $(BIN)/python

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: compiler .venv/installed $(LIBRARIES)/installed
	$(BIN)/python -m benchmarks $(if $(SPACES),--spaces $(SPACES)) $(if $(SHAPE_TIMES),--shape-times $(SHAPE_TIMES))

bench-trust: compiler .venv/installed $(LIBRARIES)/installed
	$(BIN)/python -m benchmarks trust

# With whatever Python is active, installing nothing.
gpu-check:
	@$(PYTHON) -m tests.checkout -m tests.gpu_check

compiler:
	@command -v $(firstword $(CC)) >/dev/null || { \
	  echo "No C compiler was found ($(CC)). Install one: 'apt install build-essential' or 'dnf install gcc'." >&2; \
	  exit 1; }

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements-dev.txt -e .
	$(BIN)/python -c "import triton" 2>/dev/null || $(PIP) triton==$(NEWEST_TRITON)
	@touch $@

# Triton 3.6's interpreter fails on loops under NumPy 2.4.
build/triton-%/installed: | .venv/installed
	$(PIP) --no-deps --upgrade --target $(@D) triton==$* $(if $(filter 3.6.%,$*),"numpy<2.4")
	@touch $@

$(LIBRARIES)/installed: Makefile | .venv/installed
	$(PIP) --no-deps --upgrade --target $(LIBRARIES) $(LIBRARY_PINS)
	@touch $@

$(CUDA)/installed: Makefile pyproject.toml
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python $(PIP_INSTALL) --no-compile torch==2.14.1 transformers==5.27.1 $$(grep ^pytest requirements-dev.txt) -e .
	$(CUDA)/bin/python $(PIP_INSTALL) --no-compile --no-deps $(LIBRARY_PINS)
	@touch $@
