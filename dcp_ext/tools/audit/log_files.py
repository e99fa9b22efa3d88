"""Reads an audit log: finds its files, streams them, and parses their lines into records."""

import itertools
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from dcp_ext.audit.records import AUDIT_VERSION, Amount, End, File, Key, Record, Start
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations, normalise, shown
from dcp_ext.fs.secrets import redact_url
from dcp_ext.tensors.buffers import MiB, empty_bytes
from dcp_ext.tools.text import counted

T = TypeVar("T")
R = TypeVar("R")

LOG_SUFFIX = ".jsonl"

_CHUNK_SIZE = MiB
_REQUESTS_AHEAD = 16
_LONGEST_LINE = 4 << 20
_BAD_LINES_BEFORE_GIVING_UP = 100

# A record, after the id of its operation and its rank.
Line: TypeAlias = tuple[str, int, Record]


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


class _AnyLine(msgspec.Struct):
    """The fields that even the lines of later releases have."""

    version: int
    event: str = ""


class _NewerVersionError(ValueError):
    """The line has a format version that this release cannot read."""


def _line_type(record: type[Record]) -> Any:
    """Adds the fields that every line has to a record's, so that one pass decodes both."""
    version = Annotated[int, msgspec.Meta(le=AUDIT_VERSION)]
    fields: list[Any] = [("version", version), ("operation_id", str), ("rank", Amount)]
    tag = record.__struct_config__.tag
    return msgspec.defstruct(record.__name__, fields, bases=(record,), tag=tag, kw_only=True)


_EVENTS = {kind.__struct_config__.tag for kind in (Start, File, Key, End)}
_START = _line_type(Start)
_LINE = _START | _line_type(File) | _line_type(Key) | _line_type(End)
_decode = msgspec.json.Decoder(_LINE).decode


class Omissions:
    """Counts what had to be left out, by kind, and notes where each kind first occurred."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}

    def add(self, unit: str, why: str, where: str) -> None:
        self._counts[unit, why] += 1
        self._first.setdefault((unit, why), where)

    def sentences(self) -> list[str]:
        return [
            f"Left out {counted(count, unit)} {why}{', first' * (count > 1)} "
            f"at {self._first[unit, why]}."
            for (unit, why), count in self._counts.items()
        ]


def parse(name: str, chunks: Iterable[bytes], omissions: Omissions) -> Iterator[Line]:
    """Yields the known records of one file."""
    good = bad = 0
    for number, text in enumerate(_split(chunks), 1):
        try:
            line = _parse_line(text)
        except _NewerVersionError:
            omissions.add("line", "written by a newer dcp_ext", f"{name}:{number}")
        except (ValueError, RecursionError) as error:
            if isinstance(error, msgspec.ValidationError):
                omissions.add("line", "with an invalid record", f"{name}:{number} ({error})")
            else:
                why = "cut off in the middle" if text.startswith(b"{") else "with no JSON"
                omissions.add("line", why, f"{name}:{number}")
            bad += 1
            if bad == _BAD_LINES_BEFORE_GIVING_UP and not good:
                omissions.add("file", "of another kind", name)
                return
        else:
            if line:
                good += 1
                yield line


def start_time(start: Start) -> datetime:
    time: datetime = msgspec.convert(start.time, Annotated[datetime, msgspec.Meta(tz=True)])
    return time


def _parse_line(text: bytes) -> Line | None:
    """Parses one line. Returns None for a blank one or an unknown event."""
    try:
        line = _decode(text)
    except ValueError:
        if not text.strip():
            return None
        # Only json takes the lone surrogates that stand for a path's undecodable bytes.
        fields = json.loads(text)
        header = msgspec.convert(fields, _AnyLine)
        if header.version > AUDIT_VERSION:
            raise _NewerVersionError from None
        if header.event and header.event not in _EVENTS:
            return None
        line = msgspec.convert(fields, _LINE)
    if type(line) is _START:
        start_time(line)  # raises if the time is malformed
    return line.operation_id, line.rank, line


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts chunks into lines. An endless line is cut too, so that memory stays bounded."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
        if len(rest) > _LONGEST_LINE:
            yield rest
            rest = b""
    yield rest
