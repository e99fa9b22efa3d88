"""The exception family, and how a failure gets from one rank to the others and to the log."""

import logging
import pickle
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

FailureListener: TypeAlias = Callable[[BaseException], None]
_Error = TypeVar("_Error", bound=BaseException)

logger = logging.getLogger("dcp_ext")

_NO_MEMORY = re.compile("allocate memory|not enough memory|out of memory|bad_alloc")


class CheckpointError(Exception):
    """Base of every error that dcp_ext raises about a checkpoint.

    `checkpoint`, `file` and `key` say where it happened. Each is None if that is not known.
    """

    checkpoint: str | None = None
    file: str | None = None
    key: str | None = None


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The path holds no committed checkpoint."""


class UnfinishedCheckpointError(CheckpointNotFoundError):
    """A save began at the path and has not committed."""


class CheckpointExistsError(CheckpointError, FileExistsError):
    """The path holds a checkpoint that this save may not replace."""


class CorruptCheckpointError(CheckpointError):
    """Stored bytes are damaged, missing, or from another save."""


class OverLimitError(CorruptCheckpointError):
    """Refused for its size alone. Its bytes may be sound, so no run is rolled back for it."""


class UnsupportedFormatError(CheckpointError):
    """The checkpoint needs a newer dcp_ext or torch, or a transform that is not registered."""


class UntrustedPickleError(CheckpointError):
    """Loading would run code that the checkpoint names."""


class StateMismatchError(CheckpointError, ValueError):
    """The state dict does not fit the checkpoint."""


class LocalityError(CheckpointError):
    """The data cannot reach the ranks that need it in the way that `locality` allows."""


class StorageError(CheckpointError, OSError):
    """The filesystem or service failed."""


class AccessDeniedError(StorageError, PermissionError):
    """The filesystem or service refused the credentials or the operation."""


class BucketNotFoundError(StorageError):
    """The bucket or container that a URL names does not exist."""


class MissingExtraError(StorageError):
    """The package that handles a URL's protocol is not installed."""


class CheckpointWarning(UserWarning):
    """Category of every warning that dcp_ext gives."""


def located(
    error: _Error, *, checkpoint: str | None = None, file: str | None = None, key: str | None = None
) -> _Error:
    """Fills in what `error` does not yet say of where it happened."""
    if isinstance(error, CheckpointError):
        error.checkpoint = error.checkpoint or checkpoint
        error.file = error.file or file
        error.key = key if error.key is None else error.key
    return error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory has run out. torch and zstd say so only in the text of their errors."""
    return isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)) is not None


def warn(message: str) -> None:
    warnings.warn(message, CheckpointWarning, stacklevel=2)


def some_of(names: Collection[Any], shown: int = 5, show: Callable[[Any], str] = repr) -> str:
    """Lists the first few `names` for a message, quoted so that control characters stay text."""
    listed = ", ".join(map(show, list(names)[:shown]))
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


def report_failure(error: BaseException, listener: FailureListener | None = None) -> None:
    logger.error("%s: %s", type(error).__name__, error)
    if listener:
        listener(error)


@contextmanager
def failures_reported(listener: FailureListener | None = None) -> Iterator[None]:
    """Wraps a step that DCP calls: logs a failure on this rank, and makes it safe to send."""
    try:
        yield
    except BaseException as error:
        report_failure(error, listener)
        if (sendable := portable(error)) is not error:
            raise sendable from error
        raise


def portable(error: BaseException) -> BaseException:
    """Returns `error`, or its text if it cannot be pickled, which would hang the other ranks."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return CheckpointError(f"{type(error).__name__}: {error}")
    return error
