PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup test lint fuzz demo zoo test-versions

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# One thread each, or the workers and the ranks that they start fight over the cores.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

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
	$(BIN)/python benchmarks/zoo.py

test-versions:
	PYTHON=$(PYTHON) scripts/test-versions.sh
