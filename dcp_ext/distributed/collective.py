"""Steps that all ranks take together: a failure on one is an error on all, and never a hang."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.job import default_group
from dcp_ext.distributed.store import AbortedError
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError, failures_reported
from dcp_ext.pauses import collector_paused

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


class _Failure(NamedTuple):
    """Travels in place of a step's result."""

    rank: int
    error: BaseException


class _Ran(NamedTuple):
    """A step that has run. Pickling was part of it, since failing in a collective would hang."""

    pickled: bytes
    error: BaseException | None = None  # this rank's own, with its traceback


class RankGroup:
    """The ranks that take part in a call: those of `group`, or without one, this rank alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError("This rank is not in process_group.")
        self.members = group  # names the ranks
        self.process_group = group  # carries their messages
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    @property
    def job_ranks(self) -> list[int]:
        """Each member's rank in the job, by which meshes name it."""
        return [0] if self.members is None else dist.get_process_group_ranks(self.members)

    def gather(self, step: Callable[[], _Own], combine: Callable[[list[_Own]], _Shared]) -> _Shared:
        """Runs `step` on every rank, and `combine` on rank 0 for all of them."""
        if self.size == 1:
            with failures_reported():
                return combine([step()])
        shared: _Shared = self._share(self._combine(self._run(step), combine))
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
            return self.gather(step, lambda results: list(results[0]))
        own = self._run(step)
        numbers = [1, *[0] * count] if own.error else [0, *pickle.loads(own.pickled)]
        failures, *totals = Collectives(self.process_group).add(numbers)
        if failures:
            self._share(self._combine(own, len))
        return totals

    def broadcast(self, step: Callable[[], _Shared]) -> _Shared:
        """Rank 0's result of `step`. It does not wait for the others before it begins."""
        if self.size == 1:
            return self.gather(lambda: None, lambda _: step())
        shared: _Shared = self._share(_Ran(b"") if self.rank else self._run(step))
        return shared

    def scatter(
        self, step: Callable[[], _Own], combine: Callable[[list[_Own]], Sequence[_Shared]]
    ) -> _Shared:
        """As `gather`, but each rank gets only its own of the results that `combine` gives."""
        if self.size == 1:
            return self.gather(step, combine)[0]
        by_rank: list[bytes] = []

        def pickle_each(results: list[_Own]) -> None:
            by_rank.extend([pickle.dumps(each) for each in combine(results)])

        verdict = self._combine(self._run(step), pickle_each)
        messages = [] if self.rank else by_rank or [verdict.pickled] * self.size
        own: _Shared = self._open(Collectives(self.process_group).scatter(messages), verdict)
        return own

    @contextmanager
    def together(self) -> Iterator[None]:
        """`run`, for a block."""
        failure = FirstFailure()
        with failure.deferring():
            yield
        self.run(failure.raise_if_any)

    def _run(self, step: Callable[[], object]) -> _Ran:
        try:
            with failures_reported():
                return _Ran(pickle.dumps(step()))
        except Exception as error:
            return _Ran(pickle.dumps(_Failure(self.rank, error)), error)

    def _combine(self, own: _Ran, combine: Callable[[list[Any]], object]) -> _Ran:
        """Gives rank 0 the ranks' main failure, or else the result of `combine`."""
        messages = Collectives(self.process_group).gather(own.pickled)

        def judge() -> object:
            results = collector_paused(list)(map(pickle.loads, messages))
            if failures := [each for each in results if isinstance(each, _Failure)]:
                error = main_failure(each.error for each in failures)
                return next(each for each in failures if each.error is error)
            return combine(results)

        verdict = own if self.rank else self._run(judge)
        return _Ran(verdict.pickled, verdict.error or own.error)

    def _share(self, verdict: _Ran) -> Any:
        return self._open(Collectives(self.process_group).broadcast(verdict.pickled), verdict)

    def _open(self, message: Any, own: _Ran) -> Any:
        result = pickle.loads(message)
        if not isinstance(result, _Failure):
            return result
        if result.rank == self.rank:
            raise own.error or result.error
        raise result.error from CheckpointError(f"This error is rank {result.rank}'s.")


def whole_job() -> RankGroup:
    """All ranks, for a front end that is not told of a group, as DCP's hooks are not."""
    return RankGroup(default_group())


class Collectives:
    """Pickles to and from rank 0. They may arrive with padding, which `pickle.loads` ignores.

    Torch's collectives of objects need a group that is in its tables. A private group of some ranks
    must stay out of those, because all ranks count them to name their next group.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._device = group, device_for(group)

    def add(self, numbers: list[int]) -> list[int]:
        sums = self._tensor_of(numbers)
        self._call(self._group.allreduce, [sums])
        return sums.tolist()

    def gather(self, own: bytes) -> Sequence[Any]:
        sizes = self._gather(self._tensor_of([len(own)])).view(-1).tolist()
        return self._gather(self._padded([own], self._longest(sizes))[0]).cpu().numpy()  # type: ignore[return-value]

    def broadcast(self, own: bytes) -> Any:
        size = self._longest([len(own)])
        message = self._new(size) if self._group.rank() else self._padded([own], size)[0]
        self._call(self._group.broadcast, message, 0)
        return message.cpu().numpy()

    def scatter(self, messages: list[bytes]) -> Any:
        own = self._new(self._longest(list(map(len, messages))))
        rows = [list(self._padded(messages, len(own)))] if messages else []
        self._call(self._group.scatter, [own], rows)
        return own.cpu().numpy()

    def _gather(self, own: torch.Tensor) -> torch.Tensor:
        rows = own.new_empty(0 if self._group.rank() else self._group.size(), len(own))
        self._call(self._group.gather, [list(rows)] if len(rows) else [], [own])
        return rows

    def _longest(self, sizes: list[int]) -> int:
        """The largest of rank 0's `sizes`, on every rank."""
        self._call(self._group.broadcast, size := self._tensor_of([max(sizes, default=0)]), 0)
        return int(size)

    def _new(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _tensor_of(self, numbers: list[int]) -> torch.Tensor:
        return torch.tensor(numbers, device=self._device)

    def _padded(self, messages: list[bytes], size: int) -> torch.Tensor:
        joined = bytearray().join(each.ljust(size) for each in messages)
        rows = torch.frombuffer(joined, dtype=torch.uint8).view(len(messages), size)
        return rows.to(self._device)

    def _call(self, collective: Callable[..., dist.Work], *arguments: object) -> None:
        with noticing_lost_contact():
            collective(*arguments).wait()


def device_for(group: dist.ProcessGroup) -> torch.device | None:
    """Where a tensor must be for `group` to send it."""
    on_host = has_cpu_backend(group)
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
def as_our_errors() -> Iterator[None]:
    """Turns any failure of a planner or of storage into a `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{type(error).__name__}: {error}") from error
