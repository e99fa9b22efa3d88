"""What a remote directory needs of a service."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from dcp_ext.fs.remote.download import Download

_ORIGIN = re.compile(r"[^/]*//[^/?]*")


def split_url(url: str) -> tuple[str, str]:
    """The scheme with the authority, and the rest as it was typed."""
    origin = _ORIGIN.match(url)
    assert origin
    return origin[0], url[origin.end() :]


class FileStatus(NamedTuple):
    """What a service says of a file."""

    size: int
    modified: float | None
    version: str | None = None  # changes whenever the content does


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
        """The path by which the service knows a URL that `split_url` has split."""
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
