"""All of a job's ranks, on a gloo group that training does not use.

An interrupt can take a rank out of a call at any line, and no collective can follow on that group.
So a rank that fails leaves a note in the Store and hangs up. That fails the others at once, with
the note's error, and their next call connects anew.
"""

import os
import pickle
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from dcp_ext.compat.internals import gloo_world, register_world, unregister
from dcp_ext.distributed.collective import (
    ContactLostError,
    RankGroup,
    noticing_lost_contact,
    stopped,
)
from dcp_ext.distributed.job import job_rank, job_size, job_timeout
from dcp_ext.distributed.point_to_point import connected, hang_up
from dcp_ext.distributed.store import StoreChannel, wait_until
from dcp_ext.errors import CheckpointError, portable

_NOTE_TIMEOUT = 10.0  # A frozen Store may be the very cause.
_LARGEST_NOTE = 1 << 20
_YES, _NO = b"yes", b"no"


class _Note(NamedTuple):
    call: int
    error: BaseException
    is_interrupt: bool


class PrivateRankGroup(RankGroup):
    def __init__(self, connect_timeout: float | None = None) -> None:
        self._world = dist.group.WORLD if dist.is_available() else None
        self._notes: StoreChannel | None = None
        self._calls, self._call_began = 0, 0.0
        self._is_in_step, self._has_given_up = True, False
        super().__init__(self._connect(connect_timeout) if self._world is not None else None)

    def is_usable(self) -> bool:
        is_same_job = dist.group.WORLD is self._world if dist.is_available() else True
        return is_same_job and (self.size == 1 or (self._is_in_step and not self._has_given_up))

    def begin_call(self) -> None:
        self._is_in_step = False
        self._calls, self._call_began = self._calls + 1, time.monotonic()

    def end_call(self) -> None:
        self._is_in_step = True

    def time_to_reconnect(self) -> float | None:
        """For a call that could not begin. None unless the rank that hung up may call again.

        It may if it failed in an earlier call, or was interrupted: a handler often saves.
        """
        note = self._first_note(None)
        left = self._call_began + job_timeout() - time.monotonic()
        may_come = note and (note.call < self._calls or note.is_interrupt)
        return left if may_come and left > 0 else None

    def give_up(self, error: BaseException) -> BaseException:
        """Returns what to raise: `error`, or the other rank's that has caused it."""
        if self.size == 1 or self._has_given_up:
            return error
        assert self.group is not None
        assert self._notes
        is_interrupt = not isinstance(error, Exception)
        told = stopped(self.rank, error) if is_interrupt else portable(error)
        note = self._first_note(_Note(self._calls, told, is_interrupt))
        hang_up(self.group)
        self._has_given_up = True
        self._notes.leave(self.size)
        if isinstance(error, ContactLostError) and note and str(note.error) != str(error):
            return note.error
        return error

    def close(self) -> None:
        if not self._is_in_step and dist.group.WORLD is self._world:
            self.give_up(CheckpointError(f"Rank {self.rank} did not finish its last call."))
        if (group := self.group) is not None:
            self.group, self._has_given_up = None, True
            unregister(group)

    def _first_note(self, own: _Note | None) -> _Note | None:
        assert self._notes
        pickled = pickle.dumps(own)
        if own and len(pickled) > _LARGEST_NOTE:
            pickled = pickle.dumps(own._replace(error=CheckpointError(f"{own.error!s:.2000}")))
        with suppress(Exception):  # The Store may be gone, or this rank may lack the error's class.
            first = self._notes.put_first("note", pickled) if own else self._notes.peek("note")
            note: _Note = pickle.loads(first)
            return note
        return None

    def _connect(self, timeout: float | None) -> dist.ProcessGroup:
        limit = job_timeout()
        nonce = (_invite if job_rank() == 0 else _accept)(timeout or limit)
        self._notes = StoreChannel(f"notes-{nonce}", min(limit, _NOTE_TIMEOUT))
        channel = StoreChannel(nonce)
        store = dist.PrefixStore("gloo", channel.store)
        with noticing_lost_contact():
            group = connected(lambda: gloo_world(store, timedelta(seconds=limit)), limit)
        register_world(group)
        if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0":  # or it needs the addresses later
            channel.leave(job_size())
        return group


def _invite(timeout: float) -> str:
    """Rank 0's side of agreeing on a fresh nonce, whatever earlier attempts have left behind."""
    board, deadline, others = StoreChannel("invitation"), time.monotonic() + timeout, job_size() - 1
    while True:
        channel = StoreChannel(nonce := uuid.uuid4().hex)
        came = 0

        def is_decided(channel: StoreChannel = channel) -> bool:
            return channel.count("came") == others or channel.has("verdict")

        try:
            board.put_bytes("nonce", nonce.encode())
            wait_until(is_decided, deadline - time.monotonic())
            came = channel.count("came")
        finally:
            board.put_bytes("nonce", b"")
            board.clear()
        if channel.put_first("verdict", _YES if came == others else _NO) == _YES:
            return nonce
        channel.clear()
        if time.monotonic() > deadline:
            raise _not_all_came(timeout)


def _accept(timeout: float) -> str:
    board, joined = StoreChannel("invitation"), [""]

    def is_agreed() -> bool:
        if joined[-1] and StoreChannel(joined[-1]).peek("verdict") == _YES:
            return True
        if (nonce := board.peek("nonce").decode()) not in joined:
            joined.append(nonce)
            StoreChannel(nonce).count("came", 1)
        return False

    def step_back() -> bytes:
        """Otherwise rank 0 would count on this rank."""
        return StoreChannel(joined[-1]).put_first("verdict", _NO) if joined[-1] else _NO

    try:
        if wait_until(is_agreed, timeout) or step_back() == _YES:
            return joined[-1]
    except BaseException:
        with suppress(CheckpointError):
            step_back()
        raise
    raise _not_all_came(timeout)


def _not_all_came(timeout: float) -> ContactLostError:
    return ContactLostError(
        f"Not all ranks called Checkpointer within {timeout:.3g} s. All must call save and restore "
        "together. The timeout is that of init_process_group."
    )
