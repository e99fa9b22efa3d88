"""Threads that an interrupt cannot wedge.

`threading.Event` and `Future` take a lock in Python code. A `KeyboardInterrupt` there leaves it
locked, and the thread that sets the result then waits forever. Executors also refuse work once the
main thread has ended, when an async save may still be running.
"""

import math
import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

RECHECK = 0.1  # the most seconds for which an interrupted thread can delay another


class Flag:
    """An event that is set once."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        try:  # noqa: SIM105 (`suppress` would make three more calls for each task)
            self._gate.release()
        except RuntimeError:  # It was open already.
            pass

    def wait(self, timeout: float = math.inf) -> bool:
        deadline = time.monotonic() + timeout
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            self.wait_briefly(min(left, RECHECK))
        return self.is_set

    def wait_briefly(self, timeout: float = RECHECK) -> None:
        """Waits once, for a caller that loops until `is_set`."""
        if self._gate.acquire(timeout=timeout):
            self.set()  # for the next waiter


class Call(Generic[T]):
    """A function that runs at most once, and its outcome."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.done = Flag()
        self.error: BaseException | None = None
        self._unclaimed = [function]  # `pop` is atomic, so only `run` or `cancel` gets it
        self._thread: threading.Thread | None = None

    def start(self, name: str) -> bool:
        """Runs it on a new thread. Returns False if too many run, or Python is shutting down."""
        thread = threading.Thread(target=self.run, name=f"dcp_ext {name}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            if "new thread" not in str(error):
                raise  # from a signal handler, or from an interrupt inside `threading`
            return False
        self._thread = thread
        return True

    def run(self) -> None:
        try:
            function = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self._result = function()
        except BaseException as error:
            self.error = error
        finally:
            self.done.set()

    def cancel(self) -> None:
        """Keeps the function from running, unless it has begun."""
        with suppress(IndexError):
            self._unclaimed.pop()
            self.done.set()

    def join(self) -> None:
        self.done.wait()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def result(self) -> T:
        self.done.wait()
        if self.error:
            raise self.error
        return self._result


def in_background(function: Callable[[], T], name: str = "request") -> Call[T]:
    """Calls `function` on a new thread, or else at once on this one."""
    call = Call(function)
    if not call.start(name):
        call.run()
        if call.error and not isinstance(call.error, Exception):
            raise call.error
    return call


def side_by_side(action: Callable[[T], None], items: Iterable[T], threads: int) -> None:
    """Calls `action` for each item, on up to `threads` threads. A failure stops the rest."""
    waiting = deque(items)

    def serve() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            action(item)

    if (threads := min(threads, len(waiting))) <= 1:
        return serve()
    calls = []
    try:
        for _ in range(threads):
            calls.append(in_background(serve))
        for call in calls:
            call.result()
    finally:
        waiting.clear()
        for call in calls:
            call.join()


def is_background() -> bool:
    """Whether this code runs beside a training loop: on another thread, or in a daemon process."""
    is_main = threading.current_thread() is threading.main_thread()
    return not is_main or multiprocessing.current_process().daemon
