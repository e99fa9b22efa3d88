"""Compression as a DCP stream transform, which lets stock torch read compressed checkpoints."""

import copy
from collections.abc import Iterator
from typing import IO, cast

from dcp_ext.errors import UnsupportedFormatError
from dcp_ext.format.buffers import BLOCK_SIZE, Arena, Bytes, as_bytes, empty_bytes
from dcp_ext.format.codec import FRAME_HEADER, Codec, frame_sizes
from dcp_ext.format.streams import BlockCutter, read_up_to, stream_of
from dcp_ext.torch_compat import ExtensionRegistry, StreamTransformExtension

_NAME, _VERSION = "dcp_ext.blocks", "1"
FRAMED = f"{_NAME}/{_VERSION}"


class BlockTransform(StreamTransformExtension):
    """An item as a sequence of frames."""

    @staticmethod
    def registry_name() -> str:
        return _NAME

    @staticmethod
    def from_descriptor(version: str) -> "BlockTransform":
        if version != _VERSION:
            raise UnsupportedFormatError(f"{_NAME} version {version!r} needs a newer dcp_ext")
        return BlockTransform()

    def get_descriptor(self) -> str:
        return FRAMED

    def transform_to(self, output: IO[bytes]) -> IO[bytes]:
        codec, arena = Codec(), Arena(BLOCK_SIZE)

        def write_frame(block: Bytes) -> None:
            for part in codec.encode(block, 1, arena):
                output.write(part.data)
            arena.reset()

        return cast(IO[bytes], BlockCutter(write_frame))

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


def with_block_transform(registry: ExtensionRegistry | None) -> ExtensionRegistry:
    """A copy of a user's registry, or of the default one, that knows our transform too."""
    registry = copy.copy(registry or ExtensionRegistry())
    registry.extensions = dict(registry.extensions)
    registry.register(BlockTransform)
    return registry
