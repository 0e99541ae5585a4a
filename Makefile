# Every target sets up what it needs in $(VENV). Only Python 3.11+ has to be installed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# cuBLAS is a large download, and of use only beside a card. It must suit the driver.
CARD_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cublas$$(nvidia-smi | grep -q 'CUDA Version: 12' && echo 12))

.PHONY: bench test test-install test-torch lint venv clean

bench: $(VENV)/.with-cpu
	$(BIN)/gemmsmith bench --quick

# The workers already fill every core.
test: $(VENV)/.with-test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --durations=15 $(PYTEST_FLAGS)

# The PyTorch bindings on the oldest supported version, or on another, in an environment of its own.
TORCH ?= 2.8
TORCH_TESTS := $(addprefix tests/autodiff/test_,$(addsuffix .py,torch replay as_op checkpoint dtensor numerics)) \
	tests/arrays/test_torch.py tests/models/test_accelerate.py
test-torch: TORCH_VENV = $(VENV)/torch-$(TORCH)
test-torch: | $(BIN)/pip
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install --quiet . 'torch==$(TORCH).*' hypothesis pytest pytest-timeout
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(TORCH_VENV)/bin/pytest $(TORCH_TESTS)

# The self-test and the manual, against the last commit as pip installs it, with only these extras.
EXTRAS ?=
test-install: INSTALL_VENV = $(VENV)/install
test-install: | $(BIN)/pip
	$(PYTHON) -m venv --clear $(INSTALL_VENV)
	$(INSTALL_VENV)/bin/pip install --quiet 'gemmsmith[$(EXTRAS)] @ git+file://localhost$(CURDIR)' hypothesis pytest pytest-timeout
	$(INSTALL_VENV)/bin/gemmsmith selftest
	$(INSTALL_VENV)/bin/pytest -o pythonpath=tests tests/docs

lint: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

venv: $(BIN)/pip

clean:
	rm -rf $(VENV) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gemmsmith needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*$(CARD_EXTRA)]'
	@touch $@
