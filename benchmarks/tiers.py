"""What a late mirror and peer copies cost and save. Run it under torchrun, on one host.

Each rank has a directory of its own, which stands for a node's disk.
"""

import argparse
import functools
import shutil
import signal
import statistics
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import states, throttled
from benchmarks.measure import from_all_ranks, job, measure, with_spread
from dcp_ext import Checkpointer

_CALLS = 2000


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun -m benchmarks.tiers", description=__doc__)
    parser.add_argument("--synthetic", type=float, default=0.125, metavar="GIB")
    parser.add_argument("--rate", type=float, default=20, help="of the mirror, in MB/s")
    parser.add_argument("--dir", type=Path, default="/dev/shm")
    parser.add_argument("--repeats", type=int, default=15, help="of saves; restores get a fifth")
    arguments = parser.parse_args()
    with job() as (rank, _):
        state = states.distributed(
            states.llama_shaped(arguments.synthetic, torch.device("cpu")), "fsdp"
        )
        base = from_all_ranks(arguments.dir / f"dcp-ext-benchmark-{uuid.uuid4().hex}")[0]
        base.mkdir(exist_ok=True)
        throttled.register(base / "link", arguments.rate * 1e6, limits_writes=True)
        try:
            seconds = _saves_and_restores(state, base, rank, arguments.repeats)
            asking = _should_save(base / "asked")
        finally:
            from_all_ranks(None)
            shutil.rmtree(base, ignore_errors=True)
        if rank == 0:
            print(f"{states.logical_size(state) / 1e6:.0f} MB")
            for name, values in seconds.items():
                print(f"{name:32} {with_spread(values, 3)} s")
            slow = statistics.quantiles(asking, n=100)[-1]
            print(
                f"should_save: {statistics.median(asking) * 1e3:.2f} ms, 99% under {slow * 1e3:.2f}"
            )


def _saves_and_restores(
    state: states.State, base: Path, rank: int, repeats: int
) -> dict[str, list[float]]:
    settings: dict[str, dict[str, Any]] = {
        "no mirror": {},
        "late mirror": {"mirror": f"{throttled.PROTOCOL}://{base}/mirror", "mirror_every": 1},
        "peer copies": {"peer_copies": 1},
    }
    seconds, expected = defaultdict[str, list[float]](list), states.snapshot(state)
    for name, options in settings.items():
        with Checkpointer(base / name / str(rank), keep_last=1, **options) as checkpoints:
            for step in range(repeats + 1):
                cost, _ = measure(functools.partial(checkpoints.save, step, state))
                seconds[f"save, {name}"] += [cost.seconds] if step else []
    for name in ("late mirror", "peer copies"):
        if rank == 0:
            shutil.rmtree(base / name / str(rank))
        for _ in range(max(1, repeats // 5)):
            states.spoil(state)
            with Checkpointer(base / name / str(rank), **settings[name]) as checkpoints:
                cost, _ = measure(functools.partial(checkpoints.restore, state))
            assert states.matches(state, expected)
            seconds[f"restore a lost node, {name}"].append(cost.seconds)
    return seconds


def _should_save(root: Path) -> list[float]:
    """The slowest rank's seconds for each call. The ranks keep in step, as in training."""
    seconds = []
    with Checkpointer(root, save_interval=1e6, stop_on=[signal.SIGTERM]) as checkpoints:
        for step in range(_CALLS):
            from_all_ranks(None)
            started = time.perf_counter()
            checkpoints.should_save(step)
            seconds.append(time.perf_counter() - started)
    return [max(of_call) for of_call in zip(*from_all_ranks(seconds[1:]), strict=True)]


if __name__ == "__main__":
    main()
