"""What a remote directory needs of a service, and what the two hand to each other."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import IO, Any, NamedTuple, TypeAlias

from dcp_ext.fs.directory import FileTooLargeError
from dcp_ext.fs.remote.retries import RangeIgnoredError, TransientError
from dcp_ext.tensors.buffers import Bytes


class FileStatus(NamedTuple):
    """What a service says of a file."""

    size: int
    modified: float | None
    version: str | None = None  # changes whenever the content does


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
    """Collects a whole file in `file`. Each answer starts afresh, as it may have changed."""

    wanted = None

    def __init__(self, file: IO[bytes], limit: int | None = None) -> None:
        self.file, self._limit = file, limit

    def begin(self, size: int | None) -> None:
        self._check(size or 0)
        self._expected = size or 0
        self.file.seek(0)
        self.file.truncate()

    def write(self, chunk: bytes) -> None:
        self._check(self.file.tell() + len(chunk))
        self.file.write(chunk)

    def end(self) -> None:
        self.file.flush()
        if (size := self.file.tell()) < self._expected:
            raise TransientError(f"the answer ended after {size} of {self._expected} bytes")

    def _check(self, size: int) -> None:
        if self._limit is not None and size > self._limit:
            raise FileTooLargeError(f"it has more than {self._limit} bytes")


# Where an answer goes. A service asks for the bytes that are `wanted`, or for None the whole file.
# It calls `begin` with the answer's size, if known, and then `write`. `end` raises if it broke off.
Download: TypeAlias = Scatter | Whole


class UploadPart(NamedTuple):
    """The bytes that one request of a `Multipart` sends."""

    number: int  # from 1
    offset: int
    data: memoryview  # valid until the request ends
    is_last: bool


class Multipart(ABC):
    """One file on its way in parts. If `is_repeatable`, any step may be tried again."""

    is_repeatable = True

    def begin(self) -> None:  # noqa: B027
        """Starts the transfer, before the first part."""

    @abstractmethod
    def send(self, part: UploadPart) -> None: ...

    def complete(self) -> None:  # noqa: B027
        """Makes the file appear, after the last part."""

    def abort(self) -> None:  # noqa: B027
        """Drops the parts that were sent."""


class Service(ABC):
    """The requests that a kind of storage answers.

    Each method makes one attempt, from any thread, and raises the client's own errors. Paths are
    literal, and nothing is answered from a cache.
    """

    renames = False  # Otherwise a file is trusted to appear only whole.
    can_abort = True  # a transfer, so that what it has sent never appears
    sends_in_order = False  # one part of a file at a time
    change_interval = 0.0  # seconds after a file is written in which removing it is throttled
    denial_hint = ""

    @staticmethod
    def root_of(filesystem: Any, origin: str, path: str) -> str:
        """The path by which the service knows a URL. `origin` is its scheme and authority."""
        return f"{origin.partition('://')[2]}{path}".rstrip("/")

    @abstractmethod
    def entries(self, path: str) -> dict[str, bool]:
        """The names in a directory, and whether each is a directory. A link is none."""

    @abstractmethod
    def status(self, path: str) -> FileStatus: ...

    @abstractmethod
    def download(self, path: str, sink: Download) -> None: ...

    @abstractmethod
    def put(self, path: str, data: memoryview) -> None: ...

    @abstractmethod
    def transfer(self, path: str) -> Multipart:
        """Returns a `Multipart` for a new file, without making a request."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    def renew(self) -> bool:
        """Takes a new client, which looks for credentials again. False if there is no point."""
        return False

    def modified(self, path: str) -> float | None:
        return self.status(path).modified

    def is_link(self, path: str) -> bool:
        return False

    def rename(self, source: str, path: str) -> None:
        raise NotImplementedError

    def make_directory(self, path: str) -> None:  # noqa: B027
        """Creates a directory, but never a bucket, whose name may have been mistyped."""

    def remove_directory(self, path: str) -> None:  # noqa: B027
        """Removes an empty directory, where the service has such a thing."""
