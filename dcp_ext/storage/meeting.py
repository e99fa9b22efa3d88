"""Where the ranks of one operation meet outside DCP's collectives: the job's c10d Store.

A collective would hang if a rank had already failed. Here every wait has a deadline.
"""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from dcp_ext.errors import CheckpointError
from dcp_ext.format.buffers import MiB
from dcp_ext.torch_compat import default_store

# A rank that has arrived may be busy, say with slow storage, for this many times `timeout`.
PATIENCE = 10

_PART_SIZE = 4 * MiB  # TCPStore refuses values over 8 MiB
_YES, _CALLED_OFF = "yes", "called off"


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Polls, since a blocking call would lock the job's other threads out of the Store."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > timeout:
            return False
        time.sleep(min(0.25, 0.0005 + waited / 10))
    return True


class Meeting:
    def __init__(self, operation_id: str) -> None:
        self.store = dist.PrefixStore(f"dcp_ext/{operation_id}", default_store())

    def count(self, name: str, add: int = 0) -> int:
        return self.store.add(name, add)

    def has(self, name: str) -> bool:
        return self.store.check([name])

    def post(self, name: str, value: object) -> None:
        data = pickle.dumps(value)
        starts = range(0, len(data), _PART_SIZE)
        for part, start in enumerate(starts):
            self.store.set(f"{name}/{part}", data[start : start + _PART_SIZE])  # type: ignore[arg-type]
        self.store.set(name, str(len(starts)))

    def fetch(self, name: str, timeout: float) -> Any:
        if not wait_until(lambda: self.has(name) or self.has(_CALLED_OFF), timeout):
            raise CheckpointError(f"Waited {timeout:g} s in vain for another rank's {name!r}.")
        if not self.has(name):
            raise CheckpointError(self.store.get(_CALLED_OFF).decode())
        parts = range(int(self.store.get(name)))
        return pickle.loads(b"".join(self.store.get(f"{name}/{part}") for part in parts))

    def call_off(self, rank: int, error: BaseException) -> None:
        """Makes every `fetch` that is waiting fail at once, with the first such error."""
        with suppress(RuntimeError):  # the Store may be what failed
            self.store.compare_set(_CALLED_OFF, "", f"Rank {rank} failed: {error}")

    def withdraw(self, name: str) -> None:
        """Frees a posted value's memory in the Store."""
        if self.has(name):
            for part in range(int(self.store.get(name))):
                self.store.delete_key(f"{name}/{part}")

    def agree(self, name: str, members: int, timeout: float, objection: str | None) -> str | None:
        """One answer for every member: None if all came in time, else the first objection."""
        verdict = f"{name}/verdict"
        if objection is None:
            if self.count(name, 1) == members:
                objection = _YES
            elif not wait_until(lambda: self.has(verdict), timeout):
                objection = f"only {self.count(name)} of {members} ranks came within {timeout:g} s"
        if objection is not None:
            self.store.compare_set(verdict, "", objection)
        answer = self.store.get(verdict).decode()
        return None if answer == _YES else answer
