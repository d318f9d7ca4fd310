PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint bench chaos fuzz pins

demo: $(INSTALLED)
	$(BIN)/headrace demo

# Numba checks no bounds, so the tests of kernels run a second time with its checks on.
test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 --dist loadfile -m kernels

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

chaos: $(INSTALLED)
	$(BIN)/python -m tests.delivery.chaos

fuzz: $(INSTALLED)
	$(BIN)/python -m tests.fuzz --seconds 900

# Pins whatever is newest within the ranges of pyproject.toml and requirements/dev.in.
pins: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --upgrade \
		pyproject.toml requirements/dev.in -o requirements/dev.txt

$(INSTALLED): pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt -e .
	touch $@
