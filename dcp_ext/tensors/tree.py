"""Walks nested states: `walk` visits one from the top, and `reduce_tree` from the bottom.

What counts as a container differs from caller to caller, so each can pass its own `Members`.
"""

import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from dcp_ext.tensors.boxes import Box

Tree: TypeAlias = Mapping[Any, Any]
KeyPath: TypeAlias = tuple[Any, ...]
# The keys and values in the container at a path. None makes it a leaf.
Members: TypeAlias = Callable[[KeyPath, Any], Iterable[tuple[Any, Any]] | None]

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class TensorStub:
    """Stands for a dense tensor in a tree. Tied tensors are one object under several keys."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


@dataclass(frozen=True, eq=False)
class LazyTensor(TensorStub):
    """A stub whose values are read when they are needed."""

    read: Callable[[], torch.Tensor]


@dataclass(frozen=True, eq=False)
class SliceableTensor(LazyTensor):
    """A lazy tensor of which a part can be read."""

    read_box: Callable[[Box], torch.Tensor]  # fetches only the blocks that hold it


def all_members(_: KeyPath, value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The `Members` for which every mapping, list and tuple is a container."""
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple)) else None


def members_if(is_container: Callable[[Any], bool]) -> Members:
    return lambda path, value: all_members(path, value) if is_container(value) else None


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values one level down, for code that goes through two trees side by side."""
    return all_members((), value) or ()


def walk(
    tree: Any, members: Members = all_members, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any, bool]]:
    """Each node before its members: its path, its value, and whether it is a leaf."""
    inner = members(path, tree)
    yield path, tree, inner is None
    for key, member in inner or ():
        yield from walk(member, members, (*path, key))


def reduce_tree(
    tree: Any,
    of_leaf: Callable[[KeyPath, Any], T],
    of_container: Callable[[Any, dict[Any, T]], T],
    members: Members = all_members,
    path: KeyPath = (),
) -> T:
    """Builds a result from the leaves up. `of_container` also gets its members' results, by key."""
    if (inner := members(path, tree)) is None:
        return of_leaf(path, tree)
    reduced = {
        key: reduce_tree(each, of_leaf, of_container, members, (*path, key)) for key, each in inner
    }
    return of_container(tree, reduced)


def leaves(
    tree: Any, members: Members = all_members, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    return ((at, value) for at, value, is_leaf in walk(tree, members, path) if is_leaf)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | TensorStub)


def holds(tree: Any, wanted: Callable[[Any], bool] = is_tensor) -> bool:
    return any(wanted(value) for _, value, _ in walk(tree))


def mapped(
    tree: Any,
    change: Callable[[KeyPath, Any], Any],
    wanted: Callable[[Any], bool] = is_tensor,
    path: KeyPath = (),
) -> Any:
    """`tree` with `change` applied to what is `wanted`. Containers without any are not copied."""
    return reduce_tree(
        tree,
        lambda at, value: change(at, value) if wanted(value) else value,
        rebuilt,
        members_if(lambda value: not wanted(value) and holds(value, wanted)),
        path,
    )


def is_flattened(value: Any) -> bool:
    """Whether DCP gives each member a key: in a mapping, or a list with tensors or mappings."""
    return holds(value, lambda each: is_tensor(each) or isinstance(each, Mapping))


def flattened(tree: Tree) -> dict[str, Any]:
    flat = {}
    for path, value in leaves(tree, members_if(is_flattened)):
        if (key := dotted(path)) in flat:
            raise ValueError(f"Two values of the state have the dotted key {key!r}.")
        flat[key] = value
    return flat


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def value_at(tree: Any, path: KeyPath) -> Any:
    return functools.reduce(operator.getitem, path, tree)


def versions_of(state_dict: Mapping[Any, Any]) -> Any:
    return vars(state_dict).get("_metadata") if isinstance(state_dict, OrderedDict) else None


def with_versions(state_dict: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    """Attaches the modules' versions, without which some take a state dict for an old one."""
    if versions:
        state_dict = OrderedDict(state_dict)
        vars(state_dict)["_metadata"] = versions
    return state_dict


def rebuilt(container: Any, members: dict[Any, Any]) -> Any:
    """A container of the same kind, with other members."""
    if isinstance(container, Mapping):
        return with_versions(members, versions_of(container))
    make = getattr(container, "_make", type(container))
    return make(list(members.values()))
