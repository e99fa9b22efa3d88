"""Runs one rank's transfers: a piece is read once and passed down a tree of those who need it.

Blocks travel as they are stored, in messages with all that is needed to check them. Where ranks
want different columns of them, the source decodes them, and cuts out each receiver set's part.

Every rank keeps to the schedule whatever fails on it, since others are waiting. A source that
cannot read sends the reason in place of the data, and the first failure is raised at the end.
"""

import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import msgspec

from dcp_ext.distributed.point_to_point import MOST_UNSENT, PeerLostError, Peers
from dcp_ext.engine.data_file import NamingDamage
from dcp_ext.engine.pipeline import Task, Worker
from dcp_ext.engine.read_loop import BlockRead, BufferSink, ReadQueue, coalesce, fill_sinks
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, located
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import ItemAddress, address_of
from dcp_ext.format.differences import decode_block
from dcp_ext.load.requests import ReadRequests
from dcp_ext.load.sinks import ItemSink, StreamSink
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


def _plan_messages(transfer: Transfer, requests: ReadRequests, limit: int) -> Iterator[Message]:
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


def _read_message(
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
        decoded = [_decoded(each, pieces, requests, worker) for each in message.deliveries(data)]
        numbers = range(len(transfer.receiver_sets))
        return [_cut(decoded, pieces, number, is_last=message.is_last) for number in numbers]
    for entry, blocks in message.deliveries(data):
        if not entry.has_checksums or entry.stacked_size is not None:
            entry.blocks = [_checksummed(*each) for each in blocks]
    return [(message, data)]


def _checksummed(block: Block, content: Bytes) -> Block:
    """Gives a block a checksum for its journey, if no stored one covers these bytes."""
    return msgspec.structs.replace(block, checksum=checksum([content]))


def _decoded(
    delivery: Delivery, pieces: Sequence[Piece], requests: ReadRequests, worker: Worker
) -> Delivery:
    """Decodes a tensor's blocks. What was pickled stays as it is stored, and goes to all."""
    entry, blocks = delivery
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
            if transfer.source == rank and transfer.is_relayed
            for message in _plan_messages(transfer, requests, self._pipeline.budget.task_size)
        )
        self._read_ahead: deque[tuple[Task, list[Outgoing]]] = deque()

    def run(self) -> Exception | None:
        """Takes part in each transfer, and returns the first failure that it could go on after."""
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
        messages = self._relay(transfer) if transfer.is_relayed else iter(())
        if not self._failure:
            with self._keeping_to_schedule():
                if transfer.is_relayed:
                    self._unpack(transfer, messages)
                else:
                    self._read_alone(transfer)
        deque(messages, maxlen=0)

    def _relay(self, transfer: Transfer) -> Iterator[Outgoing]:
        """Each message for this rank, once it is on its way to the rank's children."""
        rank, receiver_sets = self._rank, transfer.receiver_sets
        places = [transfer.place_of(rank, number) for number in range(len(receiver_sets))]
        own = next((n for n, receivers in enumerate(receiver_sets) if rank in receivers), 0)
        parent = places[own][0]
        while True:
            self._keep_reading_ahead()
            if parent is None:
                outgoing = self._next_own_messages(len(receiver_sets))
                for (_, children), (message, data) in zip(places, outgoing, strict=True):
                    self._peers.send(children, message.encode(), data)
                message, data = outgoing[own]
            else:
                header, data = self._peers.receive(parent)
                message = Message.decode(header)
                self._requests.job.operation.peer_bytes += len(data)
                self._peers.send(places[own][1], header, data)
            yield message, data
            if message.is_last:
                return

    def _keep_reading_ahead(self) -> None:
        depth = max(1, self._pipeline.budget.messages - MOST_UNSENT)
        with self._keeping_to_schedule():
            while not self._failure and len(self._read_ahead) < depth:
                if (unread := next(self._unread, None)) is None:
                    return
                self._read(*unread)

    def _read(self, transfer: Transfer, message: Message) -> None:
        outgoing: list[Outgoing] = []

        def read(worker: Worker) -> None:
            outgoing.extend(_read_message(message, transfer, self._requests, worker))

        self._read_ahead.append((self._pipeline.submit(read, message.size), outgoing))

    def _next_own_messages(self, count: int) -> list[Outgoing]:
        if not self._failure:
            with self._keeping_to_schedule():
                task, outgoing = self._read_ahead.popleft()
                self._pipeline.wait_for(task)
                return outgoing
        failure = f"{type(self._failure).__name__}: {self._failure}"
        return [(Message(failure=failure), empty_bytes(0))] * count

    def _read_alone(self, transfer: Transfer) -> None:
        """Reads the parts of a shared item that no other rank needs."""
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
        deliveries = _deliveries(messages, transfer.source)
        for number, group in itertools.groupby(deliveries, lambda delivery: delivery[0].piece):
            piece, first = transfer.pieces[number], next(group)
            known = None if first[0].part else self._requests.of(piece).item
            item = known or first[0].item(piece)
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


def _deliveries(messages: Iterator[Outgoing], source: int) -> Iterator[Delivery]:
    for message, data in messages:
        if message.failure:
            raise CheckpointError(f"Rank {source} could not pass data on. {message.failure}")
        yield from message.deliveries(data)


def _verified(item: StoredItem, block: Block, stored: Bytes) -> Bytes:
    if not block.is_intact(stored):
        error = CorruptCheckpointError(
            f"Block {block.number} of {item.key!r} was damaged on its way from another rank. "
            "The state dict is now partly loaded."
        )
        raise located(error, key=item.key)
    return stored


def _take(sink: ItemSink, blocks: list[tuple[Block, Bytes]], verify: bool, worker: Worker) -> None:
    stored = [_verified(sink.item, *each) if verify else each[1] for each in blocks]
    sink.take([block for block, _ in blocks], stored, worker)
