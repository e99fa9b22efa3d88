"""Steps that all ranks take together: a failure on one is an error on all, and never a hang."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.job import job_size
from dcp_ext.distributed.store import AbortedError
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError, failures_reported
from dcp_ext.pauses import collector_paused

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


class _Outcome(NamedTuple):
    """A step's result is pickled as part of it, since failing in a collective would hang."""

    rank: int
    error: BaseException | None
    pickled: bytes = b""


class RankGroup:
    """The ranks of `group`, by default all. `gather` and `scatter` take two collectives."""

    def __init__(self, group: dist.ProcessGroup | None, *, is_alone: bool = False) -> None:
        self.process_group = group
        is_alone = is_alone or job_size() == 1
        self.rank = 0 if is_alone else dist.get_rank(group)
        self.size = 1 if is_alone else dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This rank is not in process_group.")

    def gather(self, step: Callable[[], _Own], combine: Callable[[list[_Own]], _Shared]) -> _Shared:
        """Runs `step` on every rank, and `combine` on rank 0 for all of them."""
        if self.size == 1:
            with failures_reported():
                return combine([step()])
        shared: _Shared = self._pool(self._attempt(step), combine)
        return shared

    def collect(self, step: Callable[[], _Own]) -> list[_Own]:
        """Every rank's result of `step` on rank 0, and nothing on the others."""
        results: list[_Own] = []
        self.gather(step, results.extend)
        return results

    def run(self, step: Callable[[], _Own]) -> _Own:
        """This rank's result of `step`, once it has succeeded on all."""
        kept: list[_Own] = []
        self.all_reduce(lambda: kept.append(step()) or (), 0)  # type: ignore[func-returns-value]
        return kept[0]

    def all_reduce(self, step: Callable[[], Sequence[int]], count: int) -> list[int]:
        """The sums of the `count` numbers that `step` gives on each rank."""
        if self.size == 1:
            return self.gather(step, lambda all_: list(all_[0]))
        own = self._attempt(step)
        numbers = [1, *[0] * count] if own.error else [0, *pickle.loads(own.pickled)]
        sums = torch.tensor(numbers, device=device_for(self.process_group))
        with noticing_lost_contact():
            dist.all_reduce(sums, group=self.process_group)
        failures, *totals = sums.tolist()
        if failures:
            self._pool(own, len)
        return totals

    def broadcast(self, step: Callable[[], _Shared]) -> _Shared:
        """Rank 0's result of `step`. It does not wait for the others before it begins."""
        if self.size == 1:
            return self.gather(lambda: None, lambda _: step())
        own = _Outcome(self.rank, None) if self.rank else self._attempt(step)
        shared: _Shared = self._broadcast(own, own)
        return shared

    def scatter(
        self, step: Callable[[], _Own], combine: Callable[[list[_Own]], Sequence[_Shared]]
    ) -> _Shared:
        """As `gather`, but each rank gets only its own of the results that `combine` gives."""
        if self.size == 1:
            return self.gather(step, combine)[0]
        own, by_rank = self._attempt(step), list[_Outcome]()

        def pack(all_: list[_Own]) -> None:
            by_rank.extend([_Outcome(0, None, pickle.dumps(each)) for each in combine(all_)])

        if (verdict := self._judge(own, pack)).error:
            by_rank, own = [verdict] * self.size, own if own.error else verdict
        received = [own]
        with noticing_lost_contact():
            dist.scatter_object_list(
                received, None if self.rank else by_rank, group=self.process_group, group_src=0
            )
        own_result: _Shared = self._opened(received[0], own)
        return own_result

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

    def _pool(self, own: _Outcome, combine: Callable[[list[Any]], object]) -> Any:
        return self._broadcast(self._judge(own, combine), own)

    def _judge(self, own: _Outcome, combine: Callable[[list[Any]], object]) -> _Outcome:
        """On rank 0, the main failure or else the result of `combine`."""
        outcomes = [own] * self.size
        with noticing_lost_contact():
            dist.gather_object(
                own, None if self.rank else outcomes, group=self.process_group, group_dst=0
            )
        if self.rank:
            return own
        if errors := [each.error for each in outcomes if each.error is not None]:
            error = main_failure(errors)
            return next(each for each in outcomes if each.error is error)
        unpickle = collector_paused(lambda: [pickle.loads(each.pickled) for each in outcomes])
        return self._attempt(lambda: combine(unpickle()))

    def _broadcast(self, verdict: _Outcome, own: _Outcome) -> Any:
        verdicts = [verdict]
        with noticing_lost_contact():
            dist.broadcast_object_list(verdicts, group=self.process_group, group_src=0)
        return self._opened(verdicts[0], own)

    def _opened(self, verdict: _Outcome, own: _Outcome) -> Any:
        if verdict.error is None:
            return pickle.loads(verdict.pickled)
        if verdict.rank == self.rank:
            raise own.error or verdict.error  # Our own has its traceback.
        raise verdict.error from CheckpointError(f"This error is rank {verdict.rank}'s.")


def device_for(group: dist.ProcessGroup | None) -> torch.device | None:
    """Where a tensor must be for `group` to send it."""
    on_host = has_cpu_backend(group or dist.group.WORLD)  # type: ignore[arg-type]
    return torch.device("cpu") if on_host else torch.accelerator.current_accelerator()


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
        raise (as_ours(error) if isinstance(error, Exception) else stopped(at, error)) from wrapper


def stopped(rank: int, interrupt: BaseException) -> CheckpointError:
    return CheckpointError(f"Rank {rank} was stopped by {interrupt!r}.")


def as_ours(error: Exception) -> CheckpointError:
    is_ours = isinstance(error, CheckpointError)
    return error if is_ours else CheckpointError(f"{type(error).__name__}: {error}")  # type: ignore[return-value]
