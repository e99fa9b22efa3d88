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
from dcp_ext.errors import StateMismatchError
from dcp_ext.full_state.matching import KeyedShard
from dcp_ext.full_state.stubs import Converted, Saved, sources_of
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
    # Saved tensors that are bound for the same memory, with the keys that it has in the state.
    tied: dict[tuple[int, int], tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, targets: Mapping[int, list[KeyedShard]]) -> "Wants":
        wants = cls()
        tensors: dict[tuple[int, int], torch.Tensor] = {}
        for number, each in targets.items():
            wants.dtypes[number] = {target.shard.tensor.dtype for target in each}
            tensors |= {(number, at): target.shard.tensor for at, target in enumerate(each)}
        for (number, at), (first, first_at) in find_ties(tensors).items():
            if first != number:
                wants.tied[first, number] = targets[first][first_at].key, targets[number][at].key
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

    def describe(self, tree: Tree) -> tuple[Tree, list[Saved]]:
        """On rank 0: the file's state without its tensors' values, and those tensors."""
        known: dict[LazyTensor, Saved] = {}

        def number(path: KeyPath, lazy: LazyTensor) -> Saved:
            if lazy not in known:
                known[lazy] = Saved(lazy.dtype, lazy.shape, len(self._sources), dotted(path))
                self._sources.append((dotted(path), lazy))
            return known[lazy]

        return mapped(tree, number, _is_lazy), list(known.values())

    def are_equal(self, first: Saved | Converted, second: Saved | Converted) -> bool:
        """On rank 0: whether two tensors of the files have the same values."""
        if first.shape != second.shape or _cuts(first) != _cuts(second):
            return False
        pairs = zip(sources_of(first), sources_of(second), strict=True)
        return all(self._are_equal(one.number, other.number) for one, other in pairs)

    def choose(self, wants: list[Wants], *, only_tied: bool) -> list[int]:
        """On rank 0: the tensors to pass on. Those bound for one memory must not race for it."""
        for each in wants:
            self._wants.add(each)
        for pair, (key, other) in self._wants.tied.items():
            if not self._are_equal(*pair):
                raise StateMismatchError(
                    f"{key!r} and {other!r} are one tensor here, but were saved with different "
                    "values. Part them before the model is sharded or given to an optimizer, as "
                    "with `module.weight = nn.Parameter(module.weight.clone())`."
                )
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
            if (number := channel.broadcast_int(number)) == _DONE:
                break
            self._pass_on(saved[number], source, targets.get(number, []), failure)
            note(saved[number], targets.get(number, []))
        failure.raise_if_any()

    def is_wanted(self, saved: Saved) -> bool:
        """On rank 0, once it has chosen: whether any rank loads it."""
        return saved.number in self._wants.dtypes

    def _are_equal(self, *numbers: int) -> bool:
        """Holds only one of the tensors at a time."""
        sources = {self._sources[number][1] for number in numbers}
        if len(sources) == 1:
            return True
        dtypes = {each.dtype for each in sources}
        common = dtypes.pop() if len(dtypes) == 1 else torch.float64
        return len({fingerprint_tensors({0: each.read().to(common)})[0] for each in sources}) == 1

    def _read(self, number: int) -> torch.Tensor:
        key, lazy = self._sources[number]
        tensor = lazy.read()
        for dtype in () if self._allows_loss else self._wants.dtypes.get(number, ()):
            check_cast(key, tensor, dtype)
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
            self._channel.broadcast_tensor(message)
            with failure.deferring(), torch.inference_mode():
                if wanting := [each for each in windows if each.wants(start, start + length)]:
                    data = unpack(message)
                    for window in wanting:
                        window.put(start, data)


def _cuts(stub: Saved | Converted) -> list[object]:
    return [piece[1:] for _, piece in stub.pieces] if isinstance(stub, Converted) else []


def _is_lazy(value: Any) -> bool:
    return isinstance(value, LazyTensor)
