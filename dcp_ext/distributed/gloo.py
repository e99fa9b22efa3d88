"""Private gloo groups, in which a rank has sockets only to its neighbours."""

import pickle
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dcp_ext.compat.internals import lazy_gloo_group, own_client
from dcp_ext.distributed.collective import noticing_lost_contact
from dcp_ext.distributed.store import NotConnectedError, StoreChannel, wait_until
from dcp_ext.errors import warn
from dcp_ext.tensors.buffers import MiB
from dcp_ext.threads import Flag, in_background

DEFAULT_TIMEOUT = 30.0

MOST_SERVED_BY_STORE = 64 * MiB  # of one broadcast, to all members together

_GREETING_TAG, _UNUSED_TAG, _TREE_TAG = 0xDC8, 0xDCA, 0xDCB
# Gloo can crash the process if its own timeout ends while a connection is being made.
_SHORTEST_TIMEOUT = 5.0


def collective_neighbours(rank: int, size: int) -> set[int]:
    """Those that `rank` talks to. Gloo gathers in a star, sums in a ring, broadcasts in a tree."""
    if rank == 0:
        return set(range(1, size))
    parent = rank - (1 << rank.bit_length() - 1)
    children = (rank + (1 << bit) for bit in range(rank.bit_length(), size.bit_length()))
    return {0, rank - 1, parent, *(each for each in (rank + 1, *children) if each < size)}


class Connection:
    """One member's end of a new gloo group.

    `rank` and `neighbours` are positions in a group of `size`. Neighbours name each other.
    """

    group: dist.ProcessGroup

    def __init__(self, rank: int, size: int, neighbours: Collection[int]) -> None:
        self._rank, self._size = rank, size
        self._neighbours = sorted(neighbours)  # In this order no ranks wait in a cycle.
        self._is_open = self._is_unwanted = False

    def open(
        self,
        channel: StoreChannel,
        name: str,
        timeout: float,
        group_timeout: float,
        is_hopeless: Callable[[], bool] = lambda: False,
    ) -> None:
        """Connects within `timeout`, or else all members raise the same `NotConnectedError`."""
        # On a thread, since gloo waits several times its timeout, and forever for a frozen Store.
        store = dist.PrefixStore(f"gloo {name}", channel.store)
        call = in_background(lambda: self._greet(store, group_timeout), "connect")
        vote, objection = f"connected {name}", None
        wait_until(
            lambda: call.done.is_set or channel.is_decided(vote) or is_hopeless(),
            timeout,
            call.done,
        )
        if not self._is_open:
            cause = f"{call.error!s:.300}" if call.error else f"no answer in {timeout:g} s"
            objection = NotConnectedError(f"on {socket.gethostname()}: {' '.join(cause.split())}")
        try:
            channel.vote(vote, self._size, timeout, objection, is_hopeless)
        except NotConnectedError as error:
            self.hang_up()
            raise NotConnectedError(
                f"gloo could not connect the ranks ({error}). Set GLOO_SOCKET_IFNAME to a network "
                "interface on which all nodes reach each other"
            ) from None

    def hang_up(self) -> None:
        """Fails the ranks that wait for this one. A timeout makes gloo close its connections."""
        self._is_unwanted = True
        for other in self._neighbours if self._is_open else ():
            with suppress(RuntimeError):
                self.group.recv([_nothing()], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _greet(self, store: dist.Store, timeout: float) -> None:
        limit = timedelta(seconds=max(timeout, _SHORTEST_TIMEOUT))
        # Gloo locks its Store's client while it waits, and it may be waiting in vain.
        group = lazy_gloo_group(own_client(store), self._rank, self._size, limit)
        for other in self._neighbours:
            sending = group.send([_nothing()], other, _GREETING_TAG)
            group.recv([_nothing()], other, _GREETING_TAG).wait()
            sending.wait()
        self.group, self._is_open = group, True
        if self._is_unwanted:
            self.hang_up()


def send_to_all(channel: StoreChannel, name: str, value: object, size: int, timeout: float) -> None:
    """Member 0's side of a broadcast to `size` members. A large value goes down a tree."""
    data = pickle.dumps(value)
    is_small = len(data) * (size - 1) <= MOST_SERVED_BY_STORE
    channel.put(name, (size, data if is_small else len(data)))
    try:
        if not is_small:
            _pass_down(channel, name, 0, size, bytearray(data), timeout)
    except NotConnectedError as reason:
        channel.put(f"{name} whole", data)
        warn(f"The job's Store has to serve {len(data)} bytes {size - 1} times, because {reason}.")


def receive_from_first(
    channel: StoreChannel, name: str, member: int, timeout: float, stop: Flag | None = None
) -> Any:
    """Every other member's side of `send_to_all`."""
    size, data = channel.get(name, timeout, stop)
    if isinstance(data, int):
        try:
            _pass_down(channel, name, member, size, data := bytearray(data), timeout)
        except NotConnectedError:
            data = channel.get(f"{name} whole", timeout, stop)
    return pickle.loads(data)


def _pass_down(
    channel: StoreChannel, name: str, member: int, size: int, data: bytearray, timeout: float
) -> None:
    """Gets `data` from this member's parent in a binary tree, and sends it to its children."""
    parents = [(member - 1) // 2] if member else []
    children = range(2 * member + 1, min(2 * member + 3, size))
    connection = Connection(member, size, [*parents, *children])
    message = [torch.frombuffer(data, dtype=torch.uint8)]
    try:
        connection.open(channel, name, DEFAULT_TIMEOUT, timeout, channel.is_aborted)
        with noticing_lost_contact():
            for parent in parents:
                connection.group.recv(message, parent, _TREE_TAG).wait()
            for sending in [connection.group.send(message, c, _TREE_TAG) for c in children]:
                sending.wait()
        # A member that closed its sockets now could fail a child that is still receiving.
        channel.vote(f"{name} passed", size, timeout, None, channel.is_aborted)
    except BaseException:
        connection.hang_up()
        raise


def _nothing() -> torch.Tensor:
    return torch.zeros(1, device="cpu")
