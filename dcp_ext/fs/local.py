"""A directory on a mounted filesystem, with vectored I/O straight from and into tensors."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from dcp_ext.errors import AccessDeniedError, CheckpointError, StorageError, located
from dcp_ext.fs.directory import Directory, FileTooLargeError, MissingFileError, temporary_name
from dcp_ext.fs.huge_pages import HUGE_PAGE, HugePages
from dcp_ext.tensors.buffers import Bytes, MiB, aligned_bytes
from dcp_ext.threads import side_by_side

_IOV_MAX = 1024
_BYTES_PER_THREAD, _MOST_THREADS = 64 * MiB, 16
# How mounts of buckets refuse a rename. EMFILE is gcsfuse's, for a folder.
_NO_RENAME = (errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)

_ALIGNMENT = 4096  # of a direct write: in memory, in the file and in length
_O_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none


class LocalDirectory(Directory):
    """A `Directory` at a path. If it is `durable`, it syncs what it writes."""

    is_local = True

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        self.path = path
        self.url = str(path)
        self.durable = durable
        self.direct_io: DirectIO | None = None
        self.asks_for_huge_pages = True

    @property
    def mount(self) -> Path:
        return next(filter(os.path.ismount, (self.path, *self.path.parents)))

    def child(self, name: str) -> "LocalDirectory":
        return LocalDirectory(self.path / name, durable=self.durable)

    def parents(self) -> list["LocalDirectory"]:
        paths = [self.path, Path(os.path.realpath(self.path))] if self.is_link() else [self.path]
        return [LocalDirectory(path.parent, durable=self.durable) for path in paths]

    def prepare(self) -> None:
        with self.failing_as("create"):
            created = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            for path in created:
                self._sync_directory(path.parent)

    def names(self) -> list[str]:
        with self.failing_as("list"), suppress(FileNotFoundError):
            return os.listdir(self.path)
        return []

    def file_names(self) -> list[str]:
        return [name for name in self.names() if not (self.path / name).is_dir()]

    def identity(self, name: str) -> object:
        """The inode, times and size. No copy keeps the ctime, and NFS clients' devices differ."""
        status = self._stat(name)
        return status and (*_identity(status), status.st_ctime_ns, status.st_size)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def size(self, name: str) -> int | None:
        status = self._stat(name)
        return status.st_size if status else None

    def modified(self, name: str) -> float | None:
        status = self._stat(name)
        return status.st_mtime if status else None

    def read(self, name: str, limit: int | None = None) -> bytes:
        with self.failing_as("read", name), open(self.path / name, "rb") as file:
            if limit is not None and os.fstat(file.fileno()).st_size > limit:
                url = self.url_of(name)
                raise FileTooLargeError(f"Cannot read {url!r}: it has more than {limit} bytes")
            return file.read()

    def reader(self, name: str) -> "_LocalReader":
        return _LocalReader(self, name)

    def create(self, name: str, expected_size: int) -> "_LocalAppender":
        return _LocalAppender(self, name, expected_size)

    def publish(self, name: str, expected_size: int) -> "_LocalAppender":
        return _LocalAppender(self, temporary_name(name), expected_size, name)

    def move(self, temporary: str, name: str) -> None:
        with self.failing_as("replace", name):
            os.replace(self.path / temporary, self.path / name)
        self.sync()

    def mark(self, name: str) -> bool:
        with self.failing_as("create", name), suppress(FileExistsError):
            try:
                open(self.path / name, "xb", buffering=0).close()
                return True
            except OSError as error:  # On gcsfuse, the loser of a race gets ESTALE as it closes.
                if error.errno != errno.ESTALE or name not in os.listdir(self.path):
                    raise
        return False

    def check_can_publish(self, spare_name: Callable[[], str]) -> None:
        first, second = spare_name(), spare_name()
        try:
            self.mark(first)
            with suppress(MissingFileError):  # Another job has tidied up.
                if not self._renamed(first, second):
                    mount = self.mount
                    url = f"s3://BUCKET/{self.path.relative_to(mount)}"
                    raise StorageError(
                        f"Cannot save to {self.url!r}: the filesystem at {str(mount)!r} cannot "
                        "rename a file, which a commit needs. If it is a mounted bucket, as with "
                        f"mountpoint-s3, use the bucket's URL, such as {url!r}."
                    )
        finally:
            for name in (second, first):
                with suppress(StorageError):
                    self.remove(name)

    def move_if_possible(self, name: str, new_name: str) -> bool:
        """Renames a file or a folder durably. Returns False on a mount that cannot."""
        if not self._renamed(name, new_name):
            return False
        self.sync()
        return True

    def for_each_file(self, names: Sequence[str], action: Callable[[str], None]) -> None:
        size = 0
        for name in names if len(names) > 1 else ():
            with suppress(OSError):
                size += os.stat(self.path / name).st_size
        side_by_side(action, names, min(size // _BYTES_PER_THREAD, _MOST_THREADS))

    def remove(self, name: str) -> None:
        with self.failing_as("remove", name), suppress(FileNotFoundError):
            os.unlink(self.path / name)

    def remove_if_empty(self) -> None:
        with self.failing_as("remove"):
            try:
                os.rmdir(self.path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def remove_tree(self) -> None:
        with self.failing_as("remove"):
            # Another process may be removing it too, which stops `rmtree` halfway.
            while os.path.lexists(self.path):
                with suppress(FileNotFoundError):
                    (os.unlink if self.path.is_symlink() else shutil.rmtree)(self.path)

    def sync(self) -> None:
        with self.failing_as("sync"):
            self._sync_directory(self.path)

    def failing_as(self, action: str, name: str = "") -> "_FailingAs":
        """A context in which the system's errors become ours: "Cannot `action` ..."."""
        return _FailingAs(action, self.url_of(name) if name else self.url)

    def _renamed(self, name: str, new_name: str) -> bool:
        with self.failing_as("rename", name):
            try:
                os.rename(self.path / name, self.path / new_name)
            except OSError as error:
                if error.errno in _NO_RENAME:
                    return False
                raise
        return True

    def _stat(self, name: str) -> os.stat_result | None:
        with self.failing_as("look up", name), suppress(FileNotFoundError):
            return os.stat(self.path / name)
        return None

    def _sync_directory(self, path: Path) -> None:
        if not self.durable:
            return
        opened: list[int] = []
        # No interrupt can come within a `map`, and this one closes once, however often it is run.
        closing = map(os.close, opened)
        try:
            opened.extend(map(os.open, [path], [os.O_RDONLY]))
            os.fsync(opened[0])
            list(closing)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts sync only files
                raise
        finally:
            list(closing)


class _FailingAs(AbstractContextManager[object]):
    """Turns the system's errors into ours. A class, so that each request can reuse one."""

    def __init__(self, action: str, where: str) -> None:
        self._action, self._where = action, where

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, CheckpointError):
            return
        kind = StorageError
        if isinstance(error, FileNotFoundError):
            kind = MissingFileError
        elif isinstance(error, PermissionError):
            kind = AccessDeniedError
        failure = kind(f"Cannot {self._action} {self._where!r}: {type(error).__name__}: {error}")
        failure.errno = getattr(error, "errno", None)
        raise located(failure, file=self._where) from error


def transfer_all(buffers: Sequence[Bytes], transfer: Callable[[list[Any], int], int]) -> None:
    """Repeats a vectored call, which is given the bytes done so far, until nothing is left."""
    left, size = list(buffers), sum(map(len, buffers))
    first = done = 0
    while done < size:
        while not left[first].size:
            first += 1
        count = transfer(left[first : first + _IOV_MAX], done)
        if not count:
            raise EOFError("the file ends early")
        done += count
        if done < size:
            while count >= len(left[first]):
                count -= len(left[first])
                first += 1
            left[first] = left[first][count:]


class _LocalReader:
    """A `RangeReader`. Each read borrows an open file, so an interrupt can leave no lock held."""

    def __init__(self, directory: LocalDirectory, name: str) -> None:
        self._path, self._failing = directory.path / name, directory.failing_as("read", name)
        self._idle: list[IO[bytes]] = []

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        with self._failing:
            file = self._borrow() or open(self._path, "rb", buffering=0)  # noqa: SIM115
            try:
                descriptor = file.fileno()
                transfer_all(buffers, lambda views, at: os.preadv(descriptor, views, offset + at))
            finally:
                self._idle.append(file)

    def close(self) -> None:
        while file := self._borrow():
            file.close()

    def _borrow(self) -> IO[bytes] | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


class _LocalAppender:
    """An `Appender` with its directory's settings. With a `final_name`, `close` renames it."""

    def __init__(
        self, directory: LocalDirectory, name: str, expected_size: int, final_name: str = ""
    ) -> None:
        self._directory, self._name, self._final_name = directory, name, final_name
        with directory.failing_as("create", name):
            # Exclusive, so that no save ever writes into another's file.
            self._file = open(directory.path / name, "xb", buffering=0)  # noqa: SIM115
        self._size = 0
        self._writing = directory.failing_as("write", name)
        self._closed_as: tuple[int, int] | None = None
        self._pages = HugePages(self._file.fileno(), expected_size * directory.asks_for_huge_pages)
        self._direct: DirectWriter | None = None

    def write(self, parts: Sequence[Bytes]) -> None:
        self._size += sum(map(len, parts))
        self._pages.prepare(self._size)
        with self._writing:
            if setting := self._directory.direct_io:
                self._direct = self._direct or DirectWriter(self._file.fileno(), setting)
                self._direct.write(parts)
            else:
                transfer_all(parts, lambda views, _: os.writev(self._file.fileno(), views))

    def close(self) -> None:
        with self._writing, self._file:
            if direct := self._direct:
                self._direct = None  # frees its buffer
                direct.flush()
            self._pages.trim(self._size)
            if self._directory.durable:
                os.fsync(self._file.fileno())
            self._closed_as = _identity(os.fstat(self._file.fileno()))
        if self._final_name:
            self._directory.move(self._name, self._final_name)

    def discard(self) -> None:
        if not self._file.closed:
            with suppress(OSError), self._file:
                self._closed_as = _identity(os.fstat(self._file.fileno()))
        # If someone has removed the file, its name may be another save's by now.
        with suppress(OSError):
            if self._closed_as in (None, _identity(os.stat(self._directory.path / self._name))):
                self._directory.remove(self._name)


class Patcher:
    """Writes ranges of a file that exists, and that others may write other ranges of."""

    def __init__(self, directory: LocalDirectory, name: str) -> None:
        self._failing = directory.failing_as("write", name)
        with self._failing:
            # Write-only, or an NFS client would read whole pages and write them back.
            self._file = open(directory.path / name, "wb", 0, opener=_only_to_write)  # noqa: SIM115
        self._pages = HugePages(self._file.fileno(), HUGE_PAGE)

    def write_at(self, offset: int, data: Bytes) -> None:
        if len(data) >= 2 * HUGE_PAGE:
            self._pages.prepare_range(offset, offset + len(data))
        with self._failing:
            descriptor = self._file.fileno()
            transfer_all([data], lambda views, at: os.pwritev(descriptor, views, offset + at))

    def close(self) -> None:
        with self._failing, self._file:
            os.fsync(self._file.fileno())


def _only_to_write(path: str, _: int) -> int:
    return os.open(path, os.O_WRONLY)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_mtime_ns


@dataclass
class DirectIO:
    """The setting for all of a directory's new files, and whether the filesystem refused it."""

    buffer_size: int
    is_refused: bool = not _O_DIRECT


class DirectWriter:
    """Appends to an empty file past the page cache, or as usual if the filesystem refuses.

    Such writes must be aligned, which tensors are not, so the bytes go through one reused buffer.
    """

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
