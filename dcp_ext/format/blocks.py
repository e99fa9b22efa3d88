"""The block table at the end of a data file, and an item as blocks that are checked one by one."""

from typing import Annotated, TypeVar

import msgspec

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.format.codec import MAX_BLOCK_SIZE
from dcp_ext.format.names import check_file_names
from dcp_ext.format.transform import DELTA, is_framing
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, MiB, as_bytes, checksum
from dcp_ext.tensors.views import DTYPES, Layout

Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
MAX_DELTAS = 1000  # in one chain
_MOST_DIMENSIONS, _LARGEST_FOOTER = 256, 1024 * MiB
_Table = TypeVar("_Table")
_BlockSize = Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_SIZE)]


def block_size_for(size: int, largest: int) -> int:
    """The size of the blocks of a tensor of `size` bytes. `largest` is a power of two.

    Large blocks take fewer calls. But a block is read whole, so they are used only where twice as
    many ranks, each wanting half of the tensor, would read at most 5% more.
    """
    block = largest
    while block > BLOCK_SIZE and size % (2 * block) and 20 * block > size:
        block //= 2
    return block


class BlockRecord(msgspec.Struct, array_like=True, gc=False):
    """A block, as the block table lists it."""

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


class FileRecord(msgspec.Struct, array_like=True):
    """A data file, as the manifest lists it. Its footer's checksum ties it to one save."""

    name: str
    footer_offset: Count
    footer_size: Annotated[int, msgspec.Meta(ge=0, le=_LARGEST_FOOTER)]
    footer_checksum: int
    transforms: list[str]

    @property
    def size(self) -> int:
        return self.footer_offset + self.footer_size

    @property
    def is_delta(self) -> bool:
        return self.transforms == [DELTA]


class RawFile(msgspec.Struct):
    """A safetensors file: tensors' bytes without envelopes, as its header describes them."""

    size: int
    tensors: dict[int, tuple[Layout, list[int] | None]]  # by offset, with their blocks' checksums
    has_checksums: bool


class BaseFile(msgspec.Struct, array_like=True):
    """A data file of one of a delta's bases."""

    depth: Annotated[int, msgspec.Meta(ge=1, le=MAX_DELTAS)]  # 1 in the base, 2 in the base's base
    record: FileRecord


class ItemDelta(msgspec.Struct, array_like=True, gc=False):
    """Says which item of a base a tensor's differences are taken from."""

    base_file: Count  # its place in `base_files`
    base_offset: Count
    # For each of the tensor's blocks, the checksum of its raw bytes; None if it is stored whole.
    rebuilt: list[int | None]


class DeltaTable(msgspec.Struct):
    """What a delta's footer has besides its items."""

    base_files: list[BaseFile] = []  # of the whole chain, so that a reader can open all at once
    deltas: dict[int, ItemDelta] = {}  # by the item's offset

    def rebuilt_checksums(self, item: "StoredItem") -> list[int | None]:
        """Returns `Block.rebuilt` for each of the item's blocks."""
        if (delta := self.deltas.get(item.location.offset)) is None:
            return [None] * len(item.blocks)
        if not item.is_framed or len(delta.rebuilt) != len(item.blocks) - 2:
            raise CorruptCheckpointError("its differences do not fit its blocks")
        return [None, *delta.rebuilt, None]

    def base_of(self, item: "StoredItem") -> tuple[BaseFile, int]:
        delta = self.deltas[item.location.offset]
        return self.base_files[delta.base_file], delta.base_offset


class _Footer(msgspec.Struct):
    """The part of a footer that every data file has."""

    items: list[ItemRecord]


def encode_footer(items: list[ItemRecord], table: DeltaTable | None = None) -> Bytes:
    of_delta = msgspec.structs.asdict(table) if table else {}
    return as_bytes(msgspec.msgpack.encode({"items": items, **of_delta}))


def decode_footer(footer: Bytes) -> dict[int, ItemRecord]:
    """Returns the file's items by their offsets."""
    return {item.offset: item for item in _decode(footer, _Footer, "block table").items}


def decode_delta_table(footer: Bytes) -> DeltaTable:
    """Returns what the footer says of bases. For a file that needs none, the table is empty."""
    table = _decode(footer, DeltaTable, "table of bases")
    check_file_names(each.record.name for each in table.base_files)
    if any(delta.base_file >= len(table.base_files) for delta in table.deltas.values()):
        raise CorruptCheckpointError("it has a difference from an unknown file")
    return table


