"""Planning and metadata for many ranks, simulated in one process.

Rank 0 runs the real saves and loads, on the clock: it is the coordinator, for which all others
wait. In its collectives the other ranks' messages are made off the clock, and every message is
pickled as it would be. Tensor I/O and the network are not counted. The last columns are what the
job's Store serves for a commit on node-local disks.
"""

import argparse
import functools
import gc
import pickle
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.futures import Future
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

from benchmarks.measure import with_spread
from benchmarks.simulated_ranks import ImitatedRanks, Model, RunningRanks
from benchmarks.store_traffic import commit_traffic
from dcp_ext import (
    Checkpointer,
    CheckpointReader,
    CheckpointWriter,
    LocalityLoadPlanner,
    LocalitySavePlanner,
)
from dcp_ext.distributed.collective import Collectives
from dcp_ext.load.planned_load import PlannedLoad
from dcp_ext.save.rank_save import Save

Others = RunningRanks | ImitatedRanks

STOCK = dcp.FileSystemWriter, dcp.DefaultSavePlanner, dcp.FileSystemReader, dcp.DefaultLoadPlanner
OURS = CheckpointWriter, LocalitySavePlanner, CheckpointReader, LocalityLoadPlanner
_ROWS = ("stock", "dcp_ext", "Checkpointer")


class Coordinator:
    """Stands in for the collectives, and keeps the time."""

    def __init__(self, others: Others, classes: Any) -> None:
        self.seconds = 0.0
        self.scattered: list[bytes] = []
        self._others, self._classes = others, classes
        self._is_stopped = False

    def time(self, call: Callable[[], object]) -> float:
        writer, _, reader, _ = self._classes
        nothing: Future[None] = Future()
        nothing.set_result(None)
        with (
            mock.patch.multiple(
                dist,
                gather_object=self._gather,
                scatter_object_list=self._scatter,
                broadcast_object_list=lambda object_list, **_: pickle.dumps(object_list),
                all_gather_object=lambda *_, **__: None,
            ),
            mock.patch.multiple(
                Collectives,
                gather=self._gather_pickles,
                scatter=self._scatter_pickles,
                broadcast=lambda _, message: message,
                add=lambda _, numbers: numbers,
            ),
            mock.patch.object(Save, "write", self._stopped()(Save.write)),
            mock.patch.object(PlannedLoad, "read"),
            # On the class, since a hook on the instance is an override, which takes a slower path.
            mock.patch.object(writer, "write_data", self._stopped()(writer.write_data)),
            mock.patch.object(reader, "read_data", return_value=nothing),
            mock.patch("dcp_ext.distributed.private_group.has_store", return_value=False),
            mock.patch("dcp_ext.state.rng.restore"),
        ):
            gc.collect()
            gc.freeze()
            self.seconds = -time.perf_counter()
            call()
            self.seconds += time.perf_counter()
        gc.unfreeze()
        return self.seconds

    def _gather_pickles(self, own: bytes) -> list[bytes]:
        with self._stopped():
            received = list(map(pickle.loads, self.scattered[1:]))
            return [own, *map(pickle.dumps, self._others.answer(pickle.loads(own), received))]

    def _scatter_pickles(self, messages: list[bytes]) -> bytes:
        self.scattered = messages
        return messages[0]

    def _gather(self, obj: Any, object_gather_list: list[Any], **_: object) -> None:
        object_gather_list[:] = map(pickle.loads, self._gather_pickles(pickle.dumps(obj)))

    def _scatter(
        self, scatter_object_output_list: list[Any], scatter_object_input_list: Any, **_: object
    ) -> None:
        messages = list(map(pickle.dumps, scatter_object_input_list))
        scatter_object_output_list[0] = pickle.loads(self._scatter_pickles(messages))

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        if self._is_stopped:
            yield
            return
        self.seconds += time.perf_counter()
        self._is_stopped = True
        gc.disable()
        yield
        gc.freeze()  # The coordinator's collector would not see the other ranks' objects.
        gc.enable()
        self._is_stopped = False
        self.seconds -= time.perf_counter()


