"""Brings an ordinary data loader back to its place, and lets its workers outlive SIGTERM."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dcp_ext.state import rng


@dataclass
class EpochRng:
    """The RNG states from which an epoch's loaders drew, so that a new job can draw the same.

    A loader draws its workers' seeds when its iterator is made, and may shuffle at the first fetch.
    The last fetch matters because trainers read one batch ahead, and collators mask at random.
    """

    at_start: str = ""
    at_first_fetch: str = ""
    at_last_fetch: str = ""
    generators: dict[str, torch.Tensor] = field(default_factory=dict)  # the loaders' own

    @classmethod
    def starting(cls, loaders: Iterable[Any]) -> "EpochRng":
        """Call it just before the loaders' iterators are made."""
        states = {name: each.get_state() for name, each in _generators(loaders).items()}
        return cls(rng.capture(), generators=states)

    def note_fetch(self) -> None:
        """Call it just before each fetch."""
        self.at_last_fetch = rng.capture()
        self.at_first_fetch = self.at_first_fetch or self.at_last_fetch

    def rewind(self, loaders: Iterable[Any]) -> None:
        """Sets all generators as they were when the epoch began."""
        rng.restore(self.at_start)
        for name, generator in _generators(loaders).items():
            if name in self.generators:
                generator.set_state(self.generators[name])

    def replay(self, iterator: Iterator[Any], count: int) -> None:
        """Fetches and drops `count` batches, the first and the last as they were drawn before."""
        for number in range(count):
            if number in (0, count - 1) and self.at_first_fetch:
                rng.restore(self.at_last_fetch if number else self.at_first_fetch)
            next(iterator, None)


def samplers_of(loader: Any) -> list[Any]:
    """Its sampler and batch sampler, and those that they wrap."""
    parts = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
    return [each for part in parts if part is not None for each in (part, *samplers_of(part))]


def _generators(loaders: Iterable[Any]) -> dict[str, torch.Generator]:
    return {
        f"{number}.{type(owner).__name__}": owner.generator
        for number, loader in enumerate(loaders)
        for owner in (loader, *samplers_of(loader))
        if isinstance(getattr(owner, "generator", None), torch.Generator)
    }


def shield_workers(loader: Any) -> None:
    """torchrun signals a rank's whole process group, and a dead worker fails the training step."""
    if getattr(loader, "num_workers", 0) and not isinstance(loader.worker_init_fn, _LeaveGroup):
        loader.worker_init_fn = _LeaveGroup(loader.worker_init_fn)


@dataclass
class _LeaveGroup:
    """A `worker_init_fn`. It is a class because a spawned worker gets it by pickle."""

    users_function: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        os.setpgid(0, 0)
        if self.users_function:
            self.users_function(worker_id)
