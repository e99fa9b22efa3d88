"""Reads ranges of a remote file into place, even from a server that sends only whole files."""

import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from dcp_ext.errors import StorageError, logger
from dcp_ext.fs.directory import FileTooLargeError
from dcp_ext.fs.local import transfer_all
from dcp_ext.fs.remote.retries import TransientError
from dcp_ext.tensors.buffers import Bytes


class RangeIgnoredError(StorageError):
    """More bytes came than were asked for."""


def range_header(wanted: range) -> str:
    return f"bytes={wanted.start}-{wanted.stop - 1}"


class Scatter:
    """Fills buffers with consecutive bytes. After an answer that broke off, it wants the rest."""

    def __init__(self, offset: int, buffers: Sequence[Bytes]) -> None:
        self._views = deque(buffer.data for buffer in buffers if len(buffer))
        self.wanted = range(offset, offset + sum(map(len, buffers)))

    def begin(self, size: int | None) -> None:
        if size is not None and size > len(self.wanted):
            raise RangeIgnoredError(f"{len(self.wanted)} bytes were asked for, and {size} came")

    def write(self, chunk: bytes) -> None:
        self.begin(len(chunk))
        rest, views = memoryview(chunk), self._views
        while rest:
            view = views.popleft()
            count = min(len(view), len(rest))
            view[:count], rest = rest[:count], rest[count:]
            if count < len(view):
                views.appendleft(view[count:])
        self.wanted = self.wanted[len(chunk) :]

    def end(self) -> None:
        if self.wanted:
            raise TransientError(f"the answer ended {len(self.wanted)} bytes early")


class Whole:
    """Collects a whole file. It starts afresh with each answer, as the file may have changed."""

    wanted = None

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self.begin(None)

    def begin(self, size: int | None) -> None:
        self._check(size or 0)
        self._chunks: list[bytes] = []
        self._expected, self.size = size, 0

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._check(self.size)
        self._keep(chunk)

    def end(self) -> None:
        if self.size < (self._expected or 0):
            raise TransientError(f"the answer ended after {self.size} of {self._expected} bytes")

    def content(self) -> bytes:
        return b"".join(self._chunks)

    def _keep(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def _check(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise FileTooLargeError(f"it has more than {self._limit} bytes")


# Where an answer goes. A service asks for the bytes that are `wanted`, or for None the whole file.
# It calls `begin` with the answer's size, if known, and then `write`. `end` raises if it broke off.
Download: TypeAlias = Scatter | Whole


class RemoteReader:
    """A `RangeReader`. If the server ignores ranges, it reads from a local copy of the file."""

    def __init__(self, url: str, download: Callable[[Download], None]) -> None:
        self._url, self._download = url, download
        self._copy: _LocalCopy | None = None
        self._copying = threading.Lock()

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        if self._copy is None:
            with suppress(RangeIgnoredError):
                return self._download(Scatter(offset, buffers))
        copy = self._local_copy()
        try:
            transfer_all(buffers, lambda views, done: os.preadv(copy.file, views, offset + done))
        except (OSError, EOFError) as error:
            raise StorageError(f"Cannot read {self._url!r}: {error}") from error

    def close(self) -> None:
        """Keeps any local copy until this reader is dropped, as it would be fetched again."""

    def _local_copy(self) -> "_LocalCopy":
        with self._copying:
            if self._copy is None:
                logger.info("%r comes only whole, so it goes to a temporary file.", self._url)
                copy = _LocalCopy()
                self._download(copy)
                self._copy = copy
            return self._copy


class _LocalCopy(Whole):
    """A whole download in a temporary file."""

    def __init__(self) -> None:
        self.file, path = tempfile.mkstemp()
        os.unlink(path)
        weakref.finalize(self, os.close, self.file)
        super().__init__(None)

    def _keep(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            rest = rest[os.pwrite(self.file, rest, self.size - len(rest)) :]
