# Each target installs what it needs into $(VENV). Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BENCH ?= run sweep cliffs
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
# pip compiles what it copies, but not an editable install.
BYTECODE := $(BIN)/python -m compileall -q opweave

.PHONY: demo test fuzz lint bench

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

fuzz: $(VENV)/.installed-test
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-bench
	for name in $(BENCH); do $(BIN)/python benchmarks/$$name.py $(ARGS) || exit; done

# Debian's Python can make a venv without the python3-venv package, but cannot put pip in it.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("opweave needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV) || { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install pip; }

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e .
	$(BYTECODE)
	@touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e ".[test]"
	$(BYTECODE)
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: benchmarks/requirements.txt $(VENV)/.installed
	$(INSTALL) -r benchmarks/requirements.txt
	@touch $@
