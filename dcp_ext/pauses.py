"""Decorators that switch something off for one call.

They are not context managers: an interrupt can skip `__exit__`, which would leave it off for good.
"""

import functools
import gc
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def collector_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Pauses garbage collection, for steps in which it would take a third of the time or more.

    `benchmarks.scale` and `benchmarks --tiny` show whether a step is one of those.
    """
    return _paused(function, _may_pause_collector, lambda on: gc.enable() if on else gc.disable())


def autograd_paused(function: Callable[P, T]) -> Callable[P, T]:
    """Pauses autograd, so that a DTensor hands over its local tensor for next to nothing."""
    return _paused(function, torch.is_grad_enabled, torch.set_grad_enabled)


def _may_pause_collector() -> bool:
    """Whether this is the main thread. A background save leaves the collector to training."""
    return threading.current_thread() is threading.main_thread() and gc.isenabled()


def _paused(
    function: Callable[P, T], is_on: Callable[[], bool], switch: Callable[[bool], object]
) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_on():  # Only the thread that will switch it on again may switch it off.
            return function(*args, **kwargs)
        try:
            switch(False)
            result = function(*args, **kwargs)
            switch(True)
        except BaseException:
            switch(True)
            raise
        return result

    return call
