"""Byte buffers, their checksum, and scratch memory that is reused from task to task."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

Bytes: TypeAlias = npt.NDArray[np.uint8]

MiB = 1 << 20
BLOCK_SIZE = MiB  # of all but large tensors
LARGE_BLOCK_SIZE = 4 * MiB
CACHE_LINE = 64
_WORTH_THE_GIL = 64 * 1024  # Less is hashed faster than another thread hands the lock back.


def as_bytes(data: bytes | bytearray | memoryview) -> Bytes:
    return np.frombuffer(data, np.uint8)


def empty_bytes(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def aligned_bytes(size: int, alignment: int = CACHE_LINE) -> Bytes:
    space = empty_bytes(size + alignment)
    return space[-space.ctypes.data % alignment :][:size]


def checksum(parts: Sequence[Bytes]) -> int:
    """XXH3-64 of the concatenated parts."""
    if not parts[1:] and parts and parts[0].size < _WORTH_THE_GIL:
        return xxhash.xxh3_64_intdigest(parts[0].data)
    # Only `update` releases the GIL in every supported version of xxhash.
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part.data)
    return hasher.intdigest()


def cut(data: Bytes, size: int) -> list[Bytes]:
    """Views of `size` bytes each, and one of the rest."""
    return [data[start : start + size] for start in range(0, data.size, size)]


def checksum_of(data: bytes) -> int:
    return checksum([as_bytes(data)])


class Arena:
    """Hands out slices of one buffer, because faulting in new pages costs more than a copy."""

    def __init__(self, size: int, allocate: Callable[[int], Bytes] = aligned_bytes) -> None:
        self._size = size
        self._allocate = allocate
        self._buffer: Bytes | None = None
        self._used = 0
        self._overflow: list[Bytes] = []

    def take(self, size: int) -> Bytes:
        """Uninitialised memory that is the caller's until `reset`."""
        start = self._used
        if start + size > self._size:
            self._overflow.append(self._allocate(size))  # a device may still be copying from it
            return self._overflow[-1]
        if self._buffer is None:
            self._buffer = self._allocate(self._size)
        self._used += size + -size % CACHE_LINE
        return self._buffer[start : start + size]

    def reset(self) -> None:
        self._used, self._overflow = 0, []
