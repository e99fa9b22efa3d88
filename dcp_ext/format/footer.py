"""The block table at the end of a data file."""

from typing import Annotated

import msgspec

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.buffers import Bytes, as_bytes
from dcp_ext.format.codec import MAX_BLOCK_SIZE

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_MOST_DIMENSIONS = 256
_BlockSize = Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_SIZE)]


class BlockRecord(msgspec.Struct, array_like=True, gc=False):
    stored_size: _BlockSize
    raw_size: _BlockSize
    checksum: int  # of the stored bytes


class ItemRecord(msgspec.Struct, array_like=True, gc=False):
    """An item's blocks, which follow each other from `offset`.

    With a `dtype`, the first and last block are the envelope and the others the tensor's bytes.
    Without one, the blocks are an opaque stream.
    """

    offset: Count
    blocks: list[BlockRecord]
    dtype: str | None = None
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=_MOST_DIMENSIONS)] = ()

    @property
    def stored_size(self) -> int:
        return sum([block.stored_size for block in self.blocks])


class _Footer(msgspec.Struct):
    items: list[ItemRecord]


def encode_footer(items: list[ItemRecord]) -> Bytes:
    return as_bytes(msgspec.msgpack.encode(_Footer(items)))


def decode_footer(footer: Bytes) -> dict[int, ItemRecord]:
    """The file's items by offset."""
    try:
        items = msgspec.msgpack.decode(footer.data, type=_Footer).items
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its block table is malformed ({error})") from None
    return {item.offset: item for item in items}
