"""Saves and loads one state with each contender in turn. Also runs under torchrun, on any nodes."""

import argparse
import functools
import json
import os
import uuid
import warnings
from dataclasses import asdict
from pathlib import Path

import fsspec
import torch
from rich.console import Console

from benchmarks import states, throttled
from benchmarks.contenders import Contender, all_contenders, bare_io, bare_transfers
from benchmarks.measure import chosen, evict, from_all_ranks, job, measure, use_device
from benchmarks.peers import installed_peers
from benchmarks.results import Result, chart_of, table_of
from dcp_ext.fs.secrets import redact_urls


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
    either("--synthetic", type=float, metavar="GIB", help="a Llama-shaped bf16 model of this size")
    either("--tiny", type=int, metavar="COUNT", help="that many tensors of 64 bytes")
    add("--layout", choices=states.LAYOUTS, default="fsdp", help="under torchrun")
    add("--load-layout", choices=states.LAYOUTS, help="reshard into this layout on load")
    add("--device", type=torch.device, default="cpu")
    add("--dir", default="/dev/shm", help="a directory that all ranks see, or a URL")
    add("--cold", action="store_true", help="drop the files from the page cache before loading")
    add("--bandwidth", type=float, metavar="MB/S", help="limit the reads of all ranks together")
    add("--only", nargs="+", metavar="NAME", help="only the rows with these names")
    add("--repeats", type=int, default=7)
    add("--json", type=Path, help="also write every measurement to this file")
    add("--chart", type=Path, help="also draw the rates into this SVG file")
    arguments = parser.parse_args()
    arguments.is_url = "://" in arguments.dir
    if not arguments.is_url:
        arguments.dir = str(Path(arguments.dir).expanduser().absolute())
        if not os.path.isdir(arguments.dir):
            parser.error(f"--dir: {arguments.dir} is not a directory")
    elif arguments.cold or arguments.bandwidth:
        parser.error("--cold and --bandwidth are for a local --dir")
    if arguments.optimizer and {arguments.layout, arguments.load_layout} - {"fsdp", "ddp", None}:
        parser.error("--optimizer needs the layout fsdp or ddp")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def state_in(layout: str, arguments: argparse.Namespace, world_size: int) -> states.State:
    layout, device = layout if world_size > 1 else "ddp", arguments.device
    if arguments.synthetic:
        return states.distributed(states.llama_shaped(arguments.synthetic, device), layout)
    if arguments.tiny:
        return states.distributed(states.tiny(arguments.tiny, device), layout)
    by_fsdp = layout == "fsdp" and not arguments.repack
    state = states.model_state(
        arguments.model, device, shard=by_fsdp, optimizer=arguments.optimizer
    )
    if arguments.repack:
        return states.distributed(states.repacked(state, *arguments.repack), layout)
    if by_fsdp or layout == "ddp":
        return state
    return {"model": states.distributed(iter(state["model"].items()), layout)}


def choose_contenders(arguments: argparse.Namespace, rank: int, world_size: int) -> list[Contender]:
    share = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    replicated = world_size > 1 and (arguments.load_layout or arguments.layout) != "fsdp"
    contenders = all_contenders(share, replicated=replicated)
    # The others take each rank's shards as they are, so they cannot reshard or skip replicas.
    if not (replicated or arguments.bandwidth or arguments.load_layout):
        if arguments.device.type == "cpu" and arguments.is_url:
            contenders.append(bare_transfers(rank))
        elif arguments.device.type == "cpu":
            contenders += (bare_io(share, rank, checksums=on) for on in (False, True))
        if not arguments.is_url:
            contenders += installed_peers(rank)
    names = chosen([contender.name for contender in contenders], arguments.only)
    return [each for each in contenders if each.name in names]


def run(
    contenders: list[Contender],
    state: states.State,
    target: states.State,
    rank: int,
    arguments: argparse.Namespace,
) -> list[Result]:
    results = [Result(each.name, each.is_stock, each.compresses) for each in contenders]
    root = from_all_ranks(f"{arguments.dir.rstrip('/')}/dcp-ext-benchmark-{uuid.uuid4().hex}")[0]
    fs, bare_root = fsspec.url_to_fs(root, use_listings_cache=False)
    path, expected = f"{root}/checkpoint", states.snapshot(target)
    source = f"{throttled.PROTOCOL}://{path}" if arguments.bandwidth else path
    if arguments.bandwidth:
        throttled.register(Path(root, "link"), arguments.bandwidth * 1e6)
    try:
        # Taking turns spreads the machine's noise evenly. The first round only warms up.
        for round_number in range(arguments.repeats + 1):
            for contender, result in zip(contenders, results, strict=True):
                save, _ = measure(functools.partial(contender.save, state, path))
                states.spoil(target)
                if arguments.cold:
                    evict(Path(path))
                load, foreign_bytes = measure(functools.partial(contender.load, target, source))
                if not all(from_all_ranks(states.matches(target, expected))):
                    raise SystemExit(f"{contender.name} loaded wrong values")
                result.foreign_bytes = sum(from_all_ranks(foreign_bytes))
                if round_number:
                    result.saves.append(save)
                    result.loads.append(load)
                if rank == 0:
                    result.stored_bytes = fs.du(f"{bare_root}/checkpoint")
                    fs.rm(f"{bare_root}/checkpoint", recursive=True)
    finally:
        if rank == 0 and fs.exists(bare_root):
            fs.rm(bare_root, recursive=True)
    return results


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with job() as (rank, world_size):
        use_device(arguments.device)
        contenders = choose_contenders(arguments, rank, world_size)
        state = target = state_in(arguments.layout, arguments, world_size)
        if arguments.load_layout:
            target = state_in(arguments.load_layout, arguments, world_size)
        results = run(contenders, state, target, rank, arguments)
    if rank:
        return
    size = states.logical_size(state)
    conditions = {
        "state": "synthetic" if arguments.synthetic or arguments.tiny else arguments.model,
        "repacked": arguments.repack and "{} tensors of {} MiB".format(*arguments.repack),
        "tensors": sum(1 for _ in states.local_tensors(state)),
        "bytes": size,
        "ranks": world_size,
        "layout": world_size > 1 and arguments.layout,
        "loaded as": arguments.load_layout,
        "device": str(arguments.device),
        "cores": len(os.sched_getaffinity(0)),
        "torch": str(torch.__version__),
        "directory": redact_urls(arguments.dir),
        "page cache": "dropped before each load (no effect on tmpfs)" if arguments.cold else "warm",
        "fsync": "on for all",
        "read limit, MB/s": arguments.bandwidth,
        "median of": arguments.repeats,
    }
    console = Console(width=170, markup=False, highlight=False)
    console.print("; ".join(f"{name}: {value}" for name, value in conditions.items() if value))
    console.print(table_of(results, size))
    if arguments.json:
        report = {"conditions": conditions, "results": list(map(asdict, results))}
        arguments.json.expanduser().write_text(json.dumps(report, indent=2))
    if arguments.chart:
        arguments.chart.expanduser().write_text(chart_of(results, size))


if __name__ == "__main__":
    main()
