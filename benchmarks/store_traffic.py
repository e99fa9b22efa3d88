"""What the job's Store serves for one commit on node-local disks, with a thread for each node.

The ranks run the real protocol, without disks. Queues stand in for gloo, of which one process
cannot run a thousand groups. For the same reason, all waiting nodes together poll at a fixed rate.
"""

import queue
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from dcp_ext.distributed import gloo
from dcp_ext.format import names
from dcp_ext.save.commit import OtherDirectories
from dcp_ext.threads import Call, Flag

RANKS_PER_NODE = 8
_PATIENCE, _POLLS_A_SECOND = 600.0, 500


class Traffic(NamedTuple):
    size: int  # of the keys and values, in both directions
    requests: int


class CountingStore(dist.Store):
    """Counts every request, and passes it on to a `HashStore`."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []  # of each request, with its answer
        self._store = dist.HashStore()

    def has_extended_api(self) -> bool:
        return True

    def serve(self, request: str, *arguments: Any) -> Any:
        answer = getattr(self._store, request)(*arguments)
        self.sizes.append(_size_of([*arguments, answer]))
        return answer


def _size_of(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_size_of, value))
    return len(value) if isinstance(value, str | bytes) else 8


def _served(request: str) -> Any:
    return lambda store, *arguments: store.serve(request, *arguments)


for _request in ("set", "get", "add", "compare_set", "check", "multi_get", "delete_key"):
    setattr(CountingStore, _request, _served(_request))


class _Wires:
    """Stands in for one member's gloo group."""

    def __init__(self, queues: dict[Any, Any], member: int) -> None:
        self._queues, self._member = queues, member

    def send(self, tensors: list[torch.Tensor], peer: int, _: int) -> Any:
        self._queue(self._member, peer).put(tensors[0])
        return SimpleNamespace(wait=lambda *_: None)

    def recv(self, tensors: list[torch.Tensor], peer: int, _: int) -> Any:
        messages = self._queue(peer, self._member)
        return SimpleNamespace(wait=lambda *_: tensors[0].copy_(messages.get(timeout=_PATIENCE)))

    def _queue(self, sender: int, receiver: int) -> Any:
        return self._queues.setdefault((sender, receiver), queue.SimpleQueue())


class _Node:
    """Stands in for a rank's claim on its node's directory."""

    def __init__(self, save_id: str, rank: int) -> None:
        self.save_id, self._rank = save_id, rank
        self.received = 0  # bytes of metadata that it has committed

    def is_first_here(self) -> bool:
        return self._rank % RANKS_PER_NODE == 0

    def prepare(self, metadata: list[Any], files: Collection[str]) -> set[str]:
        self._prepared = sum(map(len, metadata))
        own = (names.data_file(self._rank + at, 0) for at in range(RANKS_PER_NODE))
        return {name for name in own if name in files}

    def commit(self) -> None:
        self.received = self._prepared

    def clean_up(self, *_: object, **__: object) -> None:
        pass


def _at_once(request: Callable[[], Any]) -> Call[Any]:
    call = Call(request)
    call.run()
    return call


@contextmanager
def _rare_thread_switches() -> Iterator[None]:
    """A thousand threads that ask for the interpreter every 5 ms leave no time for work."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def commit_traffic(ranks: int, metadata_size: int) -> Traffic:
    """Metadata that goes past the Store is cut to what still does, or no memory would hold it."""
    nodes = -(-ranks // RANKS_PER_NODE)
    size = min(metadata_size, 2 * gloo.MOST_SERVED_BY_STORE // max(1, nodes - 1))
    files = {names.data_file(rank, 0) for rank in range(ranks)}
    queues: dict[Any, Any] = {}
    store, save_id = CountingStore(), uuid.uuid4().hex

    def wait_until(condition: Callable[[], bool], _: float, stop: Flag | None = None) -> bool:
        deadline, stop = time.monotonic() + _PATIENCE, stop or Flag()
        while not (condition() or stop.is_set) and time.monotonic() < deadline:
            time.sleep(nodes / _POLLS_A_SECOND)
        return condition()

    with (
        _rare_thread_switches(),
        mock.patch("dcp_ext.distributed.store.wait_until", wait_until),
        mock.patch.object(gloo, "wait_until", wait_until),
        mock.patch("dcp_ext.distributed.store.default_store", return_value=store),
        # A request has a thread of its own in case the Store freezes, which this one cannot.
        mock.patch("dcp_ext.distributed.store.in_background", _at_once),
        mock.patch.object(gloo, "lazy_gloo_group", lambda _, member, *__: _Wires(queues, member)),
    ):
        claims: list[Any] = [_Node(save_id, rank) for rank in range(ranks)]
        parts = [OtherDirectories(c, r, is_coordinator=r == 0) for r, c in enumerate(claims)]
        for part in parts:
            part.start_committer()
        parts[0].begin_commit()
        found = parts[0].prepare([np.zeros(size, np.uint8)], files)
        parts[0].commit()
    committed = [claim.received for claim in claims[RANKS_PER_NODE::RANKS_PER_NODE]]
    if len(found) != max(0, ranks - RANKS_PER_NODE) or {*committed} - {size}:
        raise SystemExit("Some node has not committed.")
    return Traffic(sum(store.sizes), len(store.sizes))
