"""Loads and exports a model directory, beside torch's reader and writer. Also under torchrun."""

import argparse
import functools
import shutil
import statistics
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from benchmarks import states
from benchmarks.measure import Cost, from_all_ranks, job, measure, with_spread
from dcp_ext import load_full, save_full


def torchs_export(state: states.State, path: Path) -> None:
    from torch.distributed.checkpoint._consolidate_hf_safetensors import (
        consolidate_safetensors_files_on_every_rank as consolidate,
    )

    # As many files as ranks, so that each rank has one to consolidate.
    ranks = len(from_all_ranks(None))
    files = {key: 1 + number % ranks for number, key in enumerate(state)}
    writer = dcp.HuggingFaceStorageWriter(str(path / "sharded"), files, save_distributed=True)
    dcp.save(state, storage_writer=writer)
    consolidate(str(path / "sharded"), str(path), files)


def torchs_load(state: states.State, path: Path) -> None:
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(path)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hugging_face", description=__doc__)
    parser.add_argument("--repack", type=int, nargs=2, default=(24, 32), metavar=("COUNT", "MIB"))
    parser.add_argument("--layout", choices=states.LAYOUTS, default="fsdp")
    parser.add_argument("--dir", type=Path, default="/dev/shm")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    with job() as (rank, world_size):
        weights = states.model_state(
            states.DEFAULT_MODEL, torch.device("cpu"), shard=False, optimizer=False
        )
        whole = dict(states.repacked(weights, *arguments.repack))
        layout = arguments.layout if world_size > 1 else "ddp"
        state = states.distributed(((key, each.clone()) for key, each in whole.items()), layout)
        root = from_all_ranks(arguments.dir / f"dcp-ext-benchmark-{uuid.uuid4().hex}")[0]
        plain, ours, scratch = root / "plain", root / "ours", root / "export"
        if rank == 0:
            plain.mkdir(parents=True)
            save_file(whole, plain / "model.safetensors")
        save_full(ours, state)
        rows: dict[str, Callable[[], object]] = {
            "load, torch's reader": functools.partial(torchs_load, state, plain),
            "load, load_full": functools.partial(load_full, plain, state),
            "load, load_full, with checksums": functools.partial(load_full, ours, state),
            "export, torch's writer": functools.partial(torchs_export, state, scratch),
            "export, save_full": functools.partial(save_full, scratch, state),
        }
        costs: dict[str, list[Cost]] = {name: [] for name in rows}
        expected = states.snapshot(state)
        try:
            for _ in range(arguments.repeats + 1):  # The first round only warms up.
                for name, step in rows.items():
                    if name.startswith("load"):
                        states.spoil(state)
                    costs[name].append(measure(step)[0])
                    is_right = states.matches(state, expected)
                    if rank == 0 and name.startswith("export"):
                        files = scratch.glob("*.safetensors")
                        found = {key: v for file in files for key, v in load_file(file).items()}
                        is_right = all(torch.equal(found[key], v) for key, v in whole.items())
                        del found
                        shutil.rmtree(scratch)
                    if not all(from_all_ranks(is_right)):
                        raise SystemExit(f"{name}: wrong values")
        finally:
            if rank == 0:
                shutil.rmtree(root)
    if rank == 0:
        print(f"{states.logical_size(state) / 1e6:.0f} MB on {world_size} ranks, as {layout}")
        print(f"{'':32} {'seconds':>21} {'speed-up':>9} {'extra MiB':>10}")
        medians = {name: statistics.median(c.seconds for c in of[1:]) for name, of in costs.items()}
        for name, of_row in costs.items():
            torchs = next(each for each in medians if each.startswith(name[:4]))
            seconds = with_spread([cost.seconds for cost in of_row[1:]], 3)
            memory = max(cost.extra_memory for cost in of_row[1:]) >> 20
            print(f"{name:32} {seconds:>21} {medians[torchs] / medians[name]:>8.2f}x {memory:>10}")


if __name__ == "__main__":
    main()
