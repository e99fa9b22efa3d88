"""Reads ranges of a remote file, even from a server that sends only whole files."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence

from dcp_ext.errors import StorageError, logger
from dcp_ext.format.buffers import Bytes
from dcp_ext.storage.local import transfer_all
from dcp_ext.storage.remote.sinks import Download, RangeIgnoredError, Scatter, Whole


class RemoteReader:
    def __init__(self, url: str, download: Callable[[Download], None]) -> None:
        self._url, self._download = url, download
        self._copy: _LocalCopy | None = None
        self._copying = threading.Lock()

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        if self._copy is None:
            try:
                if (sink := Scatter(offset, buffers)).wanted:
                    self._download(sink)
                return
            except RangeIgnoredError:
                pass
        copy = self._local_copy()
        try:
            transfer_all(buffers, lambda views, done: os.preadv(copy.file, views, offset + done))
        except (OSError, EOFError) as error:
            raise StorageError(f"Cannot read {self._url!r}: {error}") from error

    def close(self) -> None:
        """A local copy stays until this reader is dropped, as it would be fetched again."""

    def _local_copy(self) -> "_LocalCopy":
        with self._copying:
            if self._copy is None:
                logger.info("%r comes only whole, so it goes to a temporary file.", self._url)
                copy = _LocalCopy()
                self._download(copy)
                self._copy = copy
            return self._copy


class _LocalCopy(Whole):
    def __init__(self) -> None:
        self.file, path = tempfile.mkstemp()
        os.unlink(path)
        weakref.finalize(self, os.close, self.file)
        super().__init__(None)

    def _keep(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            rest = rest[os.pwrite(self.file, rest, self.size - len(rest)) :]
