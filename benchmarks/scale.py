"""Planning and metadata for many ranks, simulated in one process.

Rank 0 runs the real `dcp.save` and `dcp.load`, on the clock: it is the coordinator, for which all
others wait. In its collectives the other ranks run the same classes, off the clock, and every
message is pickled as it would be. Tensor I/O and the network are not counted.
"""

import argparse
import gc
import pickle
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
from torch.distributed.checkpoint.utils import _DistWrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.futures import Future
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

from benchmarks.measure import with_spread
from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner

Messages = Callable[[list[bytes]], list[bytes]]  # the other ranks' next, given what they were sent

CLASSES: dict[str, Any] = {
    "stock": (
        dcp.FileSystemWriter,
        dcp.DefaultSavePlanner,
        dcp.FileSystemReader,
        dcp.DefaultLoadPlanner,
    ),
    "dcp_ext": (CheckpointWriter, LocalitySavePlanner, CheckpointReader, LocalityLoadPlanner),
}
_SHARD_SHAPES = [(4, 4), (1, 4), (1, 4), (4, 4), (14, 4), (14, 4), (4, 14), (1,), (1,)]  # a layer's


class Clock:
    def __init__(self) -> None:
        self.seconds = -time.perf_counter()
        self._is_stopped = False

    @contextmanager
    def stopped(self) -> Iterator[None]:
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


class Simulation:
    def __init__(self, name: str, ranks: int, tensors: int, root: Path) -> None:
        self._writer, planner, self._reader, self._load_planner = CLASSES[name]
        self._root, self._ranks = root, ranks
        self._shards = {
            f"layers.{number // 9}.weight{number % 9}": torch.zeros(_SHARD_SHAPES[number % 9])
            for number in range(tensors)
        }
        # Plans are cached by class, so each rank has its own.
        self._planners = [type(f"{root.name}.{n}", (planner,), {}) for n in range(ranks)]
        self._results: list[bytes] = []

    def state(self, rank: int) -> dict[str, Any]:
        mesh = DeviceMesh("cpu", torch.arange(self._ranks), _rank=rank, _init_backend=False)
        mesh._coordinate_on_dim = (rank,)
        specs: dict[torch.Size, Any] = {}
        for shard in self._shards.values():
            if shard.shape not in specs:
                specs[shard.shape] = DTensor.from_local(shard, mesh, [Shard(0)])._spec
        shards = self._shards.items()
        return {
            "model": {key: DTensor(t, specs[t.shape], requires_grad=False) for key, t in shards}
        }

    def save(self, *, is_first: bool) -> float:
        path = self._root / ("first" if is_first else "later")
        # In a later save the other ranks all send what rank 1 does, and what they sent before.
        running = range(1, self._ranks if is_first else 2)
        pairs = [(self._writer(path), self._planners[n](enable_plan_caching=True)) for n in running]

        def plans(_: list[bytes]) -> list[bytes]:
            sent = []
            for rank, (writer, planner) in enumerate(pairs, 1):
                planner.set_up_planner(self.state(rank), writer.storage_meta(), False)
                writer.set_up_storage_writer(False, rank=rank, use_collectives=True)
                sent.append(pickle.dumps(writer.prepare_local_plan(planner.create_local_plan())))
            return sent if is_first else sent * (self._ranks - 1)

        def results(received: list[bytes]) -> list[bytes]:
            sent = []
            for (writer, planner), message in zip(pairs, received, strict=False):
                plan = planner.finish_plan(pickle.loads(message))
                sent.append(pickle.dumps(writer.write_data(plan, planner).value()))
            self._results[: len(sent)] = sent
            for file in (self._root / "first").glob("*.distcp"):  # A commit looks for them.
                if not (path / file.name).exists():
                    (path / file.name).hardlink_to(file)
            return self._results

        state, writer = self.state(0), self._writer(path)
        planner, write_data = self._planners[0](enable_plan_caching=True), self._writer.write_data
        # On the class, since a hook on the instance is an override, which takes a slower path.
        with (
            coordinating([plans, results]) as clock,
            mock.patch.object(self._writer, "write_data", clock.stopped()(write_data)),
        ):
            dcp.save(state, storage_writer=writer, planner=planner)
        return clock.seconds

    def load(self) -> float:
        state, reader, planner = (
            self.state(0),
            self._reader(self._root / "first"),
            self._load_planner(),
        )

        def plans(_: list[bytes]) -> list[bytes]:
            sent = []
            for rank in range(1, self._ranks):
                # They share rank 0's metadata, which each would have read at the same time.
                its_reader, its_planner = object.__new__(self._reader), self._load_planner()
                vars(its_reader).update(vars(reader))
                its_planner.set_up_planner(self.state(rank), planner.metadata, False)
                its_reader.set_up_storage_reader(planner.metadata, False, rank=rank)
                plan = its_reader.prepare_local_plan(its_planner.create_local_plan())
                sent.append(pickle.dumps(plan))
            return sent

        nothing: Future[None] = Future()
        nothing.set_result(None)
        with (
            mock.patch.object(self._reader, "read_data", return_value=nothing),
            coordinating([plans]) as clock,
        ):
            dcp.load(state, storage_reader=reader, planner=planner)
        return clock.seconds


@contextmanager
def coordinating(gathers: list[Messages]) -> Iterator[Clock]:
    scattered: list[bytes] = []

    def gather(_: object, own: object) -> list[object]:
        with clock.stopped():
            others = gathers.pop(0)(scattered[1:])
        return list(map(pickle.loads, [pickle.dumps(own), *others]))

    def scatter(_: object, messages: list[object]) -> object:
        scattered[:] = map(pickle.dumps, messages)
        return pickle.loads(scattered[0])

    with mock.patch.multiple(
        _DistWrapper,
        gather_object=gather,
        scatter_object=scatter,
        broadcast_object=lambda _, message: pickle.loads(pickle.dumps(message)),
        all_gather_object=lambda _, own: [own],
    ):
        gc.collect()
        gc.freeze()
        clock = Clock()
        yield clock
        clock.seconds += time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--only", choices=CLASSES)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--dir", default="/dev/shm")
    arguments = parser.parse_args()
    if min(arguments.ranks) < 2:
        parser.error("--ranks must be at least 2")
    headings = ("first save s", "cached save s", "load s", ".metadata MB")
    print(f"{'ranks':14}", *(f"{each:>21}" for each in headings))
    for ranks in arguments.ranks:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        for name in [arguments.only] if arguments.only else CLASSES:
            rounds = []
            for _ in range(arguments.repeats):
                with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
                    job = Simulation(name, ranks, arguments.tensors, Path(root))
                    rounds.append((job.save(is_first=True), job.save(is_first=False), job.load()))
                    size = Path(root, "first", ".metadata").stat().st_size / 1e6
            columns = (f"{with_spread(each):>21}" for each in zip(*rounds, strict=True))
            print(f"{ranks:5} {name:8}", *columns, f"{size:21.1f}", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
