"""What saving costs a training loop: the stall, the training time lost, and the time to commit.

By default the loop is Python-bound. With `--train` it trains a Llama, of 13 GB with its optimizer
on a GPU, and saves and restores in the foreground are timed too.
"""

import argparse
import functools
import gc
import importlib.util
import itertools
import os
import shutil
import tempfile
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks import states
from benchmarks.loops import LlamaLoop, Loop, PythonLoop
from benchmarks.measure import (
    after_warm_up,
    chosen,
    device_parser,
    measure,
    use_device,
    with_spread,
)
from benchmarks.results import RunningTable, machine
from dcp_ext import (
    Checkpointer,
    CheckpointReader,
    CheckpointWriter,
    LocalityLoadPlanner,
    LocalitySavePlanner,
)

# The starts of the rows' names. `--only` can choose any row.
_ROWS_OF_TRAIN = ("stock, 8 threads", "stock, DefaultStager", "torch-checkpointing", "Checkpointer")
_ROWS_OF_PYTHON_LOOP = ("stock", "torch-checkpointing", "dcp_ext")
_BACKGROUND_COLUMNS = {
    "first stall s": 13,
    "stall s": 22,
    "training lost s": 22,
    "committed after s": 22,
}
_FOREGROUND_COLUMNS = {"save GB/s": 19, "restore GB/s": 19}


class Saver(ABC):
    """One way to save a loop's state, in a folder of its own."""

    @abstractmethod
    def start(self) -> Future[Any]:
        """Begins a background save."""

    @abstractmethod
    def save(self) -> None: ...

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class DcpSaver(Saver):
    """DCP's own functions, with stock's classes or with ours."""

    def __init__(
        self, loop: Loop, path: str, writer: Callable[[str], Any], **async_options: Any
    ) -> None:
        self._loop, self._path, self._async_options = loop, path, async_options
        self._writer = writer(path)
        self._is_stock = not isinstance(self._writer, CheckpointWriter)

    def _storage(self) -> dict[str, Any]:
        planner = dcp.DefaultSavePlanner() if self._is_stock else LocalitySavePlanner()
        return {"storage_writer": self._writer, "planner": planner}

    def start(self) -> Future[Any]:
        begun: Any = dcp.async_save(self._loop.for_dcp(), **self._storage(), **self._async_options)
        future: Future[Any] = getattr(begun, "upload_completion", begun)
        return future

    def save(self) -> None:
        dcp.save(self._loop.for_dcp(), **self._storage())

    def load(self) -> None:
        reader = (dcp.FileSystemReader if self._is_stock else CheckpointReader)(self._path)
        planner = dcp.DefaultLoadPlanner() if self._is_stock else LocalityLoadPlanner()
        dcp.load(self._loop.for_dcp(), storage_reader=reader, planner=planner)

    def close(self) -> None:
        if stager := self._async_options.get("async_stager"):
            stager.close()


class CheckpointerSaver(Saver):
    """It keeps one step, so each save after the first includes removing the last."""

    def __init__(self, loop: Loop, path: str, **options: Any) -> None:
        self._state, self._steps = loop.for_checkpointer(), itertools.count()
        self._checkpointer = Checkpointer(path, keep_last=1, **options)
        self._waiter = ThreadPoolExecutor(1)

    def start(self) -> Future[Any]:
        self._checkpointer.save(next(self._steps), self._state, background=True)
        return self._waiter.submit(self._checkpointer.wait)

    def save(self) -> None:
        self._checkpointer.save(next(self._steps), self._state)

    def load(self) -> None:
        self._checkpointer.restore(self._state)

    def close(self) -> None:
        self._waiter.shutdown()
        self._checkpointer.close()


class PeerSaver(Saver):
    """torch-checkpointing's manager. Like the others, it returns with a complete snapshot."""

    def __init__(self, loop: Loop, path: str) -> None:
        from torch_checkpointing import CheckpointManager

        config = CheckpointManager.Config.with_async_save()
        config.save.staging_config.use_async_staging = False
        config.save.writer_config.barrier_config = None  # There is one rank.
        self._manager, self._root, self._path = config.build(), path, ""
        shards = states.local_tensors(loop.tensors())
        self._state = {"state": {str(number): each for number, each in enumerate(shards)}}

    def start(self) -> Future[Any]:
        earlier, self._path = self._path, f"{self._root}/{time.monotonic_ns()}"
        future: Future[Any] = self._manager.save(self._path, self._state)
        future.add_done_callback(lambda _: shutil.rmtree(earlier, ignore_errors=True))
        return future

    def save(self) -> None:
        self.start().result()

    def load(self) -> None:
        self._manager.load(self._path, into=self._state)

    def close(self) -> None:
        self._manager.close()


