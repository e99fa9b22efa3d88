"""Damages a checkpoint or a chain, and loads it: `python -m tests.campaigns.damage [TRIALS]`."""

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
from tests.deltas import policy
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
        outcomes[kind, outcome_of_load(state, path, expected, trial)] += 1
        file.write_bytes(originals[file])
    return outcomes


def outcome_of_load(state, path, expected, trial):
    faulthandler.dump_traceback_later(HANG, exit=True, file=sys.__stderr__)
    try:
        assert loaded(state, path) == expected, f"trial {trial} loaded wrong values"
    except dcp.CheckpointException as failure:
        [(error, _)] = failure.failures.values()
        if not isinstance(error, CheckpointError):
            raise
        return type(error).__name__
    finally:
        faulthandler.cancel_dump_traceback_later()
    return "right values"


def save_chains(rank, root):
    """Two on each kind of full checkpoint. Their files have the same names and forms."""
    for first, compression in enumerate([None, None, "zstd", "zstd"]):
        for n in range(4):
            chain = root / str(first)
            base = chain / str(n - 1) if n else None
            save(policy(first + n, 0), chain / str(n), base=base, compression=compression)


def run_on_chains(root, trials, seed=0):
    """Also removes bases and their files, and swaps them with those of this chain or another."""
    run_ranks(2, save_chains, root)
    rng, outcomes, state = random.Random(seed), collections.Counter(), policy(0)
    expected = [bits(policy(first + 3)) for first in range(4)]
    originals = {file: file.read_bytes() for file in sorted(root.glob("*/*/*"))}
    for trial in range(trials):
        first, kind = rng.randrange(4), rng.choice(["bytes", "bytes", "missing", "swapped"])
        folder = root / str(first) / str(rng.randrange(4 if kind == "bytes" else 3))
        files = sorted(folder.iterdir())
        files = files if kind != "bytes" and rng.random() < 0.5 else [rng.choice(files)]
        other = root / str(rng.choice([first, first ^ 1])) / str(rng.randrange(4))
        changes = {
            file: None if kind == "missing" else originals[other / file.name] for file in files
        }
        if kind == "bytes":
            [(file, donor)] = changes.items()
            kind, changes[file] = mutated(rng, originals[file], [donor])
        elif kind == "swapped" and other.name != "3":
            changes |= {other / file.name: originals[file] for file in files}
        for file, content in changes.items():
            file.unlink() if content is None else file.write_bytes(content)
        path = root / str(first) / "3"
        is_other_save = changes.get(path / ".metadata") == originals[other / ".metadata"]
        if not is_other_save:
            outcomes[kind, outcome_of_load(state, path, expected[first], trial)] += 1
        for file in changes:
            file.write_bytes(originals[file])
    return outcomes


if __name__ == "__main__":
    from tests.campaigns.damage import (  # so that the ranks can import their function
        run,
        run_on_chains,
    )

    warnings.simplefilter("ignore")
    logging.disable()
    for campaign in (run, run_on_chains):
        with tempfile.TemporaryDirectory() as directory:
            outcomes = campaign(Path(directory), int([*sys.argv, 10_000][1]))
        for outcome, count in sorted(outcomes.items()):
            print(campaign.__name__, *outcome, count, sep="\t")
