PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q
OLDEST_TRITON := build/triton-3.6.0
LIBRARIES := build/libraries

.PHONY: demo test test-compiled test-interpreted test-oldest-triton test-tilelang test-libraries test-examples test-packaging lint bench gpu-check compiler

demo: compiler .venv/installed
	$(BIN)/autotune demo

# Triton chooses between compiling and interpreting as it is imported, so the tests take two runs.
# They start many interpreters, each of which would compile the package again where bytecode is not written.
test: compiler .venv/installed
	@$(BIN)/python -m compileall -q autotune profiler kernels
	@$(MAKE) --no-print-directory -j2 test-compiled test-interpreted

test-compiled: compiler .venv/installed
	$(PYTEST) -n 3 --dist loadfile -m "not interpreter and not tilelang and not examples"

test-interpreted: .venv/installed
	TRITON_INTERPRET=1 $(PYTEST) -m "interpreter and not libraries" -p no:cacheprovider

test-oldest-triton: compiler $(OLDEST_TRITON)/installed
	PYTHONPATH=$(CURDIR)/$(OLDEST_TRITON) $(BIN)/python -c "import triton; assert triton.__version__ == '3.6.0'"
	PYTHONPATH=$(CURDIR)/$(OLDEST_TRITON) $(PYTEST) -m standin
	PYTHONPATH=$(CURDIR)/$(OLDEST_TRITON) TRITON_INTERPRET=1 $(PYTEST) -m "interpreter and not libraries"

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

bench: compiler .venv/installed
	$(BIN)/python -m benchmarks $(if $(SPACES),--spaces $(SPACES))

# With whatever Python is active, installing nothing. The link gives kernels/ the name it is installed under.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/build/uninstalled$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@mkdir -p build/uninstalled && ln -sfn ../../kernels build/uninstalled/autotune_kernels
	@status=0; \
	$(PYTHON) -m pytest -q --gpu --durations=5 tests/gpu || status=1; \
	$(PYTHON) -m benchmarks gpu || status=1; \
	exit $$status

compiler:
	@command -v $(firstword $(CC)) >/dev/null || { \
	  echo "No C compiler was found ($(CC)). Install one: 'apt install build-essential' or 'dnf install gcc'." >&2; \
	  exit 1; }

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) -r requirements-dev.txt -e .
	@touch $@

# Triton 3.6's interpreter fails on loops under NumPy 2.4.
$(OLDEST_TRITON)/installed: | .venv/installed
	$(PIP) --no-deps --upgrade --target $(OLDEST_TRITON) triton==3.6.0 "numpy<2.4"
	@touch $@

# Without their dependencies, which would replace torch and Triton.
$(LIBRARIES)/installed: Makefile | .venv/installed
	$(PIP) --no-deps --upgrade --target $(LIBRARIES) fla-core==0.6.2 liger-kernel==0.8.5 einops==0.8.2
	@touch $@
