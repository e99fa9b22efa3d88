"""What happens on a torch that is newer than those tested."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from dcp_ext.errors import CheckpointError, warn
from dcp_ext.version import __version__, release_of

P = ParamSpec("P")
T = TypeVar("T")

NEWEST_TESTED = "2.16"

_CHANGED = (AttributeError, ImportError, TypeError)  # a name that is gone, or a new signature


class UnsupportedTorchError(CheckpointError):
    """This torch has changed something private that dcp_ext relies on."""


def is_tested() -> bool:
    return release_of(torch.__version__) <= release_of(NEWEST_TESTED)


def warn_if_untested() -> None:
    if not is_tested():
        warn(
            f"dcp_ext {__version__} was tested up to torch {NEWEST_TESTED}, and this is "
            f"{torch.__version__}. Run `dcp-ext doctor PATH` to check that they work together."
        )


def unsupported(change: object) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"torch {torch.__version__} has changed something that dcp_ext {__version__} relies on: "
        f"{change}. Upgrade dcp_ext, or use a torch up to {NEWEST_TESTED}."
    )


@contextmanager
def importing_private_names() -> Iterator[None]:
    """Turns the failure to import a private name into an error that blames the torch version."""
    try:
        yield
    except _CHANGED as error:
        raise unsupported(error) from error


def uses_private_names(function: Callable[P, T]) -> Callable[P, T]:
    """Blames the torch version for changed names in `function`, which must run no user's code."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except _CHANGED as error:
            raise unsupported(error) from error

    return checked
