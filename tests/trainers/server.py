"""Runs jobs on ranks that are forked from a process which has imported the frameworks."""

import functools
import gc
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch.distributed as dist

from tests import ranks
from tests.support import our_warnings
from tests.warning_guard import pass_on


def run_job(world_size, job, *args, **options):
    """As `run_ranks`, but `job` gets no rank, and a job of one process has no process group."""
    results, messages = _server().submit(_run, world_size, job, args, options).result()
    for message in messages:
        pass_on(message, "a rank")
    return results


def job(module, name):
    """Stands for a function of `tests.trainers.{module}`, which only the server imports."""
    return functools.partial(_call, module, name)


@functools.cache
def _server():
    return ProcessPoolExecutor(1, ranks._context, _prepare)


def _prepare():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    ranks._context = multiprocessing.get_context("fork")


def _run(world_size, function, args, options):
    importlib.import_module(f"tests.trainers.{function.args[0]}")
    gc.freeze()
    with our_warnings() as messages:
        results = ranks.run_ranks(world_size, _launched, function, args, **options)
    return results, messages


def _call(module, name, *args):
    return getattr(importlib.import_module(f"tests.trainers.{module}"), name)(*args)


def _launched(rank, function, args):
    """With the variables that torchrun sets."""
    if (size := dist.get_world_size()) == 1:
        dist.destroy_process_group()
    else:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", MASTER_PORT="1")
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    return function(*args)
