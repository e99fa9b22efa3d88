"""Turns DCP's `CheckpointException`, a `BaseException`, into the ordinary error behind it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.distributed.checkpoint import CheckpointException

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StorageError


def main_failure(failures: Iterable[BaseException]) -> BaseException:
    """The one to raise of several ranks' failures. Ranks that pass the same get the same."""

    def obscurity(error: BaseException) -> tuple[bool, ...]:
        return (
            isinstance(error, Exception),  # an interrupt stays an interrupt
            type(error) is CheckpointError,  # often just "another rank failed"
            not isinstance(error, StorageError),
            isinstance(error, CorruptCheckpointError),  # proven only if nothing else went wrong
        )

    return min(failures, key=obscurity)


@contextmanager
def unwrapped() -> Iterator[None]:
    """Around a `dcp.*` call: raises one of our errors, the same on every rank.

    Its `__cause__` is DCP's exception, which has each rank's traceback.
    """
    try:
        yield
    except CheckpointException as wrapper:
        error = main_failure(error for _, (error, _) in sorted(wrapper.failures.items()))
        if isinstance(error, Exception) and not isinstance(error, CheckpointError):
            error = CheckpointError(f"{type(error).__name__}: {error}")
        raise error from wrapper
