PYTHON ?= python3
VENV ?= .venv
NEW_PYTHON ?= python3.13
GPU_PYTHON ?= 3.12
GPU_PACKAGES ?= gymnasium farama-notifications zarr numcodecs donfig msgspec google-crc32c
BIN := $(VENV)/bin

.PHONY: demo test test-versions gpu gpu-wheels gpu-offline lint wheel-check install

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

# For a GPU machine with no network: gather what its Python lacks here, and run the other target there.
gpu-wheels: install
	rm -rf wheels
	$(BIN)/pip download -q --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(foreach minor,17 24 27 28,--platform manylinux_2_$(minor)_x86_64) --platform manylinux2014_x86_64 \
		-c constraints.txt -d wheels $(GPU_PACKAGES)
	$(BIN)/pip wheel -q --no-deps -w wheels .

gpu-offline:
	$(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/site wheels/*.whl
	PYTHONPATH=$(CURDIR)/build/site $(PYTHON) -m pytest -q tests/cuda
	PYTHONPATH=$(CURDIR)/build/site $(PYTHON) benchmarks/gpu.py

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
