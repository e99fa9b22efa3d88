"""Rank 0 broadcasts each tensor in parts, of which every rank keeps its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.distributed.point_to_point import (
    TensorChannel,
    message_ranges,
    pack,
    unpack,
)
from dcp_ext.errors import some_of
from dcp_ext.full_state.matching import KeyedShard, Saved
from dcp_ext.tensors.casts import check_cast
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.ties import find_ties
from dcp_ext.tensors.tree import KeyPath, LazyTensor, Tree, dotted, mapped
from dcp_ext.tensors.views import Layout, Window

_DONE = -1


@dataclass
class Wants:
    """One rank's needs, or all ranks' together."""

    dtypes: dict[int, set[torch.dtype]] = field(default_factory=dict)  # by saved tensor
    tied: set[tuple[int, int]] = field(default_factory=set)  # tensors bound for the same memory

    @classmethod
    def of(cls, targets: Mapping[int, list[KeyedShard]]) -> "Wants":
        wants = cls()
        tensors: dict[tuple[int, int], torch.Tensor] = {}
        for number, each in targets.items():
            wants.dtypes[number] = {target.shard.tensor.dtype for target in each}
            tensors |= {(number, at): target.shard.tensor for at, target in enumerate(each)}
        ties = find_ties(tensors).items()
        wants.tied = {(first, number) for (number, _), (first, _) in ties if first != number}
        return wants

    def add(self, other: "Wants") -> None:
        self.tied |= other.tied
        for number, dtypes in other.dtypes.items():
            self.dtypes.setdefault(number, set()).update(dtypes)


class Scattering:
    def __init__(self, channel: TensorChannel, *, allow_lossy_cast: bool) -> None:
        self._channel = channel
        self._allows_loss = allow_lossy_cast
        self._sources: list[tuple[str, LazyTensor]] = []  # on rank 0
        self._wants = Wants()
        self._fingerprints: dict[int, int] = {}

    def describe(self, tree: Tree) -> tuple[Tree, list[Saved]]:
        """On rank 0: the file's state without its tensors' values, and those tensors."""
        known: dict[LazyTensor, Saved] = {}

        def number(path: KeyPath, lazy: LazyTensor) -> Saved:
            if lazy not in known:
                known[lazy] = Saved(lazy.dtype, lazy.shape, len(known), dotted(path))
                self._sources.append((dotted(path), lazy))
            return known[lazy]

        return mapped(tree, number, _is_lazy), list(known.values())

    def choose(self, wants: list[Wants], *, only_tied: bool) -> list[int]:
        """On rank 0: the tensors to pass on. Only it can compare those bound for one memory."""
        for each in wants:
            self._wants.add(each)
        tied = {number for pair in self._wants.tied for number in pair}
        return sorted(tied if only_tied else self._wants.dtypes)

    def run(
        self,
        saved: list[Saved],
        targets: Mapping[int, list[KeyedShard]],
        numbers: list[int],
        note: Callable[[Saved, list[KeyedShard]], None],
    ) -> None:
        waiting = numbers[::-1] if self._channel.rank == 0 else []
        channel, failure = self._channel, FirstFailure()
        while True:
            number, source = _DONE, None  # The last tensor is freed before the next is read.
            if waiting and not failure.error:
                with failure.deferring():
                    source = self._read(waiting[-1])
                    number = waiting.pop()
            if (number := channel.announce(number)) == _DONE:
                break
            self._pass_on(saved[number], source, targets.get(number, []), failure)
            note(saved[number], targets.get(number, []))
        failure.raise_if_any()

    def unread_keys(self) -> list[str]:
        wanted = self._wants.dtypes
        return [key for number, (key, _) in enumerate(self._sources) if number not in wanted]

    def conflicts(self) -> list[str]:
        """The tied targets that got different values."""
        return [
            some_of([self._sources[number][0] for number in sorted(pair)])
            for pair in sorted(self._wants.tied)
            if len({self._fingerprints[number] for number in pair}) > 1
        ]

    def _read(self, number: int) -> torch.Tensor:
        key, lazy = self._sources[number]
        tensor = lazy.read()
        for dtype in () if self._allows_loss else self._wants.dtypes[number]:
            check_cast(key, tensor, dtype)
        if any(number in pair for pair in self._wants.tied):
            self._fingerprints[number] = fingerprint_tensors({key: tensor})[key]
        return tensor

    def _pass_on(
        self,
        saved: Saved,
        source: torch.Tensor | None,
        targets: list[KeyedShard],
        failure: FirstFailure,
    ) -> None:
        layout, windows = Layout(saved.dtype, saved.shape), []
        with failure.deferring():
            for _, (box, tensor) in targets:
                windows.append(Window(tensor, box, layout))
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)  # Autograd sees no write.
        for start, length in message_ranges(saved.size):
            message = self._channel.message[:length]
            if source is not None:
                with failure.deferring():
                    pack(source, start, message)
            self._channel.broadcast(message)
            with failure.deferring(), torch.inference_mode():
                if wanting := [each for each in windows if each.wants(start, start + length)]:
                    data = unpack(message)
                    for window in wanting:
                        window.put(start, data)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, LazyTensor)
