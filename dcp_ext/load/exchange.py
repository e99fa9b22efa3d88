"""Runs one rank's transfers: a piece is read once and passed down a tree of those who need it.

Every rank keeps to the schedule whatever fails on it, since others are waiting. A source that
cannot read sends the reason in place of the data, and the first failure is raised at the end.
"""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dcp_ext.distributed.point_to_point import MOST_UNSENT, PeerLostError, Peers
from dcp_ext.engine.pipeline import Task, Worker
from dcp_ext.engine.read_loop import ReadQueue
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, located
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.catalog import ItemAddress, address_of
from dcp_ext.load.messages import Delivery, Message, Outgoing, plan_messages, read_message
from dcp_ext.load.requests import ReadRequests
from dcp_ext.load.sinks import ItemSink, StreamSink
from dcp_ext.planning.routing import Piece, Transfer
from dcp_ext.tensors.buffers import Bytes, empty_bytes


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
            for message in plan_messages(transfer, requests, self._pipeline.budget.task_size)
        )
        self._read_ahead: deque[tuple[Task, list[Outgoing]]] = deque()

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
        own = next(
            (number for number, receivers in enumerate(receiver_sets) if rank in receivers), 0
        )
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
            outgoing.extend(read_message(message, transfer, self._requests, worker))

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
    stored = [_verified(sink.item, *each) if verify else each[1] for each in blocks]
    sink.take([block for block, _ in blocks], stored, worker)
