"""What each rank of `benchmarks.remote` does."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks import states
from benchmarks.measure import Cost, measure
from benchmarks.servers import BUCKET, s3_options
from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner

_state: states.State = {}


@dataclass(frozen=True)
class Outcome:
    cost: Cost
    retries: int


def start(rank: int, size: int, port: int, model: str, shard: bool) -> int:
    """Returns the bytes of this rank's tensors."""
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    _state.update(states.model_state(model, torch.device("cpu"), shard=shard, optimizer=False))
    return sum(tensor.nbytes for tensor in states.local_tensors(_state))


def alter(step: int = 1) -> None:
    """Changes every value, so that an earlier save cannot pass for the next."""
    for tensor in states.local_tensors(_state):
        tensor.view(torch.uint8).add_(step)


def save(who: str, name: str, port: int) -> Outcome:
    url, options = f"s3://{BUCKET}/{name}", s3_options(port)
    writer: Any
    if who.startswith("stock"):
        writer, planner = FsspecWriter(url, thread_count=8 if "8" in who else 1, **options), None
    else:
        compression: Any = "zstd" if "zstd" in who else None
        writer = CheckpointWriter(url, storage_options=options, compression=compression)
        planner = LocalitySavePlanner()
    cost, _ = measure(lambda: dcp.save(_state, storage_writer=writer, planner=planner))
    return _outcome(cost, writer)


def load(who: str, name: str, port: int) -> Outcome:
    expected = states.snapshot(_state)
    states.spoil(_state)
    arguments = _load_arguments(who, name, port)
    cost, _ = measure(lambda: dcp.load(_state, **arguments))
    if not states.matches(_state, expected):
        raise AssertionError(f"{who} loaded wrong values")
    return _outcome(cost, arguments["storage_reader"])


def load_one(who: str, name: str, port: int, key: str) -> int:
    """Rank 0 alone loads one whole tensor, and all return its size."""
    like = _state["model"][key]
    target = torch.empty(like.shape, dtype=like.dtype)
    if dist.get_rank() == 0:
        dcp.load({"model": {key: target}}, no_dist=True, **_load_arguments(who, name, port))
    return target.nbytes


def fail_to_overwrite(name: str, port: int) -> str:
    alter()
    try:
        save("ours", name, port)
    except dcp.CheckpointException as caught:
        error, _ = next(iter(caught.failures.values()))
        return f"{type(error).__name__}: {error}"
    finally:
        alter(255)
    raise AssertionError("the save succeeded")


def _load_arguments(who: str, name: str, port: int) -> dict[str, Any]:
    url, options = f"s3://{BUCKET}/{name}", s3_options(port)
    if who.startswith("stock"):
        reader = FsspecReader(url, **options)
        reader.fs.fs.invalidate_cache()  # type: ignore[attr-defined]
        return {"storage_reader": reader}
    return {
        "storage_reader": CheckpointReader(url, storage_options=options),
        "planner": LocalityLoadPlanner(),
    }


def _outcome(cost: Cost, endpoint: Any) -> Outcome:
    report = getattr(endpoint, "report", None)
    return Outcome(cost, report.retries if report else 0)
