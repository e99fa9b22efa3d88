"""Writes that bypass the page cache.

They must be aligned in memory, in the file and in length, which tensors are not. So the bytes go
through a buffer, whose pages are used again and again.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dcp_ext.tensors.buffers import Bytes, aligned_bytes

_ALIGNMENT = 4096
_O_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none


@dataclass
class DirectIO:
    """For all of a directory's new files."""

    buffer_size: int
    is_refused: bool = not _O_DIRECT


class DirectWriter:
    """Appends to an empty file. If the filesystem refuses, it notes that and writes as usual."""

    def __init__(self, descriptor: int, setting: DirectIO) -> None:
        self._descriptor, self._setting = descriptor, setting
        size = max(setting.buffer_size // _ALIGNMENT, 1) * _ALIGNMENT
        self._buffer, self._used = aligned_bytes(size, _ALIGNMENT), 0
        self._flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        # Not on opening, which would create the file and then fail.
        self._is_direct = True
        self._unless_refused(lambda: self._set_flags(self._flags | _O_DIRECT))

    def write(self, parts: Sequence[Bytes]) -> None:
        for part in parts:
            while len(part):
                space = self._buffer[self._used :][: len(part)]
                space[:], part = part[: len(space)], part[len(space) :]
                self._used += len(space)
                if self._used == len(self._buffer):
                    self._write(self._buffer)
                    self._used = 0

    def flush(self) -> None:
        """At the file's end, whose last few bytes go through the page cache."""
        aligned = self._used - self._used % _ALIGNMENT
        self._write(self._buffer[:aligned])
        self._stop()
        self._write(self._buffer[aligned : self._used])

    def _write(self, data: Bytes) -> None:
        while len(data):
            data = data[self._unless_refused(lambda: os.write(self._descriptor, data.data)) :]  # noqa: B023

    def _unless_refused(self, call: Callable[[], int]) -> int:
        try:
            return call()
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not self._is_direct:
                raise
        self._setting.is_refused = True
        self._stop()
        return 0

    def _stop(self) -> None:
        self._is_direct = False
        self._set_flags(self._flags)

    def _set_flags(self, flags: int) -> int:
        return fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
