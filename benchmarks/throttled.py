"""Local files behind a bandwidth that all processes of a host share, as on a file server."""

import fcntl
import os
import struct
import time
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

PROTOCOL = "throttled"
_LEDGER = struct.Struct("dq")  # when the link is next free, and the bytes that have passed it


def bytes_passed(ledger: Path) -> int:
    return int(_LEDGER.unpack(ledger.read_bytes())[1]) if ledger.exists() else 0


def register(ledger: Path, bytes_per_second: float, *, limits_writes: bool = False) -> None:
    """Makes `throttled:///path` work. The processes share the file `ledger`."""

    def pass_through_link(size: int) -> None:
        with open(ledger, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            free_at, passed = _LEDGER.unpack(os.pread(file.fileno(), 16, 0) or bytes(16))
            arrival = max(free_at, time.monotonic()) + size / bytes_per_second
            file.truncate(0)
            file.write(_LEDGER.pack(arrival, passed + size))
        time.sleep(max(0, arrival - time.monotonic()))

    class ThrottledFile(LocalFileOpener):  # type: ignore[misc]
        def read(self, size: int = -1) -> bytes:
            data: bytes = self.f.read(size)
            pass_through_link(len(data))
            return data

        def readinto(self, buffer: Any) -> int:
            size: int = self.f.readinto(buffer)
            pass_through_link(size)
            return size

        def write(self, data: Any) -> int:
            if limits_writes:
                pass_through_link(memoryview(data).nbytes)
            size: int = self.f.write(data)
            return size

    class ThrottledFileSystem(LocalFileSystem):  # type: ignore[misc]
        protocol = PROTOCOL

        @classmethod
        def _strip_protocol(cls, path: str) -> Any:
            return super()._strip_protocol(str(path).removeprefix(f"{PROTOCOL}://"))

        def _open(self, path: str, mode: str = "rb", **_: Any) -> ThrottledFile:
            return ThrottledFile(self._strip_protocol(path), mode, fs=self)

    fsspec.register_implementation(PROTOCOL, ThrottledFileSystem)
