"""A writer or a planner holds the state of one save, so saves that share one must not overlap."""

import threading
import weakref
from typing import Any

from dcp_ext.errors import CheckpointError
from dcp_ext.torch_compat import is_async_save_thread


class ConcurrentSaveGuard:
    """A save waits for an async one, whose thread ends with it.

    On any other thread the end cannot be seen, because DCP does not report failures. There the
    later save takes over, and the earlier one fails if it is still running.
    """

    def __init__(self, shared: str) -> None:
        self._shared = shared
        self._queueing = threading.RLock()  # A signal handler may save while it is held.
        self._async_save: threading.Thread | None = None
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._latest: threading.Thread | None = None

    def wait(self) -> None:
        thread = threading.current_thread()
        if thread is self._async_save:
            return
        with self._queueing:
            if self._async_save:
                self._async_save.join()
            self._async_save = thread if is_async_save_thread(thread) else None

    def take(self) -> None:
        self.wait()
        self._latest = threading.current_thread()
        self._users.add(threading.current_thread())

    def check(self) -> None:
        """A thread that took no turn works for the one that did."""
        thread = threading.current_thread()
        if thread is not self._latest and thread in self._users:
            raise CheckpointError(
                f"Another thread began a save with the same {self._shared}, so this save was not "
                f"committed. Give each of the saves that overlap its own {self._shared}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return ConcurrentSaveGuard, (self._shared,)
