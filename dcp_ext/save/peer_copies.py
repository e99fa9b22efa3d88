"""Stores each rank's data files in other nodes' directories too, before the commit.

The directories form a ring, and each sends to those that follow it. A copy has its original's name
and bytes, so the format knows nothing of where the copies are.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT, Connection
from dcp_ext.distributed.job import longest_timeout
from dcp_ext.distributed.point_to_point import MESSAGE_SIZE, Peers
from dcp_ext.distributed.store import STALL_FACTOR, StoreChannel
from dcp_ext.engine.data_file import DataFile
from dcp_ext.errors import CheckpointError, CheckpointExistsError, warn
from dcp_ext.format import names
from dcp_ext.format.blocks import FileRecord
from dcp_ext.fs.directory import Appender, Directory
from dcp_ext.tensors.buffers import Bytes, as_bytes, checksum, empty_bytes


@dataclass
class Links:
    receivers: list[int] = field(default_factory=list)
    senders: list[int] = field(default_factory=list)


def link_ranks(directories: Sequence[Hashable], copies: int) -> list[Links]:
    """Each rank's links, given its directory. A directory's ranks share the receiving evenly."""
    by_directory: dict[Hashable, list[int]] = defaultdict(list)
    for rank, directory in enumerate(directories):
        by_directory[directory].append(rank)
    ring, links = list(by_directory.values()), [Links() for _ in directories]
    for at, ranks in enumerate(ring):
        for distance in range(1, min(copies + 1, len(ring))):
            for rank in ranks:
                receiver = min(
                    ring[(at + distance) % len(ring)], key=lambda r: len(links[r].senders)
                )
                links[rank].receivers.append(receiver)
                links[receiver].senders.append(rank)
    return links


class _Header(msgspec.Struct, array_like=True):
    name: str = ""  # none, after a rank's last file
    file_size: int = 0
    ends_file: bool = False
    checksum: int = 0


class PeerCopies:
    """One rank's part in the copying. If it fails, it must `abort`, since the others wait."""

    def __init__(
        self,
        directory: Directory,
        save_id: str,
        rank: int,
        world_size: int,
        copies: int,
        memory_limit: int,
    ) -> None:
        self.received_bytes, self._copies = 0, copies
        self._directory, self._rank, self._size = directory, rank, world_size
        self._channel, self._timeout = StoreChannel(f"copies-{save_id}"), longest_timeout()
        self._message_size = min(MESSAGE_SIZE, memory_limit // 8)
        self._connection: Connection | None = None
        self._open: dict[int, Appender] = {}  # by sender
        self._failure = FirstFailure()

    def make(self, files: Sequence[FileRecord], first_number: int, *, is_first_here: bool) -> None:
        """Sends and takes copies. One rank `is_first_here` in each other node's directory."""
        if links := self._link(first_number, is_first_here):
            self._connection = Connection(
                self._rank, self._size, {*links.receivers, *links.senders}
            )
            self._connection.open(
                self._channel, "all", DEFAULT_TIMEOUT, self._timeout, self._channel.is_aborted
            )
            self._pass(
                files,
                links,
                Peers(self._connection.group, range(self._size), self._timeout / STALL_FACTOR),
            )
            self._connection = None
            self._failure.raise_if_any()
            self._directory.sync()
        self._channel.leave(self._size)

    def abort(self, error: BaseException) -> None:
        self._channel.abort(self._rank, error)
        if self._connection:
            self._connection.hang_up()
        for file in self._open.values():
            file.discard()
        self._channel.leave(self._size)

    def _link(self, first_number: int, is_first_here: bool) -> Links | None:
        """Finds this rank's links. Ranks that see the same ranks' files share a directory."""
        channel, ranks, timeout = self._channel, range(self._size), self._timeout
        channel.give("written", self._rank, is_first_here)
        if self._rank == 0:
            channel.put("is spread", any(channel.gather("written", ranks, timeout)))
        if not channel.get("is spread", timeout):
            return None
        own = (
            name for name in self._directory.names() if names.is_numbered_from(first_number, name)
        )
        channel.give("seen", self._rank, frozenset(map(names.writer_of, own)))
        if self._rank == 0:
            seen, copies = channel.gather("seen", ranks, timeout), self._copies
            if len({*seen}) <= copies:
                warn(
                    f"peer_copies={copies} needs {copies + 1} nodes, and this job has "
                    f"{len({*seen})}. Each of them gets every file."
                )
            for rank, each in enumerate(link_ranks(seen, copies)):
                channel.put(f"links/{rank}", each)
        links: Links = channel.get(f"links/{self._rank}", timeout)
        return links

    def _pass(self, files: Sequence[FileRecord], links: Links, peers: Peers) -> None:
        """Sends one message and takes one of each sender in each round, so that none is stuck.

        A rank that fails keeps to that, since gloo may miss a hang-up in the middle of a message.
        """
        messages, senders = self._messages(files), [*links.senders]
        while (message := next(messages, None)) or senders:
            if message:
                encoded = as_bytes(bytearray(msgspec.msgpack.encode(message[0])))
                peers.send(links.receivers, encoded, message[1])
            for sender in senders[:]:
                encoded, data = peers.receive(sender)
                header = msgspec.msgpack.decode(encoded.data, type=_Header)
                with self._failure.deferring():
                    self._failure.raise_if_any()
                    self._take(sender, header, data)
                if not header.name:
                    senders.remove(sender)
        peers.flush()

    def _messages(self, files: Sequence[FileRecord]) -> Iterator[tuple[_Header, Bytes]]:
        with self._failure.deferring():
            for file in files:
                sent = 0
                for chunk in DataFile(file.name, file, self._directory).chunks(self._message_size):
                    self._failure.raise_if_any()
                    sent += len(chunk)
                    yield _Header(file.name, file.size, sent == file.size, checksum([chunk])), chunk
        yield _Header(), empty_bytes(0)

    def _take(self, sender: int, header: _Header, data: Bytes) -> None:
        if not header.name:
            if sender in self._open:
                raise CheckpointError(f"Rank {sender} could not send all of its files.")
            return
        if checksum([data]) != header.checksum:
            raise CheckpointError(f"{header.name!r} was damaged on its way from rank {sender}.")
        if sender not in self._open:
            if self._directory.size(header.name) is not None:
                raise CheckpointExistsError(
                    f"{self._directory.url_of(header.name)!r} is in the way of a peer copy."
                )
            self._open[sender] = self._directory.create(header.name, header.file_size)
        self._open[sender].write([data])
        self.received_bytes += len(data)
        if header.ends_file:
            self._open[sender].close()
            del self._open[sender]
