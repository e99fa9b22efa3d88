"""The one transport for bytes that go from one rank to another, over gloo or NCCL."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from dcp_ext.compat.internals import all_groups
from dcp_ext.distributed.collective import device_for
from dcp_ext.distributed.store import STALL_FACTOR
from dcp_ext.errors import CheckpointError
from dcp_ext.tensors.buffers import Bytes, MiB, empty_bytes

MOST_UNSENT = 2
MESSAGE_SIZE = 8 * MiB
_TAG = 0xDC9


class PeerLostError(CheckpointError):
    """Another rank has died or stalled, so the transfers cannot go on."""


class Peers:
    """Passes messages between the ranks of `group`, which the caller knows as `members`.

    Messages between two ranks are matched by their order, since NCCL ignores tags. NCCL also runs a
    rank's transfers one by one, so all ranks must make theirs in one common order. A wait ends
    after `STALL_FACTOR` times `timeout`, or without one, after the group's own timeout.
    """

    def __init__(
        self, group: dist.ProcessGroup, members: Sequence[int], timeout: float | None
    ) -> None:
        self.device = device_for(group)  # where a tensor must be to travel
        self._group, self._is_private = group, group not in all_groups()
        self._position = {rank: position for position, rank in enumerate(members)}
        self._stall = timedelta(seconds=(timeout or 0) * STALL_FACTOR)  # Zero is torch's "none".
        self._unsent: deque[list[tuple[int, dist.Work]]] = deque()

    def send(self, ranks: Sequence[int], header: Bytes, data: Bytes) -> None:
        """Starts to send a message of any size to `ranks`. Its buffers must not change."""
        if not ranks:
            return
        self.flush(leaving=MOST_UNSENT - 1)
        sizes = torch.tensor([len(header), len(data)], device=self.device)
        parts = [torch.from_numpy(part).to(self.device) for part in (header, data) if len(part)]
        self._unsent.append(
            [
                (rank, self._start(part, rank, sends=True))
                for rank in ranks
                for part in (sizes, *parts)
            ]
        )

    def receive(self, rank: int) -> tuple[Bytes, Bytes]:
        """Returns the header and the data of the next message from `rank`."""
        sizes = self._receive_bytes(rank, 16).view("<i8")
        return self._receive_bytes(rank, int(sizes[0])), self._receive_bytes(rank, int(sizes[1]))

    def flush(self, leaving: int = 0) -> None:
        """Waits until all but the last `leaving` messages have left."""
        while len(self._unsent) > leaving:
            for rank, work in self._unsent.popleft():
                self._wait(rank, work)

    def send_tensor(self, tensor: torch.Tensor, rank: int) -> None:
        """Sends a tensor on `device`, whose size `rank` knows. It allocates nothing."""
        self._wait(rank, self._start(tensor, rank, sends=True))

    def receive_tensor(self, tensor: torch.Tensor, rank: int) -> None:
        self._wait(rank, self._start(tensor, rank, sends=False))

    def _receive_bytes(self, rank: int, size: int) -> Bytes:
        buffer = empty_bytes(size)
        if size:
            on_host = torch.from_numpy(buffer)
            is_direct = on_host.device == self.device
            on_wire = on_host if is_direct else torch.empty_like(on_host, device=self.device)
            self.receive_tensor(on_wire, rank)
            if not is_direct:
                on_host.copy_(on_wire)
        return buffer

    def _start(self, tensor: torch.Tensor, rank: int, *, sends: bool) -> dist.Work:
        """Starts a transfer as a batch, or NCCL would make a communicator for each pair of ranks.

        Torch batches only on the groups in its tables. Our private ones are gloo, which needs none.
        """
        group, peer = self._group, self._position[rank]
        with _talking_to(rank):
            if self._is_private:
                return (group.send if sends else group.recv)([tensor], peer, _TAG)
            way = dist.isend if sends else dist.irecv
            operation = dist.P2POp(way, tensor, group=group, tag=_TAG, group_peer=peer)
            [work] = dist.batch_isend_irecv([operation])
            return work

    def _wait(self, rank: int, work: dist.Work) -> None:
        with _talking_to(rank):
            work.wait(self._stall)


@contextmanager
def _talking_to(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(
            f"Lost contact with rank {rank} while passing checkpoint data: {error}"
        ) from None
