"""The messages of an exchange: blocks as they are stored, with what is needed to check them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import msgspec

from dcp_ext.format.archive import Layout
from dcp_ext.format.buffers import Bytes, as_bytes, checksum, empty_bytes
from dcp_ext.format.envelope import DTYPE_NAMES, DTYPES
from dcp_ext.planning.transfers import Piece, Transfer
from dcp_ext.storage.needs import ReadRequests
from dcp_ext.storage.reading import continues
from dcp_ext.storage.stored import Block, StoredItem

_ALIGNMENT = 16


class MessageEntry(msgspec.Struct, array_like=True):
    """Blocks of one of a transfer's pieces."""

    piece: int
    layout: tuple[str, tuple[int, ...], tuple[int, ...] | None] | None
    has_checksums: bool
    is_whole: bool
    blocks: list[Block]

    def item(self, piece: Piece) -> StoredItem:
        """What a receiver knows of the item. It lists blocks only if these are all of them."""
        layout = Layout(DTYPES[self.layout[0]], *self.layout[1:]) if self.layout else None
        blocks = self.blocks if self.is_whole else []
        return StoredItem(piece.key, piece.location, layout, blocks, self.has_checksums)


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


def _padded(block: Block) -> int:
    return block.size + -block.size % _ALIGNMENT


def plan_messages(transfer: Transfer, requests: ReadRequests, limit: int) -> Iterator[Message]:
    """Cuts a transfer into messages that decode to about `limit` bytes. Each piece is in some."""
    message, size = Message(is_last=False), 0
    for number, piece in enumerate(transfer.pieces):
        item = requests.of(piece).item
        assert item
        layout = item.layout
        described = (DTYPE_NAMES[layout.dtype], layout.shape, layout.order) if layout else None
        entry = MessageEntry(number, described, item.has_checksums, False, [])
        for block in item.blocks_holding(piece.elements):
            if size >= limit:
                if entry.blocks:
                    message.entries.append(entry)
                    entry = msgspec.structs.replace(entry, blocks=[])
                yield message
                message, size = Message(is_last=False), 0
            entry.blocks.append(block)
            size += block.raw_size
        entry.is_whole = len(entry.blocks) == len(item.blocks)
        message.entries.append(entry)
    message.is_last = True
    yield message


def read_message(
    message: Message, data: Bytes, pieces: Sequence[Piece], requests: ReadRequests
) -> None:
    """Reads and verifies a message's blocks into `data`."""
    located = [
        (pieces[entry.piece], block, buffer)
        for entry, blocks in message.deliveries(data)
        for block, buffer in blocks
    ]
    for name, in_file in itertools.groupby(located, lambda at: at[0].location.relative_path):
        run: list[tuple[str, Block, Bytes]] = []
        for piece, block, buffer in in_file:
            if run and not continues(run[-1][1], block):
                requests.files[name].read(run, empty_bytes)
                run = []
            run.append((piece.key, block, buffer))
        requests.files[name].read(run, empty_bytes)
        requests.files[name].close()
    for entry, blocks in message.deliveries(data):
        if not entry.has_checksums:  # Stock's blocks get one for the journey.
            entry.blocks = [
                msgspec.structs.replace(block, checksum=checksum([buffer]))
                for block, buffer in blocks
            ]
