"""Collects what one rank does in one save or load, for its report, its log and its progress bar."""

import getpass
import json
import logging
import os
import platform
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from dcp_ext.audit import records
from dcp_ext.errors import CheckpointWarning, located, logger, warn
from dcp_ext.version import __version__

# Stores a file, given its name and whole content. Object stores cannot append.
LogWriter: TypeAlias = Callable[[str, bytes], None]

_ABANDONED = "DCP stopped calling this rank's storage: a planner or another rank failed."


def current_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id that has no name
        return str(os.getuid())


class RunCall(NamedTuple):
    """The call of `Checkpointer` that an operation is part of."""

    step: int
    started: float  # by `perf_counter`, which a host's processes share
    blocked_seconds: float | None = None  # if it has returned already


class Operation:
    """One rank's record of one save or load. Its id and ranks are provisional until `announce`."""

    def __init__(
        self,
        owner: object,
        kind: Literal["save", "load"],
        checkpoint: str,
        write_log: LogWriter | None,
        torch_version: str,
        started: float | None = None,
        take_retries: Callable[[], int] = lambda: 0,
        run_call: RunCall | None = None,
    ) -> None:
        self.id = uuid.uuid4().hex
        self.rank = 0
        self.world_size = 1
        self.files: list[records.File] = []
        self.keys: list[records.Key] = []
        self.peer_bytes = self.base_bytes = self.retries = 0
        self.base: str | None = None
        self._take_retries = take_retries
        self._write_log = write_log
        self._log_name: str | None = None
        self._started = self._phase_started = started or time.perf_counter()
        self._phases: dict[str, float] = {}
        self._run_call = run_call
        if run_call:
            self._phases["prepare"] = self._started - run_call.started
            self._started = run_call.started
        self._end: records.End | None = None
        self._is_open = True
        self._start = records.Start(
            operation=kind,
            checkpoint=checkpoint,
            time=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            user=current_user(),
            host=socket.gethostname(),
            pid=os.getpid(),
            world_size=1,
            versions={
                "dcp_ext": __version__,
                "torch": torch_version,
                "python": platform.python_version(),
            },
            step=run_call.step if run_call else None,
        )
        # The log gets an outcome even if DCP never calls `owner` again.
        self._finalizer = weakref.finalize(owner, self.abandon)

    def end_phase(self, name: str, at: float | None = None) -> None:
        now = at or time.perf_counter()
        self._phases[name] = now - self._phase_started
        self._phase_started = now

    def announce(self, operation_id: str, rank: int, world_size: int) -> None:
        """Logs the start at once, so that a rank which is killed later leaves a trace."""
        self.id, self.rank, self.world_size = operation_id, rank, world_size
        self._start.world_size = world_size
        self._emit(logging.DEBUG, self._start, "started")
        self._flush()

    def finish(
        self, outcome: records.Outcome, *, final: bool = True, error: str | None = None
    ) -> None:
        """Logs the outcome. One that is not `final` may be replaced by a later one."""
        self.retries += self._take_retries()
        seconds, call = time.perf_counter() - self._started, self._run_call
        self._end = records.End(
            outcome=outcome,
            seconds=seconds,
            phases=dict(self._phases),
            peer_bytes=self.peer_bytes,
            retries=self.retries,
            error=error,
            blocked_seconds=(call.blocked_seconds or seconds) if call else None,
            base=self.base,
            base_bytes=self.base_bytes,
        )
        if final:
            if logger.isEnabledFor(logging.DEBUG):
                for record in (*self.files, *self.keys):
                    self._emit(logging.DEBUG, record, repr(record))
            self._emit(logging.INFO, self._end, f"{outcome} after {self._end.seconds:.3f} s")
            self._is_open = False
            self._finalizer.detach()
        self._flush()

    def fail(self, error: BaseException) -> None:
        located(error, checkpoint=self._start.checkpoint)
        if self._is_open:
            self.finish("failed", error=f"{type(error).__name__}: {error}")

    def abandon(self) -> None:
        if self._is_open and os.getpid() == self._start.pid:  # a forked child inherits finalizers
            self.finish("abandoned", error=_ABANDONED)

    def save_report(self) -> records.SaveReport | None:
        if not self._end:
            return None
        stored = sum(file.stored_bytes for file in self.files)
        return records.SaveReport(**self._report_fields(self._end), stored_bytes=stored)

    def load_report(self) -> records.LoadReport | None:
        if not self._end:
            return None
        own = sum(file.stored_bytes for file in self.files if file.writer_rank == self.rank)
        return records.LoadReport(
            **self._report_fields(self._end),
            needed_bytes=sum(key.stored_bytes for key in self.keys if key.reason != "for peers"),
            own_bytes=own,
            foreign_bytes=sum(file.stored_bytes for file in self.files) - own,
            fallback_bytes=sum(file.fallback_bytes for file in self.files),
            peer_bytes=self.peer_bytes,
            requests=sum(file.requests for file in self.files),
        )

    def _report_fields(self, end: records.End) -> dict[str, Any]:
        return {
            "operation_id": self.id,
            "checkpoint": self._start.checkpoint,
            "rank": self.rank,
            "world_size": self.world_size,
            "outcome": end.outcome,
            "seconds": end.seconds,
            "phases": end.phases,
            "files": tuple(sorted(file.file for file in self.files)),
            "retries": end.retries,
            "base": end.base,
            "raw_bytes": sum(key.raw_bytes for key in self.keys),
        }

    def _line(self, record: records.Record) -> dict[str, Any]:
        shared = {"version": records.AUDIT_VERSION, "operation_id": self.id, "rank": self.rank}
        return shared | msgspec.to_builtins(record)  # type: ignore[no-any-return]

    def _emit(self, level: int, record: records.Record, text: str) -> None:
        subject = (self._start.operation, self._start.checkpoint, self.rank, text)
        logger.log(level, "%s of %r on rank %d: %s", *subject, extra={"audit": self._line(record)})

    def _flush(self) -> None:
        if not self._write_log:
            return
        if not self._log_name:
            stamp = datetime.fromisoformat(self._start.time).strftime("%Y%m%dT%H%M%SZ")
            unique = uuid.uuid4().hex
            self._log_name = f"{stamp}-{self._start.operation}-rank{self.rank}-{unique}.jsonl"
        logged = [self._start, *self.files, *self.keys, *filter(None, [self._end])]
        # json escapes every character outside ASCII, and so any in a key that a terminal obeys.
        lines = "".join(json.dumps(self._line(record)) + "\n" for record in logged)
        try:
            self._write_log(self._log_name, lines.encode())
        except Exception as error:
            self._write_log = None
            # Where warnings are errors, this one must still not fail the checkpoint.
            try:
                warn(f"The audit log was not written: {error}")
            except CheckpointWarning as warning:
                logger.warning("%s", warning)


@contextmanager
def progress_bar(label: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that moves the bar on by a number of bytes."""
    if not shown:
        yield lambda _: None
        return
    from rich import console, progress  # slow to import

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # A background save must not take over the streams that the training loop prints to.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda size: bar.advance(task, size)
        bar.update(task, completed=total)
