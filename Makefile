# Each target but those for a GPU sets up its own virtual environment. TORCH=2.16.0 picks another torch.
PYTHON ?= python3
VENV := .venv$(if $(TORCH),-$(TORCH))
CONSTRAINTS := constraints$(if $(filter oldest,$(TORCH)),-oldest).txt
PIN := $(if $(filter-out oldest,$(TORCH)),torch==$(TORCH),--constraint $(CONSTRAINTS))
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TORCHRUN := $(BIN)/torchrun --standalone --local-addr 127.0.0.1
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: test test-fast test-oldest test-gpu gpu-tests gpu-doctor gpu-bench lint demo bench
.NOTPARALLEL:  # Nothing may run beside a benchmark.

test: $(READY)
	$(PYTEST) $(ARGS)

# Needs no network, storage server, browser or root.
test-fast: $(READY)
	$(PYTEST) -m "not slow" --ignore tests/end_to_end --ignore tests/fs/remote $(ARGS)

# The oldest torch and storage clients that pyproject.toml allows.
test-oldest:
	$(MAKE) test-fast TORCH=oldest
	$(MAKE) test TORCH=oldest ARGS="tests/fs/remote $(ARGS)"

# In the environment that you train in, after `pip install '.[benchmarks]' pytest pytest-xdist`.
# DEVICE=cpu rehearses it, and DIR is where it writes. Each part is also a target.
DEVICE ?= cuda
DIR ?= /dev/shm
# How many tests run at once, if pytest-xdist is there. Most of a test's time is its ranks' start.
WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(8, len(os.sched_getaffinity(0)) // 2))")
HAS_XDIST = $(shell $(PYTHON) -c "import importlib.util as u; u.find_spec('xdist') and print(1)")
GPU_PYTHON := $(if $(filter cpu,$(DEVICE)),CUDA_VISIBLE_DEVICES= )$(PYTHON)
TWO_RANKS := $(GPU_PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2
ON_DEVICE := --device $(DEVICE) --dir "$(DIR)"

test-gpu: gpu-tests gpu-doctor gpu-bench

# The first line fails without the device, where the tests would pass on the host. The slowest
# tests start first.
gpu-tests:
	$(GPU_PYTHON) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	$(GPU_PYTHON) -m pytest --noconftest --tb=short $(if $(HAS_XDIST),-n $(WORKERS)) \
		-o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true \
		$(patsubst %,tests/end_to_end/test_accelerator%.py,_attach _frameworks _jobs) \
		tests/end_to_end/test_accelerator.py $(ARGS)

gpu-doctor:
	$(GPU_PYTHON) -m dcp_ext doctor "$(DIR)"
	$(TWO_RANKS) -m dcp_ext doctor "$(DIR)"

# Few rounds, and without the rows that take minutes. Run a benchmark by itself to have those.
gpu-bench:
	$(TWO_RANKS) -m benchmarks $(ON_DEVICE) --repeats 1 --synthetic 1 --only stock dcp_ext
	$(GPU_PYTHON) -m benchmarks.background $(ON_DEVICE) --repeats 1 --train \
		--only Checkpointer "Checkpointer, zstd" "Checkpointer, overlapped"
	$(GPU_PYTHON) -m benchmarks.follow $(ON_DEVICE) --repeats 2
	$(GPU_PYTHON) -m benchmarks.threads $(ON_DEVICE) --repeats 1 --threads 4
	$(GPU_PYTHON) -m benchmarks.model_directory $(ON_DEVICE) --repeats 1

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
