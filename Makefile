PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# An editable install keeps its compiled kernels, so it is redone when any of these changes.
BUILT_FROM := pyproject.toml $(shell find kernels/csrc -type f)

.PHONY: demo test lint bench dev

demo: $(VENV)/installed
	$(BIN)/opwire demo

test: dev
	$(BIN)/pytest -q -n 2

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: dev
	$(BIN)/python -m benchmarks $(ROWS)

dev: $(VENV)/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed
