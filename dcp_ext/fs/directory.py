"""What a save and a load need of a place that holds files."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError, located
from dcp_ext.tensors.buffers import Bytes, as_bytes

T = TypeVar("T")


class MissingFileError(StorageError, FileNotFoundError):
    """There is no such file. Callers turn this into an error that says what that means."""


class FileTooLargeError(StorageError):
    """A file is over the limit that its reader set."""


def with_fallback(first: CheckpointError, second: CheckpointError) -> CheckpointError:
    """Joins two tiers' errors. It is not one of damage while the fallback cannot be reached."""
    is_outage = isinstance(second, StorageError) and not isinstance(second, MissingFileError)
    kind = type(second if is_outage and isinstance(first, CorruptCheckpointError) else first)
    both = kind(f"{first} The fallback failed too: {second}")
    return located(both, checkpoint=first.checkpoint, file=first.file, key=first.key)


class RangeReader(Protocol):
    """Reads one file, from any number of threads."""

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        """Fills the buffers with consecutive bytes, or raises."""

    def close(self) -> None:
        """Frees what reading holds, unless a read is under way. A later read may take it again."""


class Appender(Protocol):
    """Writes one new file from start to end, from one thread at a time."""

    def write(self, parts: Sequence[Bytes]) -> None: ...

    def close(self) -> None:
        """Makes the file durable."""

    def discard(self) -> None:
        """Removes what was written, as far as that is possible. Never raises."""


def temporary_name(name: str) -> str:
    return f"{name}.{uuid.uuid4().hex}.tmp"


class Directory(ABC):
    """A place that holds files. Its failures are `StorageError`s that name the file.

    Neither they nor `url` hold a secret.
    """

    url: str
    is_local: bool

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    @abstractmethod
    def child(self, name: str) -> "Directory":
        """The directory of that name in this one, which need not exist."""

    @abstractmethod
    def parents(self) -> Sequence["Directory"]:
        """The one that this is in, if any. For a link, also the one that its target is in."""

    def sibling(self, name: str) -> "Directory":
        if not (parents := self.parents()):
            raise CorruptCheckpointError(f"No folder {name!r} can lie beside {self.url!r}.")
        return parents[0].child(name)

    @abstractmethod
    def prepare(self) -> None:
        """Creates the directory if it does not exist."""

    @abstractmethod
    def names(self) -> list[str]:
        """What the directory holds now. Nothing, if it does not exist."""

    @abstractmethod
    def file_names(self) -> list[str]:
        """Those of `names` that are not directories."""

    @abstractmethod
    def identity(self, name: str) -> object:
        """A value that is equal on two hosts only for the very same file. None if unknown."""

    @abstractmethod
    def is_link(self) -> bool: ...

    @abstractmethod
    def size(self, name: str) -> int | None:
        """The file's size, or None if there is no such file."""

    @abstractmethod
    def modified(self, name: str) -> float | None:
        """When the file was written, on the storage's clock. None if that is not known."""

    @abstractmethod
    def read(self, name: str, limit: int | None = None) -> bytes:
        """Returns a whole file. Raises `FileTooLargeError` early if it is over `limit` bytes."""

    @abstractmethod
    def reader(self, name: str) -> RangeReader: ...

    @abstractmethod
    def create(self, name: str, expected_size: int) -> Appender: ...

    @abstractmethod
    def publish(self, name: str, expected_size: int) -> Appender:
        """A file that appears whole at `close`, in any old one's place. `discard` keeps the old."""

    @abstractmethod
    def mark(self, name: str) -> bool:
        """Creates an empty file. In a local directory, only the first to try gets True."""

    def has_directory(self, name: str) -> bool:
        """Whether `name` is a directory that is not empty. Some have a file's suffix."""
        with suppress(StorageError):
            return bool({*self.child(name).names()} - {name})
        return False

    def check_can_publish(self, spare_name: Callable[[], str]) -> None:  # noqa: B027
        """Fails now if `publish` would at its end. It may briefly create files of spare names."""

    def replace(self, name: str, data: bytes) -> None:
        """Writes a small file. Readers, and a crash, find the old content or the new, whole."""
        self.replace_from(name, len(data), [as_bytes(data)])

    def replace_from(self, name: str, size: int, chunks: Iterable[Bytes]) -> None:
        """Works like `replace`, but takes the content in chunks."""
        file = self.publish(name, size)
        try:
            for chunk in chunks:
                file.write([chunk])
            file.close()
        except BaseException:
            file.discard()
            raise

    def for_each(self, items: Iterable[T], action: Callable[[T], None]) -> None:
        """Calls `action` for each item, in any order, and side by side where requests are slow."""
        for item in items:
            action(item)

    def for_each_file(self, names: Sequence[str], action: Callable[[str], None]) -> None:
        """As `for_each`, for an action that takes longer on a larger file, as removing does."""
        self.for_each(names, action)

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file, if there is one."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def remove_tree(self) -> None:
        """Removes the directory, if it exists, and all in it. A link goes, and its target stays."""

    @abstractmethod
    def sync(self) -> None:
        """Makes the names of new files durable."""
