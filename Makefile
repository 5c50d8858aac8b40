PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
# libtpu gets an environment of its own, since JAX looks for a TPU wherever it is installed. It needs no network.
TPU_VENV := $(VENV)/tpu
OFFLINE ?= unshare --map-root-user --net

.PHONY: demo test test-slow test-exhaustive lint benchmark benchmark-tpu

demo: $(INSTALLED)
	$(BIN)/autopar demo

test: $(INSTALLED)-dev
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: $(INSTALLED)-dev
	$(PYTEST) -m "slow and not exhaustive"

test-exhaustive: $(INSTALLED)-dev
	$(PYTEST) -m exhaustive

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(INSTALLED)-dev
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.limits
	$(BIN)/python -m benchmarks.clipping
	$(BIN)/python -m benchmarks.gradient_sync
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.pipelines
	$(BIN)/python -m benchmarks.published_layouts
	$(BIN)/python -m benchmarks.pictures
	$(BIN)/python -m benchmarks.importing

benchmark-tpu: $(INSTALLED)-tpu
	$(OFFLINE) $(TPU_VENV)/bin/python -m benchmarks.tpu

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

$(INSTALLED)-tpu: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv $(TPU_VENV)
	$(TPU_VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.[tpu]'
	touch $@
