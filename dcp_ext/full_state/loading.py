"""`load_full`: rank 0 broadcasts each tensor in parts, of which every rank keeps its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.distributed.point_to_point import (
    TensorChannel,
    message_ranges,
    pack,
    tensor_channel,
    unpack,
)
from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.fs.locations import PathLike, shown
from dcp_ext.full_state.matching import KeyedShard, Matching, Saved
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.planning.renaming import Rename, check_rename
from dcp_ext.tensors.casts import check_cast
from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.ties import find_ties
from dcp_ext.tensors.tree import KeyPath, LazyTensor, Tree, dotted, mapped
from dcp_ext.tensors.views import Layout, Window

_DONE = -1


def load_full(
    path: PathLike,
    state: dict[Any, Any] | Stateful,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    allow_lossy_cast: bool = False,
    trust_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Loads a file of whole tensors into `state`, in place, however that is sharded.

    Call it on every rank. Only rank 0 reads, and a failure is raised on all ranks. Keys and
    shapes are checked before anything is changed.

    Args:
        path: A local path or an fsspec URL, as for `save_full`.
        state: As for `save_full`. An optimizer may be fresh. An empty dict gets all that the file
            has in its place.
        strict: Whether it is an error that the file lacks a key, and worth a warning that it has
            tensors which `state` does not.
        rename: Maps prefixes of the file's dotted keys to the state's, or is a function from the
            one key to the other.
        allow_lossy_cast: Load values that do not fit the target's dtype.
        trust_pickle: Unpickle a `.pt` file without restriction, which may run its code.
        storage_options: Passed to fsspec.
        process_group: The ranks that take part; by default, all.
    """
    with tensor_channel(process_group, "load_full") as channel:
        scattering = Scattering(channel, allow_lossy_cast=allow_lossy_cast)
        tree, saved = channel.share(
            lambda: scattering.describe(
                SingleFile(path, storage_options).read(trust_pickle=trust_pickle)
            )
        )
        with channel.together():
            check_rename(rename)
            matching = Matching(state, tree, rename)
            if strict and (missing := matching.missing_keys()):
                raise StateMismatchError(
                    f"{str(shown(path))!r} lacks {some_of(missing)}. {matching.advice()}"
                )
        wants = channel.collect(lambda: Wants.of(matching.targets))
        with channel.together():
            scattering.run(saved, matching.targets, wants)
        with channel.together():
            failure = FirstFailure()
            for step in matching.steps:
                with failure.deferring():  # The next may be a collective.
                    step()
            failure.raise_if_any()
            if strict and (unread := scattering.unread_keys()):
                warn(f"{str(shown(path))!r} has tensors that were not loaded: {some_of(unread)}.")
            for keys in scattering.conflicts():
                warn(
                    f"{keys} were saved with different values, but are tied here. The last one won."
                )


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
                known[lazy] = Saved(lazy.dtype, lazy.shape, len(known))
                self._sources.append((dotted(path), lazy))
            return known[lazy]

        return mapped(tree, number, _is_lazy), list(known.values())

    def run(
        self, saved: list[Saved], targets: Mapping[int, list[KeyedShard]], wants: list[Wants]
    ) -> None:
        for each in wants:
            self._wants.add(each)
        waiting = sorted(self._wants.dtypes, reverse=True)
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
        failure.raise_if_any()

    def unread_keys(self) -> list[str]:
        wanted = self._wants.dtypes
        return [key for number, (key, _) in enumerate(self._sources) if number not in wanted]

    def conflicts(self) -> list[str]:
        """The tied targets that got different values."""
        return [
            some_of([self._sources[number][0] for number in pair])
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
