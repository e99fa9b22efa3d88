"""A thread pool that bounds the bytes in flight and reports back in order.

The calling thread produces the tasks and runs their callbacks, so planners are only ever called
from it. Each worker keeps scratch memory, a codec and its own device streams from task to task.
"""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import NamedTuple

import torch

from dcp_ext.engine.resources import Budget, most_open_files
from dcp_ext.format.codec import Codec
from dcp_ext.tensors.buffers import BLOCK_SIZE, Arena, Bytes
from dcp_ext.threads import RECHECK, Call, Flag

_SLACK = BLOCK_SIZE // 4  # for envelopes and alignment


class Ready(NamedTuple):
    """The work that the calling thread had queued for a device when it resolved a tensor."""

    device: torch.device
    event: torch.Event


def caller_event(tensor: torch.Tensor) -> Ready | None:
    if tensor.is_cpu:
        return None
    event = torch.Event(tensor.device)
    event.record(torch.accelerator.current_stream(tensor.device))
    return Ready(tensor.device, event)


def _pinned_bytes(size: int) -> Bytes:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class Worker:
    def __init__(self, task_size: int, *, has_own_thread: bool) -> None:
        self._needs_device = has_own_thread
        self.arena = Arena(2 * task_size + _SLACK)
        self._pinned = Arena(task_size + _SLACK, _pinned_bytes)
        self._streams: dict[torch.device, torch.Stream] = {}

    @functools.cached_property
    def codec(self) -> Codec:
        return Codec()

    def staging(self, size: int, after: Ready | None) -> Bytes:
        if after is None:
            return self.arena.take(size)
        self._adopt(after.device)
        return self._pinned.take(size)

    @contextmanager
    def copying(self, after: Ready | None) -> Iterator[None]:
        """Queues the body's copies on this thread's side stream, behind the caller's work."""
        # Inference mode may write to any tensor, whichever mode created it.
        with torch.inference_mode():
            if after is None:
                yield
                return
            device = after.device
            self._adopt(device)
            if device not in self._streams:
                self._streams[device] = torch.Stream(device)
            stream = self._streams[device]
            stream.wait_event(after.event)
            with stream:
                yield

    def await_copies(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def reset(self) -> None:
        """Ends a task: its copies complete, and its scratch memory is free again."""
        self.await_copies()
        self.arena.reset()
        self._pinned.reset()

    def _adopt(self, device: torch.device) -> None:
        """A new thread starts on device 0, where pinning or leaving a stream opens a context."""
        if self._needs_device:
            torch.accelerator.set_device_index(device)
            self._needs_device = False


@dataclass
class Task:
    work: Callable[[Worker], None] | None
    cost: int
    after: "Task | None"
    callbacks: list[Callable[[], object]] = field(default_factory=list)
    done: Flag = field(default_factory=Flag)


class Pipeline:
    """A context manager. On leaving it, all tasks have ended and the first failure is raised."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.caller_worker = Worker(budget.scratch_size, has_own_thread=False)
        self._queued: list[Task] = []
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the threads
        self._choosing = threading.Lock()
        self._threads: list[Call[None]] = []
        self._most_tasks = most_open_files()  # each may hold one
        self._most_threads = min(budget.threads, self._most_tasks)
        self._pending: deque[Task] = deque()
        self._in_flight = 0
        self._failure: BaseException | None = None

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.drain()
        finally:
            self.stop()

    def stop(self) -> None:
        """Ends the threads. An interrupt may skip `__exit__`, so handlers call this again."""
        self._failure = self._failure or InterruptedError("the pipeline has stopped")
        self._wakeups.put(False)
        for thread in self._threads:
            thread.cancel()
            thread.join()
        self._failure = None  # its traceback refers back to this object and its buffers

    def submit(self, work: Callable[[Worker], None], cost: int, after: Task | None = None) -> Task:
        """Waits while `cost` more bytes would exceed the budget.

        Tasks start in order, except that those which follow a task `after` may pass each other.
        So a thread on a slow file or core does not hold up the rest.
        """
        while self._pending and (
            self._pending[0].done.is_set
            or self._in_flight + cost > self.budget.in_flight
            or len(self._pending) >= self._most_tasks
        ):
            self._retire()
        task = Task(work, cost, after)
        self._pending.append(task)
        self._in_flight += cost
        if self._most_threads > 1 and len(self._threads) < self._most_threads:
            self._add_thread()
        if self._threads:
            self._queued.append(task)
            self._wakeups.put(True)
        else:
            self._run(task, self.caller_worker)
            if self._failure and not isinstance(self._failure, Exception):
                raise self._failure
        return task

    def then(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on the calling thread once every task so far has succeeded."""
        if self._pending:
            self._pending[-1].callbacks.append(callback)
        else:
            callback()

    def wait_for(self, task: Task) -> None:
        """May also be called by a task, for an earlier one."""
        while not (task.done.wait(RECHECK) or self._failure):  # Its thread may have died.
            pass
        if self._failure:
            raise self._failure

    def drain(self) -> None:
        while self._pending:
            self._retire()

    def _retire(self) -> None:
        self.wait_for(self._pending[0])
        task = self._pending.popleft()
        self._in_flight -= task.cost
        while task.callbacks:
            task.callbacks.pop(0)()

    def _add_thread(self) -> None:
        self._threads.append(thread := Call(self._serve))  # first, as `start` may be interrupted
        if not thread.start("worker"):
            self._threads.pop()

    def _serve(self) -> None:
        try:
            worker = Worker(self.budget.scratch_size, has_own_thread=True)
            while self._wakeups.get():
                self._run(self._choose(), worker)
            self._wakeups.put(False)
        except BaseException as error:
            self._failure = self._failure or error

    def _choose(self) -> Task:
        """A task whose turn has come, or else the oldest, which waits only for running ones."""
        with self._choosing:
            for place, task in enumerate(self._queued):
                if task.after is None:
                    break
                if task.after.done.is_set:
                    return self._queued.pop(place)
            return self._queued.pop(0)

    def _run(self, task: Task, worker: Worker) -> None:
        work, task.work, task.after = task.work, None, None
        try:
            if work and not self._failure:
                try:
                    work(worker)
                finally:
                    worker.reset()
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            task.done.set()
