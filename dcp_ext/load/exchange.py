"""Runs one rank's transfers: a piece is read once and passed down a tree of those who need it.

Blocks travel as they are stored, with what is needed to check them. Every rank keeps to the
schedule whatever fails on it, since others are waiting. A source that cannot read sends the reason
in place of the data, and the first failure is raised at the end.
"""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import msgspec

from dcp_ext.dist.point_to_point import MOST_UNSENT, PeerLostError, Peers
from dcp_ext.engine.pipeline import Task, Worker
from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import ItemAddress, address_of
from dcp_ext.load.read_loop import Reading, continues
from dcp_ext.load.requests import ReadRequests
from dcp_ext.load.sinks import IncomingItem
from dcp_ext.planning.routing import Piece, Transfer
from dcp_ext.tensors.buffers import Bytes, as_bytes, checksum, empty_bytes
from dcp_ext.tensors.views import DTYPE_NAMES, DTYPES, Layout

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


class Exchange:
    def __init__(
        self,
        rank: int,
        transfers: Sequence[Transfer],
        peers: Peers,
        requests: ReadRequests,
        reading: Reading,
    ) -> None:
        self._rank, self._transfers, self._peers = rank, transfers, peers
        self._requests, self._reading, self._pipeline = requests, reading, reading.pipeline
        self._failure: Exception | None = None
        self._open: dict[ItemAddress, IncomingItem] = {}
        self._from_peer: set[ItemAddress] = set()
        self._pieces_left = Counter(
            address_of(piece.location) for transfer in transfers for piece in transfer.pieces
        )
        self._unread = (
            (transfer, message)
            for transfer in transfers
            if transfer.source == rank and transfer.receivers
            for message in plan_messages(transfer, requests, self._pipeline.budget.task_size)
        )
        self._read_ahead: deque[tuple[Task, Message, Bytes]] = deque()

    def run(self) -> Exception | None:
        """The first failure, if this rank has kept to the schedule all the same."""
        for transfer in self._transfers:
            self._take_part(transfer)
        self._peers.flush()
        return self._failure

    @contextmanager
    def _keeping_to_schedule(self) -> Iterator[None]:
        try:
            yield
        except PeerLostError:
            raise
        except Exception as error:
            self._failure = self._failure or error

    def _take_part(self, transfer: Transfer) -> None:
        messages = self._relay(transfer) if transfer.receivers else iter(())
        if not self._failure:
            with self._keeping_to_schedule():
                if transfer.receivers:
                    self._unpack(transfer, messages)
                else:
                    self._read_alone(transfer)
        deque(messages, maxlen=0)

    def _relay(self, transfer: Transfer) -> Iterator[tuple[Message, Bytes]]:
        """Each message of `transfer`, once it is on its way to this rank's children."""
        tree = (transfer.source, *transfer.receivers)
        position = tree.index(self._rank)
        children = tree[2 * position + 1 : 2 * position + 3]
        while True:
            self._keep_reading_ahead()
            if position == 0:
                message, data = self._next_own_message()
                header = message.encode()
            else:
                header, data = self._peers.receive(tree[(position - 1) // 2])
                message = Message.decode(header)
                self._requests.job.operation.peer_bytes += len(data)
            self._peers.send(children, header, data)
            yield message, data
            if message.is_last:
                return

    def _keep_reading_ahead(self) -> None:
        depth = max(1, self._pipeline.budget.messages - MOST_UNSENT)
        with self._keeping_to_schedule():
            while not self._failure and len(self._read_ahead) < depth:
                if (unread := next(self._unread, None)) is None:
                    return
                transfer, message = unread
                data = empty_bytes(message.size)
                work = functools.partial(self._fill, message, data, transfer.pieces)
                self._read_ahead.append((self._pipeline.submit(work, len(data)), message, data))

    def _fill(self, message: Message, data: Bytes, pieces: Sequence[Piece], _: Worker) -> None:
        read_message(message, data, pieces, self._requests)

    def _next_own_message(self) -> tuple[Message, Bytes]:
        if not self._failure:
            with self._keeping_to_schedule():
                task, message, data = self._read_ahead.popleft()
                self._pipeline.wait_for(task)
                return message, data
        return Message(failure=f"{type(self._failure).__name__}: {self._failure}"), empty_bytes(0)

    def _read_alone(self, transfer: Transfer) -> None:
        """The parts of a shared item that no other rank needs."""
        for piece in transfer.pieces:
            item = self._requests.of(piece).item
            assert item
            if incoming := self._incoming(piece, item):
                file = self._requests.files[piece.location.relative_path]
                self._reading.read(file, incoming, item.blocks_holding(piece.elements))
                self._reading.then(file.close)
                self._end_piece(piece)
        self._reading.flush()

    def _unpack(self, transfer: Transfer, messages: Iterator[tuple[Message, Bytes]]) -> None:
        is_source = transfer.source == self._rank
        deliveries = (
            delivery for message, data in messages for delivery in _opened(message, data, transfer)
        )
        for number, group in itertools.groupby(deliveries, lambda delivery: delivery[0].piece):
            piece, first = transfer.pieces[number], next(group)
            item = self._requests.of(piece).item or first[0].item(piece)
            incoming = self._incoming(piece, item)
            if incoming is None:
                self._requests.note(item, 0, piece.size, "for peers")
                continue
            if not is_source:
                self._from_peer.add(address_of(piece.location))
            self._reading.claim_targets(incoming)
            parts = (blocks for _, blocks in itertools.chain([first], group))
            if item.is_long_stream:
                stream = (_verified(item, *part) for blocks in parts for part in blocks)
                incoming.take_stream(stream, self._pipeline.caller_worker)
            else:
                for blocks in parts:
                    work = functools.partial(_take, incoming, blocks, not is_source)
                    self._pipeline.submit(work, sum(block.raw_size for block, _ in blocks))
            self._end_piece(piece)

    def _incoming(self, piece: Piece, item: StoredItem) -> IncomingItem | None:
        request, address = self._requests.of(piece), address_of(piece.location)
        if request.reads and address not in self._open:
            self._open[address] = self._requests.begin(request, item)
        return self._open.get(address)

    def _end_piece(self, piece: Piece) -> None:
        address = address_of(piece.location)
        self._pieces_left[address] -= 1
        if not self._pieces_left[address]:
            incoming, from_peer = self._open.pop(address), address in self._from_peer
            self._reading.then(lambda: self._requests.commit(incoming, from_peer=from_peer))


def _opened(message: Message, data: Bytes, transfer: Transfer) -> Iterator[Delivery]:
    if message.failure:
        raise CheckpointError(f"Rank {transfer.source} could not pass data on. {message.failure}")
    return message.deliveries(data)


def _verified(item: StoredItem, block: Block, stored: Bytes) -> Bytes:
    if checksum([stored]) != block.checksum:
        raise CorruptCheckpointError(
            f"Block {block.number} of {item.key!r} was damaged on its way from another rank. "
            "The state dict is now partly loaded."
        )
    return stored


def _take(
    incoming: IncomingItem, blocks: list[tuple[Block, Bytes]], verify: bool, worker: Worker
) -> None:
    for block, stored in blocks:
        incoming.take(block, _verified(incoming.item, block, stored) if verify else stored, worker)
