"""Large metadata is millions of objects, and collecting garbage among them triples the time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    try:
        if enabled:  # Only the thread that will turn it on again may turn it off.
            gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
