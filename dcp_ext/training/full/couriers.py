"""Ranks that pass tensors to and from rank 0, a message at a time."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from dcp_ext.format.buffers import MiB
from dcp_ext.torch_compat import has_cpu_backend
from dcp_ext.training.team import RankGroup

MESSAGE_SIZE = 8 * MiB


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
