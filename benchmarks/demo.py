"""Shards a pretrained model with FSDP, takes an AdamW step, and checkpoints it both ways.

Run it with `make demo`. It ends by writing an audit report to `out/`.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from rich.console import Console
from rich.table import Table

from benchmarks import states
from benchmarks.contenders import ours, stock
from benchmarks.measure import from_all_ranks, job, measure, size_of
from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner

LOG, REPORT = "out/demo-audit", "out/report.html"


def watch_data_files() -> set[str]:
    """A set that receives the name of every data file that this process opens."""
    opened = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(".distcp"):
            opened.add(os.path.basename(arguments[0]))

    sys.addaudithook(on_event)
    return opened


def shared_directory(rank: int) -> str:
    return from_all_ranks("" if rank else tempfile.mkdtemp(prefix="dcp-ext-demo-"))[0]


def write_report(rank: int, state: states.State) -> None:
    """Audits a save, a load of the whole weights by one process, and a restart."""

    def load(target: states.State, *, alone: bool = False) -> None:
        reader = CheckpointReader(path, audit=LOG)
        dcp.load(target, storage_reader=reader, planner=LocalityLoadPlanner(), no_dist=alone)

    if rank == 0:
        shutil.rmtree(LOG, ignore_errors=True)
    path = shared_directory(rank)
    writer = CheckpointWriter(path, compression="zstd", audit=LOG)
    dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner())
    if rank == 0:
        whole = {key: torch.empty(t.shape, dtype=t.dtype) for key, t in state["model"].items()}
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load({"model": whole}, alone=True)
    from_all_ranks(None)
    load(state)
    if rank == 0:
        shutil.rmtree(path)
        command = [sys.executable, "-m", "dcp_ext", "audit", LOG, "--html", REPORT]
        subprocess.run(command, check=True)


def main() -> None:
    with job() as (rank, world_size):
        console = Console(quiet=rank > 0, highlight=False, width=100)
        console.print(f"Sharding {states.DEFAULT_MODEL} over {world_size} ranks, one AdamW step...")
        state = states.model_state(
            states.DEFAULT_MODEL, torch.device("cpu"), shard=True, optimizer=True
        )
        expected, opened = states.snapshot(state), watch_data_files()
        labels = [f"rank {number} opened" for number in range(world_size)]
        labels += ["values", "size", "save", "load"]
        columns = {"": labels}
        for contender in (stock("stock"), ours("dcp_ext"), ours("dcp_ext, zstd", zstd=True)):
            path = shared_directory(rank)
            save, _ = measure(functools.partial(contender.save, state, path))
            states.spoil(state)
            opened.clear()
            load, _ = measure(functools.partial(contender.load, state, path))
            if not all(from_all_ranks(states.matches(state, expected))):
                raise SystemExit(f"{contender.name} loaded wrong values")
            files = from_all_ranks("\n".join(sorted(opened)))
            if rank == 0:
                figures = [f"{size_of(Path(path)) / 1e6:.0f} MB"]
                figures += [f"{cost.seconds:.2f} s" for cost in (save, load)]
                columns[contender.name] = [*files, "bit-equal", *figures]
                shutil.rmtree(path)
        table = Table(*columns, show_lines=True)
        for row in zip(*columns.values(), strict=True):
            table.add_row(*row)
        console.print(table)
        console.print(f"\nThree more operations, this time with audit={LOG!r}:\n")
        write_report(rank, state)


if __name__ == "__main__":
    main()
