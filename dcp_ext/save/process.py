"""A process that writes a rank's files, so that they do not compete for training's interpreter."""

import multiprocessing
import signal
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from dcp_ext.errors import CheckpointError, portable
from dcp_ext.save.slab import SharedSnapshot, Slab

T = TypeVar("T")

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class WriterProcess:
    """Ends when it is dropped. When it is closed, or at exit, it first calls `await_work`."""

    def __init__(self, await_work: Callable[[], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        # Ctrl-C and a scheduler's signals go to the whole job. The process inherits this mask.
        resource_tracker.ensure_running()  # Starting this later would clear the mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            self._process.start()
            # At exit, multiprocessing would send it SIGTERM, and then wait for it forever.
            arguments = weakref.ref(self), self._process, await_work
            self.close = util.Finalize(self, _end, arguments, exitpriority=0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def run(self, slab: Slab, work: Callable[[], T]) -> T:
        """The result of `work`, whose tensors lie in the shared `slab`."""
        try:
            self._pipe.send(SharedSnapshot({"work": work}, slab))
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise CheckpointError(
                f"The background process has died on {socket.gethostname()}, {self._cause()}. The "
                "next save starts another."
            ) from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _cause(self) -> str:
        if (code := self._process.exitcode or 0) < 0:
            return f"of signal {-code}, as it does when memory runs out"
        return f"with exit code {code}, as it does if the script lacks `if __name__ == '__main__':`"


def _end(
    owner: weakref.ref[WriterProcess], process: BaseProcess, await_work: Callable[[], None]
) -> None:
    # No save uses one that was dropped, and the collector may be running on a save's own thread.
    if owner():
        await_work()
    process.kill()
    process.join()


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):  # The rank has ended.
        while pipe.poll(None):
            pipe.send(_outcome(pipe))


def _outcome(pipe: Connection) -> tuple[Any, BaseException | None]:
    """Does the next work, and keeps no reference to its snapshot."""
    try:
        return pipe.recv()["work"](), None
    except EOFError:
        raise
    except Exception as error:
        return None, portable(error)
