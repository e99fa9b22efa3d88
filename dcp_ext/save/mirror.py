"""The second copy of a save. Its failure is reported only after the first copy has committed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dcp_ext.errors import CheckpointError, StorageError
from dcp_ext.fs.directory import Appender, Directory
from dcp_ext.tensors.buffers import Bytes


class Mirror:
    def __init__(self, url: str, open_directory: Callable[[], Directory]) -> None:
        self.url = url
        self.failure: CheckpointError | None = None
        with self.noting_failure():
            self.directory = open_directory()
            self.directory.prepare()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self.failure = self.failure or error.with_traceback(None)

    def beside(self, first: Appender, name: str, expected_size: int) -> Appender:
        if not self.failure:
            with self.noting_failure():
                return _Tee(first, self.directory.create(name, expected_size), self)
        return first


class _Tee:
    def __init__(self, first: Appender, second: Appender, mirror: Mirror) -> None:
        self._first, self._second, self._mirror = first, second, mirror

    def write(self, parts: Sequence[Bytes]) -> None:
        self._first.write(parts)
        if not self._mirror.failure:
            with self._mirror.noting_failure():
                self._second.write(parts)

    def close(self) -> None:
        self._first.close()
        if not self._mirror.failure:
            with self._mirror.noting_failure():
                self._second.close()
        if self._mirror.failure:
            self._second.discard()

    def discard(self) -> None:
        self._first.discard()
        self._second.discard()
