"""When to save and when to stop, with the same answer on all ranks, none of which waits.

The ranks count their steps, and share one value in the Store. The first rank to reach a step
decides it for all. A rank that wants to stop takes the first step that is still open.
"""

import math
import numbers
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from types import FrameType
from typing import Any, NamedTuple

from dcp_ext.distributed.job import NO_STORE, has_store, job_size
from dcp_ext.distributed.store import StoreChannel
from dcp_ext.errors import CheckpointError
from dcp_ext.run.retention import check_count

_EARLIEST_TIME = 10**9  # A smaller stop_at is a duration, or a time of `monotonic`.


class _Decided(NamedTuple):
    """Counts of steps, from 1. 0 stands for none."""

    reached: int = 0
    save: int = 0
    stop: int = 0

    def encode(self) -> bytes:
        return b"%d %d %d" % self if any(self) else b""

    def with_wishes(self, count: int, *, save: bool, stop: bool) -> "_Decided":
        is_open = count > self.reached
        return _Decided(
            max(count, self.reached),
            count if save and is_open else self.save,
            self.stop or (max(count, self.reached + 1) if stop else 0),
        )


class _Handler:
    """Only sets a flag, because the signal may come in the middle of anything."""

    def __init__(self, number: int) -> None:
        self.has_fired = self._is_removed = False
        self._number, self._pid = number, os.getpid()
        self._previous: Any = signal.signal(number, self) or signal.SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_fired = True
        if os.getpid() != self._pid:  # A forked child has no loop to see the flag.
            self.remove()
            signal.raise_signal(number)
        elif callable(self._previous) and self._previous is not signal.default_int_handler:
            self._previous(number, frame)

    def remove(self) -> None:
        """If another has been put on top, that one goes on calling this one, to no effect."""
        self._is_removed, previous = True, self._previous
        while isinstance(previous, _Handler) and previous._is_removed:
            previous = previous._previous
        current: object = signal.getsignal(self._number)
        if current is self and _is_main_thread():
            signal.signal(self._number, previous)


class Schedule:
    def __init__(
        self,
        every: int | None,
        interval: float | None,
        stop_on: Iterable[int] | int,
        stop_at: float | None,
    ) -> None:
        check_count("save_every", every)
        if interval is not None and not (_is_number(interval) and interval > 0):
            raise ValueError(
                f"save_interval must be a positive number of seconds, not {interval!r}"
            )
        if stop_at is not None and not (_is_number(stop_at) and stop_at > _EARLIEST_TIME):
            raise ValueError(f"stop_at must be a Unix time, not {stop_at!r}. {_advice(stop_at)}.")
        self.stop_at, self.should_stop = stop_at, False
        self._every, self._interval, self._signals = every, interval, _signals(stop_on)
        self._handlers: list[_Handler] = []
        self._channel: StoreChannel | None = None
        self._decided, self._count = _Decided(), 0
        self._step: int | None = None  # the last that was asked about
        self._stored_step: int | None = None
        self._is_owed = False
        self._stored_at, self._step_began = time.monotonic(), math.inf

    def install_handlers(self) -> None:
        self._handlers = list(map(_Handler, self._signals))

    def should_save(
        self,
        step: int,
        job_id: Callable[[], str],
        save_seconds: float,
        *,
        is_saving: bool,
        upload_seconds: float = 0,
    ) -> bool:
        """`upload_seconds` is what a late mirror will need after the last save."""
        is_multiple = bool(self._every and step % self._every == 0)
        if (
            step != self._step
            and not self.should_stop
            and (self._interval or self._signals or self.stop_at)
        ):
            now, count = time.monotonic(), self._count + 1
            is_late = now - self._stored_at >= (self._interval or math.inf) and not self._is_owed
            saves = 1 + (is_saving or is_multiple or is_late)  # The last waits for the one before.
            needed = max(0, now - self._step_began) + saves * save_seconds + upload_seconds
            is_over = time.time() + needed >= (self.stop_at or math.inf)
            stop = is_over or any(each.has_fired for each in self._handlers)
            decided = self._agree(count, job_id, save=is_late, stop=stop)
            self._count, self._step, self._step_began = count, step, now
            self.should_stop = decided.stop == count
            self._is_owed |= count in (decided.save, decided.stop)
        return step != self._stored_step and (is_multiple or self._is_owed)

    def note_stored(self, step: int | None, blocked_seconds: float) -> None:
        """After a save or a restore."""
        self._stored_step, self._stored_at, self._is_owed = step, time.monotonic(), False
        self._step_began += blocked_seconds

    def remove_handlers(self) -> None:
        for handler in self._handlers[::-1]:
            handler.remove()

    def close(self) -> None:
        self.remove_handlers()
        if self._channel:
            self._channel.leave(job_size())
        self._channel, self._decided, self._count = None, _Decided(), 0

    def _agree(self, count: int, job_id: Callable[[], str], *, save: bool, stop: bool) -> _Decided:
        while (wanted := self._decided.with_wishes(count, save=save, stop=stop)) != self._decided:
            if job_size() == 1:
                self._decided = wanted
                break
            if not has_store():
                raise CheckpointError(f"should_save can go only by save_every here: {NO_STORE}.")
            self._channel = self._channel or StoreChannel(f"schedule-{job_id()}")
            current = self._channel.swap(
                "decided", known := self._decided.encode(), wanted.encode()
            )
            if current == known:
                raise CheckpointError("The job's Store has lost what should_save keeps there.")
            self._decided = _Decided(*map(int, current.split()))
        return self._decided


def _advice(stop_at: object) -> str:
    if isinstance(stop_at, datetime):
        return "Call its timestamp()"
    if isinstance(stop_at, timedelta):
        return "Add its total_seconds() to time.time()"
    return "Add a duration to time.time()" if _is_number(stop_at) else "Convert it with float()"


def _signals(stop_on: Iterable[int] | int) -> list[int]:
    given: list[Any] = (
        list(stop_on)
        if isinstance(stop_on, Iterable) and not isinstance(stop_on, str)
        else [stop_on]
    )
    for each in given:
        if each not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError(
                f"stop_on takes signals that can be caught, such as signal.SIGTERM, not {each!r}"
            )
    if given and not _is_main_thread():
        raise ValueError(
            "With stop_on, create the Checkpointer on the main thread, which alone gets signals."
        )
    return list(dict.fromkeys(given))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
