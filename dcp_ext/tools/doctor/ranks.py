"""The doctor's ranks. They talk through the Store alone, since all else is being examined."""

import itertools
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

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
    """The same on every rank."""

    def __init__(self, text: str, *, is_storages: bool) -> None:
        super().__init__(text)
        self.is_storages = is_storages


class RankLostError(CheckpointError):
    """No further step can be taken."""


class Ranks:
    """Those that torchrun has started, or this process alone."""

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
        self._everyones(None, _ARRIVAL)
        self._deadline = time.monotonic()

    @property
    def is_out_of_time(self) -> bool:
        return any(self._everyones(time.monotonic() > self._deadline, _SLACK))

    def allow(self, seconds: float) -> None:
        """For all steps from now on, together."""
        self._deadline = time.monotonic() + seconds

    def each(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result. A step that overruns is left behind on its thread."""

        def on_device() -> T:
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device)
            return step()

        left = max(self._deadline - time.monotonic(), 0)
        call = self._step = in_background(on_device, "doctor")
        outcome = _Outcome(None, "It did not finish in the time that the doctor has.", True)
        if call.done.wait(left):
            outcome = _failure(call.error) if call.error else _Outcome(call.result())
        outcomes = self._everyones(outcome, left + _SLACK)
        if failed := [(rank, each) for rank, each in enumerate(outcomes) if each.failure]:
            rank, first = failed[0]
            where = "" if len(failed) == self.size else f"On rank {rank}: "
            raise StepFailedError(where + first.failure, is_storages=first.is_storages)
        return [each.result for each in outcomes]

    def let_step_end(self) -> None:
        """After an interrupt. It would go on writing, and abort the process as that exits."""
        if self._step:
            self._step.done.wait(_SLACK)

    def _everyones(self, own: T, timeout: float) -> list[T]:
        channel, name, deadline = self.channel, next(self._rounds), time.monotonic() + timeout
        awaited = 0
        try:
            channel.put(f"{name} of {self.rank}", own)
            if self.rank == 0:
                collected = []
                for awaited in range(self.size):
                    collected.append(
                        channel.get(f"{name} of {awaited}", deadline - time.monotonic())
                    )
                channel.put(str(name), collected)
            everyones: list[T] = channel.get(str(name), timeout + _SLACK)
        except AbortedError:
            raise RankLostError("Rank 0 has lost another rank.") from None
        except CheckpointError:
            channel.abort(
                self.rank, lost := RankLostError(f"Rank {awaited} has stopped answering.")
            )
            raise lost from None
        return everyones


class _Outcome(NamedTuple):
    result: Any
    failure: str = ""
    is_storages: bool = False


def _failure(error: BaseException) -> _Outcome:
    if isinstance(error, CheckpointException):
        error = main_failure(failure for failure, _ in error.failures.values())
    text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    return _Outcome(None, text, isinstance(error, StorageError))
