# Each target sets up what it needs in $(VENV), with nothing but Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-peers test-install bench

demo: $(VENV)/has-demo
	$(BIN)/oarlock demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-peers: $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/python -m pytest -m peers

test-install: $(VENV)/has-test
	$(BIN)/python -m pytest -m install

bench: $(VENV)/has-native $(VENV)/has-peers
	$(BIN)/python benchmarks/sparse_linear.py
	$(BIN)/python benchmarks/training_step.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# has-NAME marks the extra NAME as installed.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
