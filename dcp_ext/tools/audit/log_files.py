"""Finds the files of an audit log and streams them, a few requests ahead."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations, normalise, shown
from dcp_ext.fs.secrets import redact_url
from dcp_ext.tensors.buffers import MiB, empty_bytes

T = TypeVar("T")
R = TypeVar("R")

LOG_SUFFIX = ".jsonl"

_CHUNK_SIZE = MiB
_REQUESTS_AHEAD = 16


class _File(NamedTuple):
    """One file of a log."""

    directory: Directory
    name: str
    size: int


class LogFiles:
    """The logs in `paths`, each of which is a directory or one file."""

    def __init__(self, paths: Sequence[str], storage_options: Mapping[str, Any]) -> None:
        self._locations = Locations(storage_options, None, None)
        self._service = next((path for path in paths if "://" in path), None)
        self._files = [file for path in paths for file in self._find(path)]
        self.size = sum(file.size for file in self._files)

    def read(self, advance: Callable[[int], None]) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Yields each file's name, and its content in chunks."""

        def fetch(part: tuple[_File, int]) -> tuple[_File, bytes]:
            file, offset = part
            chunk = _read_chunk(file, offset)
            advance(len(chunk))
            return file, chunk

        parts = ((file, at) for file in self._files for at in range(0, file.size or 1, _CHUNK_SIZE))
        for file, chunks in itertools.groupby(_map_ahead(fetch, parts), lambda pair: pair[0]):
            yield redact_url(file.directory.url_of(file.name)), (chunk for _, chunk in chunks)

    def write_beside(self, path: str, content: bytes) -> None:
        """Writes what was made from the log, with the log's options if it is on that service."""
        target = normalise(path)
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)  # A rename would replace a link or a device.
        else:
            directory, name = self._parent_and_name(target)
            directory.prepare()
            directory.replace(name, content)

    def _find(self, given: str) -> list[_File]:
        path = normalise(given)
        if path.is_file() if isinstance(path, Path) else path.split("?")[0].endswith(LOG_SUFFIX):
            directory, name = self._parent_and_name(path)
            names = [name]
        else:
            directory = self._open(path)
            # Names start with the time, so the files of one operation come together.
            names = sorted(name for name in directory.names() if name.endswith(LOG_SUFFIX))
        sizes = zip(names, _map_ahead(directory.size, names), strict=True)
        if files := [_File(directory, name, size) for name, size in sizes if size is not None]:
            return files
        raise FileNotFoundError(
            f"There is no audit log at {str(shown(path))!r}. Name the directory that was passed "
            f"as audit=, or one of its {LOG_SUFFIX} files."
        )

    def _open(self, path: Path | str) -> Directory:
        return self._locations.open(path, self._service or path)

    def _parent_and_name(self, path: Path | str) -> tuple[Directory, str]:
        parent, _, name = str(path).rpartition("/")
        return self._open(f"{parent}/"), name


def _read_chunk(file: _File, offset: int) -> bytes:
    if file.size <= _CHUNK_SIZE:
        return file.directory.read(file.name)  # whole, even if a running job has just replaced it
    chunk = empty_bytes(min(_CHUNK_SIZE, file.size - offset))
    with closing(file.directory.reader(file.name)) as reader:
        reader.read_into(offset, [chunk])
    return chunk.tobytes()


def _map_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Works like `Executor.map`, but holds only a few results at a time."""
    with ThreadPoolExecutor(_REQUESTS_AHEAD) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == _REQUESTS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
