# Each target sets up its own virtual environment. `make test TORCH=2.14.1` picks another torch.
PYTHON ?= python3
VENV := .venv$(if $(TORCH),-$(TORCH))
PIN := $(if $(TORCH),torch==$(TORCH),--constraint constraints.txt)
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TORCHRUN := $(BIN)/torchrun --standalone --local-addr 127.0.0.1
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: test test-fast lint demo bench

test: $(READY)
	$(PYTEST) $(ARGS)

# Needs no network, storage server, browser or root.
test-fast: $(READY)
	$(PYTEST) -m "not slow" --ignore tests/end_to_end --ignore tests/fs/remote $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: $(READY)
	OMP_NUM_THREADS=1 $(TORCHRUN) --nproc-per-node 2 -m benchmarks.demo

bench: $(READY)
	$(if $(RANKS),$(TORCHRUN) --nproc-per-node $(RANKS),$(BIN)/python) -m benchmarks $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIN) --editable '.[dev]'
# The tests need its checkpoint manager, and none of what its trainer depends on.
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python torchtitan==0.4.0 spmd_types==0.3.1
	touch $@
