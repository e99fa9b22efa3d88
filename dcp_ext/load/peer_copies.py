"""Mends damage in a load from other nodes' copies of a file, which their ranks read on request.

A missing file is known in time, and the router has a rank that sees a copy pass it on. A damaged
block shows only when it is read. That is rare and small, so it travels through the Store.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from dcp_ext.distributed.store import STALL_FACTOR, StoreChannel, wait_until
from dcp_ext.errors import CheckpointError
from dcp_ext.fs.directory import Directory
from dcp_ext.tensors.buffers import Bytes, MiB, as_bytes, empty_bytes
from dcp_ext.threads import Call, Flag

_LARGEST_ANSWER = 2 * MiB


class _Holder:
    """Another rank's directory, or the `folder` beside it."""

    is_local = False

    def __init__(self, channel: StoreChannel, rank: int, timeout: float, folder: str = "") -> None:
        self._channel, self._rank, self._timeout, self._folder = channel, rank, timeout, folder

    def url_of(self, name: str) -> str:
        return f"rank {self._rank}'s copy of {self._folder and self._folder + '/'}{name}"

    def sibling(self, name: str) -> "_Holder":
        return _Holder(self._channel, self._rank, self._timeout, name)

    def size(self, name: str) -> int | None:
        size = self.ask(name)
        return size if isinstance(size, int) else None

    def reader(self, name: str) -> "PeerFileReader":
        return PeerFileReader(self, name)

    def ask(self, name: str, offset: int = 0, length: int | None = None) -> bytes | int | None:
        """Fetches bytes of a file, or without a `length` its size."""
        channel = self._channel
        key = f"{self._rank}/{channel.count(f'requests/{self._rank}', 1)}"
        channel.put(f"request/{key}", (self._folder, name, offset, length))
        answer: bytes | int | CheckpointError | None = channel.get(f"answer/{key}", self._timeout)
        channel.put(f"answer/{key}", None)  # frees the Store's memory
        if isinstance(answer, CheckpointError):
            raise answer
        return answer


class PeerFileReader(NamedTuple):
    holder: _Holder
    name: str

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        for buffer in buffers:
            for start in range(0, len(buffer), _LARGEST_ANSWER):
                part = buffer[start:][:_LARGEST_ANSWER]
                answer = self.holder.ask(self.name, offset + start, len(part))
                assert isinstance(answer, bytes)
                part[:] = as_bytes(answer)
            offset += len(buffer)

    def close(self) -> None:
        pass


@contextmanager
def peer_copies(
    holders: dict[str, list[int]] | None,
    channel: StoreChannel | None,
    directory: Directory,
    rank: int,
    world_size: int,
    timeout: float,
) -> Iterator[Callable[[str], list[_Holder]]]:
    """Gives a file's other holders, and serves this rank's files until all ranks have loaded."""
    if holders is None or channel is None:
        yield lambda _: []
        return
    stop, stall = Flag(), STALL_FACTOR * timeout
    server = Call(lambda: _serve(channel, directory, rank, stop))
    try:
        server.start("peer copies")
        yield lambda name: [_Holder(channel, each, stall) for each in holders.get(name, ())]
        channel.count("loaded", 1)
        wait_until(lambda: channel.count("loaded") == world_size or channel.is_aborted(), stall)
    except BaseException as error:
        channel.abort(rank, error)
        raise
    finally:
        stop.set()
        server.cancel()
        server.join()


def _serve(channel: StoreChannel, directory: Directory, rank: int, stop: Flag) -> None:
    with suppress(CheckpointError):  # The load has ended.
        for number in itertools.count(1):
            request = channel.get(f"request/{rank}/{number}", math.inf, stop)
            channel.put(f"answer/{rank}/{number}", _answer(directory, *request))


def _answer(own: Directory, folder: str, name: str, offset: int, length: int | None) -> object:
    try:
        directory = own.sibling(folder) if folder else own
        if length is None:
            return directory.size(name)
        with closing(directory.reader(name)) as reader:
            reader.read_into(offset, [buffer := empty_bytes(length)])
        return buffer.tobytes()
    except CheckpointError as error:
        return error
