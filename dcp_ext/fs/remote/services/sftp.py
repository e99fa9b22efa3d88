"""SFTP, over sshfs's connection, which is made anew when it breaks.

sshfs's own `cat_file` ignores ranges, and its `mv` may fall back on a copy.
"""

import functools
import stat
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from asyncssh import HostKeyNotVerifiable, SFTPClient, SFTPClientFile, SFTPOpUnsupported

from dcp_ext.errors import StorageError
from dcp_ext.fs.remote.retries import LIMITS, TransientError, kind_of
from dcp_ext.fs.remote.services.base import Download, FileStatus, Multipart, Service, UploadPart
from dcp_ext.fs.remote.services.event_loop import alive, blocking
from dcp_ext.tensors.buffers import MiB

T = TypeVar("T")

_STEP = MiB  # asyncssh sends the packets of one step without waiting for each


class SftpService(Service):
    """Calls asyncssh's SFTP client, on one connection for all threads."""

    renames = True

    def __init__(self, filesystem: Any, options: dict[str, Any]) -> None:
        self._filesystem, self._options = filesystem, options
        self._link: tuple[Any, SFTPClient] | None = None
        self._failure: Exception | None = None
        self._connecting = threading.Lock()

    @staticmethod
    def root_of(filesystem: Any, origin: str, path: str) -> str:
        # SFTP takes a relative path from the home directory.
        is_at_home = f"{path}/".startswith("/~/")
        return f".{path[2:]}".rstrip("/") if is_at_home else path.rstrip("/") or path or "."

    def ask(self, request: Callable[[SFTPClient], Coroutine[Any, Any, T]]) -> T:
        """Runs a request. After a transient failure, the next one gets a new connection."""
        link = fs, sftp = self._connect()
        try:
            return blocking(request)(sftp)
        except Exception as error:
            if kind_of(error) is not TransientError and not fs.client.is_closed():
                raise
            if self._link is link:
                self._link = None
            fs.loop.call_soon_threadsafe(fs.client.abort)
            raise TransientError(f"{type(error).__name__}: {error}") from None

    def entries(self, path: str) -> dict[str, bool]:
        async def request(sftp: SFTPClient) -> dict[str, bool]:
            entries = {}
            async for each in sftp.scandir(path):
                alive()
                entries[str(each.filename)] = stat.S_ISDIR(each.attrs.permissions or 0)
            return entries

        return self.ask(request)

    def status(self, path: str) -> FileStatus:
        found = self.ask(lambda sftp: sftp.stat(path))
        return FileStatus(found.size or 0, found.mtime)

    def is_link(self, path: str) -> bool:
        return self.ask(lambda sftp: sftp.islink(path))

    def download(self, path: str, sink: Download) -> None:
        async def request(sftp: SFTPClient) -> None:
            async with sftp.open(path, "rb") as file:
                wanted = sink.wanted or range((await file.stat()).size or 0)
                sink.begin(len(wanted))
                for start in wanted[::_STEP]:
                    size = min(_STEP, wanted.stop - start)
                    chunk: bytes = await file.read(size, start)
                    alive()
                    sink.write(chunk)
                    if len(chunk) < size:
                        return

        self.ask(request)

    def put(self, path: str, data: memoryview) -> None:
        self.write(path, "wb", 0, data, sync=True)

    def write(self, path: str, mode: str, offset: int, data: memoryview, *, sync: bool) -> None:
        async def request(sftp: SFTPClient) -> None:
            file: SFTPClientFile
            async with sftp.open(path, mode) as file:
                for start in range(0, len(data), _STEP):
                    alive()
                    await file.write(bytes(data[start : start + _STEP]), offset + start)
                if sync:
                    alive(LIMITS.opaque_call)
                    with suppress(SFTPOpUnsupported):
                        await file.fsync()

        self.ask(request)

    def transfer(self, path: str) -> Multipart:
        return _AtOffsets(self, path)

    def rename(self, source: str, path: str) -> None:
        async def request(sftp: SFTPClient) -> None:
            with suppress(SFTPOpUnsupported):
                return await sftp.posix_rename(source, path)
            if await sftp.exists(path):
                raise StorageError(
                    "the server lacks the posix-rename extension, so it cannot replace a file "
                    "safely. Save to a new path"
                )
            return await sftp.rename(source, path)

        self.ask(request)

    def remove(self, path: str) -> None:
        self.ask(lambda sftp: sftp.remove(path))

    def make_directory(self, path: str) -> None:
        self.ask(lambda sftp: sftp.makedirs(path, exist_ok=True))

    def remove_directory(self, path: str) -> None:
        self.ask(lambda sftp: sftp.rmdir(path))

    def _connect(self) -> tuple[Any, SFTPClient]:
        """Returns a live connection. Threads that waited for a failed attempt share its failure."""
        seen = self._failure
        with self._connecting:
            if self._link and not self._link[0].client.is_closed():
                return self._link
            if self._failure and self._failure is not seen:
                raise self._failure
            # Keep-alives reveal a dead server during a long `fsync`.
            timeouts = {"timeout": LIMITS.stall, "keepalive_interval": LIMITS.stall / 2}
            try:
                fs = self._filesystem(**timeouts | self._options)
                link = self._link = fs, _start_sftp(fs, self._options.get("sftp_client_kwargs"))
            except HostKeyNotVerifiable as error:
                self._failure = StorageError(
                    f"{error.reason}. Connect once with ssh to add it to ~/.ssh/known_hosts, or "
                    "name another file with known_hosts in storage_options"
                )
                raise self._failure from None
            except Exception as error:
                self._failure = error
                raise
            return link


@blocking
async def _start_sftp(fs: Any, options: dict[str, Any] | None) -> SFTPClient:
    sftp: SFTPClient = await fs.client.start_sftp_client(**options or {})
    return sftp


class _AtOffsets(Multipart):
    """Writes each part at its offset in the file."""

    def __init__(self, service: SftpService, path: str) -> None:
        self._write = functools.partial(service.write, path)

    def begin(self) -> None:
        self._write("wb", 0, memoryview(b""), sync=False)

    def send(self, part: UploadPart) -> None:
        self._write("r+b", part.offset, part.data, sync=False)

    def complete(self) -> None:
        self._write("r+b", 0, memoryview(b""), sync=True)
