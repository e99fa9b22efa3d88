"""Runs the asynchronous clients' requests on fsspec's event loop, and gives up those that stall."""

import asyncio
import functools
import io
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from fsspec.asyn import get_loop

from dcp_ext.fs.remote.retries import LIMITS, stall_timeout
from dcp_ext.fs.remote.services.base import Download
from dcp_ext.tensors.buffers import MiB
from dcp_ext.threads import Flag, in_background

P = ParamSpec("P")
T = TypeVar("T")


class _Watch:
    """The deadline of one request, which each sign of progress moves."""

    def __init__(self) -> None:
        self.is_over = False
        self._stall_timeout = stall_timeout()
        self.extend()

    def extend(self, seconds: float | None = None) -> None:
        if self.is_over:  # The buffers are no longer this request's to touch.
            raise asyncio.CancelledError
        self.deadline = time.monotonic() + (seconds or self._stall_timeout)


_watch: ContextVar[_Watch] = ContextVar("dcp_ext_watch")


def alive(seconds: float | None = None) -> None:
    """Reports progress of the current request. `seconds` allows an unusually long silence."""
    _watch.get().extend(seconds)


def blocking(request: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Makes a coroutine function an ordinary one, which raises `TimeoutError` on a stall."""

    @functools.wraps(request)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        loop = _prepared(get_loop())
        tasks: list[asyncio.Task[T]] = []
        done = Flag()

        def begin() -> None:
            tasks.append(loop.create_task(_watched(request(*args, **kwargs))))
            tasks[0].add_done_callback(lambda _: done.set())

        try:
            # Not `run_coroutine_threadsafe`, whose Future could wedge the loop for all requests.
            loop.call_soon_threadsafe(begin)
            done.wait()
        except BaseException:
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
            raise
        return tasks[0].result()

    return call


async def _watched(request: Coroutine[Any, Any, T]) -> T:
    """Awaits `request`, and cancels it once it has stalled."""
    _watch.set(watch := _Watch())
    task = asyncio.ensure_future(request)
    try:
        while (left := watch.deadline - time.monotonic()) > 0:
            await asyncio.wait([task], timeout=min(left, LIMITS.stall))
            if task.cancelled():
                raise ConnectionAbortedError("the client cancelled the request")
            if task.done():
                return task.result()
        raise TimeoutError("the service stopped answering")
    finally:
        watch.is_over = True
        task.cancel()
        task.add_done_callback(lambda task: task.cancelled() or task.exception())


def range_header(wanted: range) -> str:
    return f"bytes={wanted.start}-{wanted.stop - 1}"


async def stream_into(
    read: Callable[[int], Awaitable[bytes]], size: int | None, sink: Download
) -> None:
    """Moves an answer of `size` bytes, if that is known, into `sink`."""
    sink.begin(size)
    alive()
    while chunk := await read(MiB):
        alive()
        sink.write(chunk)


class Body(io.RawIOBase):
    """A request's body as a stream: the client holds no copy, and its reads show progress."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position, self._watch = data, 0, _watch.get()

    def __len__(self) -> int:
        return len(self._data)

    def __bool__(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        stop = None if size is None or size < 0 else self._position + size
        chunk = bytes(self._data[self._position : stop])
        self._watch.extend()
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        """A client that follows a redirect reads the body again."""


class _LastingExecutor(ThreadPoolExecutor):
    """An executor that still works after the main thread has ended, for name look-ups."""

    def submit(self, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with suppress(RuntimeError):
            return super().submit(call, *args, **kwargs)
        future: Future[T] = Future()

        def fulfil() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(call(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        in_background(fulfil)
        return future


@functools.cache
def _prepared(loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="fsspecIO"))
    return loop
