"""Runs one save at a time on a thread of its own, and sees that its failure is never lost."""

import atexit
import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable

import torch.distributed as dist

from dcp_ext.errors import CheckpointError
from dcp_ext.tensors.devices import beside_graph_capture
from dcp_ext.threads import Call


class Background:
    """A `Checkpointer`'s background saves. Those with the same coordination `group` take turns."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._call: Call[None] | None = None
        self.group = group
        self._worker: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._call is not None and not self._call.done.is_set

    @property
    def is_caller(self) -> bool:
        """Whether this is the work's own thread, which a user's callback runs on."""
        return self._worker is threading.current_thread()

    def start(self, work: Callable[[], None]) -> None:
        """Begins `work`, or does it at once if no thread is to be had."""

        def as_worker() -> None:
            try:
                self._worker = threading.current_thread()
                with beside_graph_capture():
                    work()
            finally:
                self._worker = None

        call = Call(as_worker)
        try:
            _unheard.add(self)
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

    def await_turn(self) -> None:
        sharing = [each for each in list(_unheard) if self.group and each.group is self.group]
        for each in (self, *sharing):
            each.join()

    def failure(self) -> Exception | None:
        """The failure of the last work, which has ended, until it is forgotten."""
        error = self._call.error if self._call else None
        if error is None or isinstance(error, Exception):
            return error
        return CheckpointError(f"The background save was stopped by {error!r}.")

    def forget(self) -> None:
        self._call = None
        _unheard.discard(self)

    def wait(self) -> None:
        """Raises the work's failure, once."""
        if self.is_caller:
            return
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
    # A child of multiprocessing has tidied up by now, and may leave without running `atexit`.
    if multiprocessing.parent_process() and _report_unheard():
        sys.stdout.flush()
        os._exit(1)


@atexit.register
def _fail_if_a_save_has() -> None:
    """Has the C library end the process with status 1, once Python has shut down.

    Python ignores what an exit handler raises, and `os._exit` would skip the later handlers.
    """
    if _report_unheard():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _report_unheard() -> bool:
    """Prints the failures that no call has raised. Returns whether there were any."""
    has_failed = False
    for each in list(_unheard):
        try:
            each.wait()
        except Exception as error:
            error_text = "".join(traceback.format_exception(error))
            print(
                f"A background save has failed:\n{error_text}", end="", file=sys.stderr, flush=True
            )
            has_failed = True
    return has_failed


# Runs before Python shuts down the executors that storage clients and DCP's process type need.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]  # noqa: SLF001
os.register_at_fork(after_in_child=_unheard.clear)  # A data loader's worker has no such thread.
