"""All of a job's ranks, on a gloo group that training does not use, and how they stay in step.

An interrupt can take a rank out of a call at any line, and no collective can follow on that group.
So a rank that fails leaves a note in the Store and hangs up. That fails the others at once, with
the note's error, and their next call connects anew.

While the ranks are still gathering for a call, an interrupted one may come back, as when a handler
saves. So there the others wait for its next call. If that is another one, the ranks' counts of
their calls say who is behind: those ranks fail, and the rest wait for them to catch up.
"""

import os
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from dcp_ext.compat.internals import gloo_world, own_client, register_world, unregister
from dcp_ext.distributed.collective import (
    ContactLostError,
    RankGroup,
    noticing_lost_contact,
    stopped,
)
from dcp_ext.distributed.job import job_size, job_timeout
from dcp_ext.distributed.point_to_point import connected, hang_up
from dcp_ext.distributed.store import StoreChannel, wait_until
from dcp_ext.errors import CheckpointError, portable

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")

_NOTE_TIMEOUT = 10.0  # A frozen Store may be the very cause.
_LARGEST_NOTE = 1 << 20
_YES, _NO = b"yes", b"no"


class _Note(NamedTuple):
    call: int
    error: BaseException
    is_interrupt: bool


class _Arrival(NamedTuple):
    call: int
    description: str
    payload: Any


class _Start(NamedTuple):
    """Rank 0's answer to the arrivals."""

    latest_call: int
    job_id: str
    shared: Any = None
    overtaken: CheckpointError | None = None  # for the ranks that are behind


