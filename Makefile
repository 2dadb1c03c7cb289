PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup test test-gpu lint fuzz demo zoo test-versions

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# One thread each, or the workers and the ranks that they start fight over the cores.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

# This installs nothing, so that it needs no network. It uses PYTHON if that is given, and else .venv if there is one.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))
# With this threshold the CPU's resident set follows the live tensors.
REHEARSAL := $(if $(filter 1,$(REHEARSE)),REHEARSE=1 MALLOC_MMAP_THRESHOLD_=16384)
test-gpu:
	@$(GPU_PYTHON) -c 'import pytest, torch' || { echo 'Run make setup, or name an environment with PYTHON=.'; exit 1; }
	OMP_NUM_THREADS=1 $(REHEARSAL) $(GPU_PYTHON) -m pytest tests/gpu --confcutdir tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The random modules of the tests, and many more. SEED chooses others.
SEED ?= 0
PROGRAMS ?= 2000
fuzz: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz.trials $(SEED) $(PROGRAMS)

demo: $(READY)
	$(BIN)/fxshard plan examples/t5-11b --gpus 8 --gpu v100-32gb --mode train --batch 8 --seq 128
	$(BIN)/fxshard verify distilbert/distilgpt2 --gpus 5 --tp 5
	$(BIN)/fxshard verify distilbert/distilgpt2 --gpus 3 --pp 3
	$(BIN)/fxshard verify distilbert/distilgpt2 --gpus 4 --tp 2 --pp 2 --mode train

zoo: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[zoo]'
	$(BIN)/python -m benchmarks.zoo

test-versions:
	PYTHON=$(PYTHON) scripts/test-versions.sh
