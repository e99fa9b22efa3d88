"""Commits a save in every node's directory, or in none.

DCP calls `finish` on the coordinator alone, and tells no rank of another's failure. So one rank in
each directory, its committer, leaves a thread behind. That hears of both through the Store, while
its rank waits for the coordinator. Other ranks use the Store only if they fail.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from dcp_ext.distributed.gloo import receive_from_first, send_to_all
from dcp_ext.distributed.job import longest_timeout
from dcp_ext.distributed.store import AbortedError, StoreChannel
from dcp_ext.errors import CheckpointError, StorageError
from dcp_ext.save.claim import Claim
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.threads import Call, Flag


class OtherDirectories:
    """One rank's part in a commit on several nodes. `claim` is on its own directory."""

    def __init__(self, claim: Claim, rank: int, *, is_coordinator: bool) -> None:
        self.stop = Flag()  # ends the thread
        self.count = 0  # of the directories that the coordinator cannot see
        self._claim, self._rank, self._is_coordinator = claim, rank, is_coordinator
        self._channel = StoreChannel(claim.save_id)
        # The coordinator may wait for a rank as long as the group allows, and then has work too.
        self._timeout = 2 * longest_timeout()
        self._thread: Call[None] | None = None
        self._is_committing = False
        self.is_committer = not is_coordinator and claim.is_first_here()

    def start_committer(self) -> None:
        """Starts the thread, if this rank has one. Every rank calls it after writing."""
        if self._is_coordinator:
            self._start(self._watch)
        elif self.is_committer:
            number = self._channel.count("directories", 1)
            if not self._start(lambda: self._serve(number)):
                raise CheckpointError("Cannot start the thread that commits on this node's disk.")

    def abort(self, error: BaseException) -> None:
        self._channel.abort(self._rank, error)
        self._end_thread()
        self._leave()

    # The coordinator's side, in the order of the calls.

    def begin_commit(self) -> None:
        self._end_thread()
        self.count, self._is_committing = self._channel.count("directories"), True

    def prepare(self, metadata: Sequence[Bytes], files: Collection[str]) -> set[str]:
        """Sends the metadata to the other directories, and returns those of `files` they have."""
        if self.count:
            order = self.count, metadata, files
            send_to_all(self._channel, "prepare", order, 1 + self.count, longest_timeout())
        return {name for found in self._answers("prepare") for name in found}

    def withdraw(self) -> None:
        with suppress(CheckpointError):
            self._order("commit", False)

    def commit(self) -> None:
        try:
            self._order("commit", True)
            self._answers("commit")
        except CheckpointError as error:
            raise StorageError(
                "The save has committed in some nodes' directories only. All of its data is "
                f"written and nothing was removed, so the checkpoint still loads. {error}"
            ) from None
        with suppress(CheckpointError):
            self._order("clean up", None)
            self._channel.wait_to_be_last(1 + self.count, longest_timeout())
        self._leave()

    def _order(self, step: str, order: object) -> None:
        if self.count:
            self._channel.put(step, order)

    def _answers(self, step: str) -> list[Any]:
        answers = self._channel.gather(step, range(1, self.count + 1), longest_timeout())
        if failure := next((each for each in answers if isinstance(each, Exception)), None):
            raise failure
        return answers

    def _start(self, work: Callable[[], None]) -> bool:
        self._thread = Call(work)
        return self._thread.start("commit")

    def _end_thread(self) -> None:
        self.stop.set()
        if self._thread:
            self._thread.cancel()
            self._thread.join()

    def _leave(self) -> None:
        """Frees the Store's keys. The note of a failure before the commit stays."""
        if self._is_committing:
            self._channel.leave(1 + self.count)

    def _watch(self) -> None:
        """Clears the coordinator's own directory if a rank on another node fails."""
        try:
            self._channel.get("nothing but a failure", self._timeout, self.stop)
        except AbortedError:
            self._claim.withdraw()
        except CheckpointError:
            pass  # Silence proves nothing: a subclass may have committed in its own way.

    def _serve(self, number: int) -> None:
        try:
            order = receive_from_first(self._channel, "prepare", number, self._timeout, self.stop)
            (self.count, metadata, files), self._is_committing = order, True
            self._obey(number, metadata, files)
        except AbortedError:
            self._claim.withdraw()
        except Exception as error:
            if not self.stop.is_set:  # The coordinator may be waiting for an answer.
                self._channel.abort(self._rank, error)
        finally:
            self._leave()

    def _obey(self, number: int, metadata: Sequence[Bytes], files: Collection[str]) -> None:
        claim, channel = self._claim, self._channel

        def answer(step: str, action: Callable[[], object]) -> None:
            try:
                result = action()
            except CheckpointError as error:
                result = error
            channel.give(step, number, result)

        try:
            answer("prepare", lambda: claim.prepare(metadata, files))
            if not channel.get("commit", self._timeout, self.stop):
                claim.withdraw()
                return
            answer("commit", claim.commit)
            channel.get("clean up", self._timeout, self.stop)
            claim.clean_up(files, is_one_of_several=True)
        except Exception as error:
            channel.abort(self._rank, error)
            claim.stand_down()