MakeSaver = Callable[[Loop, str], Saver]


def all_savers(device: torch.device, thread_count: int | None) -> dict[str, MakeSaver]:
    def with_stager(loop: Loop, path: str) -> Saver:
        on_device = device.type != "cpu"
        stager = DefaultStager(StagingOptions(on_device, False, False, on_device))
        return DcpSaver(loop, path, dcp.FileSystemWriter, async_stager=stager)

    def stock(**options: Any) -> MakeSaver:
        writer = functools.partial(dcp.FileSystemWriter, **options)
        return functools.partial(DcpSaver, writer=writer)

    def ours(options: dict[str, Any], **async_options: Any) -> MakeSaver:
        writer = functools.partial(CheckpointWriter, cache_staged_state_dict=True, **options)
        return functools.partial(DcpSaver, writer=writer, **async_options)

    plain: dict[str, Any] = {"thread_count": thread_count}
    zstd: dict[str, Any] = plain | {"compression": "zstd"}
    has_peer = importlib.util.find_spec("torch_checkpointing")
    peers: dict[str, MakeSaver] = {"torch-checkpointing": PeerSaver} if has_peer else {}
    return peers | {
        "stock": stock(),
        "stock, DefaultStager": with_stager,
        "dcp_ext": ours(plain),
        "dcp_ext, zstd": ours(zstd),
        "dcp_ext, zstd, process": ours(zstd, async_checkpointer_type=AsyncCheckpointerType.PROCESS),
        "stock, 8 threads": stock(thread_count=8),
        "Checkpointer": functools.partial(CheckpointerSaver, **plain),
        "Checkpointer, zstd": functools.partial(CheckpointerSaver, **zstd),
        "Checkpointer, overlapped": functools.partial(
            CheckpointerSaver, **plain, snapshot="overlapped"
        ),
        "Checkpointer, zstd, process": functools.partial(
            CheckpointerSaver, **zstd, background_type="process"
        ),
    }


@dataclass
class Row:
    """A saver's seconds in each round. Those of a background save all begin at the call."""

    name: str
    saver: Saver
    stalls: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    commits: list[float] = field(default_factory=list)
    saves: list[float] = field(default_factory=list)
    loads: list[float] = field(default_factory=list)

    def cells(self, size: int) -> list[str]:
        cells = [f"{self.stalls[0]:.3f}"] if self.stalls else []
        for seconds in filter(None, (self.stalls, self.losses, self.commits)):
            cells.append(with_spread(after_warm_up(seconds), 3))
        for seconds in filter(None, (self.saves, self.loads)):
            cells.append(with_spread([size / each / 1e9 for each in after_warm_up(seconds)]))
        return cells


class Bench:
    """Times saves of one loop, and checks what they stored."""

    def __init__(self, loop: Loop, repeats: int) -> None:
        self._loop, self._repeats = loop, repeats
        # Made once, so that it takes none of the device's memory that training has cached.
        self._expected = states.copies_of(loop.tensors())
        loop.seconds_per_step()  # warms up
        self.pace = loop.seconds_per_step()

    def in_background(self, rows: list[Row]) -> None:
        for number in range(self._repeats + 1):
            for row in rows:
                self._remember()
                self._train_beside_a_save(row)
                if number == self._repeats:
                    self._checked_load(row)

    def in_foreground(self, rows: list[Row]) -> None:
        self._remember()
        for _ in range(self._repeats + 1):
            for row in rows:
                row.saves.append(measure(row.saver.save)[0].seconds)
                row.loads.append(self._checked_load(row))

    def _train_beside_a_save(self, row: Row) -> None:
        gc.collect()
        committed_at: Future[float] = Future()
        # Not `measure`: its wait for the whole device would add a copy that training runs beside.
        started = time.perf_counter()
        saving = row.saver.start()
        row.stalls.append(time.perf_counter() - started)
        saving.add_done_callback(lambda _: committed_at.set_result(time.perf_counter()))
        steps = 0
        while not (steps and saving.done()):
            self._loop.step()
            steps += 1
        seconds = time.perf_counter() - started
        saving.result()
        earlier, self.pace = self.pace, self._loop.seconds_per_step()
        row.losses.append(seconds - steps * (earlier + self.pace) / 2)
        row.commits.append(committed_at.result() - started)

    def _remember(self) -> None:
        tensors = states.local_tensors(self._loop.tensors())
        for copy, tensor in zip(self._expected, tensors, strict=True):
            copy.copy_(tensor)
        if self._expected[0].device.type != "cpu":
            torch.accelerator.synchronize()

    def _checked_load(self, row: Row) -> float:
        states.spoil(self._loop.tensors())
        cost, _ = measure(row.saver.load)
        if not states.has_bits(self._loop.tensors(), self._expected):
            raise SystemExit(f"{row.name} loaded wrong values")
        return cost.seconds


