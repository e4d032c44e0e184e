# Each target sets up what it needs in .venv. Python 3.11 or newer has to be installed.
PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest
WORKERS ?= --numprocesses 2 --dist worksteal
# pip compiles no bytecode here, so Python has to keep its own, or each process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest lint docs

demo: .venv/.package
	$(BIN)/python -m bayesfly

test: .venv/.test
	$(BIN)/python -m pytest $(WORKERS)

# The same tests, with every dependency at the lowest version that pyproject.toml allows.
test-lowest: $(LOWEST)/.test
	$(LOWEST)/bin/python -m pytest $(WORKERS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.test
	$(BIN)/python docs/build_api.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/python
	@echo "Installing bayesfly and PyTorch into .venv. This can take a few minutes."
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	@echo "Installing bayesfly and its $* tools into .venv. This can take a few minutes."
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	@touch $@

$(LOWEST)/.test: pyproject.toml
	@echo "Installing the lowest allowed versions into $(LOWEST). This can take a few minutes."
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) -c 'import tomllib; \
	  project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	  print("\n".join(project["dependencies"]).replace(">=", "=="))' > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile -r $(LOWEST)/pins.txt --editable ".[test]"
	@touch $@
