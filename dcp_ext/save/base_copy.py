"""The bytes of a rank's tensors in its last save, kept so that the next delta need not read them.

After a background save, they are the snapshot itself. The next snapshot overwrites them, so it
first notes the words that it changes. Only a tensor that changes all over gets a second copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from dcp_ext.engine.resources import memory_pools
from dcp_ext.save.staging import TensorCopy
from dcp_ext.tensors.buffers import Arena, Bytes, MiB
from dcp_ext.tensors.views import INTEGER_OF_SIZE, DeviceBytes, memory_of

ItemKey: TypeAlias = tuple[str, Sequence[int] | None]  # a key, and a chunk's offsets

_BYTES_PER_CHANGE = 16  # With more changes, noting them saves too little.
_HOST_PIECE, _DEVICE_PIECE = MiB, 64 * MiB


class _Overwritten(NamedTuple):
    """The words that a snapshot has replaced."""

    positions: npt.NDArray[Any]  # in order
    words: npt.NDArray[Any]


@dataclass
class KeptTensor:
    """One tensor's bytes: `memory`, with the `overwritten` words put back."""

    memory: Bytes
    stack_sizes: dict[int, int]  # by the block's number, so that the chain need not be walked
    overwritten: _Overwritten | None = None
    changes_all_over: bool = False  # so it stays apart from the snapshot

    def read(self, start: int, size: int, arena: Arena) -> Bytes:
        """The bytes from `start`. They take scratch memory only if words must be put back."""
        if self.overwritten is None:
            return self.memory[start : start + size]
        out = arena.take(size)
        out[:] = self.memory[start : start + size]
        positions, words = self.overwritten
        first, count = start // words.itemsize, out.size // words.itemsize
        low, high = positions.searchsorted(np.array([first, first + count], positions.dtype))
        out.view(words.dtype)[positions[low:high] - first] = words[low:high]
        return out


@dataclass
class BaseCopy:
    """A save brings it up to date, and gives it its id once it has written its files.

    So it serves only as the base that it is, and only if that has committed.
    """

    shares_snapshots: bool = True  # An overlapped one cannot tell beforehand what it will change.
    save_id: str | None = None
    items: dict[ItemKey, KeptTensor] = field(default_factory=dict)

    def before_snapshot(self, slab: Bytes, copies: Sequence[TensorCopy]) -> None:
        """Saves what `copies` are about to overwrite in `slab`, or else forgets it."""
        items, self.items = self.items, {}
        sources = {(each.target.data_ptr(), each.target.nbytes): each.source for each in copies}
        for key, kept in items.items():
            if np.may_share_memory(kept.memory, slab):
                source = sources.get((kept.memory.ctypes.data, kept.memory.size))
                if source is None or kept.overwritten or not _set_aside(kept, source):
                    continue
            self.items[key] = kept


def _set_aside(kept: KeptTensor, source: torch.Tensor) -> bool:
    """Returns whether the old bytes are safe, which they are unless memory is short."""
    kept.overwritten = _differing_words(kept.memory, source.detach())
    if kept.overwritten is None:
        if any(pool.free < 2 * kept.memory.size for pool in memory_pools()):
            return False
        kept.memory, kept.changes_all_over = kept.memory.copy(), True
    return True


def _differing_words(old: Bytes, new: torch.Tensor) -> _Overwritten | None:
    """Compares where `new` lies. Returns None as soon as there are too many."""
    width, on_host = min(new.itemsize, 8), memory_of(new)
    size, kind = _DEVICE_PIECE if on_host is None else _HOST_PIECE, np.min_scalar_type(old.size)
    positions, words, allowed = [], [], old.size // _BYTES_PER_CHANGE
    for start in range(0, old.size, size):
        before = old[start : start + size].view(f"i{width}" if width > 1 else "u1")
        if on_host is not None:
            at = np.flatnonzero(before != on_host[start : start + size].view(before.dtype))
            found = before[at]
        else:
            there = torch.from_numpy(before).to(new.device, non_blocking=True)
            now = DeviceBytes(new).words(start, before.shape, INTEGER_OF_SIZE[width])
            where = (there != now).nonzero().view(-1)[: allowed + 1]
            at, found = where.int().cpu().numpy(), there[where].cpu().numpy()
        if (allowed := allowed - len(at)) < 0:
            return None
        positions.append(at.astype(kind) + kind.type(start // width))
        words.append(found)
    return _Overwritten(np.concatenate(positions), np.concatenate(words))
