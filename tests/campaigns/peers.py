"""Two jobs save to two nodes' disks with peer copies: `python -m tests.campaigns.peers`.

One rank of the first job stops before one of its storage changes, while the second job saves.
That is done for each change of each rank, and for the same step and the next.
"""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from dcp_ext import Checkpointer, CheckpointError
from dcp_ext.distributed.store import wait_until
from tests.ranks import run_ranks
from tests.run.test_crashes import _fuses
from tests.support import our_warnings


class Pause:
    def __init__(self, changes, folder):
        self.left, self.folder = changes, folder

    def burn(self):
        self.left -= 1
        if self.left == -1:
            (self.folder / "go").touch()
            assert wait_until((self.folder / "done").exists, 60)


def state_of(rank, step, author):
    return {f"of {rank}": torch.full((8,), 10 * step + author)}


def save(root, rank, step, author):
    """The step, if it was reported."""
    with contextlib.suppress(CheckpointError):
        with Checkpointer(root, keep_last=1, peer_copies=1) as checkpoints:
            checkpoints.save(step, state_of(rank, step, author))
        return step
    return 1


def check(roots, rank, reported):
    with Checkpointer(roots[rank]) as checkpoints:
        step = checkpoints.restore(state := state_of(rank, 0, 0), rng=False)
    dist.all_gather_object(values := [None, None], state[f"of {rank}"].tolist())
    [value] = {*values[0], *values[1]}
    assert value // 10 == step >= reported, f"step {reported} was reported, and {value} restored"


def play(process, base, cases):
    (job, rank), os.fsync = divmod(process, 2), lambda descriptor: None
    dist.destroy_process_group()
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", init_method=f"file://{base}/store-{job}", **options)
    pauses = 0
    for number, (changes, paused, step) in enumerate(cases):
        folder = base / str(number)
        root = folder / str(rank)
        if job:
            assert wait_until((folder / "go").exists, 120)
            reported = save(root, rank, step, 2)
            dist.barrier()
            if rank == 0:
                (folder / f"reported-{reported}").touch()
                (folder / "done").touch()
            continue
        save(root, rank, 1, 1)
        _fuses.append(pause := Pause(changes if rank == paused else -2, folder))
        reported = save(root, rank, 2, 1)
        _fuses.pop()
        pauses += rank == paused and pause.left < 0
        dist.barrier()
        (folder / "go").touch()
        assert wait_until((folder / "done").exists, 60)
        reported = max(reported, int(next(folder.glob("reported-*")).name[-1]))
        assert reported > 1, "the jobs have failed each other"
        for roots in ("01", "0x", "x1"):  # with both disks, and with each alone
            check([folder / name for name in roots], rank, reported)
        dist.barrier()
        shutil.rmtree(root)
    return pauses


def quietly(*arguments):
    with our_warnings() as messages:
        pauses = play(*arguments)
    assert not [each for each in messages if "damaged" in each]
    return pauses


def run(base, stride=1):
    """In how many of the cases the rank had that many changes to make."""
    cases = list(itertools.product(range(32), (0, 1), (2, 3)))[::stride]
    return sum(run_ranks(4, quietly, base, cases, deadline=1200))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(run(Path(directory), int([*sys.argv, 1][1])), "interleavings passed")
