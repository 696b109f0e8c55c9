PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
VENV_PYTHON := $(VENV)/bin/python$(PYTHON_VERSION)
# Byte-compiling every module of every dependency would double the time to install.
INSTALL := $(VENV_PYTHON) -m pip install --quiet --no-compile --editable

PYTEST := $(VENV)/bin/pytest -n 2 --dist worksteal
SELECT ?= not slow

.PHONY: run test test-all lint

run: $(VENV)/installed-run
	$(VENV)/bin/jaxlin sweep

test: $(VENV)/installed-test
	$(PYTEST) -m "$(SELECT)"

test-all: $(VENV)/installed-test
	$(PYTEST)

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/installed-run: setup.cfg | $(VENV_PYTHON)
	$(INSTALL) .
	touch $@

$(VENV)/installed-test $(VENV)/installed-lint: $(VENV)/installed-%: setup.cfg | $(VENV_PYTHON)
	$(INSTALL) ".[$*]"
	touch $@

$(VENV_PYTHON):
	@$(PYTHON) --version 2>/dev/null | grep -q '^Python $(PYTHON_VERSION)\.' || { \
	  echo "This needs Python $(PYTHON_VERSION), and '$(PYTHON)' is not installed or is another version."; \
	  echo "Install it with 'uv python install $(PYTHON_VERSION)', 'pyenv install $(PYTHON_VERSION)' or from python.org."; \
	  echo "If it is not on PATH, run 'make PYTHON=/path/to/python$(PYTHON_VERSION)'."; \
	  exit 1; } >&2
	@test ! -e $(VENV)/pyvenv.cfg || { \
	  echo "$(VENV) belongs to another Python version. Remove it, or run 'make VENV=another-directory'."; \
	  exit 1; } >&2
	$(PYTHON) -m venv $(VENV)
