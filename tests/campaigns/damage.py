"""Damages a checkpoint at random and loads it: `python -m tests.campaigns.damage [TRIALS]`."""

import collections
import faulthandler
import logging
import random
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import CheckpointError
from tests.ranks import run_ranks
from tests.support import bits, loaded, save, weights

HANG = 60


def whole_state(seed):
    return {
        "blocks": weights(1200, 1000, dtype=torch.bfloat16, seed=seed),
        "small": {str(n): weights(40 * n, seed=seed + n) for n in range(4)},
        "step": torch.tensor(seed),
        "config": {"name": f"run {seed}", "betas": (0.9, seed)},
    }


def save_versions(rank, root):
    """Each checkpoint has an older sibling of the same sizes, for splicing."""
    for seed in (0, 1):
        state = whole_state(seed)
        state["blocks"] = distribute_tensor(
            state["blocks"], init_device_mesh("cpu", (2,)), [Shard(0)]
        )
        for compression in (None, "zstd"):
            save(state, root / f"{compression}-{seed}", compression=compression)


def position(rng, size):
    """Half of them near an end, where envelopes, footers and trailers lie."""
    near = min(size - 1, int(rng.expovariate(1 / 1500)))
    return rng.choice([near, size - 1 - near, rng.randrange(size), rng.randrange(size)])


def mutated(rng, data, donors):
    kind, at = rng.choice(["flip", "flip", "cut", "splice"]), position(rng, len(data))
    if kind == "flip":
        return kind, data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    if kind == "cut":
        return kind, data[:at]
    donor, size = rng.choice(donors), rng.choice([1, 8, 64, 4096, len(data)])
    start = at if rng.random() < 0.6 else position(rng, len(donor))
    piece = donor[start : start + size]
    return kind, data[:at] + piece + data[at + rng.choice([len(piece), len(piece), 0, size]) :]


def run(root, trials, seed=0):
    """How often each kind of damage had each outcome. Only right values and our errors pass."""
    run_ranks(2, save_versions, root)
    rng, outcomes, state = random.Random(seed), collections.Counter(), whole_state(1)
    expected, originals = bits(state), {file: file.read_bytes() for file in root.glob("*/*")}
    for trial in range(trials):
        compression = rng.choice([None, "zstd"])
        path = root / f"{compression}-1"
        file = rng.choice(sorted(path.iterdir()))
        donors = [
            data
            for other, data in sorted(originals.items())
            if other.suffix == file.suffix and other.parent.name.startswith(str(compression))
        ]
        kind, damaged = mutated(rng, originals[file], donors)
        file.write_bytes(damaged)
        faulthandler.dump_traceback_later(HANG, exit=True, file=sys.__stderr__)
        try:
            assert loaded(state, path) == expected, f"trial {trial} loaded wrong values"
            outcomes[kind, "right values"] += 1
        except dcp.CheckpointException as failure:
            [(error, _)] = failure.failures.values()
            if not isinstance(error, CheckpointError):
                raise
            outcomes[kind, type(error).__name__] += 1
        finally:
            faulthandler.cancel_dump_traceback_later()
        file.write_bytes(originals[file])
    return outcomes


if __name__ == "__main__":
    from tests.campaigns.damage import run  # so that the ranks can import their function

    warnings.simplefilter("ignore")
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        for outcome, count in sorted(run(Path(directory), int([*sys.argv, 10_000][1])).items()):
            print(*outcome, count, sep="\t")
