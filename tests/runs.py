"""Short ways to make a run and to look at it."""

import os
from datetime import timedelta

import fsspec
import torch

from dcp_ext import Checkpointer
from tests.support import MiB, bits, weights


class Unsavable:
    def __reduce__(self):
        raise RuntimeError("this cannot be saved")


def unwritable():
    """A value that fails only as it is written, so in the background if the save is there."""
    return torch.empty(3, device="meta")


def state_at(step):
    return {"weights": weights(50_000, seed=int(step)), "meta": {"step": int(step)}}


def run_of(root, steps, **options):
    checkpoints = Checkpointer(root, **options)
    for step in steps:
        checkpoints.save(step, state_at(step))
    return checkpoints


def restored(root, step=None, **options):
    """The step that a new job gets, once its values are checked."""
    state = state_at(999)
    with Checkpointer(root, **options) as checkpoints:
        step = checkpoints.restore(state, step)
    assert bits(state) == bits(state_at(999 if step is None else step))
    return step


def folders(root):
    fs, path = fsspec.url_to_fs(str(root))
    return sorted(each.rpartition("/")[2] for each in fs.ls(path, detail=False))


def age(folder, days):
    """Makes the files in a local or `memory://` folder older."""
    fs, path = fsspec.url_to_fs(str(folder))
    for file in fs.find(path):
        if "://" in str(folder):
            fs.store[file].modified -= timedelta(days)
        else:
            os.utime(file, (0, os.stat(file).st_mtime - days * 24 * 3600))


def own_state(rank, step):
    return {f"of {rank}": state_at(step + rank), "replicated": weights(MiB, seed=step)}
