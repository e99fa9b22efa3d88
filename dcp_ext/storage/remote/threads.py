"""Background calls that still work once the main thread has ended, as an async save's must."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name="dcp_ext request", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no threads after the main one has ended
        run()
    return future
