PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint docs

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(PIP) --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/highball demo

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy -p highball -p benchmarks -m dist_lm_train

test: lint
	$(BIN)/pytest --quiet --numprocesses 2

docs: setup
	$(BIN)/python docs/write_flags.py > docs/flags.md