@contextmanager
def job_of(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Simulation:
    def __init__(self, row: str, model: Model, root: Path, *, is_exact: bool = False) -> None:
        self._model, self._root, self._is_run = model, root, row == "Checkpointer"
        self._classes: Any = STOCK if row == "stock" else OURS
        self._is_exact = row == "stock" or (is_exact and not self._is_run)
        self.coordinator: Coordinator | None = None

    def saves(self) -> list[float]:
        """The first, and a later one."""
        ranks, (writer, planner, *_) = self._model.saving_ranks, self._classes
        with job_of(ranks):
            state, others = self._model.state(0, ranks), self._others(ranks)
            # DCP caches plans by the planner's class name, so each simulation needs its own.
            planner, run, seconds = type(self._root.name, (planner,), {}), self._run(), []
            for step in (0, 1):
                others.path = path = self._root / f"checkpoint-{step}"
                parts = {
                    "storage_writer": writer(path),
                    "planner": planner(enable_plan_caching=True),
                }
                save = functools.partial(dcp.save, state, **parts)
                seconds.append(
                    self._time(others, functools.partial(run.save, step, state) if run else save)
                )
        return seconds

    def load(self, ranks: int) -> float:
        with job_of(ranks):
            return self._load(self._model.state(0, ranks), self._others(ranks), self._root)

    def replicated_load(self) -> float:
        """Of what one process has saved."""
        state, root = (
            {f"{n}": torch.zeros(1024) for n in range(self._model.tensors)},
            self._root / "ddp",
        )
        Checkpointer(root).save(1, state)
        with job_of(ranks := self._model.saving_ranks):
            return self._load(state, ImitatedRanks(None, ranks), root, rng=False)

    def _load(self, state: dict[str, Any], others: Others, root: Path, **options: Any) -> float:
        others.path, (*_, reader, planner) = root / "checkpoint-1", self._classes
        if run := self._run(root):
            return self._time(others, lambda: run.restore(state, **options))
        load = functools.partial(dcp.load, storage_reader=reader(others.path), planner=planner())
        return self._time(others, lambda: load(state))

    def _time(self, others: Others, call: Callable[[], object]) -> float:
        self.coordinator = Coordinator(others, self._classes)
        return self.coordinator.time(call)

    def _run(self, root: Path | None = None) -> Checkpointer | None:
        if not self._is_run:
            return None
        return Checkpointer(root or self._root, coordination_group=dist.group.WORLD)

    def _others(self, ranks: int) -> Others:
        if self._is_exact:
            return RunningRanks(self._classes, self._model, ranks, self._root.name)
        return ImitatedRanks(self._model, ranks)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--only", choices=_ROWS, nargs="+", default=_ROWS[1:])
    parser.add_argument(
        "--exact", action="store_true", help="run dcp_ext's other ranks, as stock's"
    )
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--dir", default="/dev/shm")
    arguments = parser.parse_args()
    if min(arguments.ranks) < 3:
        parser.error("--ranks must be at least 3")
    headings = ("first save s", "later save s", "load s", "on 4/5 of the ranks s", "DDP load s")
    sizes = ".metadata MB", "peak GB", "Store MB", "requests"
    print(f"{'ranks':18}", *(f"{each:>21}" for each in headings), *sizes)
    for ranks in arguments.ranks:
        for row in arguments.only:
            rounds = []
            for _ in range(arguments.repeats):
                with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
                    model = Model(arguments.tensors, ranks)
                    job = Simulation(row, model, Path(root), is_exact=arguments.exact)
                    rounds.append([*job.saves(), job.load(ranks), job.load(ranks * 4 // 5)])
                    rounds[-1] += [] if row == "stock" else [job.replicated_load()]
                    size = Path(root, "checkpoint-1", ".metadata").stat().st_size / 1e6
            columns = [with_spread(each) for each in zip(*rounds, strict=True)] + [""]
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            cells = (f"{each:>21}" for each in columns[: len(headings)])
            print(f"{ranks:5} {row:12}", *cells, f"{size:12.1f} {peak:7.1f}", end="", flush=True)
            if row == arguments.only[-1] != "stock":  # Both of our rows commit alike.
                served, requests = commit_traffic(ranks, int(size * 1e6))
                print(f" {served / 1e6:8.1f} {requests:8}", end="")
            print(flush=True)


if __name__ == "__main__":
    main()
