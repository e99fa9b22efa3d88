"""The doctor's ranks. They talk through the Store alone, since all else is being examined."""

import itertools
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from dcp_ext.distributed.collective import main_failure
from dcp_ext.distributed.store import StoreChannel
from dcp_ext.errors import CheckpointError
from dcp_ext.threads import in_background

T = TypeVar("T")

_ARRIVAL = 300.0  # for nodes that are still importing torch
_SLACK = 10.0  # for a rank whose clock began later


class StepFailedError(CheckpointError):
    """The same on every rank."""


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

        left, call = max(self._deadline - time.monotonic(), 0), in_background(on_device, "doctor")
        if not call.done.wait(left):
            outcome: tuple[str, Any] = "It did not finish in the time that the doctor has.", None
        else:
            outcome = (_described(call.error), None) if call.error else ("", call.result())
        outcomes = self._everyones(outcome, left + _SLACK)
        if failed := [(rank, why) for rank, (why, _) in enumerate(outcomes) if why]:
            rank, why = failed[0]
            raise StepFailedError(why if len(failed) == self.size else f"On rank {rank}: {why}")
        return [result for _, result in outcomes]

    def _everyones(self, own: T, timeout: float) -> list[T]:
        channel, name = self.channel, f"round {next(self._rounds)}"
        channel.put(f"{name} of rank {self.rank}", own)
        if self.rank == 0:
            ranks = range(self.size)
            channel.put(name, [channel.get(f"{name} of rank {rank}", timeout) for rank in ranks])
        everyones: list[T] = channel.get(name, timeout + _SLACK)
        return everyones


def _described(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = main_failure(failure for failure, _ in error.failures.values())
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
