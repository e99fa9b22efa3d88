"""Writes that bypass the page cache.

They must be aligned in memory, in the file and in length, which tensors are not. So the bytes go
through a buffer, whose pages are used again and again.
"""

import errno
import fcntl
import os
from collections.abc import Sequence
from dataclasses import dataclass

from dcp_ext.tensors.buffers import Bytes, aligned_bytes

_ALIGNMENT = 4096
_O_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none


@dataclass
class DirectIO:
    """The setting for all of a directory's new files, and whether the filesystem refused it."""

    buffer_size: int
    is_refused: bool = not _O_DIRECT


class DirectWriter:
    """Appends to an empty file. If the filesystem refuses, it notes that and writes as usual."""

    def __init__(self, descriptor: int, setting: DirectIO) -> None:
        self._descriptor, self._setting = descriptor, setting
        size = max(setting.buffer_size // _ALIGNMENT, 1) * _ALIGNMENT
        self._buffer, self._used = aligned_bytes(size, _ALIGNMENT), 0
        self._flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        self._is_direct = True
        try:  # Not on opening, which would create the file and then fail.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, self._flags | _O_DIRECT)
        except OSError as error:
            self._fall_back(error)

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
        """Writes what is left at the file's end. The last few bytes go through the page cache."""
        aligned = self._used - self._used % _ALIGNMENT
        self._write(self._buffer[:aligned])
        self._stop()
        self._write(self._buffer[aligned : self._used])

    def _write(self, data: Bytes) -> None:
        while len(data):
            try:
                data = data[os.write(self._descriptor, data.data) :]
            except OSError as error:
                self._fall_back(error)

    def _fall_back(self, error: OSError) -> None:
        """Turns to ordinary writes if `error` is a refusal of direct ones, and else raises it."""
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not self._is_direct:
            raise error
        self._setting.is_refused = True
        self._stop()

    def _stop(self) -> None:
        self._is_direct = False
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, self._flags)
