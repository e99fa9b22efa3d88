"""A directory behind an fsspec URL. This is the only module that calls fsspec."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import fsspec

from dcp_ext.format.buffers import Bytes, MiB, as_bytes
from dcp_ext.storage.directory import Appender, Directory, Renaming, temporary_name
from dcp_ext.storage.secrets import redact_urls, scrub

PART_SIZE = 8 * MiB
_MOST_PARTS = 9_000  # S3 allows 10,000, and sizes are known only roughly

# These have no directories, show an object only once it is whole, and rename by copying.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory"}


class RemoteDirectory(Directory):
    is_local = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = redact_urls(url)
        self._secret_url, self._options = url, options
        with self._failing_as("open"):
            self.fs, root = fsspec.url_to_fs(url, **options)
        self._root = root.rstrip("/")
        protocols = self.fs.protocol
        self._is_object_store = bool(
            _OBJECT_STORES & ({protocols} if isinstance(protocols, str) else {*protocols})
        )

    def path_of(self, name: str) -> str:
        return f"{self._root}/{name}"

    def child(self, name: str) -> "RemoteDirectory":
        child = copy.copy(self)
        child.url, child._root = self.url_of(name), self.path_of(name)
        return child

    def prepare(self) -> None:
        # On an object store this would create a bucket whose name was mistyped.
        if not self._is_object_store:
            with self._failing_as("create"):
                self.fs.makedirs(self._root, exist_ok=True)

    def names(self) -> list[str]:
        with self._failing_as("list"), suppress(FileNotFoundError):
            self.fs.invalidate_cache(self._root)
            paths = self.fs.ls(self._root, detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def size(self, name: str) -> int | None:
        with self._failing_as("look up", name), suppress(FileNotFoundError):
            self.fs.invalidate_cache(self._root)
            return int(self.fs.info(self.path_of(name))["size"])
        return None

    def modified(self, name: str) -> float | None:
        with self._failing_as("look up", name), suppress(FileNotFoundError, NotImplementedError):
            return float(self.fs.modified(self.path_of(name)).timestamp())
        return None

    def read(self, name: str, limit: int | None = None) -> bytes:
        if limit is not None:
            self._check_size(name, self.size(name) or 0, limit)
        with self._failing_as("read", name):
            self.fs.invalidate_cache(self._root)
            return bytes(self.fs.cat_file(self.path_of(name)))

    def reader(self, name: str) -> "_RemoteReader":
        return _RemoteReader(self, name)

    def create(self, name: str, expected_size: int) -> "_RemoteAppender":
        return _RemoteAppender(self, name, max(PART_SIZE, expected_size // _MOST_PARTS))

    def mark(self, name: str) -> bool:
        with self._failing_as("create", name):
            self.fs.pipe_file(self.path_of(name), b"")
        return True

    def publish(self, name: str, expected_size: int) -> Appender:
        # fsspec's own `mv` is a copy, which is no more atomic than the write.
        if self._is_object_store or type(self.fs).mv is fsspec.AbstractFileSystem.mv:
            file = self.create(name, expected_size)
            file.replaces = True
            return file
        temporary = temporary_name(name)

        def rename() -> None:
            with self._failing_as("replace", name):
                self.fs.mv(self.path_of(temporary), self.path_of(name))

        return Renaming(self.create(temporary, expected_size), rename)

    def replace(self, name: str, data: bytes) -> None:
        if not self._is_object_store:
            return super().replace(name, data)
        with self._failing_as("write", name):
            self.fs.pipe_file(self.path_of(name), data)
        return None

    def remove_tree(self) -> None:
        with self._failing_as("remove"), suppress(FileNotFoundError):
            self.fs.invalidate_cache(self._root)
            for entry in self.fs.ls(self._root, detail=True):
                name = entry["name"].rstrip("/").rpartition("/")[2]
                if entry["type"] == "directory" and not entry.get("islink"):
                    self.child(name).remove_tree()
                else:
                    self.remove(name)
            if not self._is_object_store:
                self.fs.rmdir(self._root)

    def remove(self, name: str) -> None:
        with self._failing_as("remove", name), suppress(FileNotFoundError):
            self.fs.rm_file(self.path_of(name))  # `rm` would take the path for a glob

    def sync(self) -> None:
        """A service has made a file durable by the time that it acknowledges it."""

    def _describe(self, error: Exception) -> str:
        return scrub(super()._describe(error), self._secret_url, self._options)


class _RemoteReader:
    def __init__(self, directory: RemoteDirectory, name: str) -> None:
        self._directory, self._name = directory, name

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        directory, size = self._directory, sum(map(len, buffers))
        if not size:
            return
        with directory._failing_as("read", self._name):
            path = directory.path_of(self._name)
            data = as_bytes(directory.fs.cat_file(path, start=offset, end=offset + size))
            if len(data) != size:
                raise EOFError(f"asked for {size} bytes and got {len(data)}")
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def close(self) -> None:
        pass


class _RemoteAppender:
    replaces = False

    def __init__(self, directory: RemoteDirectory, name: str, part_size: int) -> None:
        self._directory, self._name = directory, name
        with directory._failing_as("create", name):
            self._file = directory.fs.open(directory.path_of(name), "wb", block_size=part_size)

    def write(self, parts: Sequence[Bytes]) -> None:
        with self._directory._failing_as("write", self._name):
            for part in parts:
                # Bytes, because a filesystem may keep what it is given, and our buffers are reused.
                self._file.write(part.tobytes())

    def close(self) -> None:
        with self._directory._failing_as("write", self._name):
            self._file.close()

    def discard(self) -> None:
        with suppress(Exception):
            self._file.discard()  # aborts a multipart upload
        if self.replaces:
            self._file.closed = True
            return
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self._directory.remove(self._name)
