"""Gives the containers of a state dict the form in which they were saved.

DCP fills only the keys that a target already has. That suits a model, but a list of results or a
scheduler's milestones is itself data, whose keys a new process cannot know.
"""

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dcp_ext.planning.saved_tree import Adapter, Choose, Form, Saved, SavedTrees, Wanted
from dcp_ext.tensors.tree import KeyPath, all_members, children, dotted, leaves


class Slot(NamedTuple):
    """Where a value goes. The key is the container's own, which need not be a string."""

    container: Any
    key: Any


@dataclass
class Targets:
    """A flattened state dict. The user's is not changed before `rebuild`."""

    values: dict[str, Any]
    paths: dict[str, KeyPath]
    slots: dict[str, Slot] = field(default_factory=dict)
    wanted: dict[str, Wanted] = field(default_factory=dict)
    unwanted: list[str] = field(default_factory=list)  # prefixes of saved keys
    repeats: list[str] = field(default_factory=list)  # saved keys that count as read
    pending: list[Callable[[], None]] = field(default_factory=list)

    def rebuild(self) -> None:
        while self.pending:
            self.pending.pop()()


def new_tensor(form: Form, _: Any) -> torch.Tensor:
    """The `Choose` for a reader that may not be able to give a tensor as bytes."""
    return torch.empty(form.shape, dtype=form.dtype, device="cpu")


@dataclass
class Conformer:
    """Walks a state dict beside what was saved, and fills in `targets`.

    With no `trees` it changes no container, and with no `choose` only as an `Adapter` asks.
    """

    targets: Targets
    trees: SavedTrees | None
    renamed: Container[str]  # the new names of the keys that get one
    choose: Choose | None
    _adapted: set[KeyPath] = field(default_factory=set)

    def conform(self, container: Any, path: KeyPath = ()) -> None:
        if adapter := Adapter.of(container):
            self._adapt(adapter, container, path)
        for key, value in children(container):
            if not isinstance(value, torch.Tensor):
                self._visit(Slot(container, key), _below(path, container, key))

    def _adapt(self, adapter: Adapter, container: Any, path: KeyPath) -> None:
        for inner, new in adapter.adapt(container, self.trees, path) if self.trees else ():
            holder, at = container, path
            for key in inner[:-1]:
                holder, at = holder[key], _below(at, holder, key)
            self._adapted.add(at := _below(at, holder, inner[-1]))
            self._replace(
                Slot(holder, inner[-1]), at, new, keeps_container=inner in adapter.refills
            )
        self.targets.unwanted += (f"{dotted((*path, key))}." for key in adapter.unwanted)
        self.targets.repeats += adapter.repeats
        self.targets.unwanted += [""] * adapter.reads_only_part

    def _visit(self, slot: Slot, path: KeyPath) -> None:
        if path in self._adapted:
            return
        value, name = slot.container[slot.key], dotted(path)
        is_leaf = name in self.targets.values
        saved = self._saved_for(value, path)
        if saved and self.choose and _is_data(value, is_leaf, saved) and _can_rebuild(slot, saved):
            self._replace(slot, path, saved.target(value, self.choose), keeps_container=True)
        elif is_leaf:
            self.targets.slots[name] = slot
        elif isinstance(value, Mapping | list):
            self.conform(value, path)

    def _saved_for(self, value: Any, path: KeyPath) -> Saved | None:
        """What was saved at `path`, unless `value` must keep its form, as one with tensors does."""
        is_bound = Adapter.of(value) or any(
            isinstance(leaf, torch.Tensor) or key in self.renamed
            for key, leaf in self._leaves(value, path)
        )
        return None if is_bound or not (self.trees and self.choose) else self.trees.at(path)

    def _leaves(self, value: Any, path: KeyPath) -> Iterator[tuple[str, Any]]:
        """The targets at or below `path`."""
        targets = self.targets.values

        def members(at: KeyPath, each: Any) -> Iterable[tuple[Any, Any]] | None:
            return None if dotted(at) in targets else all_members(at, each)

        named = ((dotted(at), leaf) for at, leaf in leaves(value, members, path))
        return ((name, leaf) for name, leaf in named if name in targets)

    def _replace(self, slot: Slot, path: KeyPath, new: Any, *, keeps_container: bool) -> None:
        """Makes `new` the target at `path`. With `keeps_container`, the old one is refilled."""
        targets, old = self.targets, None
        if isinstance(slot.container, list) or slot.key in slot.container:
            old = slot.container[slot.key]
            for name, _ in list(self._leaves(old, path)):
                del targets.values[name], targets.paths[name]
        kind = list if isinstance(new, list) else MutableMapping
        if keeps_container and not isinstance(new, Wanted) and isinstance(old, kind):
            members = {
                key: self._register(Slot(old, key), _below(path, new, key), member)
                for key, member in children(new)
            }
            targets.pending.append(functools.partial(refill, old, members))
        else:
            new = self._register(slot, path, new)
            targets.pending.append(functools.partial(operator.setitem, *slot, new))

    def _register(self, slot: Slot, path: KeyPath, new: Any) -> Any:
        """`new`, with each `Wanted` swapped for its value."""
        if not isinstance(new, Wanted):
            for key, member in list(children(new)):
                new[key] = self._register(Slot(new, key), _below(path, new, key), member)
            return new
        targets, name = self.targets, dotted(path)
        targets.values[name], targets.paths[name] = new.value, path
        targets.slots[name], targets.wanted[name] = slot, new
        return new.value


def _below(path: KeyPath, container: Any, key: Any) -> KeyPath:
    return *path, key if isinstance(container, list) else str(key)


def _is_data(value: Any, is_leaf: bool, saved: Saved) -> bool:
    """Whether the saved form replaces `value`'s. A dict of named entries selects what to load."""
    if is_leaf and saved.is_leaf:
        return value is None and saved.has_tensor
    if is_leaf or saved.is_leaf:
        return True
    if isinstance(value, list) or saved.is_list:
        return not (isinstance(value, list) and saved.is_list and len(value) == len(saved.parts))
    return isinstance(value, Mapping) and not selects(value)


def selects(value: Mapping[Any, Any]) -> bool:
    return bool(value) and all(type(key) is str for key in value)


def is_state_of_optimizer(container: Any, key: Any) -> bool:
    return key == "state" and "param_groups" in container


def _can_rebuild(slot: Slot, saved: Saved) -> bool:
    catalog = saved.trees.catalog
    if saved.is_renamed or not saved.keys <= catalog.metadata.state_dict_metadata.keys():
        return False
    # Only the target can say how a tensor is sharded, and where an optimizer wants its state.
    return not saved.lacks_part_of(slot.container[slot.key]) and not any(
        is_state_of_optimizer(*slot) or len(entry.chunks) > 1
        for entry in filter(None, map(catalog.tensor_entry, saved.keys))
    )


def refill(container: Any, members: Mapping[Any, Any]) -> None:
    """Replaces what a list or a dict holds, for all who refer to it."""
    container.clear()
    if isinstance(container, list):
        container += members.values()
    else:
        for key, value in members.items():  # `Counter.update` would add
            container[key] = value
