"""One save at a time on a thread of its own. Its failure is kept until someone asks."""

import atexit
import os
import threading
from collections.abc import Callable

from dcp_ext.errors import CheckpointError


class Background:
    def __init__(self) -> None:
        self._done = threading.Event()
        self._done.set()
        self._failure: Exception | None = None

    def start(self, work: Callable[[], None]) -> None:
        self._done.clear()
        _unheard.add(self)
        threading.Thread(target=self._run, args=(work,), name="dcp_ext save").start()

    def join(self) -> None:
        self._done.wait()  # Unlike `Thread.join`, this can be interrupted and called again.

    def wait(self) -> None:
        """Raises the work's failure, once."""
        self.join()
        _unheard.discard(self)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._failure = error
        except BaseException as error:
            self._failure = CheckpointError(f"The background save was stopped by {error!r}.")
        finally:
            self._done.set()


_unheard: set[Background] = set()


def _finish_saves() -> None:
    for each in list(_unheard):
        each.join()


@atexit.register
def _raise_what_nobody_heard() -> None:
    for each in list(_unheard):
        each.wait()


# Runs before Python shuts down the executors that storage clients and DCP's process type need.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unheard.clear)  # A data loader's worker has no such thread.
