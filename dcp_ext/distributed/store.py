"""How the ranks of one operation talk outside DCP's collectives: through the job's c10d Store.

A collective would hang if a rank had already failed. Here every wait has a deadline.
"""

import itertools
import pickle
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from dcp_ext.compat.internals import default_store
from dcp_ext.distributed.job import job_timeout
from dcp_ext.errors import CheckpointError
from dcp_ext.tensors.buffers import MiB
from dcp_ext.threads import Flag, in_background

T = TypeVar("T")

# A rank that has arrived may be busy, say with slow storage, for this many times `timeout`.
STALL_FACTOR = 10

_PART_SIZE = 4 * MiB  # TCPStore refuses values over 8 MiB
_ABORTED, _LEFT = "aborted", "left"
_ABSENT = b"absent"


class AbortedError(CheckpointError):
    """Another rank has failed."""


class NotConnectedError(CheckpointError):
    """Some ranks were late or out of reach, though none has failed."""


def wait_until(condition: Callable[[], bool], timeout: float, stop: Flag | None = None) -> bool:
    """Waits for `condition`. It polls, since blocking would lock other threads out of the Store."""
    started, stop = time.monotonic(), stop or Flag()
    while not condition():
        waited = time.monotonic() - started
        if waited > timeout or stop.wait(min(0.25, 0.0005 + waited / 10)):
            return condition()
    return True


class StoreChannel:
    """One operation's keys in the Store.

    It raises `CheckpointError` if the Store fails, or is silent for `store_timeout` seconds.
    """

    def __init__(
        self, name: str, store_timeout: float | None = None, store: dist.Store | None = None
    ) -> None:
        self.name = name
        self.store = dist.PrefixStore(f"dcp_ext/{name}", store or default_store())
        self._store_timeout = store_timeout or job_timeout()
        self._is_silent = self._has_left = False

    def count(self, name: str, add: int = 0) -> int:
        return self._ask(self.store.add, name, add)

    def has(self, name: str) -> bool:
        return self._ask(self.store.check, [name])

    def put(self, name: str, value: object) -> None:
        data = pickle.dumps(value)
        starts = range(0, len(data), _PART_SIZE)
        for part, start in enumerate(starts):
            self.put_bytes(f"{name}/{part}", data[start : start + _PART_SIZE])
        self.put_bytes(name, b"%d" % len(starts))

    def get(self, name: str, timeout: float, stop: Flag | None = None) -> Any:
        self._await(name, lambda: self.has(name), timeout, stop)
        return self._values([name])[0]

    def give(self, name: str, member: int, value: object) -> None:
        """One member's part of a `gather`."""
        self.put(f"{name} of {member}", value)
        self.count(f"{name} given", 1)

    def gather(
        self, name: str, members: Collection[int], timeout: float, stop: Flag | None = None
    ) -> list[Any]:
        """What each of `members` has given. The requests do not grow with their number."""
        if not members:
            return []
        self._await(name, lambda: self.count(f"{name} given") >= len(members), timeout, stop)
        return self._values([f"{name} of {member}" for member in members])

    def put_bytes(self, name: str, value: bytes) -> None:
        self._ask(self.store.set, name, value)

    def peek(self, name: str) -> bytes:
        """The key's value, or nothing if it is absent, where the Store's `get` would wait."""
        value = self._ask(self.store.compare_set, name, _ABSENT, _ABSENT)
        return b"" if value == _ABSENT else value

    def put_first(self, name: str, value: bytes) -> bytes:
        """The first value that any rank has given `name`."""
        return self.swap(name, b"", value)

    def swap(self, name: str, expected: bytes, value: bytes) -> bytes:
        """Sets `name` if it still is as `expected`, and returns what it is then."""
        return self._ask(self.store.compare_set, name, expected, value)

    def is_aborted(self) -> bool:
        return self.has(_ABORTED)

    def abort(self, rank: int, error: BaseException) -> None:
        """Makes every `get` that is waiting fail at once, with the first such error."""
        with suppress(CheckpointError):  # the Store may be what failed
            if not self._has_left:
                text = f"Rank {rank} failed: {error!s:.2000}"
                self.put_first(_ABORTED, text.encode(errors="backslashreplace"))

    def vote(
        self,
        name: str,
        members: int,
        timeout: float,
        objection: CheckpointError | None = None,
        is_hopeless: Callable[[], bool] = lambda: False,
    ) -> None:
        """Has all members go on if they all came in time, or else raise the first objection."""
        if objection is None and self.count(name, 1) < members:
            wait_until(lambda: self.is_decided(name) or is_hopeless(), timeout)
            if (came := self.count(name)) < members:
                objection = NotConnectedError(
                    f"only {came} of {members} ranks came within {timeout:g} s"
                )
        if first := pickle.loads(self.put_first(f"{name}/verdict", pickle.dumps(objection))):
            raise first

    def is_decided(self, vote: str) -> bool:
        return self.has(f"{vote}/verdict")

    def wait_to_be_last(self, members: int, timeout: float) -> None:
        wait_until(lambda: self.count(_LEFT) >= members - 1, timeout)

    def leave(self, members: int) -> None:
        """The last of the members to leave removes the channel's keys from the Store."""
        had_left, self._has_left = self._has_left, True
        with suppress(CheckpointError):
            if not had_left and self.count(_LEFT, 1) == members:
                self.clear()

    def clear(self) -> None:
        with suppress(CheckpointError):  # Not every kind of Store can.
            self._ask(lambda: [self.store.delete_key(key) for key in self.store.list_keys()])

    def _await(
        self, name: str, is_there: Callable[[], bool], timeout: float, stop: Flag | None
    ) -> None:
        if not wait_until(lambda: is_there() or self.has(_ABORTED), timeout, stop):
            raise CheckpointError(f"Waited {timeout:g} s in vain for another rank's {name!r}.")
        if not is_there():
            raise AbortedError(self._ask(self.store.get, _ABORTED).decode())

    def _values(self, names: list[str]) -> list[Any]:
        counts = list(map(int, self._ask(self.store.multi_get, names)))
        keys = [f"{name}/{n}" for name, c in zip(names, counts, strict=True) for n in range(c)]
        parts = iter(self._ask(self.store.multi_get, keys))
        return [pickle.loads(b"".join(itertools.islice(parts, count))) for count in counts]

    def _ask(self, request: Callable[..., T], *arguments: object) -> T:
        """Makes a request on a thread, because TCPStore waits forever for a frozen host."""
        if not self._is_silent:
            call = in_background(lambda: request(*arguments))
            self._is_silent = not call.done.wait(self._store_timeout)
        if self._is_silent:
            raise CheckpointError(f"The job's Store gave no answer in {self._store_timeout:g} s.")
        if isinstance(call.error, RuntimeError):
            raise CheckpointError(f"The job's Store failed: {call.error}") from None
        return call.result()
