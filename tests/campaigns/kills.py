"""Kills ranks in the middle of overwrites: `python -m tests.campaigns.kills [KILLS]`."""

import collections
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.ranks import run_ranks
from tests.support import MiB, load, save

SIZE = MiB


def overwrite_until_killed(rank, root, first, victims, fraction):
    mesh = init_device_mesh("cpu", (2,))
    sharded = distribute_tensor(torch.zeros(SIZE), mesh, [Shard(0)])
    started = time.monotonic()
    for number in itertools.count(first):
        state = {
            "sharded": sharded.fill_(number),
            "plain": torch.full((SIZE,), number),
            "n": number,
        }
        try:
            save(state, root / "checkpoint", compression="zstd" if number % 2 else None)
        except RuntimeError:
            return  # The other rank has died.
        (root / f"returned-{number}").touch()
        if number == first:
            dist.barrier()
            delay = 2 * fraction * (time.monotonic() - started)
            if rank in victims:
                subprocess.Popen(["sh", "-c", f"sleep {delay:.4f}; kill -9 {os.getpid()}"])


def run(root, kills, seed=0):
    """How often the last save that returned was found, and how often the one under way."""
    rng, found, first = random.Random(seed), collections.Counter(), 0
    for _ in range(kills):
        victims = rng.choice([{0}, {1}, {0, 1}])
        run_ranks(2, overwrite_until_killed, root, first, victims, rng.random(), may_die=True)
        returned = max(int(file.name.partition("-")[2]) for file in root.glob("returned-*"))
        state = {"sharded": torch.zeros(SIZE), "plain": torch.zeros(SIZE, dtype=torch.long), "n": 0}
        load(state, root / "checkpoint")
        assert state["n"] in (returned, returned + 1)
        assert all(state[key].eq(state["n"]).all() for key in ("sharded", "plain"))
        found["the old one" if state["n"] == returned else "the new one"] += 1
        first = state["n"] + 1
    return found


if __name__ == "__main__":
    from tests.campaigns.kills import run  # so that the ranks can import their function

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        print(dict(run(Path(directory), int([*sys.argv, 100][1]))))
