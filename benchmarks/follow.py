"""Publishes bf16 weights step by step, whole and as deltas, and follows them on the same device.

The weights are random, and take 4.3 GB on a GPU. `benchmarks.deltas` has those of real training.
"""

import functools
import tempfile
from typing import Any

import torch

from benchmarks import states
from benchmarks.measure import after_warm_up, chosen, device_parser, measure, use_device
from benchmarks.results import RunningTable, machine, timing_cells, timing_columns
from dcp_ext import Checkpointer

ROWS: dict[str, dict[str, Any]] = {
    "full": {},
    "zstd": {"compression": "zstd"},
    "delta": {"max_deltas": 99},
}

_UPDATE = 7e-7  # changes about 2.5% of the bf16 weights
_WARM_UP = 2  # The first step is full, and the second is the first delta.


class Weights:
    """fp32 master weights on a random walk, and the bf16 weights that are published."""

    def __init__(self, count: int, mib: int, device: torch.device) -> None:
        self._master = dict(states.large_tensors(count, mib, device))
        self.published = {key: value.bfloat16() for key, value in self._master.items()}
        self._generator = torch.Generator(device).manual_seed(1)
        self._noise = torch.empty_like(next(iter(self._master.values())))

    def step(self) -> None:
        for key, master in self._master.items():
            master += self._noise.normal_(std=_UPDATE, generator=self._generator)
            self.published[key].copy_(master)

    def share_changed_by_a_step(self) -> float:
        sample = next(iter(self.published.values()))
        before = sample.clone()
        self.step()
        return (sample != before).float().mean().item()


def publish_and_follow(weights: Weights, root: str, name: str, repeats: int) -> list[str]:
    """The cells of one row. The trainer keeps one step, so a save includes removing the last."""
    served = {key: torch.zeros_like(value) for key, value in weights.published.items()}
    saves, follows = [], []
    with Checkpointer(root, keep_last=1, **ROWS[name]) as trainer, Checkpointer(root) as server:
        steps = server.follow(served, timeout=5)
        for step in range(_WARM_UP + repeats):
            weights.step()
            saves.append(measure(functools.partial(trainer.save, step, weights.published))[0])
            follows.append(measure(functools.partial(next, steps))[0])
            if not states.has_bits(served, weights.published.values()):
                raise SystemExit(f"{name}: the follower has wrong values at step {step}")
        assert trainer.report
        stored = trainer.report.stored_bytes
    size, cells = states.logical_size(served), list[str]()
    for costs in (saves, follows):
        cells += timing_cells([cost.seconds for cost in after_warm_up(costs, _WARM_UP)], size)
    return [*cells, f"{stored / size:.4f}"]


def main() -> None:
    parser = device_parser("follow", __doc__)
    parser.add_argument("--tensors", type=int, nargs=2, metavar=("COUNT", "MIB"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only the rows with these names")
    arguments = parser.parse_args()
    device, names = use_device(arguments.device), chosen(list(ROWS), arguments.only)
    count, mib = arguments.tensors or ((4, 16) if device.type == "cpu" else (64, 64))
    weights = Weights(count, mib, device)
    size, changed = states.logical_size(weights.published), weights.share_changed_by_a_step()
    print(f"{size / 1e9:.2f} GB of bf16, of which a step changes {changed:.1%}; {machine(device)}")
    table = RunningTable(names, timing_columns("save") | timing_columns("follow") | {"size": 6})
    for name in names:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
            table.add(name, *publish_and_follow(weights, root, name, arguments.repeats))


if __name__ == "__main__":
    main()
