"""One save at a time on a thread of its own. Its failure is kept until someone asks."""

import atexit
import os
import threading
from collections.abc import Callable

from dcp_ext.errors import CheckpointError
from dcp_ext.threads import Call, Flag


class Background:
    def __init__(self) -> None:
        self._call: Call[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._call is not None and not self._call.done.is_set

    def start(self, work: Callable[[], None], line: list[Flag] | None = None) -> None:
        """Without a thread to be had, it does the work at once.

        Works in one `line` run in the order of these calls, which a lock would not ensure.
        """
        earlier = [done for done in line or () if not done.is_set]

        def in_turn() -> None:
            for done in earlier:
                done.wait()
            work()

        call = Call(in_turn)
        try:
            _unheard.add(self)
            if line is not None:
                line[:] = [*earlier, call.done]
            if not call.start("save"):
                call.run()
            self._call = call
        except BaseException:
            call.cancel()
            self._call = call
            raise
        if call.done.is_set and isinstance(call.error, KeyboardInterrupt | SystemExit):
            self._call = None
            raise call.error

    def join(self) -> None:
        if call := self._call:
            call.join()

    def failure(self) -> Exception | None:
        """That of the last work, which has ended, until it is forgotten."""
        error = self._call.error if self._call else None
        if error is None or isinstance(error, Exception):
            return error
        return CheckpointError(f"The background save was stopped by {error!r}.")

    def forget(self) -> None:
        self._call = None
        _unheard.discard(self)

    def wait(self) -> None:
        """Raises the work's failure, once."""
        while self.is_running:  # A signal handler may have begun another meanwhile.
            self.join()
        failure = self.failure()
        self.forget()
        if failure:
            raise failure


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
