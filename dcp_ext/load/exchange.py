"""Runs one rank's transfers: a piece is read once and passed down a tree of those who need it.

Blocks travel as they are stored, with what is needed to check them. Every rank keeps to the
schedule whatever fails on it, since others are waiting. A source that cannot read sends the reason
in place of the data, and the first failure is raised at the end.
"""

import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import msgspec

from dcp_ext.distributed.point_to_point import MOST_UNSENT, PeerLostError, Peers
from dcp_ext.engine.pipeline import Task, Worker
from dcp_ext.engine.read_loop import BlockRead, BufferSink, ReadQueue, coalesce, fill_sinks
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, located
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import ItemAddress, address_of
from dcp_ext.load.requests import ReadRequests
from dcp_ext.load.sinks import ItemSink, StreamSink
from dcp_ext.planning.routing import Piece, Transfer
from dcp_ext.tensors.buffers import Bytes, as_bytes, checksum, empty_bytes
from dcp_ext.tensors.views import DTYPE_NAMES, DTYPES, Layout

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
        return StoredItem(piece.key, piece.location, layout, blocks, *traits)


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
    message: Message, data: Bytes, pieces: Sequence[Piece], requests: ReadRequests, worker: Worker
) -> None:
    """Reads and verifies a message's blocks into `data`."""
    by_file: dict[str, list[BlockRead]] = defaultdict(list)
    for entry, blocks in message.deliveries(data):
        piece = pieces[entry.piece]
        sink = BufferSink(piece.key, {block.number: buffer for block, buffer in blocks})
        by_file[piece.location.relative_path] += ((sink, b, b.size) for b, _ in blocks)
    for name, reads in by_file.items():
        fill_sinks(requests.files[name], reads, len(data), worker)
        requests.files[name].close()
    for entry, blocks in message.deliveries(data):
        if not entry.has_checksums or entry.stacked_size is not None:
            # Such blocks get one for the journey.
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
        queue: ReadQueue,
    ) -> None:
        self._rank, self._transfers, self._peers = rank, transfers, peers
        self._requests, self._queue, self._pipeline = requests, queue, queue.pipeline
        self._failure: Exception | None = None
        self._open: dict[ItemAddress, ItemSink] = {}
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
        parent, children = transfer.place_of(self._rank)
        while True:
            self._keep_reading_ahead()
            if parent is None:
                message, data = self._next_own_message()
                header = message.encode()
            else:
                header, data = self._peers.receive(parent)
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
                work = functools.partial(
                    read_message, message, data, transfer.pieces, self._requests
                )
                self._read_ahead.append((self._pipeline.submit(work, len(data)), message, data))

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
            item = self._requests.item_of(piece)
            if sink := self._sink_for(piece, item):
                file = self._requests.files[piece.location.relative_path]
                sink.read(file, self._queue, item.blocks_holding(piece.elements))
                self._queue.then(file.close)
                self._end_piece(piece)
        self._queue.flush()

    def _unpack(self, transfer: Transfer, messages: Iterator[tuple[Message, Bytes]]) -> None:
        is_source = transfer.source == self._rank
        deliveries = (
            delivery for message, data in messages for delivery in _opened(message, data, transfer)
        )
        for number, group in itertools.groupby(deliveries, lambda delivery: delivery[0].piece):
            piece, first = transfer.pieces[number], next(group)
            item = self._requests.of(piece).item or first[0].item(piece)
            sink = self._sink_for(piece, item)
            if sink is None:
                self._requests.note(item, 0, piece.size, "for peers")
                continue
            if not is_source:
                self._from_peer.add(address_of(piece.location))
            sink.claim_targets(self._queue)
            parts = (blocks for _, blocks in itertools.chain([first], group))
            if isinstance(sink, StreamSink) and item.is_long_stream:
                stream = (_verified(item, *part) for blocks in parts for part in blocks)
                sink.take_stream(stream, self._pipeline.caller_worker)
            else:
                for blocks in parts:
                    work = functools.partial(_take, sink, blocks, not is_source)
                    self._pipeline.submit(work, sum(block.raw_size for block, _ in blocks))
            self._end_piece(piece)

    def _sink_for(self, piece: Piece, item: StoredItem) -> ItemSink | None:
        request, address = self._requests.of(piece), address_of(piece.location)
        if request.reads and address not in self._open:
            job = self._requests.job
            url = job.directory.url_of(piece.location.relative_path)
            self._open[address] = job.sink_for(item, url, request.reads)
        return self._open.get(address)

    def _end_piece(self, piece: Piece) -> None:
        address = address_of(piece.location)
        self._pieces_left[address] -= 1
        if not self._pieces_left[address]:
            sink, from_peer = self._open.pop(address), address in self._from_peer
            self._queue.then(lambda: self._requests.commit(sink, from_peer=from_peer))


def _opened(message: Message, data: Bytes, transfer: Transfer) -> Iterator[Delivery]:
    if message.failure:
        raise CheckpointError(f"Rank {transfer.source} could not pass data on. {message.failure}")
    return message.deliveries(data)


def _verified(item: StoredItem, block: Block, stored: Bytes) -> Bytes:
    if not block.is_intact(stored):
        error = CorruptCheckpointError(
            f"Block {block.number} of {item.key!r} was damaged on its way from another rank. "
            "The state dict is now partly loaded."
        )
        raise located(error, key=item.key)
    return stored


def _take(sink: ItemSink, blocks: list[tuple[Block, Bytes]], verify: bool, worker: Worker) -> None:
    for block, stored in blocks:
        sink.take(block, _verified(sink.item, block, stored) if verify else stored, worker)
