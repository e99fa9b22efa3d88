"""Holds a file back until it is whole, for a filesystem that can neither rename nor abort."""

import tempfile
from collections.abc import Callable, Sequence

from dcp_ext.format.buffers import Bytes, MiB, as_bytes
from dcp_ext.storage.directory import Appender

_PIECE = 8 * MiB


class Spool:
    def __init__(self, open_upload: Callable[[], Appender]) -> None:
        self._open_upload = open_upload
        self._upload: Appender | None = None
        self._file = tempfile.SpooledTemporaryFile(_PIECE)  # noqa: SIM115

    def write(self, parts: Sequence[Bytes]) -> None:
        for part in parts:
            self._file.write(part.data)

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            self._upload = self._open_upload()
            while piece := self._file.read(_PIECE):
                self._upload.write([as_bytes(piece)])
            self._upload.close()

    def discard(self) -> None:
        self._file.close()
        if self._upload:
            self._upload.discard()