class PrivateRankGroup(RankGroup):
    """A call is counted, begins with `begin_call`, and ends with `end_call` or `give_up`.

    `group` is another one after each failure.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self.connections = 0
        self._world: dist.ProcessGroup | None = None
        self._calls = self._call = 0
        self._job_id = ""  # the same on all ranks, from their first call until they close
        self._notes: StoreChannel | None = None
        self._open: list[dist.ProcessGroup] = []  # `group`, from the moment that it has connected
        self._is_in_step = False
        self._given_up: BaseException | None = None  # what the other ranks were told

    def count_call(self) -> int:
        """For every call that the user makes, even if it gets no further."""
        self._calls += 1
        return self._calls

    def begin_call(
        self,
        call: int,
        arrive: Callable[[], tuple[str, _Own]],
        combine: Callable[[list[_Own]], _Shared],
    ) -> _Shared:
        """As `gather`. `arrive` also describes the call, which must be the same on all ranks."""
        self._give_up_unfinished()
        deadline, self._call = time.monotonic() + job_timeout(), call
        while True:
            try:
                if not (self._is_in_step and self._is_same_job()):
                    self._connect(deadline - time.monotonic())
                self._is_in_step = False
                start = self.gather(
                    lambda: _Arrival(call, *arrive()), lambda all_: self._start(all_, combine)
                )
            except ContactLostError as error:
                if time.monotonic() > deadline or not self._may_come_back():
                    raise
                self.give_up(error)
                continue
            self._job_id = start.job_id
            if not start.overtaken:
                self._calls += start.latest_call - call
                self._call = start.latest_call
                return start.shared  # type: ignore[no-any-return]
            if call < start.latest_call:
                raise start.overtaken
            self._is_in_step = True  # until the others hang up

    def end_call(self) -> None:
        self._is_in_step = True

    def give_up(self, error: BaseException) -> BaseException:
        """Returns what to raise: `error`, or the other rank's that has caused it."""
        if self.size == 1 or self._given_up or not self._notes:
            return error
        self._is_in_step = False
        is_interrupt = not isinstance(error, Exception)
        told = stopped(self.rank, error) if is_interrupt else _shortened(portable(error))
        note = self._first_note(_Note(self._call, told, is_interrupt))
        groups, self._open = self._open, []
        for group in groups:
            hang_up(group)
        self._given_up = note.error if note else told
        self._notes.leave(self.size)
        if isinstance(error, ContactLostError) and note and str(note.error) != str(error):
            return note.error
        return error

    def close(self) -> None:
        """Also ends the wait of the ranks that expect this one back."""
        self._give_up_unfinished()
        self._disconnect()
        if self._given_up and self._job_id and self._is_same_job():
            farewell = self._farewell()
            with suppress(CheckpointError):
                farewell.put_first("cause", pickle.dumps(self._given_up))
            farewell.leave(self.size)
        self._job_id, self._notes, self._given_up = "", None, None

    def _start(self, arrivals: list[_Arrival], combine: Callable[[list[Any]], object]) -> _Start:
        job_id, first = self._job_id or uuid.uuid4().hex, arrivals[0]
        leader, latest = max(enumerate(arrivals), key=lambda each: each[1].call)
        for rank, arrival in enumerate(arrivals):
            if arrival.description == first.description:
                continue
            if all(each.call == latest.call for each in arrivals):
                raise ValueError(
                    f"Rank 0 calls {first.description}, but rank {rank} calls "
                    f"{arrival.description}."
                )
            gone_on = f"Rank {leader} was interrupted, and has gone on to {latest.description}."
            return _Start(latest.call, job_id, overtaken=CheckpointError(gone_on))
        return _Start(latest.call, job_id, combine([each.payload for each in arrivals]))

    def _is_same_job(self) -> bool:
        return _current_world() is self._world

    def _may_come_back(self) -> bool:
        """The rank that hung up may, if it failed in an earlier call or was interrupted."""
        note = None if self._given_up or not self._notes else self._first_note(None)
        return note is not None and (note.call < self._call or note.is_interrupt)

    def _first_note(self, own: _Note | None) -> _Note | None:
        notes = self._notes
        assert notes
        with suppress(Exception):  # The Store may be gone, or this rank may lack the error's class.
            first = notes.put_first("note", pickle.dumps(own)) if own else notes.peek("note")
            note: _Note = pickle.loads(first)
            return note
        return None

    def _farewell(self) -> StoreChannel:
        return StoreChannel(f"closed-{self._job_id}", min(job_timeout(), _NOTE_TIMEOUT))

    def _give_up_unfinished(self) -> None:
        if not self._is_in_step and self._is_same_job():
            self.give_up(CheckpointError(f"Rank {self.rank} did not finish its last call."))

    def _disconnect(self) -> None:
        group, self.group, self._open, self._is_in_step = self.group, None, [], False
        if group is not None:
            unregister(group)

    def _connect(self, timeout: float) -> None:
        if self.size == 1 and self.group is not None and self._is_same_job():
            return  # A rank that is alone cannot fall out of step.
        self._disconnect()
        if not self._is_same_job():
            self._job_id = ""
        super().__init__(None)
        self._world, self._notes = _current_world(), None
        self.connections += 1
        if self._world is None:
            return
        limit, farewell = job_timeout(), self._farewell()

        def join(nonce: str) -> None:
            self._notes = StoreChannel(f"notes-{nonce}", min(limit, _NOTE_TIMEOUT))
            self._given_up = None

        def check_none_closed() -> None:
            if self._job_id and farewell.has("cause"):
                raise pickle.loads(farewell.peek("cause"))

        nonce = (_invite if self.rank == 0 else _accept)(timeout, join, check_none_closed)
        channel, notes, opened = StoreChannel(nonce), self._notes, self._open

        def connect() -> dist.ProcessGroup:
            # Gloo locks its Store's client while it waits, and it may be waiting in vain.
            store = dist.PrefixStore("gloo", own_client(channel.store))
            opened.append(group := gloo_world(store, timedelta(seconds=limit)))
            if self._open is not opened:  # This rank has given up meanwhile.
                hang_up(group)
            return group

        with noticing_lost_contact():
            self.group = connected(connect, limit, lambda: notes is not None and notes.has("note"))
        register_world(self.group)
        if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0":  # or it needs the addresses later
            channel.leave(self.size)


def _current_world() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() else None


def _shortened(error: BaseException) -> BaseException:
    is_small = len(pickle.dumps(error)) <= _LARGEST_NOTE
    return error if is_small else CheckpointError(f"{error!s:.2000}")


def _invite(timeout: float, join: Callable[[str], None], check: Callable[[], None]) -> str:
    """Rank 0's side of agreeing on a fresh nonce, whatever earlier attempts have left behind."""
    board, deadline, others = StoreChannel("invitation"), time.monotonic() + timeout, job_size() - 1
    while True:
        channel = StoreChannel(nonce := uuid.uuid4().hex)
        join(nonce)
        came = 0

        def is_decided(channel: StoreChannel = channel) -> bool:
            check()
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
            raise _not_all_came()


def _accept(timeout: float, join: Callable[[str], None], check: Callable[[], None]) -> str:
    board, joined = StoreChannel("invitation"), [""]

    def is_agreed() -> bool:
        if joined[-1] and StoreChannel(joined[-1]).peek("verdict") == _YES:
            return True
        check()
        if (nonce := board.peek("nonce").decode()) not in joined:
            joined.append(nonce)
            join(nonce)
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
    raise _not_all_came()


def _not_all_came() -> ContactLostError:
    return ContactLostError(
        f"Not all ranks called Checkpointer within {job_timeout():g} s. All must call save and "
        "restore together. The timeout is that of init_process_group."
    )