def _decode(footer: Bytes, kind: type[_Table], name: str) -> _Table:
    try:
        return msgspec.msgpack.decode(footer.data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its {name} is malformed ({error})") from None


class Block(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The unit that is read and verified: a range of a file, and its place in the tensor."""

    number: int
    offset: int  # in the file
    size: int  # as stored
    start: int  # in the tensor's bytes; negative for an envelope or a stream
    raw_size: int
    checksum: int | None  # stock has none, and nor has a delta's stack of frames
    rebuilt: int | None = None  # the checksum of its raw bytes, if they are rebuilt from a base

    def is_intact(self, stored: Bytes) -> bool:
        """Verifies the block. All come here, whether from a file or from another rank."""
        return self.checksum is None or checksum([stored]) == self.checksum

    def trimmed(self, start: int, stop: int) -> "Block":
        """Cuts a block that has no checksum down to these bytes of the tensor."""
        start, stop = max(start, self.start), min(stop, self.start + self.size)
        size = stop - start
        return Block(self.number, self.offset + start - self.start, size, start, size, None)


class StoredItem(msgspec.Struct, frozen=True):
    """An item of a data file, as the blocks in which it is read.

    With a `layout`, they are an envelope block, the tensor's blocks and another envelope block.
    Without one, they are a stream that must be decoded from its start.
    """

    key: str
    location: StorageInfo
    layout: Layout | None
    blocks: list[Block]
    has_checksums: bool
    has_crc: bool = False  # as stock's archives do, over a whole record
    stacked_size: int | None = None  # in a delta: with the frames of its bases
    held_at: tuple[str, int] | None = None  # the file and offset at which its stacks were cut off
    part: Box | None = None  # if the blocks are this box's bytes, as a peer has cut them out

    @property
    def stored_size(self) -> int:
        return self.location.length if self.stacked_size is None else self.stacked_size

    @property
    def is_framed(self) -> bool:
        """Whether each of the tensor's blocks is a frame, which must be decoded."""
        return bool(self.layout and self.location.transform_descriptors and not self.part)

    @property
    def is_long_stream(self) -> bool:
        return self.layout is None and len(self.blocks) != 1

    def with_envelope(self, data: list[Block]) -> list[Block]:
        """Adds the envelope blocks next to `data`: they cost no request, and stock needs them."""
        first, last = self.blocks[0], self.blocks[-1]
        if len(self.blocks) == 2:
            return self.blocks
        head = [first] if data and data[0].offset == first.offset + first.size else []
        tail = [last] if data and data[-1].offset + data[-1].size == last.offset else []
        return [*head, *data, *tail]

    def blocks_holding(self, elements: range | None) -> list[Block]:
        """Returns the blocks to read for these row-major elements, or for the whole item."""
        if elements is None or self.layout is None:
            return self.blocks
        itemsize = self.layout.dtype.itemsize
        start, stop = elements.start * itemsize, elements.stop * itemsize
        data = [b for b in self.blocks[1:-1] if b.start < stop and start < b.start + b.raw_size]
        if not self.has_checksums:
            data = [block.trimmed(start, stop) for block in data]
        return self.with_envelope(data)


def from_record(key: str, location: StorageInfo, record: ItemRecord | None) -> StoredItem:
    """Makes an item of an entry in our block table, which it checks against `location`."""
    if not location.length:
        return StoredItem(key, location, None, [], has_checksums=True)
    if record is None:
        raise CorruptCheckpointError("the block table does not have it")
    layout, itemsize = None, 1
    transforms = location.transform_descriptors
    if record.dtype is not None and (not transforms or is_framing(transforms)):
        if record.dtype not in DTYPES:
            raise UnsupportedFormatError(
                f"{key!r} has the dtype {record.dtype!r:.50}, which needs a newer torch."
            )
        layout = Layout(DTYPES[record.dtype], record.shape)
        itemsize = layout.dtype.itemsize
    blocks = []
    offset, start, last = record.offset, 0, len(record.blocks) - 1
    for number, block in enumerate(record.blocks):
        size, raw_size, position = block.stored_size, block.raw_size, -1
        if size != raw_size and not transforms:
            raise CorruptCheckpointError("a block that is not compressed has two sizes")
        if layout and 0 < number < last:
            if raw_size % itemsize:
                raise CorruptCheckpointError("a block ends inside an element")
            position, start = start, start + raw_size
        blocks.append(Block(number, offset, size, position, raw_size, block.checksum))
        offset += size
    if offset - record.offset != location.length:
        raise CorruptCheckpointError("the block table disagrees with the metadata")
    if layout and (start != layout.size or last < 1):
        raise CorruptCheckpointError("the blocks do not add up to the tensor")
    return StoredItem(key, location, layout, blocks, has_checksums=True)


def stock_stream(key: str, location: StorageInfo, block_size: int) -> StoredItem:
    """Makes an item of one of stock's, which is read as an opaque stream."""
    offsets = range(location.offset, location.offset + location.length, block_size)
    blocks = []
    for number, offset in enumerate(offsets):
        size = min(block_size, offsets.stop - offset)
        blocks.append(Block(number, offset, size, -1, size, None))
    return StoredItem(key, location, None, blocks, has_checksums=False, has_crc=True)


def stock_tensor(key: str, location: StorageInfo, layout: Layout, data_at: int) -> StoredItem:
    """Makes an item of one of stock's archives, whose tensor begins at byte `data_at`."""
    tail_size = location.length - data_at - layout.size
    if not 0 < tail_size <= BLOCK_SIZE:
        raise CorruptCheckpointError("the tensor's size disagrees with its archive's")
    blocks = _tensor_blocks(location, layout, data_at, None, BLOCK_SIZE)
    return StoredItem(key, location, layout, blocks, has_checksums=False, has_crc=True)


def raw_tensor(key: str, location: StorageInfo, file: RawFile, largest: int) -> StoredItem:
    """Makes an item of a safetensors tensor. Without checksums, blocks have `largest` bytes."""
    layout, checksums = file.tensors[location.offset]
    blocks = _tensor_blocks(location, layout, 0, checksums, BLOCK_SIZE if checksums else largest)
    return StoredItem(key, location, layout, blocks, file.has_checksums)


def _tensor_blocks(
    location: StorageInfo, layout: Layout, data_at: int, checksums: list[int] | None, step: int
) -> list[Block]:
    first, tail_size = location.offset + data_at, location.length - data_at - layout.size
    blocks = [Block(0, location.offset, data_at, -1, data_at, None)]
    for number, start in enumerate(range(0, layout.size, step)):
        size, known = min(step, layout.size - start), checksums[number] if checksums else None
        blocks.append(Block(number + 1, first + start, size, start, size, known))
    return [*blocks, Block(len(blocks), first + layout.size, tail_size, -1, tail_size, None)]
