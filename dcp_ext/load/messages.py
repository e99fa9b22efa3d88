"""What a source sends of the pieces that it reads, with all that is needed to check them.

Blocks travel as they are stored. Where ranks want different columns of them, the source decodes
them, and cuts out each receiver set's part.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import msgspec

from dcp_ext.engine.data_file import NamingDamage
from dcp_ext.engine.pipeline import Worker
from dcp_ext.engine.read_loop import BlockRead, BufferSink, coalesce, fill_sinks
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import ItemAddress
from dcp_ext.format.differences import decode_block
from dcp_ext.load.requests import ReadRequests
from dcp_ext.planning.routing import Piece, Transfer
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import Bytes, as_bytes, checksum, empty_bytes
from dcp_ext.tensors.views import DTYPE_NAMES, DTYPES, Layout, parts_within

_ALIGNMENT = 16
_NO_BLOCK = Block(0, 0, 0, -1, 0, None)  # keeps an empty item's place in its message


class MessageEntry(msgspec.Struct, array_like=True):
    """Blocks of one of a transfer's pieces."""

    piece: int
    layout: tuple[str, tuple[int, ...], tuple[int, ...] | None] | None
    has_checksums: bool
    has_crc: bool
    stacked_size: int | None
    held_at: ItemAddress | None
    is_whole: bool
    blocks: list[Block]
    part: Box | None = None

    @classmethod
    def of(cls, piece: int, item: StoredItem, blocks: list[Block]) -> "MessageEntry":
        layout = item.layout
        described = (DTYPE_NAMES[layout.dtype], layout.shape, layout.order) if layout else None
        is_whole = len(blocks) == len(item.blocks)
        traits = item.has_checksums, item.has_crc, item.stacked_size, item.held_at
        return cls(piece, described, *traits, is_whole, blocks)

    def item(self, piece: Piece) -> StoredItem:
        """What a receiver knows of the item. It lists blocks only if these are all of them."""
        layout = Layout(DTYPES[self.layout[0]], *self.layout[1:]) if self.layout else None
        blocks = self.blocks if self.is_whole else []
        traits = self.has_checksums, self.has_crc, self.stacked_size, self.held_at
        return StoredItem(piece.key, piece.location, layout, blocks, *traits, self.part)


Delivery: TypeAlias = tuple[MessageEntry, list[tuple[Block, Bytes]]]


class Message(msgspec.Struct, array_like=True):
    entries: list[MessageEntry] = []
    is_last: bool = True  # of its transfer
    failure: str | None = None

    @property
    def size(self) -> int:
        return sum(_padded(block) for entry in self.entries for block in entry.blocks)

    def encode(self) -> Bytes:
        return as_bytes(bytearray(msgspec.msgpack.encode(self)))

    @classmethod
    def decode(cls, header: Bytes) -> "Message":
        return msgspec.msgpack.decode(header.data, type=cls)

    def deliveries(self, data: Bytes) -> Iterator[Delivery]:
        for entry in self.entries:
            blocks = []
            for block in entry.blocks:
                blocks.append((block, data[: block.size]))
                data = data[_padded(block) :]
            yield entry, blocks


Outgoing: TypeAlias = tuple[Message, Bytes]


def _padded(block: Block) -> int:
    return block.size + -block.size % _ALIGNMENT


def plan_messages(transfer: Transfer, requests: ReadRequests, limit: int) -> Iterator[Message]:
    """Cuts a transfer into messages that decode to about `limit` bytes. Each piece is in some."""
    items = [requests.item_of(piece) for piece in transfer.pieces]
    blocks = (
        (number, block, max(block.size, block.raw_size))
        for number, (piece, item) in enumerate(zip(transfer.pieces, items, strict=True))
        for block in item.blocks_holding(piece.elements) or [_NO_BLOCK]
    )
    groups = list(coalesce(blocks, limit, adjacent=False))
    for group, _ in groups:
        entries = [
            MessageEntry.of(number, items[number], [b for _, b, _ in of if b is not _NO_BLOCK])
            for number, of in itertools.groupby(group, lambda each: each[0])
        ]
        yield Message(entries, is_last=group is groups[-1][0])


def read_message(
    message: Message, transfer: Transfer, requests: ReadRequests, worker: Worker
) -> list[Outgoing]:
    """Reads and verifies a message's blocks, and gives each receiver set's part of them."""
    pieces, data = transfer.pieces, empty_bytes(message.size)
    by_file: dict[str, list[BlockRead]] = defaultdict(list)
    for entry, blocks in message.deliveries(data):
        piece = pieces[entry.piece]
        sink = BufferSink(piece.key, {block.number: buffer for block, buffer in blocks})
        by_file[piece.location.relative_path] += ((sink, b, b.size) for b, _ in blocks)
    for name, reads in by_file.items():
        fill_sinks(requests.files[name], reads, len(data), worker)
        requests.files[name].close()
    if pieces[0].boxes:
        decoded = [_decoded(*each, pieces, requests, worker) for each in message.deliveries(data)]
        numbers = range(len(transfer.receiver_sets))
        return [_cut(decoded, pieces, number, is_last=message.is_last) for number in numbers]
    for entry, blocks in message.deliveries(data):
        if not entry.has_checksums or entry.stacked_size is not None:
            entry.blocks = [_checksummed(*each) for each in blocks]
    return [(message, data)]


def _checksummed(block: Block, content: Bytes) -> Block:
    """For the journey, if no stored checksum covers these bytes."""
    return msgspec.structs.replace(block, checksum=checksum([content]))


def _decoded(
    entry: MessageEntry,
    blocks: list[tuple[Block, Bytes]],
    pieces: Sequence[Piece],
    requests: ReadRequests,
    worker: Worker,
) -> Delivery:
    """A tensor's own bytes. What was pickled stays as it is stored, and goes to all."""
    piece = pieces[entry.piece]
    if not (item := requests.item_of(piece)).layout:
        return entry, blocks
    decoded = []
    with NamingDamage(item.key, requests.files[item.location.relative_path].url):
        if not all(box.lies_within(item.layout.shape) for box in piece.boxes):
            raise CorruptCheckpointError("its shape is not the metadata's")
        for block, stored in (each for each in blocks if each[0].start >= 0):
            raw = worker.arena.take(block.raw_size) if item.is_framed else stored
            if item.is_framed:
                decode_block(block, stored, raw, worker.codec)
            decoded.append((block, raw))
    return entry, decoded


def _cut(
    decoded: Sequence[Delivery], pieces: Sequence[Piece], number: int, *, is_last: bool
) -> Outgoing:
    message, contents = Message([], is_last), []
    for whole, blocks in decoded:
        piece = pieces[whole.piece]
        message.entries.append(entry := msgspec.structs.replace(whole, blocks=[]))
        if layout := whole.item(piece).layout:
            entry.part, entry.is_whole = piece.boxes[number], False
        for block, content in blocks:
            views = [content]
            if layout:
                start, views = parts_within(piece.boxes[number], layout, block.start, content)
                size = sum(view.size for view in views)
                block = Block(block.number, 0, size, start, size, None)
            if views:
                entry.blocks.append(block)
                contents.append(views)
    data, in_order = empty_bytes(message.size), iter(contents)
    for entry, places in message.deliveries(data):
        for _, place in places:
            for view in next(in_order):
                place[: view.size].reshape(view.shape)[...] = view
                place = place[view.size :]
        entry.blocks = [_checksummed(*each) for each in places]
    return message, data
