"""Blocks as a DCP stream transform, which lets stock torch read compressed checkpoints."""

import copy
import io
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, cast

from dcp_ext.compat.internals import ExtensionRegistry, StreamTransformExtension
from dcp_ext.errors import UnsupportedFormatError
from dcp_ext.format.codec import FRAME_HEADER, Codec, frame_sizes
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, as_bytes, empty_bytes

_NAME, _VERSION = "dcp_ext.blocks", "1"
FRAMED = f"{_NAME}/{_VERSION}"
DELTA = f"{_NAME}/2"  # frames, of which some need a base; any reader but ours must refuse them


def is_framing(descriptors: Sequence[str] | None) -> bool:
    """Whether each block of such an item is a frame that can be decoded by itself."""
    return list(descriptors or ()) in ([FRAMED], [DELTA])


class BlockTransform(StreamTransformExtension):
    """Reads an item that is stored as a sequence of frames."""

    @staticmethod
    def registry_name() -> str:
        return _NAME

    @staticmethod
    def from_descriptor(version: str) -> "BlockTransform":
        if f"{_NAME}/{version}" == DELTA:
            raise UnsupportedFormatError(
                "This is a delta, which only CheckpointReader loads. dcp-ext convert makes an "
                "ordinary checkpoint of it."
            )
        if version != _VERSION:
            raise UnsupportedFormatError(f"{_NAME} version {version!r} needs a newer dcp_ext")
        return BlockTransform()

    def get_descriptor(self) -> str:
        return FRAMED

    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        raise TypeError("This transform only reads. CheckpointWriter writes the frames itself.")

    def transform_from(self, input: IO[bytes]) -> IO[bytes]:
        return stream_of(_decoded_frames(input))


def _decoded_frames(stream: IO[bytes]) -> Iterator[Bytes]:
    codec = Codec()
    while header := read_up_to(stream, FRAME_HEADER.size):
        raw_size, body_size = frame_sizes(header)
        block = empty_bytes(raw_size)
        codec.decode(as_bytes(header + read_up_to(stream, body_size)), block)
        yield block


def extension_registry() -> ExtensionRegistry:
    """A registry with which stock's `FileSystemReader` opens compressed checkpoints.

    Pass it as `_extension_registry=`. Stock's reader verifies no checksums.
    """
    return with_block_transform(None)


def untransform(descriptors: Sequence[str], stream: IO[bytes]) -> IO[bytes]:
    """Undoes our transform and stock's. Any other is a `ValueError`."""
    for extension in extension_registry().from_descriptor_list(descriptors):
        stream = cast(StreamTransformExtension, extension).transform_from(stream)
    return stream


def with_block_transform(registry: ExtensionRegistry | None) -> ExtensionRegistry:
    """A copy of a user's registry, or of the default one, that knows our transform too."""
    registry = copy.copy(registry or ExtensionRegistry())
    registry.extensions = dict(registry.extensions)
    registry.register(BlockTransform)
    return registry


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
    """A raw stream of the blocks that an iterator yields."""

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
