"""A directory behind a URL: each operation is a service's request, retried."""

import copy
import functools
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from dcp_ext.errors import AccessDeniedError, StorageError, logger, warn
from dcp_ext.fs.directory import Appender, Directory, MissingFileError, temporary_name
from dcp_ext.fs.local import transfer_all
from dcp_ext.fs.remote.retries import RangeIgnoredError, Retrier, Tally
from dcp_ext.fs.remote.services import open_service
from dcp_ext.fs.remote.services.base import Download, FileStatus, Scatter, Whole
from dcp_ext.fs.remote.upload import RemoteAppender, Senders, Spool
from dcp_ext.fs.secrets import redact_url, scrub
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.threads import side_by_side

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16


class RemoteDirectory(Directory):
    """A `Directory` at a URL. It works only in the process that opened it."""

    is_local = False

    def __init__(self, url: str, options: Mapping[str, Any], tally: Tally | None = None) -> None:
        self.url = redact_url(url)
        self.retrier = Retrier(tally or Tally(), lambda text: scrub(text, url, options))
        self.senders = Senders()
        self.service, self.root = self.retrier.run(
            f"open {self.url!r}", lambda: open_service(url, options)
        )
        self.retrier.renew = self.service.renew

    def child(self, name: str) -> "RemoteDirectory":
        child = copy.copy(self)
        child.url, child.root = self.url_of(name), self._path_of(name)
        return child

    def parents(self) -> list["RemoteDirectory"]:
        above, slash, _ = self.root.rstrip("/").rpartition("/")
        if not slash or above.endswith("/"):  # It is a bucket, or a host.
            return []
        parent, (service, _, path) = copy.copy(self), self.url.partition("://")
        parent.url = f"{service}://{path.rstrip('/').rpartition('/')[0] or '/'}"
        parent.root = above or "/"
        return [parent]

    def prepare(self) -> None:
        self._ask("create", "", self.service.make_directory)

    def names(self) -> list[str]:
        return list(self._entries())

    def file_names(self) -> list[str]:
        return [name for name, is_directory in self._entries().items() if not is_directory]

    def identity(self, name: str) -> object:
        status = self._status(name)
        return (self.url_of(name), *status) if status and status.version else None

    def is_link(self) -> bool:
        return bool(self._ask_if_there("look up", "", self.service.is_link))

    def size(self, name: str) -> int | None:
        status = self._status(name)
        return status.size if status else None

    def modified(self, name: str) -> float | None:
        return self._ask_if_there("look up", name, self.service.modified)

    def read(self, name: str, limit: int | None = None) -> bytes:
        content = io.BytesIO()
        try:
            self._download(name, Whole(content, limit))
        except AccessDeniedError as error:
            raise AccessDeniedError(f"{error}{self.service.denial_hint}") from None
        return content.getvalue()

    def reader(self, name: str) -> "_RemoteReader":
        return _RemoteReader(self.url_of(name), functools.partial(self._download, name))

    def create(self, name: str, expected_size: int) -> RemoteAppender:
        upload = self._upload(name, expected_size)
        upload.on_discard = functools.partial(self.remove, name)
        return upload

    def publish(self, name: str, expected_size: int) -> Appender:
        if not self.service.renames:
            start = functools.partial(self._upload, name, expected_size)
            return start() if self.service.can_abort else Spool(start)
        temporary = temporary_name(name)
        upload = self.create(temporary, expected_size)
        upload.on_close = functools.partial(self._rename, temporary, name)
        return upload

    def check_can_publish(self, spare_name: Callable[[], str]) -> None:
        if self.url.startswith("hf://") and not self.url.startswith("hf://buckets/"):
            warn(
                "A Hugging Face repository makes a commit of every file that a save writes or "
                "removes, and the Hub limits commits per hour. Save elsewhere, then upload."
            )

    def mark(self, name: str) -> bool:
        self._ask("create", name, lambda path: self.service.put(path, memoryview(b"")))
        return True

    def for_each(self, items: Iterable[T], action: Callable[[T], None]) -> None:
        side_by_side(action, items, _REQUESTS_AT_ONCE)

    def remove(self, name: str) -> None:
        self._ask_if_there("remove", name, self.service.remove)

    def remove_if_empty(self) -> None:
        if not self._entries():
            self._ask_if_there("remove", "", self.service.remove_directory)

    def remove_tree(self) -> None:
        if self.is_link():
            self.remove("")
            return
        entries = self._entries()
        self.for_each([name for name in entries if not entries[name]], self.remove)
        for name in filter(entries.get, entries):
            self.child(name).remove_tree()
        self._ask_if_there("remove", "", self.service.remove_directory)

    def sync(self) -> None:
        """Does nothing: a service has made a file durable by the time that it acknowledges it."""

    def _path_of(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def _ask(self, action: str, name: str, request: Callable[[str], T]) -> T:
        """Calls `request` with the path of `name`, and repeats it where that may help."""
        where, path = self.url_of(name) if name else self.url, self._path_of(name)
        return self.retrier.run(f"{action} {where!r}", lambda: request(path))

    def _ask_if_there(self, action: str, name: str, request: Callable[[str], T]) -> T | None:
        with suppress(MissingFileError):
            return self._ask(action, name, request)
        return None

    def _entries(self) -> dict[str, bool]:
        entries = self._ask_if_there("list", "", self.service.entries) or {}
        return {name: entries[name] for name in entries if name not in ("", ".", "..")}

    def _status(self, name: str) -> FileStatus | None:
        return self._ask_if_there("look up", name, self.service.status)

    def _download(self, name: str, sink: Download) -> None:
        def request(path: str) -> None:
            # Nothing may be wanted, as when the connection broke after the last byte.
            if sink.wanted is None or sink.wanted:
                self.service.download(path, sink)
                sink.end()

        self._ask("read", name, request)

    def _upload(self, name: str, size: int) -> RemoteAppender:
        path, url = self._path_of(name), self.url_of(name)
        return RemoteAppender(self.service, path, url, size, self.retrier, self.senders)

    def _rename(self, temporary: str, name: str) -> None:
        source, attempts = self._path_of(temporary), 0

        def request(path: str) -> None:
            nonlocal attempts
            attempts += 1
            self.service.rename(source, path)

        try:
            self._ask("replace", name, request)
        except StorageError:
            # An attempt whose answer was lost may have done it.
            if attempts == 1 or self._status(temporary) or not self._status(name):
                raise


class _RemoteReader:
    """A `RangeReader`. If the server ignores ranges, it reads from a local copy of the file."""

    def __init__(self, url: str, download: Callable[[Download], None]) -> None:
        self._url, self._download = url, download
        self._copy: Whole | None = None
        self._copying = threading.Lock()

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        if self._copy is None:
            with suppress(RangeIgnoredError):
                return self._download(Scatter(offset, buffers))
        copy = self._local_copy().file.fileno()
        try:
            transfer_all(buffers, lambda views, done: os.preadv(copy, views, offset + done))
        except (OSError, EOFError) as error:
            raise StorageError(f"Cannot read {self._url!r}: {error}") from error

    def close(self) -> None:
        """Keeps any local copy until this reader is dropped, as it would be fetched again."""

    def _local_copy(self) -> Whole:
        with self._copying:
            if self._copy is None:
                logger.info("%r comes only whole, so it goes to a temporary file.", self._url)
                copy = Whole(tempfile.TemporaryFile())  # noqa: SIM115
                weakref.finalize(copy, copy.file.close)
                self._download(copy)
                self._copy = copy
            return self._copy
