# Each target first sets up .venv with the tested versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile
# Packages are compiled when first imported. Without that cache, each process takes over twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow lint bench docs

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

test-slow: .venv/installed-dev
	$(INSTALL) lm-eval
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .venv/installed-dev
	$(BIN)/python benchmarks/run.py $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

.venv/installed-torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	touch $@

.venv/installed: .venv/installed-torch pyproject.toml
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed-torch pyproject.toml
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
