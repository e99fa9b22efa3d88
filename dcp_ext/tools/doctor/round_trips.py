"""Small saves of each kind, loaded back and compared bit for bit, and a timed larger one."""

import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from dcp_ext.errors import CheckpointError, CheckpointWarning
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.full_state.loading import load_full
from dcp_ext.full_state.saving import save_full
from dcp_ext.load.reader import CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.run.checkpointer import Checkpointer
from dcp_ext.save.writer import CheckpointWriter
from dcp_ext.tools.checkpoint import open_directories

_State = dict[str, Any]


class Cost(NamedTuple):
    """What a save took on one rank."""

    seconds: float
    cpu_seconds: float


class Timing(NamedTuple):
    """What one rank has measured."""

    saving: Cost
    saving_directly: Cost | None  # None for a URL, or where direct I/O is refused
    loading: float


@dataclass(frozen=True)
class RoundTrips:
    """Saves and loads in each of the package's ways. All ranks call each method together."""

    root: str
    storage_options: Mapping[str, Any]
    device: torch.device

    def plain(self) -> None:
        self._through_dcp("plain")

    def compressed(self) -> None:
        self._through_dcp("compressed", compression="zstd")

    def resharded(self) -> None:
        self._through_dcp("resharded", loaded_dim=1)

    def background(self) -> None:
        state, target = self._state(1), self._state(2)
        with Checkpointer(f"{self.root}/run", storage_options=self.storage_options) as checkpoints:
            checkpoints.save(1, state, background=True)
            state["replicated"].zero_()  # as the next step would
            checkpoints.restore(target)
        _compare(target, self._state(1))

    def full_state(self) -> None:
        path, target = f"{self.root}/full.pt", self._state(2)
        save_full(path, self._state(1), storage_options=self.storage_options)
        load_full(path, target, storage_options=self.storage_options)
        _compare(target, self._state(1))

    def timed(self, size: int) -> Timing:
        """Times a save and a load of `size` bytes on each rank."""
        noise = torch.empty(size // 8, dtype=torch.int64, device=self.device).random_()
        key, path = f"rank {dist.get_rank()}", f"{self.root}/timed-{size}"
        target = {key: torch.zeros_like(noise)}
        saving, writer = self._timed_save({key: noise}, path)
        [directory], direct = open_directories([path], self.storage_options), None
        if isinstance(directory, LocalDirectory) and writer.report:
            for name in writer.report.files:
                with open(directory.path / name, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        self._load(target, path)
        loading = time.perf_counter() - started
        _compare(target, {key: noise})
        if directory.is_local:
            with warnings.catch_warnings(record=True) as refusals:
                warnings.simplefilter("always", CheckpointWarning)
                direct, _ = self._timed_save({key: noise}, f"{path}-direct", direct_io=True)
            direct = None if any("direct I/O" in str(each.message) for each in refusals) else direct
        return Timing(saving, direct, loading)

    def _timed_save(
        self, state: _State, path: str, **options: Any
    ) -> tuple[Cost, CheckpointWriter]:
        dist.barrier()
        started, busy = time.perf_counter(), time.process_time()
        writer = self._save(state, path, **options)
        return Cost(time.perf_counter() - started, time.process_time() - busy), writer

    def _through_dcp(self, name: str, loaded_dim: int = 0, **options: Any) -> None:
        path, target = f"{self.root}/{name}", self._state(2, loaded_dim)
        self._save(self._state(1), path, **options)
        self._load(target, path)
        _compare(target, self._state(1, loaded_dim))

    def _save(self, state: _State, path: str, **options: Any) -> CheckpointWriter:
        writer = CheckpointWriter(path, storage_options=self.storage_options, **options)
        dcp.save(state, storage_writer=writer, planner=LocalitySavePlanner())
        return writer

    def _load(self, state: _State, path: str) -> None:
        reader = CheckpointReader(path, storage_options=self.storage_options)
        dcp.load(state, storage_reader=reader, planner=LocalityLoadPlanner())

    def _state(self, seed: int, dim: int = 0) -> _State:
        generator = torch.Generator().manual_seed(seed)
        whole, replicated = (
            torch.randn(rows, 512, generator=generator).to(self.device)
            for rows in (64 * dist.get_world_size() + 1, 1100)
        )
        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)
        sharded = distribute_tensor(whole.bfloat16(), mesh, [Shard(dim)], src_data_rank=None)
        return {"sharded": sharded, "replicated": replicated, "seed": seed}


def _compare(loaded: _State, expected: _State) -> None:
    def bits(value: Any) -> torch.Tensor:
        local = value.to_local() if isinstance(value, DTensor) else torch.as_tensor(value)
        return local.flatten().contiguous().view(torch.uint8)

    for key, value in expected.items():
        if not torch.equal(bits(loaded[key]), bits(value)):
            raise CheckpointError(f"{key!r} came back with other values than were saved.")
