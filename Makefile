PYTHON ?= python3
VENV ?= .venv
NEW_PYTHON ?= python3.13
BIN := $(VENV)/bin

.PHONY: demo test test-versions gpu lint wheel-check install

demo: $(VENV)/installed
	$(BIN)/offrl demo --out runs/demo --overwrite

test: install
	$(BIN)/pytest -q -n 2 --dist loadgroup

# Not part of CI: it installs two more builds of torch, of several gigabytes each.
test-versions:
	bash .ci/test-versions lowest $(PYTHON)
	bash .ci/test-versions newest $(NEW_PYTHON)

gpu: install
	$(BIN)/pytest -q tests/cuda
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: install
	bash .ci/wheel-check $(BIN)/python

install: $(VENV)/installed-dev

# torch goes in first, so that nothing else pulls another build of it.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
