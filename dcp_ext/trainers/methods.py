"""Takes over methods of a framework's objects, after checking that they are as we assume."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dcp_ext.errors import CheckpointError


def check_methods(kind: type, assumed: Mapping[str, str], tested: str) -> None:
    """Raises unless each method has the `assumed` parameters, given as names between spaces."""
    for name, parameters in assumed.items():
        method = getattr(kind, name, None)
        if method is None or [*inspect.signature(method).parameters][1:] != parameters.split():
            library = sys.modules[kind.__module__.partition(".")[0]]
            raise CheckpointError(
                f"attach does not work with {library.__name__} {library.__version__}, which has no "
                f"{kind.__name__}.{name}({parameters.replace(' ', ', ')}). It was tested with "
                f"version {tested}. Install that, or upgrade dcp_ext."
            )


def refuse(reasons: Mapping[str, object]) -> None:
    """Raises for the first reason that holds."""
    for reason, holds in reasons.items():
        if holds:
            raise CheckpointError(f"attach does not work with {reason}.")


def wrap(owner: object, **wrappers: Callable[..., Any]) -> None:
    """Puts each wrapper in place of that method of this one object.

    A wrapper gets the method that it replaces, and then the call's arguments.
    """
    for name, wrapper in wrappers.items():
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


@contextmanager
def wrapped(owner: object, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for the length of a block."""
    before = {name: vars(owner)[name] for name in wrappers if name in vars(owner)}
    wrap(owner, **wrappers)
    try:
        yield
    finally:
        for name in wrappers:
            delattr(owner, name)
        vars(owner).update(before)


def returning(result: object = None) -> Callable[..., Any]:
    """A wrapper that does nothing but return `result`."""
    return lambda *_, **__: result
