"""Messages between two ranks: blocks in a load's exchange, and tensors to and from rank 0."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.store import STALL_FACTOR, StoreChannel, wait_until
from dcp_ext.errors import CheckpointError
from dcp_ext.tensors.buffers import Bytes, MiB, empty_bytes
from dcp_ext.tensors.views import bytes_of, copy_range
from dcp_ext.threads import in_background

T = TypeVar("T")

MOST_UNSENT = 2
_TAG, _UNUSED_TAG = 0xDC9, 0xDCA
# Gloo can crash the process if its own timeout ends while a connection is being made.
_SHORTEST_CONNECT = 5.0

MESSAGE_SIZE = 8 * MiB


class PeerLostError(CheckpointError):
    """The exchange cannot go on."""


def hang_up(group: dist.ProcessGroup) -> None:
    """Fails the ranks that wait for this one. A timeout makes gloo close its connections."""
    for rank in range(group.size()):
        with suppress(RuntimeError):
            if rank != group.rank():
                nothing = torch.empty(1, device="cpu")
                group.recv([nothing], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def connected(
    connect: Callable[[], T], timeout: float, is_hopeless: Callable[[], bool] = lambda: False
) -> T:
    """On a thread, since gloo waits several times its timeout, and forever for a frozen Store."""
    call = in_background(connect, "connect")
    wait_until(lambda: call.done.is_set or is_hopeless(), timeout, call.done)
    if not call.done.is_set:
        raise RuntimeError(f"gloo did not connect within {timeout:g} s")
    return call.result()


class Peers:
    """Ranks are numbered as in the load. Messages between two ranks keep their order."""

    def __init__(
        self, group: dist.ProcessGroup, members: Sequence[int], timeout: float, *, is_private: bool
    ) -> None:
        self._group = group
        self._position = {rank: position for position, rank in enumerate(members)}
        self._is_private = is_private
        self._stall = timedelta(seconds=timeout * STALL_FACTOR)
        on_host = is_private or has_cpu_backend(group)
        self._device = torch.device("cpu") if on_host else torch.accelerator.current_accelerator()
        self._unsent: deque[list[tuple[int, dist.Work]]] = deque()

    @classmethod
    def private(
        cls, channel: StoreChannel, rank: int, members: Sequence[int], timeout: float
    ) -> "Peers":
        """A gloo group of `members` alone, which no other rank or thread knows of."""
        store = dist.PrefixStore(f"gloo {members[0]}", channel.store)
        limit = timedelta(seconds=max(timeout, _SHORTEST_CONNECT))
        arguments = store, members.index(rank), len(members), limit
        group = connected(lambda: dist.ProcessGroupGloo(*arguments), 2 * timeout)
        return cls(group, members, timeout, is_private=True)  # type: ignore[arg-type]

    def send(self, ranks: Sequence[int], header: Bytes, data: Bytes) -> None:
        """Returns before the message has left, so the buffers must not change."""
        if not ranks:
            return
        self.flush(leaving=MOST_UNSENT - 1)
        sizes = torch.tensor([len(header), len(data)], device=self._device)
        parts = [torch.from_numpy(part).to(self._device) for part in (header, data) if len(part)]
        sending = []
        for rank in ranks:
            with self._talking_to(rank):
                position = self._position[rank]
                sending += [(rank, self._group.send([t], position, _TAG)) for t in (sizes, *parts)]
        self._unsent.append(sending)

    def receive(self, rank: int) -> tuple[Bytes, Bytes]:
        sizes = self._receive(rank, 16).view("<i8")
        return self._receive(rank, int(sizes[0])), self._receive(rank, int(sizes[1]))

    def flush(self, leaving: int = 0) -> None:
        while len(self._unsent) > leaving:
            for rank, work in self._unsent.popleft():
                with self._talking_to(rank):
                    work.wait(self._stall)

    def hang_up(self) -> None:
        if self._is_private:
            hang_up(self._group)

    def _receive(self, rank: int, size: int) -> Bytes:
        buffer = empty_bytes(size)
        if size:
            on_host = torch.from_numpy(buffer)
            on_wire = (
                on_host
                if on_host.device == self._device
                else torch.empty_like(on_host, device=self._device)
            )
            with self._talking_to(rank):
                self._group.recv([on_wire], self._position[rank], _TAG).wait(self._stall)
            if on_wire is not on_host:
                on_host.copy_(on_wire)
        return buffer

    @contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(
                f"Lost contact with rank {rank} while passing checkpoint data: {error}"
            ) from None


class TensorChannel(RankGroup):
    """Their buffers are allocated once, so a transfer cannot fail halfway and leave the other side
    waiting."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__(group)
        device: torch.device | None = torch.device("cpu")
        if self.size > 1 and not has_cpu_backend(group or dist.group.WORLD):  # type: ignore[arg-type]
            device = torch.accelerator.current_accelerator()
        with self.together():
            self.message = torch.empty(MESSAGE_SIZE, dtype=torch.uint8, device=device)
            self._signal = torch.empty(1, dtype=torch.int64, device=device)

    def send(self, data: torch.Tensor, rank: int) -> None:
        dist.send(data, group=self.group, group_dst=rank)

    def receive(self, data: torch.Tensor, rank: int) -> None:
        dist.recv(data, group=self.group, group_src=rank)

    def broadcast(self, data: torch.Tensor) -> None:
        if self.size > 1:
            dist.broadcast(data, group=self.group, group_src=0)

    def tell(self, number: int, rank: int) -> None:
        self.send(self._signal.fill_(number), rank)

    def hear(self, rank: int) -> int:
        self.receive(self._signal, rank)
        return int(self._signal)

    def announce(self, number: int) -> int:
        """Rank 0's number, on every rank."""
        self.broadcast(self._signal.fill_(number))
        return int(self._signal)


def message_ranges(size: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each message of a tensor of `size` bytes."""
    return ((start, min(MESSAGE_SIZE, size - start)) for start in range(0, size, MESSAGE_SIZE))


def pack(tensor: torch.Tensor, start: int, message: torch.Tensor) -> None:
    copy_range(tensor, start, message)
    _await_copies(message if tensor.is_cpu else tensor)


def unpack(message: torch.Tensor) -> Bytes:
    return bytes_of(message.cpu())


def _await_copies(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        torch.accelerator.current_stream(tensor.device).synchronize()
