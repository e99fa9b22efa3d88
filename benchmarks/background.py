"""How long an async save stalls training, and how much it slows a Python-bound loop afterwards."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks import states
from benchmarks.measure import measure, with_spread
from dcp_ext import CheckpointWriter, LocalitySavePlanner

Start = Callable[[], Future[Any]]


def training_step() -> None:
    """Many small operators, as in a model whose speed the interpreter bounds."""
    value = torch.ones(16)
    for _ in range(200):
        value = value * 1.0001 + 0.1


def contenders(state: states.State, path: str, device: torch.device) -> dict[str, Start]:
    def saving(writer: Any, planner: Any, process: bool = False, **options: Any) -> Any:
        kind = AsyncCheckpointerType.PROCESS if process else AsyncCheckpointerType.THREAD

        def start() -> Any:
            begun: Any = dcp.async_save(
                state,
                storage_writer=writer,
                planner=planner(),
                async_checkpointer_type=kind,
                **options,
            )
            return getattr(begun, "upload_completion", begun)

        return start

    def ours(**options: Any) -> CheckpointWriter:
        return CheckpointWriter(path, cache_staged_state_dict=True, **options)

    on_device = device.type != "cpu"
    stager = DefaultStager(StagingOptions(on_device, False, False, on_device))
    return {
        "stock": saving(dcp.FileSystemWriter(path), dcp.DefaultSavePlanner),
        "stock, DefaultStager": saving(
            dcp.FileSystemWriter(path), dcp.DefaultSavePlanner, async_stager=stager
        ),
        "dcp_ext": saving(ours(), LocalitySavePlanner),
        "dcp_ext, zstd": saving(ours(compression="zstd"), LocalitySavePlanner),
        "dcp_ext, zstd, process": saving(ours(compression="zstd"), LocalitySavePlanner, True),
    }


def bare_copy(state: states.State, device: torch.device) -> Callable[[], None]:
    pinned = device.type != "cpu"
    pairs = [
        (torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=pinned), tensor)
        for tensor in states.local_tensors(state)
    ]

    def copy() -> None:
        for buffer, tensor in pairs:
            buffer.copy_(tensor, non_blocking=True)

    return copy


def seconds_per_step() -> float:
    started = time.perf_counter()
    for _ in range(200):
        training_step()
    return (time.perf_counter() - started) / 200


def one_save(start: Start) -> tuple[float, float, float]:
    """The stall, the time until the commit, and the training time lost in it."""
    pace = seconds_per_step()
    stall, future = measure(start)
    steps, started = 0, time.perf_counter()
    while not future.done():
        training_step()
        steps += 1
    duration = time.perf_counter() - started
    future.result()
    pace = (pace + seconds_per_step()) / 2
    return stall.seconds, duration, duration - steps * pace


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.background", description=__doc__)
    parser.add_argument("--synthetic", type=float, default=1, metavar="GIB")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dir", default="/dev/shm")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    state = dict(states.llama_shaped(arguments.synthetic, arguments.device))
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # for DCP's background process
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    copy, rounds = bare_copy(state, arguments.device), range(arguments.repeats + 1)
    bare = with_spread([measure(copy)[0].seconds for _ in rounds][1:], 3)
    print(f"{states.logical_size(state) / 1e9:.2f} GB; a bare copy takes {bare} s")
    print(f"{'':24}", *(f"{each:>21}" for each in ("stall s", "saving s", "training lost s")))
    with tempfile.TemporaryDirectory(dir=arguments.dir) as path:
        starts = contenders(state, path, arguments.device)
        by_round = [list(map(one_save, starts.values())) for _ in rounds][1:]  # in turns
        for name, measured in zip(starts, zip(*by_round, strict=True), strict=True):
            columns = (with_spread(each, 3) for each in zip(*measured, strict=True))
            print(f"{name:24}", *(f"{each:>21}" for each in columns))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
