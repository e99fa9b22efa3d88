"""The doctor's ranks. They talk through the Store alone, since all else is being examined."""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from dcp_ext.distributed.collective import main_failure
from dcp_ext.distributed.store import AbortedError, StoreChannel
from dcp_ext.errors import CheckpointError, StorageError
from dcp_ext.threads import Call, in_background

T = TypeVar("T")

_ARRIVAL = 300.0  # for nodes that are still importing torch
_SLACK = 10.0  # for a rank whose clock began later


class StepFailedError(CheckpointError):
    """A step has failed on some rank. Every rank raises the same."""


class StorageFailedError(StepFailedError):
    """The storage has failed a step, or was too slow for it."""


class RankLostError(CheckpointError):
    """A rank has stopped answering, so no further step can be taken."""


class Ranks:
    """Runs steps on the ranks that torchrun has started, or in this process alone."""

    def __init__(self) -> None:
        store: dist.Store = dist.HashStore()
        self.rank, self.size = 0, 1
        if "RANK" in os.environ:
            wait = timedelta(seconds=_ARRIVAL)
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=wait))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"doctor {attempt}", store)
        self.channel = StoreChannel("doctor", _SLACK, self.store)
        self.device, self.has_own_device = torch.device("cpu"), False
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            count = torch.accelerator.device_count()
            index = int(os.environ.get("LOCAL_RANK", 0)) % count
            self.device = torch.device(accelerator.type, index)
            self.has_own_device = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= count
        self._rounds = itertools.count()
        self._step: Call[Any] | None = None
        self._all_gather(None, _ARRIVAL)
        self._deadline = time.monotonic()

    @property
    def is_out_of_time(self) -> bool:
        return any(self._all_gather(time.monotonic() > self._deadline, _SLACK))

    def allow(self, seconds: float) -> None:
        """Sets the time that all steps from now on may take together."""
        self._deadline = time.monotonic() + seconds

    def each(self, step: Callable[[], T]) -> list[T]:
        """Runs `step` on every rank, and returns all results. One that overruns is left behind."""

        def on_device() -> T:
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device)
            return step()

        left = max(self._deadline - time.monotonic(), 0)
        call = self._step = in_background(on_device, "doctor")
        outcome: Any = StorageFailedError("It did not finish in the time that the doctor has.")
        if call.done.wait(left):
            outcome = _failure(call.error) if call.error else call.result()
        outcomes = self._all_gather(outcome, left + _SLACK)
        if failed := [rank for rank, each in enumerate(outcomes) if isinstance(each, Exception)]:
            first, where = outcomes[failed[0]], f"On rank {failed[0]}: "
            raise first if len(failed) == self.size else type(first)(f"{where}{first}")
        return outcomes

    def let_step_end(self) -> None:
        """Waits for an interrupted step, which would go on writing and abort the exit."""
        if self._step:
            self._step.done.wait(_SLACK)

    def _all_gather(self, own: T, timeout: float) -> list[T]:
        """Returns every rank's value, by way of rank 0. Raises `RankLostError` if one is late."""
        channel, name, ranks = self.channel, str(next(self._rounds)), range(self.size)
        try:
            channel.give(name, self.rank, own)
            if self.rank == 0:
                channel.put(name, channel.gather(name, ranks, timeout))
            gathered: list[T] = channel.get(name, timeout + _SLACK)
        except AbortedError:
            raise RankLostError("Rank 0 has lost another rank.") from None
        except CheckpointError:
            late = 0  # which has the Store, and answers for all
            with suppress(CheckpointError):
                awaited = () if self.rank else ranks
                late = next((rank for rank in awaited if not channel.has(f"{name} of {rank}")), 0)
            channel.abort(self.rank, lost := RankLostError(f"Rank {late} has stopped answering."))
            raise lost from None
        return gathered


def _failure(error: BaseException) -> StepFailedError:
    if isinstance(error, CheckpointException):
        error = main_failure(failure for failure, _ in error.failures.values())
    text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    return (StorageFailedError if isinstance(error, StorageError) else StepFailedError)(text)
