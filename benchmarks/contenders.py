"""The ways of checkpointing that are compared."""

import functools
import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import fsspec
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.futures import Future

from benchmarks.states import State, local_tensors
from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner

_PART = 4 << 20
_HASHED_PART = 1 << 20  # still in the cache when it is hashed


@dataclass(frozen=True)
class Contender:
    """`load` returns the bytes that this rank read from other ranks' files."""

    name: str
    is_stock: bool
    compresses: bool
    save: Callable[[State, str], object]
    load: Callable[[State, str], int]


def stock(name: str, threads: int = 1, *, lowest: bool = False, zstd: bool = False) -> Contender:
    def save(state: State, path: str) -> None:
        kind = FsspecWriter if "://" in path else dcp.FileSystemWriter
        writer = kind(path, thread_count=threads, _extensions=[ZStandard()] if zstd else None)
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=lowest)
        dcp.save(state, storage_writer=writer, planner=planner)

    def load(state: State, path: str) -> int:
        reader = _CountingFsspecReader(path) if "://" in path else _CountingReader(path)
        dcp.load(state, storage_reader=reader)
        return reader.foreign_bytes

    return Contender(name, True, zstd, save, load)


def ours(
    name: str, *, zstd: bool = False, locality: Literal["prefer", "off"] = "prefer"
) -> Contender:
    def save(state: State, path: str) -> None:
        writer = CheckpointWriter(path, compression="zstd" if zstd else None)
        dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner())

    def load(state: State, path: str) -> int:
        reader = CheckpointReader(path, locality=locality)
        dcp.load(state, storage_reader=reader, planner=LocalityLoadPlanner())
        assert reader.report
        return reader.report.foreign_bytes

    return Contender(name, False, zstd, save, load)


def bare_io(threads: int, rank: int, *, checksums: bool) -> Contender:
    """The storage's limit for host tensors: a file for each thread, and no format or planning."""

    def on_threads(state: State, path: str, mode: str, move: Callable[[Any, Any], object]) -> int:
        parts = _parts(state, _HASHED_PART if checksums else _PART)

        def run(thread: int) -> None:
            with open(f"{path}/{rank}-{thread}", mode, buffering=0) as file:
                for part in parts[thread::threads]:
                    move(file, part)
                    if checksums:
                        xxhash.xxh3_64().update(part.data)  # `update` releases the GIL
                os.fsync(file.fileno())

        os.makedirs(path, exist_ok=True)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(threads)))
        return 0

    return Contender(
        "floor" if checksums else "bare I/O",
        False,
        False,
        lambda state, path: on_threads(state, path, "wb", io.FileIO.write),
        lambda state, path: on_threads(state, path, "rb", io.FileIO.readinto),
    )


def bare_transfers(rank: int) -> Contender:
    """The same for a URL: many small objects at once."""

    def on_threads(state: State, path: str, move: Callable[[Any, str, Any], object]) -> int:
        fs, root = fsspec.url_to_fs(path)
        parts = _parts(state, 2 * _PART)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda n: move(fs, f"{root}/{rank}-{n}", parts[n]), range(len(parts))))
        return 0

    def get(fs: Any, name: str, part: Any) -> None:
        part.data[:] = fs.cat_file(name)

    def put(fs: Any, name: str, part: Any) -> None:
        fs.pipe_file(name, part.tobytes())

    save, load = (functools.partial(on_threads, move=move) for move in (put, get))
    return Contender("bare I/O", False, False, save, load)


def _parts(state: State, size: int) -> list[Any]:
    data = [tensor.reshape(-1).view(torch.uint8).numpy() for tensor in local_tensors(state)]
    return [array[at : at + size] for array in data for at in range(0, len(array), size)]


def all_contenders(cores: int, *, replicated: bool) -> list[Contender]:
    thread_counts = sorted({cores, 2 * cores} - {1})
    return [
        stock("stock"),
        *(stock(f"stock, {threads} threads", threads) for threads in thread_counts),
        stock("stock, lowest rank", lowest=True),
        ours("dcp_ext"),
        *([ours("dcp_ext, locality off", locality="off")] if replicated else []),
        stock(f"stock, zstd, {thread_counts[0]} threads", thread_counts[0], zstd=True),
        ours("dcp_ext, zstd", zstd=True),
    ]


class _CountingReader(dcp.FileSystemReader):
    foreign_bytes = 0

    def read_data(self, plan: dcp.LoadPlan, planner: Any) -> Future[None]:
        locations = (self.storage_data[item.storage_index] for item in plan.items)
        own = f"__{self.rank}_"
        self.foreign_bytes = sum(
            at.length for at in locations if not at.relative_path.startswith(own)
        )
        return super().read_data(plan, planner)


class _CountingFsspecReader(_CountingReader, FsspecReader):
    pass