def bare_copy_seconds(state: states.State, device: torch.device, repeats: int) -> list[float]:
    """The least that a stall can take, if it lasts until the state is on the host."""
    pinned = device.type != "cpu"
    pairs = [
        (torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=pinned), tensor)
        for tensor in states.local_tensors(state)
    ]

    def copy() -> None:
        for buffer, tensor in pairs:
            buffer.copy_(tensor, non_blocking=True)

    return [measure(copy)[0].seconds for _ in range(repeats + 1)]


def join_as_only_rank(device: torch.device) -> None:
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # for DCP's background process
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def parse_arguments() -> argparse.Namespace:
    parser = device_parser("background", __doc__)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--synthetic", type=float, default=1, metavar="GIB", help="for the Python-bound loop")
    either("--train", action="store_true", help="train a Llama under FSDP2")
    add = parser.add_argument
    add("--layers", type=int, help="of the Llama; by default 16 on a GPU and 2 on the CPU")
    add("--only", nargs="+", metavar="NAME", help="only the rows with these names")
    add("--saves", nargs="+", choices=["background", "foreground"], help="which kinds to time")
    add("--thread-count", type=int, help="for dcp_ext's rows")
    arguments = parser.parse_args()
    if not arguments.saves:
        arguments.saves = ["background", "foreground"] if arguments.train else ["background"]
    return arguments


def compare(loop: Loop, savers: dict[str, MakeSaver], arguments: argparse.Namespace) -> None:
    bench, size = Bench(loop, arguments.repeats), states.logical_size(loop.tensors())
    print(f"{size / 1e9:.2f} GB; a step takes {bench.pace:.3g} s; {machine(arguments.device)}")
    in_background, in_foreground = "background" in arguments.saves, "foreground" in arguments.saves
    columns = (_BACKGROUND_COLUMNS if in_background else {}) | (
        _FOREGROUND_COLUMNS if in_foreground else {}
    )
    table = RunningTable(list(savers), columns)

    def run_in_turns(names: list[str]) -> None:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
            rows = [Row(name, savers[name](loop, f"{root}/{n}")) for n, name in enumerate(names)]
            try:
                if in_background:
                    bench.in_background(rows)
                if in_foreground:  # There, a process makes no difference.
                    bench.in_foreground([row for row in rows if not row.name.endswith("process")])
            finally:
                for row in rows:
                    row.saver.close()
        for row in rows:
            table.add(row.name, *row.cells(size))

    # Taking turns spreads the machine's noise evenly, but each saver keeps a copy of the state.
    for names in [[name] for name in savers] if arguments.train else [list(savers)]:
        run_in_turns(names)


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    device = use_device(arguments.device)
    savers = all_savers(device, arguments.thread_count)
    starts = _ROWS_OF_TRAIN if arguments.train else _ROWS_OF_PYTHON_LOOP
    usual = [name for name in savers if name.startswith(starts)]
    savers = {name: savers[name] for name in chosen(list(savers), arguments.only or usual)}
    join_as_only_rank(device)
    loop: Loop
    if arguments.train:
        loop = LlamaLoop(arguments.layers, device)
    else:
        loop = PythonLoop(arguments.synthetic, device)
        bare = bare_copy_seconds(loop.tensors(), device, arguments.repeats)
        print(f"A bare copy takes {with_spread(after_warm_up(bare), 3)} s")
    compare(loop, savers, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
