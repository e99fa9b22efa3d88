"""When to save and when to stop, with the same answer on all ranks, none of which waits.

The ranks count their steps, and share one value in the Store. The first rank to reach a step
decides it for all. A rank that wants to stop takes the first step that is still open. In a large
job it also decides the next few steps, so that the ranks need not ask at each.
"""

import math
import numbers
import os
import signal
import threading
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from types import FrameType
from typing import Any, NamedTuple, cast

from dcp_ext.distributed.job import NO_STORE, has_store
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.distributed.store import StoreChannel
from dcp_ext.errors import CheckpointError
from dcp_ext.run.retention import check_count

_EARLIEST_TIME = 10**9  # A smaller stop_at is a duration, or a time of `monotonic`.
_MOST_REQUESTS_A_SECOND = 5000  # of all ranks together
_RANKS_PER_STEP_AHEAD = 64  # so that one short step cannot decide a long time


class _Decided(NamedTuple):
    """What the ranks have decided, as counts of steps from 1. 0 stands for none."""

    reached: int = 0
    save: int = 0
    stop: int = 0

    def encode(self) -> bytes:
        return b"%d %d %d" % self if any(self) else b""

    def with_wishes(self, count: int, ahead: int, *, save: bool, stop: bool) -> "_Decided":
        """If step `count` is still open, this decides it, and the `ahead` steps after it."""
        is_open = count > self.reached
        return _Decided(
            count + ahead if is_open else self.reached,
            count if save and is_open else self.save,
            self.stop or (max(count, self.reached + 1) if stop else 0),
        )


class _Handler:
    """A signal handler that only sets a flag, since it may run in the middle of anything."""

    def __init__(self, number: int) -> None:
        self.has_fired = self.is_removed = False
        self._number, self._pid = number, os.getpid()
        self.previous: Any = signal.signal(number, self) or signal.SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_fired = True
        if os.getpid() != self._pid:  # A forked child has no loop to see the flag.
            self.remove()
            signal.raise_signal(number)
        elif callable(self.previous) and self.previous is not signal.default_int_handler:
            self.previous(number, frame)

    def remove(self) -> None:
        """Puts the previous handler back, unless another has been put on top of this one."""
        self.is_removed, previous = True, self.previous
        while isinstance(previous, _Handler) and previous.is_removed:
            previous = previous.previous
        current: object = signal.getsignal(self._number)
        if current is self and _is_main_thread():
            signal.signal(self._number, previous)


class Schedule:
    """One rank's answers to `should_save` and `should_stop`."""

    def __init__(
        self,
        group: PrivateRankGroup,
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
        self.stop_at, self.should_stop, self._group = stop_at, False, group
        self._every, self._interval, self._signals = every, interval, _signals(stop_on)
        self._handlers: list[_Handler] = []
        self._channel: StoreChannel | None = None
        self._decided, self._count = _Decided(), 0
        self._step: int | None = None  # the last that was asked about
        self._stored_step: int | None = None
        self._is_owed = self._is_open = False
        self._stored_at, self._step_began = time.monotonic(), math.inf

    def open(self) -> None:
        """Begins to listen for the signals, at first or again after `close`."""
        if not self._is_open:
            self._handlers, self._is_open = list(map(_Handler, self._signals)), True
            self.should_stop, self._step = False, None

    @property
    def needs_agreement(self) -> bool:
        """Whether the answer depends on clocks or signals, which differ between the ranks."""
        return bool(self._interval or self._signals or self.stop_at) and not self.should_stop

    def should_save(
        self, step: int, save_seconds: float, *, is_saving: bool, upload_seconds: float = 0
    ) -> bool:
        """Decides `step`. `upload_seconds` is what a late mirror needs after the last save."""
        is_multiple = bool(self._every and step % self._every == 0)
        if step != self._step and self.needs_agreement:
            now, count = time.monotonic(), self._count + 1
            is_late = now - self._stored_at >= (self._interval or math.inf) and not self._is_owed
            saves = 1 + (is_saving or is_multiple or is_late)  # The last waits for the one before.
            pace = now - self._step_began
            ahead = int(self._group.size / _MOST_REQUESTS_A_SECOND / pace) if pace > 0 else 0
            ahead = min(ahead, self._group.size // _RANKS_PER_STEP_AHEAD)
            needed = (1 + ahead) * max(0, pace) + saves * save_seconds + upload_seconds
            is_over = time.time() + needed >= (self.stop_at or math.inf)
            stop = is_over or any(each.has_fired for each in self._handlers)
            decided = self._agree(count, ahead, save=is_late, stop=stop)
            self._count, self._step, self._step_began = count, step, now
            self.should_stop = decided.stop == count
            self._is_owed |= count in (decided.save, decided.stop)
        return step != self._stored_step and (is_multiple or self._is_owed)

    def note_stored(self, step: int | None, blocked_seconds: float) -> None:
        """Restarts the interval, after a save or a restore."""
        self._stored_step, self._stored_at, self._is_owed = step, time.monotonic(), False
        self._step_began += blocked_seconds

    def remove_handlers(self) -> None:
        for handler in self._handlers[::-1]:
            handler.remove()

    def close(self) -> None:
        self.remove_handlers()
        self._is_open = False
        if self._channel:
            self._channel.leave(self._group.size)
        self._channel, self._decided, self._count = None, _Decided(), 0

    def _agree(self, count: int, ahead: int, *, save: bool, stop: bool) -> _Decided:
        while True:
            wanted = self._decided.with_wishes(count, ahead, save=save, stop=stop)
            if wanted == self._decided or self._group.size == 1:
                self._decided = wanted
                return wanted
            if not has_store():
                raise CheckpointError(f"should_save can go only by save_every here: {NO_STORE}.")
            self._channel = self._channel or StoreChannel(f"schedule-{self._group.job_id}")
            known = self._decided.encode()
            current = self._channel.swap("decided", known, wanted.encode())
            if current == known:
                raise CheckpointError("The job's Store has lost what should_save keeps there.")
            self._decided = _Decided(*map(int, current.split()))


def _advice(stop_at: object) -> str:
    if isinstance(stop_at, datetime):
        return "Call its timestamp()"
    if isinstance(stop_at, timedelta):
        return "Add its total_seconds() to time.time()"
    return "Add a duration to time.time()" if _is_number(stop_at) else "Convert it with float()"


def _signals(stop_on: Iterable[int] | int) -> list[int]:
    is_one = isinstance(stop_on, str) or not isinstance(stop_on, Iterable)
    given: list[Any] = [stop_on] if is_one else list(cast(Iterable[int], stop_on))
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
