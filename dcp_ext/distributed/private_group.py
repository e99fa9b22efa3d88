"""The ranks of a `Checkpointer`, on a gloo group of their own, and how they stay in step.

An interrupt can take a rank out of a call at any line, and no collective can follow on that group.
So a rank that fails leaves a note in the Store and hangs up. That fails the others at once, with
the note's error, and their next call connects anew.

While the ranks are still gathering for a call, an interrupted one may come back, as when a handler
saves. So there the others wait for its next call. If that is another one, the ranks' counts of
their calls say who is behind: those ranks fail, and the rest wait for them to catch up.

The user's coordination group may stand in, or training's where gloo cannot connect. No rank can
hang up on those, so there a rank that was interrupted costs the others that group's timeout.
"""

import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import ContactLostError, RankGroup
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT, Connection, collective_neighbours
from dcp_ext.distributed.job import NO_STORE, has_store, job_timeout
from dcp_ext.distributed.store import NotConnectedError, StoreChannel, wait_until
from dcp_ext.errors import CheckpointError, portable, warn
from dcp_ext.tensors.buffers import checksum_of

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
    """Ranks that make calls together. A call is counted, begun, and then ended or given up.

    `find_members` gives the group that training uses, which a job may make later, or anew.
    `process_group` is another one after each failure, unless it is the `given` one.
    """

    def __init__(
        self,
        find_members: Callable[[], dist.ProcessGroup | None],
        given: dist.ProcessGroup | None = None,
        connect_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(None)
        self.given, self._find_members, self._connect_timeout = given, find_members, connect_timeout
        self.unconnected: str | None = None  # why training's group stands in
        self._has_warned = False
        self.connections = 0
        self._calls = self._call = 0
        self.job_id = ""  # the same on all ranks and in no other job, from their first call on
        self._notes: StoreChannel | None = None
        self._connection: Connection | None = None
        self._is_in_step = False
        self._given_up: BaseException | None = None  # what the other ranks were told

    def count_call(self) -> int:
        """Numbers a call. Every call that the user makes counts, even if it gets no further."""
        self._calls += 1
        return self._calls

    def begin_call(
        self,
        call: int,
        arrive: Callable[[], tuple[str, _Own]],
        combine: Callable[[list[_Own]], _Shared],
    ) -> _Shared:
        """Connects if need be, and gathers. `arrive` also describes the call, to be compared."""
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
            self.job_id = start.job_id
            if not start.overtaken:
                self._calls += start.latest_call - call
                self._call = start.latest_call
                return start.shared  # type: ignore[no-any-return]
            if call < start.latest_call:
                raise start.overtaken
            self._is_in_step = True  # until the others hang up

    def end_call(self) -> None:
        self._is_in_step = True

    def for_another_thread(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns `work`, made fit to run beside training."""
        if self.size == 1 or self.process_group is None:
            return work
        if self.process_group is self.members:
            raise CheckpointError(
                "A background save needs a group that training does not use, but "
                f"{self.unconnected or 'coordination_group is the default group, or group='}. Pass "
                "coordination_group=dist.new_group(), or save with background=False."
            )
        if has_cpu_backend(self.process_group):
            return work
        device = torch.accelerator.current_device_index()

        def on_device() -> None:
            torch.accelerator.set_device_index(device)  # A new thread starts on device 0.
            work()

        return on_device

    def give_up(self, error: BaseException) -> BaseException:
        """Tells the others of a failure. Returns `error`, or the one that has caused it."""
        if self.size == 1 or self._given_up or not self._notes:
            return error
        self._is_in_step = False
        is_interrupt = not isinstance(error, Exception)
        stopped = CheckpointError(f"Rank {self.rank} was stopped by {error!r}.")
        told = stopped if is_interrupt else _shortened(portable(error))
        note = self._first_note(_Note(self._call, told, is_interrupt))
        if self._connection:
            self._connection.hang_up()
        self._given_up = note.error if note else told
        self._notes.leave(self.size)
        if isinstance(error, ContactLostError) and note and str(note.error) != str(error):
            return note.error
        return error

    def close(self) -> None:
        """Disconnects, and ends the wait of the ranks that expect this one back."""
        self._give_up_unfinished()
        self._disconnect()
        if self._given_up and self.job_id and self._is_same_job():
            farewell = self._farewell()
            with suppress(CheckpointError):
                farewell.put_first("cause", pickle.dumps(self._given_up))
            farewell.leave(self.size)
        self.job_id, self._notes, self._given_up = "", None, None

    def _start(self, arrivals: list[_Arrival], combine: Callable[[list[Any]], object]) -> _Start:
        job_id, first = self.job_id or uuid.uuid4().hex, arrivals[0]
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
        return self._find_members() is self.members

    def _may_come_back(self) -> bool:
        """Whether the rank that hung up has failed in an earlier call, or was interrupted."""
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
        return StoreChannel(f"closed-{self.job_id}", min(job_timeout(), _NOTE_TIMEOUT))

    def _give_up_unfinished(self) -> None:
        if not self._is_in_step and self._is_same_job():
            self.give_up(CheckpointError(f"Rank {self.rank} did not finish its last call."))

    def _disconnect(self) -> None:
        self.process_group, self._connection, self._is_in_step = None, None, False
        if self._notes and self._is_same_job():
            self._notes.leave(self.size)

    def _connect(self, timeout: float) -> None:
        if self.size == 1 and self.connections and self._is_same_job():
            return  # A rank that is alone cannot fall out of step.
        self._disconnect()
        if not self._is_same_job():
            self.job_id = ""
        super().__init__(self._find_members())
        self.process_group, self._notes, self.unconnected = None, None, None
        self.connections += 1
        if self.size == 1:
            return
        if has_store():
            self._meet(timeout)
        if self.given is not None:
            self.process_group = self.given
        elif self._notes:
            self._open_own_group(self._notes)
        else:
            self._fall_back(NO_STORE)

    def _meet(self, timeout: float) -> None:
        """Agrees on a fresh nonce, since a restarted job finds the last one's keys in the Store."""
        farewell = self._farewell()

        def join(nonce: str) -> None:
            self._notes = StoreChannel(f"notes-{nonce}", min(job_timeout(), _NOTE_TIMEOUT))
            self._given_up = None

        def check_none_closed() -> None:
            if self.job_id and farewell.has("cause"):
                raise pickle.loads(farewell.peek("cause"))

        # Other groups of the job may be meeting at the same time.
        board = StoreChannel(f"invitation-{checksum_of(str(self.job_ranks).encode()):x}")
        if self.rank == 0:
            nonce = _invite(board, self.size - 1, timeout, join, check_none_closed)
        else:
            nonce = _accept(board, timeout, join, check_none_closed)
        StoreChannel(nonce).leave(self.size)

    def _open_own_group(self, notes: StoreChannel) -> None:
        neighbours = collective_neighbours(self.rank, self.size)
        connection = self._connection = Connection(self.rank, self.size, neighbours)
        channel, timeout = StoreChannel(notes.name), min(self._connect_timeout, job_timeout())
        try:
            connection.open(channel, "all", timeout, job_timeout(), lambda: notes.has("note"))
        except NotConnectedError as reason:
            if notes.has("note"):
                raise ContactLostError("Another rank has stopped while connecting.") from None
            self._connection = None
            self._fall_back(str(reason))
        else:
            self.process_group = connection.group

    def _fall_back(self, reason: str) -> None:
        self.process_group, self.unconnected = self.members, reason
        try:
            self.run(lambda: None)
        except Exception as error:
            raise NotConnectedError(
                f"The ranks cannot work together: {reason}. The default group failed too: {error}"
            ) from error
        told = f"dcp_ext uses the default process group instead of its own, because {reason}."
        had_warned, self._has_warned = self._has_warned, True
        self.broadcast(lambda: None if had_warned else warn(told))


def _shortened(error: BaseException) -> BaseException:
    is_small = len(pickle.dumps(error)) <= _LARGEST_NOTE
    return error if is_small else CheckpointError(f"{error!s:.2000}")


def _invite(
    board: StoreChannel,
    others: int,
    timeout: float,
    join: Callable[[str], None],
    check: Callable[[], None],
) -> str:
    """Rank 0's side of agreeing on a fresh nonce, whatever earlier attempts have left behind."""
    deadline = time.monotonic() + timeout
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


def _accept(
    board: StoreChannel, timeout: float, join: Callable[[str], None], check: Callable[[], None]
) -> str:
    """Every other rank's side."""
    joined = [""]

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
        """Withdraws, so that rank 0 does not count on this rank."""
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
        f"Not all ranks came within {job_timeout():g} s. All must save and restore "
        "together. The timeout is that of init_process_group."
    )
