"""Adapters between blocks and the file objects that DCP's stream transforms work on."""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from dcp_ext.format.buffers import BLOCK_SIZE, Bytes, as_bytes


class BlockCutter(io.RawIOBase):
    """A writable stream that emits whole blocks, and the remainder when it is closed."""

    def __init__(self, emit: Callable[[Bytes], object]) -> None:
        self._emit = emit
        self._pending = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            room = BLOCK_SIZE - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
            if len(self._pending) == BLOCK_SIZE:
                self._emit_pending()
        return size

    def close(self) -> None:
        if self._pending:
            self._emit_pending()
        super().close()

    def __del__(self) -> None:
        """Unlike other streams, one that is dropped after a failure emits nothing more."""

    def _emit_pending(self) -> None:
        block, self._pending = self._pending, bytearray()
        self._emit(as_bytes(block))


class _BlockJoiner(io.RawIOBase):
    def __init__(self, blocks: Iterator[Bytes]) -> None:
        self._blocks = blocks
        self._rest = as_bytes(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        while not len(self._rest):
            if (block := next(self._blocks, None)) is None:
                return 0
            self._rest = block
        size = min(len(out), len(self._rest))
        as_bytes(out)[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def stream_of(blocks: Iterator[Bytes]) -> IO[bytes]:
    """A readable stream of `blocks`. Each block is used up before the next is asked for."""
    return cast(IO[bytes], io.BufferedReader(_BlockJoiner(blocks)))


def read_up_to(stream: IO[bytes], size: int) -> bytes:
    """Reads `size` bytes unless the stream ends. One `read` of a transform may return fewer."""
    parts = []
    while size and (part := stream.read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
