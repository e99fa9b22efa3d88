"""Saves and loads one state with stock DCP and with dcp_ext in turn. Also runs under torchrun."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import states, throttled
from benchmarks.contenders import Contender, all_contenders, bare_io
from benchmarks.measure import Cost, evict, from_all_ranks, job, measure, size_of

MiB = 1 << 20


@dataclass
class Result:
    name: str
    saves: list[Cost] = field(default_factory=list)
    loads: list[Cost] = field(default_factory=list)
    stored_bytes: int = 0
    foreign_bytes: int = 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--model", default=states.DEFAULT_MODEL, help="a causal language model's name or folder")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--optimizer", action="store_true", help="include the state of AdamW after one step")
    either(
        "--repack",
        type=int,
        nargs=2,
        metavar=("COUNT", "MIB"),
        help="repeat the weights to fill COUNT tensors of MIB MiB, as a larger model has",
    )
    add("--layout", choices=["fsdp", "ddp"], default="fsdp", help="under torchrun")
    add("--device", type=torch.device, default="cpu")
    add("--dir", type=Path, default="/dev/shm", help="where to save; all ranks must see it")
    add("--cold", action="store_true", help="drop the files from the page cache before loading")
    add("--bandwidth", type=float, metavar="MB/S", help="limit the reads of all ranks together")
    add("--repeats", type=int, default=7)
    add("--json", type=Path, help="also write every measurement to this file")
    arguments = parser.parse_args()
    arguments.dir = arguments.dir.expanduser().absolute()
    if not arguments.dir.is_dir():
        parser.error(f"--dir: {arguments.dir} is not a directory")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def run_once(
    contender: Contender, state: states.State, path: Path, arguments: argparse.Namespace
) -> tuple[Cost, Cost, int]:
    expected = states.snapshot(state)
    save, _ = measure(lambda: contender.save(state, str(path)))
    states.spoil(state)
    if arguments.cold:
        evict(path)
    source = f"{throttled.PROTOCOL}://{path}" if arguments.bandwidth else str(path)
    load, foreign_bytes = measure(lambda: contender.load(state, source))
    if not all(from_all_ranks(states.matches(state, expected))):
        raise SystemExit(f"{contender.name} loaded wrong values")
    return save, load, sum(from_all_ranks(foreign_bytes))


def run(
    contenders: list[Contender], state: states.State, rank: int, arguments: argparse.Namespace
) -> list[Result]:
    results = [Result(contender.name) for contender in contenders]
    root = Path(from_all_ranks(None if rank else tempfile.mkdtemp(dir=arguments.dir))[0] or "")
    if arguments.bandwidth:
        throttled.register(root / "link", arguments.bandwidth * 1e6)
    try:
        # Taking turns spreads the machine's noise evenly. The first round only warms up.
        for round_number in range(arguments.repeats + 1):
            for contender, result in zip(contenders, results, strict=True):
                path = root / "checkpoint"
                save, load, result.foreign_bytes = run_once(contender, state, path, arguments)
                if round_number:
                    result.saves.append(save)
                    result.loads.append(load)
                if rank == 0:
                    result.stored_bytes = size_of(path)
                    shutil.rmtree(path)
    finally:
        if rank == 0:
            shutil.rmtree(root)
    return results


def median_seconds(costs: list[Cost]) -> float:
    return statistics.median(cost.seconds for cost in costs)


def table_of(contenders: list[Contender], results: list[Result], size: int) -> Table:
    table = Table(box=None, caption="speed-up: over the fastest stock row of the same compression")
    table.add_column("")
    for step in ("save", "load"):
        for heading in (f"{step} s", "GB/s", "speed-up", "peak MiB"):
            table.add_column(heading, justify="right")
    table.add_column("size", justify="right")
    table.add_column("foreign MB", justify="right")
    for contender, result in zip(contenders, results, strict=True):
        peers = [
            theirs
            for other, theirs in zip(contenders, results, strict=True)
            if other.is_stock and other.compresses == contender.compresses
        ]
        cells = []
        for step in ("saves", "loads"):
            costs = getattr(result, step)
            seconds, best = (
                median_seconds(costs),
                min(median_seconds(getattr(p, step)) for p in peers),
            )
            peak = max(cost.extra_memory for cost in costs) / MiB
            cells += [
                f"{seconds:.3f}",
                f"{size / seconds / 1e9:.2f}",
                f"{best / seconds:.1f}x",
                f"{peak:.0f}",
            ]
        cells += [f"{result.stored_bytes / size:.4f}", f"{result.foreign_bytes / 1e6:.2f}"]
        table.add_row(result.name, *cells)
    return table


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with job() as (rank, world_size):
        if arguments.device.type != "cpu":
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
        shard = world_size > 1 and arguments.layout == "fsdp"
        state = states.model_state(
            arguments.model,
            arguments.device,
            shard=shard and not arguments.repack,
            optimizer=arguments.optimizer,
        )
        if arguments.repack:
            state = states.repacked(state, *arguments.repack, shard=shard)
        cores = len(os.sched_getaffinity(0))
        share = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        replicated = world_size > 1 and not shard
        contenders = all_contenders(share, replicated=replicated)
        if arguments.device.type == "cpu" and not (replicated or arguments.bandwidth):
            contenders.append(bare_io(share, rank))
        results = run(contenders, state, rank, arguments)
    if rank:
        return
    size = states.logical_size(state)
    conditions = {
        "state": arguments.model,
        "repacked": arguments.repack and "{} tensors of {} MiB".format(*arguments.repack),
        "bytes": size,
        "ranks": world_size,
        "layout": "fsdp" if shard else "replicated",
        "device": str(arguments.device),
        "cores": cores,
        "torch": str(torch.__version__),
        "directory": str(arguments.dir),
        "page cache": "dropped before each load (no effect on tmpfs)" if arguments.cold else "warm",
        "fsync": "on for both",
        "read limit, MB/s": arguments.bandwidth,
        "median of": arguments.repeats,
    }
    console = Console(width=130, markup=False, highlight=False)
    console.print("; ".join(f"{name}: {value}" for name, value in conditions.items() if value))
    console.print(table_of(contenders, results, size))
    if arguments.json:
        report = {"conditions": conditions, "results": list(map(asdict, results))}
        arguments.json.expanduser().write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
