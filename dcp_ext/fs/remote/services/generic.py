"""Any other fsspec filesystem, of which little is assumed: `ls`, `_open` and a way to remove."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.caching import BaseCache
from fsspec.spec import AbstractBufferedFile

from dcp_ext.errors import StorageError
from dcp_ext.fs.remote.retries import LIMITS
from dcp_ext.fs.remote.services.base import Download, FileStatus, Multipart, Service, UploadPart
from dcp_ext.threads import in_background

T = TypeVar("T")

# Their `makedirs` creates buckets, and their renames are copies.
_OBJECT_STORES = {"s3fs", "gcsfs", "adlfs"}
# These share one connection or one file position among all calls.
_SINGLE_THREADED = {f"fsspec.implementations.{name}" for name in ("ftp", "sftp", "tar", "zip")}
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "xet_hash")  # of s3fs, gcsfs, adlfs and the Hub
_locks: "weakref.WeakKeyDictionary[Any, threading.Lock]" = weakref.WeakKeyDictionary()


class GenericService(Service):
    """Calls a filesystem's own synchronous methods, each under a deadline."""

    sends_in_order = True
    can_abort = False

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        inner = getattr(fs, "fs", None)  # of a cache or another wrapper
        modules = {base.__module__ for each in (fs, inner) for base in type(each).__mro__}
        self._is_object_store = any(name.partition(".")[0] in _OBJECT_STORES for name in modules)
        self._turn: AbstractContextManager[object] = nullcontext()
        if modules & _SINGLE_THREADED:
            self._turn = _locks.setdefault(fs, threading.Lock())
        # fsspec's own `mv` is a copy, which is no more atomic than the write.
        self.renames = not self._is_object_store and self._overrides("mv")

    def call(self, request: Callable[[], T]) -> T:
        """Runs `request` on a thread, which is left behind if it never returns."""

        def in_turn() -> T:
            with self._turn:
                return request()

        call = in_background(in_turn)
        if not call.done.wait(LIMITS.opaque_call):
            raise StorageError(f"the filesystem gave no answer in {LIMITS.opaque_call:.0f} s")
        return call.result()

    def entries(self, path: str) -> dict[str, bool]:
        listed = self._afresh(lambda: self.fs.ls(path, detail=True))
        entries = {}
        for each in listed:
            if each["name"].strip("/") != path.strip("/"):
                name = each["name"].rstrip("/").rpartition("/")[2]
                entries[name] = each["type"] == "directory" and not each.get("islink")
        return entries

    def status(self, path: str) -> FileStatus:
        found = self._afresh(lambda: self.fs.info(path))
        version = next(filter(None, map(found.get, _VERSION_FIELDS)), None)
        return FileStatus(int(found["size"] or 0), None, version)

    def modified(self, path: str) -> float | None:
        with suppress(NotImplementedError):
            return float(self._afresh(lambda: self.fs.modified(path)).timestamp())
        return None

    def is_link(self, path: str) -> bool:
        found = self._afresh(lambda: self.fs.info(path))
        return bool(found.get("islink")) or found["type"] == "link"

    def download(self, path: str, sink: Download) -> None:
        if wanted := sink.wanted:
            data = self.call(lambda: self._read(path, wanted))
            sink.begin(len(data))
        else:
            # The size first, so that a file over the limit is not read and a short read shows.
            sink.begin(self.status(path).size)
            data = self.call(lambda: self.fs.cat_file(path))
        sink.write(data)

    def put(self, path: str, data: memoryview) -> None:
        content = bytes(data)  # A filesystem may keep what it is given, and our buffers are reused.
        self.call(lambda: self.fs.pipe_file(path, content))

    def transfer(self, path: str) -> Multipart:
        return _Stream(self, path)

    def rename(self, source: str, path: str) -> None:
        self.call(lambda: self.fs.mv(source, path))

    def remove(self, path: str) -> None:
        # fsspec's own `rm` would take the path for a glob.
        only_rm = self._overrides("rm") and not (
            self._overrides("rm_file") or self._overrides("_rm")
        )
        self.call(lambda: (self.fs.rm if only_rm else self.fs.rm_file)(path))

    def make_directory(self, path: str) -> None:
        if self._is_object_store:
            return
        if self._overrides("makedirs"):
            self.call(lambda: self.fs.makedirs(path, exist_ok=True))
        else:
            with suppress(FileExistsError):
                self.call(lambda: self.fs.mkdir(path))

    def remove_directory(self, path: str) -> None:
        if not self._is_object_store:
            self.call(lambda: self.fs.rmdir(path))

    def _overrides(self, method: str) -> bool:
        own = getattr(self.fs, method)
        return getattr(own, "__func__", own) is not getattr(AbstractFileSystem, method)

    def _afresh(self, request: Callable[[], T]) -> T:
        """As `call`, with the filesystem's cached listings dropped first."""

        def forgetting() -> T:
            self.fs.invalidate_cache()
            with suppress(AttributeError):
                self.fs.dircache.clear()  # fsspec's own `invalidate_cache` leaves it
            return request()

        return self.call(forgetting)

    def _read(self, path: str, wanted: range) -> bytes:
        if self._overrides("cat_file"):
            return bytes(self.fs.cat_file(path, start=wanted.start, end=wanted.stop))
        with self.fs.open(path, "rb") as file:
            # Not through `cache_type=`, which a simple `_open` does not pass on.
            if isinstance(file, AbstractBufferedFile):
                file.cache = BaseCache(file.blocksize, file._fetch_range, file.size)
            file.seek(wanted.start)
            return bytes(file.read(len(wanted)))


class _Stream(Multipart):
    """Writes the parts to one open file, so that a failed part cannot be sent again."""

    is_repeatable = False

    def __init__(self, service: GenericService, path: str) -> None:
        self._service, self._path = service, path
        self._file: Any = None

    def begin(self) -> None:
        self._file = self._service.call(lambda: self._service.fs.open(self._path, "wb"))

    def send(self, part: UploadPart) -> None:
        content = bytes(part.data)
        self._service.call(lambda: self._file.write(content))

    def complete(self) -> None:
        self._service.call(self._file.close)

    def abort(self) -> None:
        file, self._file = self._file, None
        if isinstance(file, AbstractBufferedFile):
            file.closed = True  # Closing it, as its finalizer would, commits what it has.
            self._service.call(file.discard)
        elif file is not None:
            self._service.call(file.close)


class MemoryService(GenericService):
    """For `memory://`, which shows a file as soon as it is opened."""

    can_abort = True

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._is_object_store, self.renames = True, False

    def transfer(self, path: str) -> Multipart:
        return _Gathered(self, path)


class _Gathered(Multipart):
    """Keeps the parts in memory, and stores them at once."""

    def __init__(self, service: Service, path: str) -> None:
        self._service, self._path = service, path
        self._content = bytearray()

    def send(self, part: UploadPart) -> None:
        self._content += part.data

    def complete(self) -> None:
        self._service.put(self._path, memoryview(self._content))
        self._content = bytearray()
