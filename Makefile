PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-long test-postgres lint format bench reference fixture

demo: .venv/.runtime
	$(BIN)/broker demo

# Tests start many processes, and none should have to compile the package first.
test: .venv/.dev
	$(BIN)/python -m compileall -q broker tests
	$(PYTEST) -m 'not long'

test-long: .venv/.dev
	$(PYTEST) -m long

test-postgres: .venv/.dev
	BROKER_TEST_STATE=postgres $(PYTEST) tests/promise tests/state/test_database.py tests/state/test_tallies.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.dev
	$(BIN)/python -m benchmarks

reference: .venv/.dev
	$(BIN)/python -m scripts.reference

fixture: .venv/.dev
	$(BIN)/python -m scripts.make_fixture

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("broker needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.runtime
