"""Gives the containers of a state dict the form in which they were saved.

DCP fills only the keys that a target already has. That suits a model, but a list of results or a
scheduler's milestones is itself data, whose keys a new process cannot know.
"""

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorStorageMetadata

from dcp_ext.errors import some_of, warn
from dcp_ext.format.tree_spec import KINDS, UNKNOWN_KEYS, TreeSpec, spec_members
from dcp_ext.tensors.tree import KeyPath, all_members, dotted, leaves

_ABSENT: Any = object()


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
    pending: list[Callable[[], None]] = field(default_factory=list)

    def rebuild(self) -> None:
        while self.pending:
            self.pending.pop()()


class Conformer:
    """Walks a state dict beside the saved tree spec, and fills in `targets`."""

    def __init__(
        self,
        targets: Targets,
        tree_spec: Callable[[], TreeSpec],
        entries: Mapping[str, STORAGE_TYPES],
        renamed: Container[str],
    ) -> None:
        self._targets = targets
        self._tree_spec = tree_spec  # A state dict of tensors alone has no need of it.
        self._entries = entries  # of the keys that keep their names
        self._renamed = renamed  # the new names of the others
        self._saved_members: dict[KeyPath, dict[str | int, TreeSpec]] = {}

    def conform(self, container: Any, path: KeyPath = ()) -> None:
        for key, part, value in _members(container):
            if not isinstance(value, torch.Tensor):
                self._visit(Slot(container, key), (*path, part))

    def _visit(self, slot: Slot, path: KeyPath) -> None:
        value, name = slot.container[slot.key], dotted(path)
        is_leaf = name in self._targets.values
        is_bound = any(
            isinstance(leaf, torch.Tensor) or key in self._renamed
            for key, leaf in self._leaves(value, path)
        )
        saved = _ABSENT if is_bound else self._saved_at(path)
        lacks_target = value is None and isinstance(self._entries.get(name), TensorStorageMetadata)
        is_data = _is_data(value, is_leaf, saved) or (lacks_target and saved is None)
        if is_data and self._can_rebuild(slot, path, saved):
            for old, _ in list(self._leaves(value, path)):
                del self._targets.values[old], self._targets.paths[old]
            self._rebuild(slot, path, saved)
        elif is_leaf:
            self._targets.slots[name] = slot
        elif isinstance(value, Mapping | list):
            self.conform(value, path)

    def _saved_at(self, path: KeyPath) -> Any:
        if (parent := path[:-1]) not in self._saved_members:
            saved = self._saved_at(parent) if parent else self._tree_spec()
            members = () if saved is _ABSENT else _tree_spec_members(saved)
            self._saved_members[parent] = {part: member for _, part, member in members}
        return self._saved_members[parent].get(path[-1], _ABSENT)

    def _can_rebuild(self, slot: Slot, path: KeyPath, saved: TreeSpec) -> bool:
        stored = {dotted(at) for at, _ in leaves(saved, spec_members, path)}
        wanted = (name for name, _ in self._leaves(slot.container[slot.key], path))
        if isinstance(slot.container[slot.key], Mapping) and any(
            name in self._entries and name not in stored for name in wanted
        ):
            return False  # It asks for what another rank saved.
        entries = list(map(self._entries.get, stored))
        tensors = [entry for entry in entries if isinstance(entry, TensorStorageMetadata)]
        # Only the target can say how a tensor is sharded, and where an optimizer wants its state.
        is_optimizer_state = slot.key == "state" and "param_groups" in slot.container
        return None not in entries and not any(
            is_optimizer_state or len(entry.chunks) > 1 for entry in tensors
        )

    def _leaves(self, value: Any, path: KeyPath) -> Iterator[tuple[str, Any]]:
        """The targets at or below `path`."""
        targets = self._targets.values

        def members(at: KeyPath, each: Any) -> Iterable[tuple[Any, Any]] | None:
            return None if dotted(at) in targets else all_members(at, each)

        named = ((dotted(at), leaf) for at, leaf in leaves(value, members, path))
        return ((name, leaf) for name, leaf in named if name in targets)

    def _rebuild(self, slot: Slot, path: KeyPath, saved: TreeSpec) -> None:
        old = slot.container[slot.key]
        # The target's own container is kept if it can be, with its class and whoever refers to it.
        kind = list if isinstance(saved, list) else MutableMapping
        if saved is None or not isinstance(old, kind):
            new = self._grow(slot, path, saved)
            self._targets.pending.append(functools.partial(_assign, slot, new))
            return
        members = {
            key: self._grow(Slot(old, key), (*path, part), member)
            for key, part, member in _keyed(saved, path, like=old)
        }
        self._targets.pending.append(functools.partial(_refill, old, members))

    def _grow(self, slot: Slot, path: KeyPath, saved: TreeSpec) -> Any:
        if saved is None:
            name, value = dotted(path), None
            if isinstance(entry := self._entries[name], TensorStorageMetadata):
                value = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            targets = self._targets
            targets.values[name], targets.paths[name], targets.slots[name] = value, path, slot
            return value
        new: Any = [None] * len(saved) if isinstance(saved, list) else KINDS.get(saved[0], dict)()
        for key, part, member in _keyed(saved, path, like={}):
            new[key] = self._grow(Slot(new, key), (*path, part), member)
        return new


def _is_data(value: Any, is_leaf: bool, saved: TreeSpec) -> bool:
    """Whether the saved form replaces `value`'s. A dict of named entries selects what to load."""
    if saved is _ABSENT or (is_leaf and saved is None):
        return False
    if is_leaf or saved is None:
        return True
    if isinstance(value, list) or isinstance(saved, list):
        return not (
            isinstance(value, list) and isinstance(saved, list) and len(value) == len(saved)
        )
    return isinstance(value, Mapping) and not (value and all(type(key) is str for key in value))


def _members(container: Any) -> Iterator[tuple[Any, str | int, Any]]:
    """Each member's key, its part of DCP's path, and its value."""
    if isinstance(container, list):
        return ((number, number, value) for number, value in enumerate(container))
    return ((key, str(key), value) for key, value in container.items())


def _tree_spec_members(tree_spec: TreeSpec) -> Iterator[tuple[Any, str | int, TreeSpec]]:
    return _members(tree_spec[1] if isinstance(tree_spec, tuple) else tree_spec or [])


def _keyed(saved: TreeSpec, path: KeyPath, like: Any) -> Iterator[tuple[Any, str | int, TreeSpec]]:
    """As `_tree_spec_members`. Keys that were saved as strings are matched with `like`'s."""
    if not (isinstance(saved, tuple) and saved[0] == UNKNOWN_KEYS):
        yield from _tree_spec_members(saved)
        return
    known = {str(key): key for key in like}
    numbers = [text for text in saved[1] if text not in known and _is_number(text)]
    if numbers and known and all(type(key) is int for key in like):
        known |= {text: int(text) for text in numbers}
    elif numbers:
        warn(
            f"{dotted(path)!r} gets the keys {some_of(numbers)} as strings. The checkpoint does "
            "not say whether they were numbers."
        )
    for _, part, member in _tree_spec_members(saved):
        yield known.get(str(part), part), part, member


def _is_number(text: object) -> bool:
    return isinstance(text, str) and text.removeprefix("-").isdecimal()


def _assign(slot: Slot, value: Any) -> None:
    slot.container[slot.key] = value


def _refill(container: Any, members: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, list):
        container += members.values()
    else:
        for key, value in members.items():  # `Counter.update` would add
            container[key] = value
