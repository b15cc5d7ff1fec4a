# Each target creates .venv from plain Python when it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/uv pip install --python $(BIN)/python

# The `gpu` extra, which is CUDA, is installed where an NVIDIA driver is.
# `make run GPU=0` or `GPU=1` overrides that.
NVIDIA_DRIVER ?= /proc/driver/nvidia/version
GPU := $(if $(wildcard $(NVIDIA_DRIVER))$(shell command -v nvidia-smi),1,0)
ifeq ($(filter 0 1,$(GPU)),)
$(error GPU must be 0 or 1, not "$(GPU)")
endif

# Modules are compiled as they are first imported, and TensorFlow's are too many to do twice.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test pytest lint test-extras

run: $(VENV)/.run $(if $(filter 1,$(GPU)),$(VENV)/.gpu)
	$(BIN)/python -m official.resnet.digits_main $(ARGS)

test: lint pytest

pytest: $(VENV)/.dev $(VENV)/clients/.ready
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# These extras change how TensorFlow behaves or are large, so they have an environment of their own.
test-extras: $(VENV)/extras/.ready
	$(VENV)/extras/bin/python -m pytest --confcutdir tests/extras tests/extras

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p official -p benchmarks -p examples

$(VENV)/.run: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.gpu: $(VENV)/.run
	@echo "Installing CUDA, which takes several GB. make run GPU=0 skips it."
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[gpu]'
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/extras/.ready: $(VENV)/.dev
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --python $(@D) --quiet --constraint constraints.txt pytest \
		-e '.[legacy,text,mlflow,wandb]'
	touch $@

# The tests run the manual's ONNX clients here, where neither TensorFlow nor this project is.
$(VENV)/clients/.ready: $(VENV)/.run
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --python $(@D) --quiet --constraint constraints.txt numpy onnxruntime pillow tokenizers
	touch $@
