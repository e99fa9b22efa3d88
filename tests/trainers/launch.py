"""Starts a job on ranks that have the frameworks imported. The test's own process needs none."""

import importlib
import multiprocessing
import os

import torch.distributed as dist

from tests.ranks import run_ranks


def run_job(world_size, module, name, *args, **options):
    """Runs a function of `tests.trainers.{module}`. One process alone has no process group."""
    return run_ranks(world_size, _launched, module, name, args, frameworks=True, **options)


def _launched(rank, module, name, args):
    """With the variables that torchrun sets."""
    multiprocessing.set_start_method("fork", force=True)  # for loaders' workers, as in a script
    if (size := dist.get_world_size()) == 1:
        dist.destroy_process_group()
    else:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", MASTER_PORT="1")
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    return getattr(importlib.import_module(f"tests.trainers.{module}"), name)(*args)
