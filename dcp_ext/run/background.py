"""One save at a time on a thread of its own, which may hand it to DCP's background process."""

import atexit
import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import resource_tracker, util
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import Metadata, SavePlanner, StorageWriter, async_save
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from dcp_ext.compat.internals import background_process
from dcp_ext.errors import CheckpointError
from dcp_ext.save.slab import SharedSnapshot
from dcp_ext.threads import Call, Flag

LINE: list[Flag] = []  # the saves that wait for the process, which is the whole program's
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class Background:
    """Those that have the same `group`, a user's, take turns on it."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._call: Call[None] | None = None
        self._group = group
        self._worker: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._call is not None and not self._call.done.is_set

    @property
    def is_caller(self) -> bool:
        """Whether this is the work's own thread, which a user's callback runs on."""
        return self._worker is threading.current_thread()

    def start(self, work: Callable[[], None], line: list[Flag] | None = None) -> None:
        """Without a thread to be had, it does the work at once.

        Works in one `line` run in the order of these calls, which a lock would not ensure.
        """
        earlier = [done for done in line or () if not done.is_set]

        def in_turn() -> None:
            for done in earlier:
                done.wait()
            try:
                self._worker = threading.current_thread()
                work()
            finally:
                self._worker = None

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

    def await_turn(self) -> None:
        sharing = [each for each in list(_unheard) if self._group and each._group is self._group]
        for each in (self, *sharing):
            each.join()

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
    """Python ignores what an exit handler raises, and `os._exit` would skip the later handlers.

    So the C library is told to end with status 1, once Python has shut down.
    """
    if _report_unheard():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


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
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_unheard.clear)  # A data loader's worker has no such thread.


class _Staged(BlockingAsyncStager):
    def __init__(self, snapshot: SharedSnapshot) -> None:
        self._snapshot = snapshot

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return self._snapshot


def save_in_process(
    snapshot: SharedSnapshot,
    writer: StorageWriter,
    planner: SavePlanner,
    group: dist.ProcessGroup | None,
) -> Metadata:
    # Ctrl-C and a scheduler's signals go to the process too, and DCP never starts another. It
    # inherits this thread's mask.
    resource_tracker.ensure_running()  # Starting this later would clear the mask.
    _end_process_at_exit()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        future: Any = async_save(
            {},
            storage_writer=writer,
            planner=planner,
            process_group=group,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=_Staged(snapshot),
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        metadata: Metadata = future.result()
    except (ConnectionError, RuntimeError) as error:
        has_died = isinstance(error, ConnectionError) or "process is dead" in str(error)
        what = "has died" if has_died else f"has lost those of the other ranks ({error})"
        raise CheckpointError(
            f"DCP's background process {what}, and it starts no other. Save with "
            "background=False, or with background_type='thread'."
        ) from error
    return metadata


@functools.cache
def _end_process_at_exit() -> None:
    """multiprocessing would send it SIGTERM, and then wait for it forever."""

    def end() -> None:
        for done in LINE:
            done.wait()
        if process := background_process():
            process.kill()
            process.join()

    util.Finalize(None, end, exitpriority=0)
