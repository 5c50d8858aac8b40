PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -q -n 2

.PHONY: demo test test-slow lint

demo: $(INSTALLED)
	$(BIN)/autopar demo

test: $(INSTALLED)-dev
	$(PYTEST) -m "not slow"

# pytest exits with 5 when it selects nothing, which is no failure here.
test-slow: $(INSTALLED)-dev
	$(PYTEST) -m slow || [ $$? -eq 5 ]

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "autopar needs Python 3.11 or newer: try make PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(INSTALLED)-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(INSTALLED)
