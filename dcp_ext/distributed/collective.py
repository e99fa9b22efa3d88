"""Steps that all ranks take together: a failure on one is an error on all, and never a hang."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from dcp_ext.distributed.job import job_size
from dcp_ext.distributed.store import AbortedError
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError, failures_reported

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


class _Outcome(NamedTuple):
    """A step's result is pickled as part of it, since failing in a collective would hang."""

    rank: int
    error: BaseException | None
    pickled: bytes = b""


class RankGroup:
    """The ranks of `group`, by default all."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        is_alone = job_size() == 1
        self.rank = 0 if is_alone else dist.get_rank(group)
        self.size = 1 if is_alone else dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This rank is not in process_group.")

    def gather(self, step: Callable[[], _Own], combine: Callable[[list[_Own]], _Shared]) -> _Shared:
        """Runs `step` on every rank, and `combine` on rank 0 for all of them."""
        if self.size == 1:
            with failures_reported():
                return combine([step()])
        own = self._attempt(step)
        outcomes, verdicts = [own] * self.size, [own]
        with noticing_lost_contact():
            dist.gather_object(own, None if self.rank else outcomes, group=self.group, group_dst=0)
            if self.rank == 0:
                verdicts = [self._judge(outcomes, combine)]
            dist.broadcast_object_list(verdicts, group=self.group, group_src=0)
        rank, error, pickled = verdicts[0]
        if error is None:
            shared: _Shared = pickle.loads(pickled)
            return shared
        if rank == self.rank:
            raise own.error or error  # Our own has its traceback.
        raise error from CheckpointError(f"This error is rank {rank}'s.")

    def collect(self, step: Callable[[], _Own]) -> list[_Own]:
        """Every rank's result of `step` on rank 0, and nothing on the others."""
        results: list[_Own] = []
        self.gather(step, results.extend)
        return results

    def run(self, step: Callable[[], _Own]) -> _Own:
        """This rank's result of `step`, once it has succeeded on all."""
        kept: list[_Own] = []
        self.gather(lambda: kept.append(step()), len)
        return kept[0]

    def decide(self, step: Callable[[], _Shared]) -> _Shared:
        """Rank 0's result of `step`."""
        return self.gather(lambda: None, lambda _: step())

    def deal(
        self, step: Callable[[], _Own], combine: Callable[[list[_Own]], list[_Shared]]
    ) -> _Shared:
        """As `gather`, but each rank gets only its own of the results that `combine` gives."""
        hands: list[bytes] = []
        self.gather(step, lambda all_: hands.extend(map(pickle.dumps, combine(all_))))
        own = hands[:1] or [b""]
        if self.size > 1:
            with noticing_lost_contact():
                dist.scatter_object_list(own, hands or None, group=self.group, group_src=0)
        dealt: _Shared = pickle.loads(own[0])
        return dealt

    @contextmanager
    def together(self) -> Iterator[None]:
        """`run`, for a block."""
        failure = FirstFailure()
        with failure.deferring():
            yield
        self.run(failure.raise_if_any)

    def _attempt(self, step: Callable[[], object]) -> _Outcome:
        try:
            with failures_reported():
                return _Outcome(self.rank, None, pickle.dumps(step()))
        except Exception as error:
            return _Outcome(self.rank, error)

    def _judge(self, outcomes: list[_Outcome], combine: Callable[[list[Any]], object]) -> _Outcome:
        if errors := [each.error for each in outcomes if each.error is not None]:
            error = main_failure(errors)
            return next(each for each in outcomes if each.error is error)
        return self._attempt(lambda: combine([pickle.loads(each.pickled) for each in outcomes]))


class FirstFailure:
    """Lets a rank that has failed keep to the schedule, and raise when nobody waits for it."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def raise_if_any(self) -> None:
        if self.error:
            raise self.error


class ContactLostError(CheckpointError, RuntimeError):
    """A collective has failed, as torch says with a plain `RuntimeError`."""


@contextmanager
def noticing_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ContactLostError(
            "Another rank has died, or did not answer within the timeout of init_process_group: "
            f"{error}"
        ) from error


def main_failure(failures: Iterable[BaseException]) -> BaseException:
    """The one to raise of several ranks' failures. Ranks that pass the same get the same."""

    def obscurity(error: BaseException) -> tuple[bool, ...]:
        return (
            isinstance(error, Exception),  # an interrupt is the cause of what follows it
            type(error) in (CheckpointError, AbortedError),  # often just "another rank failed"
            not isinstance(error, StorageError),
            isinstance(error, CorruptCheckpointError),  # proven only if nothing else went wrong
        )

    return min(failures, key=obscurity)


@contextmanager
def unwrapped(rank: int) -> Iterator[None]:
    """Around a `dcp.*` call: raises one of our errors, the same on every rank.

    Its `__cause__` is DCP's exception, which has each rank's traceback. An interrupt stays what it
    is on the rank that got it.
    """
    try:
        with noticing_lost_contact():
            yield
    except CheckpointException as wrapper:
        failures = {at: error for at, (error, _) in sorted(wrapper.failures.items())}
        if rank in failures and not isinstance(failures[rank], Exception):
            raise failures[rank] from wrapper
        error = main_failure(failures.values())
        at = next(at for at in failures if failures[at] is error)
        if not isinstance(error, CheckpointError):
            is_interrupt = not isinstance(error, Exception)
            error = stopped(at, error) if is_interrupt else CheckpointError(_described(error))
        raise error from wrapper


def stopped(rank: int, interrupt: BaseException) -> CheckpointError:
    return CheckpointError(f"Rank {rank} was stopped by {interrupt!r}.")


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
