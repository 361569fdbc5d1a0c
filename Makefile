# PyMC 6 needs Python 3.12 or later, which `python3` may not be. Set PYTHON= to choose one.
CANDIDATES = python3 python3.14 python3.13 python3.12 $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[2-9]*/bin/python)
PYTHON ?= $(shell for p in $(CANDIDATES); do $$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
BIN = .venv/bin
MINIMUM = .venv-minimum

.PHONY: demo test test-slow test-minimum lint bench docs examples notebooks

demo: .venv/runtime
	$(BIN)/python -m mapfit

test: .venv/dev
	$(BIN)/pytest -n auto -m "not slow"

test-slow: .venv/dev
	$(BIN)/pytest -n auto -m slow

# Old releases call what the newest releases of their own dependencies have deprecated.
test-minimum: $(MINIMUM)/installed
	$(MINIMUM)/bin/pytest -W ignore::DeprecationWarning tests/minimum_versions.py tests/test_dependencies.py tests/test_data.py tests/test_docs.py

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables, where set, hold OpenBLAS to a slower kernel.
bench: .venv/dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m tests.benchmarks $(ONLY)

docs: .venv/dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Runs the manual's examples again, and stores their outputs and figures.
examples: .venv/dev
	$(BIN)/python -m tests.manual

# Runs the lessons again and stores their outputs.
notebooks: .venv/dev
	$(BIN)/jupyter execute --inplace notebooks/*.ipynb

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "mapfit needs Python 3.12 or later, and none was found. Install one, or run: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/runtime: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable . --group dev
	@touch $@ .venv/runtime

# Made anew, since uv would keep an installed release that is newer than a lowered bound.
$(MINIMUM)/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(MINIMUM)
	$(BIN)/uv pip install --quiet --resolution lowest-direct --python $(MINIMUM)/bin/python --editable . --group minimum
	@touch $@
