"""Huge pages for a file on tmpfs, which make it faster to write and to read.

tmpfs allocates, charges and copies 4 KiB at a time unless it was mounted with `huge=`, which
/dev/shm rarely is. Since Linux 6.1 any process may ask for huge pages with `MADV_COLLAPSE`.
"""

import ctypes
import fcntl
import mmap
import os
import time
from contextlib import suppress

from dcp_ext.tensors.buffers import MiB

HUGE_PAGE = 2 * MiB
_STEP = 4 * HUGE_PAGE  # Each request interrupts other cores, so they grow to several pages.
_SPACE_TO_LEAVE = 64 * _STEP  # Pages that a compressed file will not fill must starve no other.
_SLOW = 1e-9  # seconds for each byte, in which ordinary pages would have been written too
_FIRST_GAP = 128 * MiB
_MADV_COLLAPSE, _MAP_FIXED = 25, 0x10
_F_GET_SEALS = 1034  # The `fcntl` of conda's Python lacks the name.

# Python's `mmap` cannot place a mapping, and holds the GIL in `madvise`.
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class HugePages:
    """Prepares an appended file's pages ahead of its writes, until the kernel first declines.

    A huge page costs more than it saves if memory must first be compacted, or fetched back from a
    hypervisor. So each slow request leaves a longer stretch of the file to ordinary pages.
    """

    def __init__(self, descriptor: int, expected_size: int) -> None:
        self._descriptor = descriptor
        self._prepared, self._gap, self._step = 0, 0, HUGE_PAGE
        self._limit = expected_size - expected_size % HUGE_PAGE
        if self._limit and not _is_in_memory(descriptor):
            self._limit = 0

    def prepare(self, size: int) -> None:
        """Prepares the file's first `size` bytes. That may make it longer, until `trim`."""
        while self._prepared + self._gap < min(size, self._limit):
            start = self._prepared + self._gap
            self._prepared = min(start + self._step, self._limit)
            seconds = _collapse(self._descriptor, start, self._prepared)
            if seconds is None:
                self._limit = 0
            elif seconds > _SLOW * self._step:
                self._gap, self._step = 4 * self._gap or _FIRST_GAP, HUGE_PAGE
            else:
                self._gap, self._step = 0, min(2 * self._step, _STEP)

    def prepare_range(self, start: int, stop: int) -> None:
        """Prepares the pages inside a range, for a file whose other bytes are not the caller's.

        Threads may call it side by side. After a slow request it asks no more.
        """
        start, stop = start + -start % HUGE_PAGE, stop - stop % HUGE_PAGE
        if self._limit and start < stop:
            seconds = _collapse(self._descriptor, start, stop)
            if seconds is None or seconds > _SLOW * (stop - start):
                self._limit = 0

    def trim(self, size: int) -> None:
        if self._prepared > size:
            os.ftruncate(self._descriptor, size)


def _is_in_memory(descriptor: int) -> bool:
    with suppress(OSError):
        fcntl.fcntl(descriptor, _F_GET_SEALS)  # Only Linux's memory files have seals.
        return True
    return False


def _collapse(descriptor: int, start: int, stop: int) -> float | None:
    """Asks for huge pages in a range. Returns the seconds that took, or None if it got none."""
    size = stop - start
    with (
        suppress(OSError),
        open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as readable,
        mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE) as space,
    ):
        filesystem = os.fstatvfs(descriptor)
        if filesystem.f_bavail * filesystem.f_frsize < _SPACE_TO_LEAVE:
            return None
        for end in range(start + HUGE_PAGE, stop + 1, HUGE_PAGE):
            os.pwrite(descriptor, b"\0", end - 1)  # A range without any page is not collapsed.
        # The mapping, which is never touched, must be aligned. It goes with `space`.
        address = ctypes.addressof(ctypes.c_char.from_buffer(space))
        address += -address % HUGE_PAGE
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(address, size, mmap.PROT_READ, flags, readable.fileno(), start) == address:
            started = time.perf_counter()
            if not _libc.madvise(address, size, _MADV_COLLAPSE):
                return time.perf_counter() - started
    return None
