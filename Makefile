# Each target but test-gpu sets up its own virtual environment. TORCH=2.16.0 picks another torch.
PYTHON ?= python3
VENV := .venv$(if $(TORCH),-$(TORCH))
CONSTRAINTS := constraints$(if $(filter oldest,$(TORCH)),-oldest).txt
PIN := $(if $(filter-out oldest,$(TORCH)),torch==$(TORCH),--constraint $(CONSTRAINTS))
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TORCHRUN := $(BIN)/torchrun --standalone --local-addr 127.0.0.1
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: test test-fast test-oldest test-gpu lint demo bench

test: $(READY)
	$(PYTEST) $(ARGS)

# Needs no network, storage server, browser or root.
test-fast: $(READY)
	$(PYTEST) -m "not slow" --ignore tests/end_to_end --ignore tests/fs/remote $(ARGS)

# The oldest torch and storage clients that pyproject.toml allows.
test-oldest:
	$(MAKE) test-fast TORCH=oldest
	$(MAKE) test TORCH=oldest ARGS="tests/fs/remote $(ARGS)"

# In the environment that you train in, after `pip install . pytest`. DIR is where it writes.
DEVICE ?= cuda
DIR ?= /dev/shm
TWO_RANKS := $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2
ON_DEVICE := --device $(DEVICE) --dir "$(DIR)" --repeats 3
test-gpu:
	$(PYTHON) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	$(PYTHON) -m pytest --noconftest tests/end_to_end/test_accelerator.py
	$(PYTHON) -m dcp_ext doctor "$(DIR)"
	$(TWO_RANKS) -m dcp_ext doctor "$(DIR)"
	$(PYTHON) -m benchmarks --synthetic 1 $(ON_DEVICE)
	$(TWO_RANKS) -m benchmarks --synthetic 1 $(ON_DEVICE)
	$(PYTHON) -m benchmarks.background $(ON_DEVICE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(READY)
	OMP_NUM_THREADS=1 $(TORCHRUN) --nproc-per-node 2 -m benchmarks.demo

bench: $(READY)
	$(if $(RANKS),$(TORCHRUN) --nproc-per-node $(RANKS),$(BIN)/python) -m benchmarks $(ARGS)

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIN) --editable '.[dev]'
# The tests need its checkpoint manager, and none of what its trainer depends on.
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python torchtitan==0.4.0 spmd_types==0.3.1
	touch $@
