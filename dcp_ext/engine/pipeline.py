"""A thread pool that bounds the bytes in flight and reports back in order.

The calling thread produces the tasks and runs their callbacks, so planners are only ever called
from it. Each worker keeps its scratch memory and its codec from task to task.
"""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from dcp_ext.engine.resources import Budget, most_open_files
from dcp_ext.format.codec import Codec
from dcp_ext.tensors import devices
from dcp_ext.tensors.buffers import BLOCK_SIZE, LARGE_BLOCK_SIZE, Arena, Bytes
from dcp_ext.tensors.devices import DeviceStream
from dcp_ext.threads import Call, Flag

_SLACK = BLOCK_SIZE // 4  # for envelopes and alignment


class Worker:
    """What one thread needs to run tasks."""

    def __init__(self, task_size: int, *, has_own_thread: bool, folds: bool = False) -> None:
        self._task_size, self._has_own_thread, self._folds = task_size, has_own_thread, folds
        self.arena = Arena(task_size + min(task_size, 2 * LARGE_BLOCK_SIZE) + _SLACK)
        self._pinned = Arena(task_size, devices.pinned_bytes)
        self._current: DeviceStream = None
        self._busy: set[torch.Stream] = set()

    @functools.cached_property
    def codec(self) -> Codec:
        return Codec(min(self._task_size, LARGE_BLOCK_SIZE), folds=self._folds)

    def staging(self, size: int, stream: DeviceStream) -> Bytes:
        """Memory for bytes on their way to or from a tensor. For a device it is pinned."""
        if stream is None:
            return self.arena.take(size)
        self._adopt(stream)  # A new thread starts on device 0, where pinning would open a context.
        return self._pinned.take(size)

    def on(self, stream: DeviceStream) -> AbstractContextManager[object]:
        """A context for work on tensors. It may end before the device has done that work."""
        if stream is not None:
            self._adopt(stream)
            self._busy.add(stream)
        return torch.inference_mode()  # It may write to any tensor, whichever mode created it.

    def await_device(self) -> None:
        """Waits for this worker's copies and kernels."""
        while self._busy:
            devices.wait_for(self._busy.pop())

    def release_pinned(self) -> None:
        """Waits for the device, after which the pinned memory is free again."""
        self.await_device()
        self._pinned.reset()

    def reset(self) -> None:
        """Ends a task: its copies complete, and its scratch memory is free again."""
        if self._current is not None:
            self.release_pinned()
        self.arena.reset()

    def _adopt(self, stream: torch.Stream) -> None:
        if self._has_own_thread and (self._current is None or stream != self._current):
            torch.accelerator.set_stream(stream)  # and its device
        self._current = stream


class Task(Flag):
    """A piece of work for a worker, and the flag that is set once it has ended."""

    def __init__(self, work: Callable[[Worker], None], cost: int, after: "Task | None") -> None:
        Flag.__init__(self)
        self.work: Callable[[Worker], None] | None = work
        self.cost, self.after = cost, after
        self.callbacks: list[Callable[[], object]] = []


class Pipeline(AbstractContextManager["Pipeline"]):
    """Runs tasks on threads. Leaving its context ends them all, and raises the first failure."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.caller_worker = self._new_worker(has_own_thread=False)
        self._queued: list[Task] = []
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the threads
        self._choosing = threading.Lock()
        self._threads: list[Call[None]] = []
        self._most_tasks = most_open_files()  # each may hold one
        self._most_threads = min(budget.threads, self._most_tasks)
        self._pending: deque[Task] = deque()
        self._in_flight = 0
        self._failure: BaseException | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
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
        """Queues `work`, after waiting until `cost` more bytes fit into the budget.

        Tasks start in order, except that those which follow a task `after` may pass each other. So
        a thread on a slow file or core does not hold up the rest.
        """
        while self._pending and (
            self._pending[0].is_set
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
        """Waits for `task`, or raises the first failure. A task may wait for an earlier one."""
        while not (task.is_set or self._failure):  # Its thread may have died.
            task.wait_briefly()
        if self._failure:
            raise self._failure

    def drain(self, until: Task | None = None) -> None:
        """Waits for all tasks, or for those up to `until`, and runs their callbacks."""
        while self._pending and (until is None or until in self._pending):
            self._retire()

    def _retire(self) -> None:
        """Waits for the oldest task, and runs its callbacks."""
        self.wait_for(self._pending[0])
        task = self._pending.popleft()
        self._in_flight -= task.cost
        while task.callbacks:
            task.callbacks.pop(0)()

    def _new_worker(self, *, has_own_thread: bool) -> Worker:
        size, folds = self.budget.scratch_size, self.budget.has_few_threads
        return Worker(size, has_own_thread=has_own_thread, folds=folds)

    def _add_thread(self) -> None:
        thread = Call(self._serve)
        self._threads.append(thread)  # first, as `start` may be interrupted
        if not thread.start("worker"):
            self._threads.pop()

    def _serve(self) -> None:
        try:
            worker = self._new_worker(has_own_thread=True)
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
                if task.after.is_set:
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
            del work  # Whoever waits for the task may count on its memory.
            task.set()
