"""Turns DCP's `CheckpointException`, a `BaseException`, into the ordinary error behind it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.distributed.checkpoint import CheckpointException

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError
from dcp_ext.storage.meeting import AbortedError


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
