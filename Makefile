PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TESTS := $(BIN)/python -m pytest -q -n auto

.PHONY: demo test test-all lint bench soak

demo: $(VENV)/.has-checkpoint
	$(BIN)/warmfs demo

test: $(VENV)/.has-dev
	$(TESTS) --ignore tests/heavy

# What needs torch, pandas, Dask and the other consumers, or builds a fresh environment.
test-all: $(VENV)/.has-consumers
	$(TESTS) tests/heavy

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(or $(ARGS),--chart docs/benchmarks.svg)

soak: $(VENV)/.has-dev
	$(BIN)/python -m tests.soak $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_ARGS) -e '.[$*]'
	@touch $@
