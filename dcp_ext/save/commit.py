"""Commits a save in every node's directory, or in none.

DCP calls `finish` on the coordinator alone, and tells no rank of another's failure. So one rank in
each directory leaves a thread behind, which hears of both through the Store while its rank waits
for DCP.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from dcp_ext.distributed.job import longest_timeout
from dcp_ext.distributed.store import AbortedError, StoreChannel
from dcp_ext.errors import CheckpointError, StorageError
from dcp_ext.save.claim import Claim
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.threads import Call, Flag


class OtherDirectories:
    """One rank's part. `claim` is on its own directory."""

    def __init__(self, claim: Claim, rank: int, world_size: int, *, is_coordinator: bool) -> None:
        self.stop = Flag()  # ends the thread
        self.count = 0  # of the directories that the coordinator cannot see
        self._claim, self._is_coordinator = claim, is_coordinator
        self._rank, self._world_size = rank, world_size
        self._channel = StoreChannel(claim.save_id)
        self._timeout = longest_timeout()
        self._thread: Call[None] | None = None
        self._is_committing = False
        self.is_committer = not is_coordinator and claim.is_first_here()

    def start_committer(self) -> None:
        """For every rank that has written its files."""
        if self._is_coordinator:
            self._start(self._watch)
        elif not self.is_committer:
            self._leave()
        else:
            number = self._channel.count("directories", 1)
            if not self._start(lambda: self._serve(number)):
                raise CheckpointError("Cannot start the thread that commits on this node's disk.")

    def abort(self, error: BaseException) -> None:
        self._channel.abort(self._rank, error)
        self._end_thread()
        self._leave()

    # The coordinator's side, in the order of the calls.

    def begin_commit(self) -> None:
        self._is_committing = True
        self._end_thread()
        self.count = self._channel.count("directories")

    def prepare(self, metadata: Sequence[Bytes], files: Collection[str]) -> set[str]:
        """Those of `files` that the other directories have."""
        return {name for found in self._ask("prepare", (metadata, files)) for name in found}

    def withdraw(self) -> None:
        with suppress(CheckpointError):
            if self.count:
                self._channel.put("commit", False)

    def commit(self) -> None:
        try:
            self._ask("commit", True)
        except CheckpointError as error:
            raise StorageError(
                "The save has committed in some nodes' directories only. All of its data is "
                f"written and nothing was removed, so the checkpoint still loads. {error}"
            ) from None

    def clean_up(self) -> None:
        with suppress(CheckpointError):
            if self.count:
                self._channel.put("clean up", None)
                self._channel.wait_to_be_last(self._world_size, self._timeout)
        self._leave()

    def _ask(self, step: str, order: object) -> list[Any]:
        if self.count:
            self._channel.put(step, order)
        numbers = range(1, self.count + 1)
        answers = [
            self._channel.get(f"{step}/answer {number}", self._timeout) for number in numbers
        ]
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
        self._channel.leave(self._world_size)

    def _fetch(self, order: str) -> Any:
        # The coordinator may wait for a rank as long as DCP's group allows, and then has work too.
        return self._channel.get(order, 2 * self._timeout, self.stop)

    def _watch(self) -> None:
        """Clears the coordinator's own directory if a rank on another node fails."""
        try:
            self._fetch("nothing but a failure")
        except AbortedError:
            self._claim.withdraw()
        except CheckpointError:
            pass  # Silence proves nothing: a subclass may have committed in its own way.
        if not self._is_committing:
            self._leave()

    def _serve(self, number: int) -> None:
        try:
            self._obey(number, *self._fetch("prepare"))
        except AbortedError:
            self._claim.withdraw()
        except CheckpointError:
            pass
        finally:
            self._leave()

    def _obey(self, number: int, metadata: Sequence[Bytes], files: Collection[str]) -> None:
        claim = self._claim

        def answer(step: str, action: Callable[[], object]) -> None:
            try:
                result = action()
            except CheckpointError as error:
                result = error
            self._channel.put(f"{step}/answer {number}", result)

        try:
            answer("prepare", lambda: claim.prepare(metadata, files))
            if not self._fetch("commit"):
                claim.withdraw()
                return
            answer("commit", claim.commit)
            self._fetch("clean up")
            claim.clean_up(files, is_one_of_several=True)
        except Exception as error:
            self._channel.abort(self._rank, error)
            claim.stand_down()
