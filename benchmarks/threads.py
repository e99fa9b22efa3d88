"""How saves and loads of large bf16 tensors scale with `thread_count`. On a GPU they are 4.3 GB."""

import functools
import os
import tempfile
import warnings
from typing import Any

import torch.distributed.checkpoint as dcp

from benchmarks import states
from benchmarks.measure import after_warm_up, device_parser, measure, use_device
from benchmarks.results import RunningTable, machine, timing_cells, timing_columns
from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner


def round_trip(
    state: states.State, target: states.State, root: str, compression: Any, options: dict[str, Any]
) -> tuple[float, float]:
    """The seconds to save `state` to a new folder, and to load it into `target`."""

    def save(path: str) -> None:
        writer = CheckpointWriter(path, compression=compression, **options)
        dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner(), no_dist=True)

    def load(path: str) -> None:
        reader = CheckpointReader(path, **options)
        dcp.load(target, storage_reader=reader, planner=LocalityLoadPlanner(), no_dist=True)

    states.spoil(target)
    with tempfile.TemporaryDirectory(dir=root) as path:
        saving, _ = measure(functools.partial(save, path))
        loading, _ = measure(functools.partial(load, path))
    if not states.has_bits(target, state.values()):
        raise SystemExit(f"wrong values with compression={compression} and {options}")
    return saving.seconds, loading.seconds


def usual_counts() -> list[int]:
    """The number of cores, and its half, quarter and eighth."""
    cores = len(os.sched_getaffinity(0))
    return sorted({max(1, cores >> shift) for shift in range(4)})


def main() -> None:
    parser = device_parser("threads", __doc__)
    add = parser.add_argument
    add("--tensors", type=int, nargs=2, metavar=("COUNT", "MIB"))
    add("--threads", type=int, nargs="*", default=usual_counts(), help="besides the default")
    add("--only", choices=["plain", "zstd"])
    add("--memory-limit", type=int, metavar="MIB", help="which may allow fewer threads than asked")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    device = use_device(arguments.device)
    count, mib = arguments.tensors or ((8 if device.type == "cpu" else 128), 32)
    state = {key: value.bfloat16() for key, value in states.large_tensors(count, mib, device)}
    target, size = {key: value.clone() for key, value in state.items()}, states.logical_size(state)
    limit = {"memory_limit": arguments.memory_limit << 20} if arguments.memory_limit else {}
    shown_limit = f"{arguments.memory_limit} MiB" if limit else "default"
    print(f"{size / 1e9:.2f} GB in {count} tensors; memory_limit: {shown_limit}; {machine(device)}")

    counts = [None, *arguments.threads]
    columns = {"threads": 7} | timing_columns("save") | timing_columns("load")
    kinds = [arguments.only] if arguments.only else ["plain", "zstd"]
    table = RunningTable(kinds, columns)
    for kind in kinds:
        compression = None if kind == "plain" else kind
        run = functools.partial(round_trip, state, target, arguments.dir, compression)
        # Taking turns spreads the machine's noise evenly.
        rounds = [
            [run({"thread_count": threads, **limit}) for threads in counts]
            for _ in range(arguments.repeats + 1)
        ]
        for threads, *measured in zip(counts, *after_warm_up(rounds), strict=True):
            saves, loads = zip(*measured, strict=True)
            cells = *timing_cells(saves, size), *timing_cells(loads, size)
            table.add(kind, str(threads or "default"), *cells)


if __name__ == "__main__":
    main()
