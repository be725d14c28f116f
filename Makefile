PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
export OPENBLAS_NUM_THREADS := 1

.PHONY: demo test test-system simulate bench lint

demo: .venv/runtime-installed
	$(BIN)/cofit up examples/weather/network.toml --port 0

test: .venv/dev-installed
	$(BIN)/pytest -n 2 -m "not system"

test-system: .venv/dev-installed
	$(BIN)/pytest -m system

SEEDS ?= 0:200
simulate: .venv/dev-installed
	PYTHONPATH=tests $(BIN)/python -m support.simulator $(SEEDS)

# The latest padasip has no wheel. It is pure Python, so it needs no compiler.
bench: .venv/dev-installed
	$(INSTALL) --only-binary :all: --no-binary padasip --editable ".[bench]"
	set -e; for script in $(filter-out %/harness.py,$(wildcard benchmarks/*.py)); do echo "$$script"; $(BIN)/python $$script; done

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "cofit needs Python 3.15 or later, and $(PYTHON) is %d.%d; install it, then run: make PYTHON=python3.15" % sys.version_info[:2])'
	$(PYTHON) -m venv --clear .venv

.venv/runtime-installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --only-binary :all: --editable .
	touch $@

.venv/dev-installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(INSTALL) --only-binary :all: --editable ".[dev]"
	touch $@
