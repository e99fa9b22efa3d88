"""The ranks of one collective call, which all succeed or all fail."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dcp_ext.errors import CheckpointError, portable
from dcp_ext.format.buffers import MiB
from dcp_ext.planning.job import job_size
from dcp_ext.torch_compat import has_cpu_backend
from dcp_ext.training.unwrap import main_failure

T = TypeVar("T")

PARCEL_SIZE = 8 * MiB


class Team:
    """Tensors travel through buffers that are allocated once, so a transfer cannot fail halfway
    and leave the other side waiting."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        is_alone = job_size() == 1
        self.rank = 0 if is_alone else dist.get_rank(group)
        self.size = 1 if is_alone else dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This rank is not in process_group.")
        device: torch.device | None = torch.device("cpu")
        if not (is_alone or has_cpu_backend(group or dist.group.WORLD)):  # type: ignore[arg-type]
            device = torch.accelerator.current_accelerator()
        with self.together():
            self.parcel = torch.empty(PARCEL_SIZE, dtype=torch.uint8, device=device)
            self._signal = torch.empty(1, dtype=torch.int64, device=device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails on any rank, all ranks raise its error."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if self.size > 1:
            reports: list[Any] = [None] * self.size
            dist.all_gather_object(reports, failure and portable(failure), self._group)
            if errors := [error for error in reports if error is not None]:
                main = main_failure(errors)
                rank = next(rank for rank, error in enumerate(reports) if error is main)
                if rank != self.rank:
                    raise main from CheckpointError(f"This error is rank {rank}'s.")
        if failure is not None:
            raise failure

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result on rank 0, and nothing on the others."""
        if self.size == 1:
            return [work()]
        with self.together():
            packed = pickle.dumps(work())
        parts: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(packed, parts or None, group=self._group, group_dst=0)
        with self.together():
            return list(map(pickle.loads, parts))

    def share(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result."""
        if self.size == 1:
            return work()
        with self.together():
            packed = [pickle.dumps(work()) if self.rank == 0 else b""]
        dist.broadcast_object_list(packed, group=self._group, group_src=0)
        with self.together():
            result: T = pickle.loads(packed[0])
        return result

    def send(self, data: torch.Tensor, rank: int) -> None:
        dist.send(data, group=self._group, group_dst=rank)

    def receive(self, data: torch.Tensor, rank: int) -> None:
        dist.recv(data, group=self._group, group_src=rank)

    def broadcast(self, data: torch.Tensor) -> None:
        if self.size > 1:
            dist.broadcast(data, group=self._group, group_src=0)

    def tell(self, number: int, rank: int) -> None:
        self.send(self._signal.fill_(number), rank)

    def hear(self, rank: int) -> int:
        self.receive(self._signal, rank)
        return int(self._signal)

    def announce(self, number: int) -> int:
        """Rank 0's number, on every rank."""
        self.broadcast(self._signal.fill_(number))
        return int(self._signal)


class FirstFailure:
    """Lets a rank that has failed keep to the schedule, and raise when nobody waits for it."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def raise_if_any(self) -> None:
        if self.error:
            raise self.error


def parcels(size: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each parcel of a tensor of `size` bytes."""
    return ((start, min(PARCEL_SIZE, size - start)) for start in range(0, size, PARCEL_SIZE))
