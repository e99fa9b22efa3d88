"""Shards a pretrained model with FSDP, takes an AdamW step, and checkpoints it both ways.

Run it with `make demo`.
"""

import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import states
from benchmarks.contenders import ours, stock
from benchmarks.measure import from_all_ranks, job, measure, size_of


def watch_data_files() -> set[str]:
    """A set that receives the name of every data file that this process opens."""
    opened = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(".distcp"):
            opened.add(os.path.basename(arguments[0]))

    sys.addaudithook(on_event)
    return opened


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
            path = from_all_ranks("" if rank else tempfile.mkdtemp(prefix="dcp-ext-demo-"))[0]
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


if __name__ == "__main__":
    main()
