PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test gpu lint wheel-check install

demo: install
	$(BIN)/offrl demo --out runs/demo --overwrite

test: install
	$(BIN)/pytest -q -n 2 --dist loadgroup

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

install: $(VENV)/installed

# torch goes in first, so that nothing else pulls another build of it.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
