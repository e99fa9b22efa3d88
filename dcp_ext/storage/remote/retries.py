"""Repeats a request that failed for a passing reason, within limits."""

import itertools
import random
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from dcp_ext.errors import CheckpointError, StorageError, logger
from dcp_ext.storage.remote.failures import BrokenUploadError, TransientError, kind_of
from dcp_ext.threads import Flag

T = TypeVar("T")


@dataclass
class Limits:
    """Times are in seconds. `docs/storage.md` states these."""

    attempts: int = 10
    attempts_in_outage: int = 2
    first_pause: float = 0.1
    longest_pause: float = 10.0
    deadline: float = 90.0  # no attempt starts later than this after the first
    stall: float = 20.0  # without a byte moving
    longest_stall: float = 80.0
    opaque_call: float = 600.0  # for a call whose progress cannot be seen


LIMITS = Limits()

_jitter = random.SystemRandom()  # Ranks often share a seed, and its sequence is the user's.
_counting = threading.RLock()  # A signal handler may save while its thread holds this.
_slow_attempts = ContextVar("dcp_ext_slow_attempts", default=0)


def stall_timeout() -> float:
    """How long this attempt may stall. It grows, or a server that is only busy would never do."""
    return min(LIMITS.longest_stall, LIMITS.stall * (1 << _slow_attempts.get()))


class Tally:
    """The retries that no operation has reported yet."""

    def __init__(self) -> None:
        self._count = 0

    def add(self) -> None:
        with _counting:
            self._count += 1

    def take(self) -> int:
        with _counting:
            count, self._count = self._count, 0
        return count


class Retrier:
    """After one request has used up its attempts, later ones get few until one is answered.

    Otherwise an outage would be waited out again for each file that is left to clean up.
    """

    def __init__(self, tally: Tally, scrub: Callable[[str], str]) -> None:
        self._tally, self._scrub = tally, scrub
        self._in_outage = False

    def run(
        self,
        what: str,
        request: Callable[[], T],
        *,
        repeatable: bool = True,
        called_off: Flag | None = None,
    ) -> T:
        """The result of `request`, or a `StorageError` that begins "Cannot `what`"."""
        started = time.monotonic()
        attempts = LIMITS.attempts_in_outage if self._in_outage else LIMITS.attempts
        slow_attempts = 0
        for attempt in itertools.count(1):
            _slow_attempts.set(slow_attempts)
            began = time.monotonic()
            try:
                result = request()
            except Exception as error:
                failure = self._translate(what, error)
            else:
                self._in_outage = False
                return result
            # Raised out here, so that the client's exception, which may hold secrets, is not kept.
            if not isinstance(failure, TransientError):
                raise failure
            if not repeatable:
                raise BrokenUploadError(str(failure))
            slow_attempts += time.monotonic() - began >= LIMITS.stall
            seconds = time.monotonic() - started
            if attempt >= attempts or seconds >= LIMITS.deadline:
                self._in_outage = True
                break
            if not self.pause(attempt, failure, called_off):
                break
        raise StorageError(f"{failure} (given up after attempt {attempt} and {seconds:.0f} s)")

    def pause(self, attempt: int, failure: StorageError, called_off: Flag | None = None) -> bool:
        """Waits before the next attempt, and counts it. False if it was called off meanwhile."""
        longest = min(LIMITS.longest_pause, LIMITS.first_pause * 2 ** (attempt - 1))
        if (called_off or Flag()).wait(_jitter.uniform(longest / 2, longest)):
            return False
        logger.info("Trying again after attempt %d. %s", attempt, failure)
        self._tally.add()
        return True

    def _translate(self, what: str, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            kind, cause = type(error), str(error)
        else:
            kind, cause = kind_of(error), f"{type(error).__name__}: {error}"
        # A server chooses this text, so it gets one line and no control characters.
        cause = " ".join(self._scrub(cause).split())[:600]
        failure = kind(f"Cannot {what}: {''.join(filter(str.isprintable, cause))}")
        if isinstance(failure, OSError) and isinstance(error, OSError):
            failure.errno = error.errno
        return failure
