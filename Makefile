# Each target creates .venv from plain Python when it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/uv pip install --python $(BIN)/python

# Modules are compiled as they are first imported, and TensorFlow's are too many to do twice.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test pytest lint

run: $(VENV)/.run
	$(BIN)/python -m official.resnet.digits_main $(ARGS)

test: lint pytest

pytest: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p official -p benchmarks

$(VENV)/.run: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
