"""Messages between two ranks: blocks in a load's exchange, and tensors to and from rank 0."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import RankGroup, device_for
from dcp_ext.distributed.job import job_size
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.distributed.store import STALL_FACTOR
from dcp_ext.errors import CheckpointError
from dcp_ext.tensors.buffers import Bytes, MiB, empty_bytes
from dcp_ext.tensors.views import bytes_of, copy_range

MOST_UNSENT = 2
MESSAGE_SIZE = 8 * MiB
_TAG = 0xDC9


class PeerLostError(CheckpointError):
    """The exchange cannot go on."""


class Peers:
    """Ranks are numbered as in the load. Messages between two ranks keep their order."""

    def __init__(self, group: dist.ProcessGroup, members: Sequence[int], timeout: float) -> None:
        self._group, self._device = group, device_for(group)
        self._position = {rank: position for position, rank in enumerate(members)}
        self._stall = timedelta(seconds=timeout * STALL_FACTOR)
        self._unsent: deque[list[tuple[int, dist.Work]]] = deque()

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
    """Sends tensors and integers between ranks.

    Its buffers are allocated once, so a transfer cannot fail halfway and leave a rank waiting.
    """

    def allocate(self) -> None:
        """Comes first, in a step whose failure reaches all ranks."""
        device = device_for(self.process_group) if self.size > 1 else "cpu"
        self.message = torch.empty(MESSAGE_SIZE, dtype=torch.uint8, device=device)
        self._signal = torch.empty(1, dtype=torch.int64, device=device)

    def send(self, data: torch.Tensor, rank: int) -> None:
        self._transfer(dist.isend, data, rank)

    def receive(self, data: torch.Tensor, rank: int) -> None:
        self._transfer(dist.irecv, data, rank)

    def broadcast_tensor(self, data: torch.Tensor) -> None:
        if self.size > 1:
            dist.broadcast(data, group=self.process_group, group_src=0)

    def send_int(self, number: int, rank: int) -> None:
        self.send(self._signal.fill_(number), rank)

    def recv_int(self, rank: int) -> int:
        self.receive(self._signal, rank)
        return int(self._signal)

    def broadcast_int(self, number: int) -> int:
        """Rank 0's number, on every rank."""
        self.broadcast_tensor(self._signal.fill_(number))
        return int(self._signal)

    def _transfer(self, way: Callable[..., Any], data: torch.Tensor, rank: int) -> None:
        """Outside a batch, NCCL would make a communicator for each pair of ranks."""
        operation = dist.P2POp(way, data, group=self.process_group, group_peer=rank)
        for work in dist.batch_isend_irecv([operation]):
            work.wait()


@contextmanager
def tensor_channel(group: dist.ProcessGroup | None, call: str) -> Iterator[TensorChannel]:
    """On `group`, or else on all ranks, by a private group if the default one is only for devices.

    The data is on the host at one end, and NCCL's watchdog ends a job that waits for slow storage.
    """
    if group is not None or job_size() == 1 or has_cpu_backend(dist.group.WORLD):  # type: ignore[arg-type]
        yield TensorChannel(group)
        return
    private = PrivateRankGroup()
    try:
        private.begin_call(private.count_call(), lambda: (call, None), len)
        yield TensorChannel(private.process_group)
        private.end_call()
    except BaseException as error:
        if (cause := private.give_up(error)) is not error:
            raise cause from error
        raise
    finally:
        private.close()


def message_ranges(size: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each message of a tensor of `size` bytes."""
    return ((start, min(MESSAGE_SIZE, size - start)) for start in range(0, size, MESSAGE_SIZE))


def pack(tensor: torch.Tensor, start: int, message: torch.Tensor) -> None:
    copy_range(tensor, start, message)
    await_copies(message if tensor.is_cpu else tensor)


def unpack(message: torch.Tensor) -> Bytes:
    return bytes_of(message.cpu())


def await_copies(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        torch.accelerator.current_stream(tensor.device).synchronize()
