"""Walks the dicts, lists and tuples of a nested state."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

Tree: TypeAlias = Mapping[Any, Any]
KeyPath: TypeAlias = tuple[Any, ...]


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
    read: Callable[[], torch.Tensor]


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | TensorStub)


def holds(value: Any, wanted: Callable[[Any], bool] = is_tensor) -> bool:
    return wanted(value) or any(holds(child, wanted) for _, child in children(value))


def versions_of(state_dict: Mapping[Any, Any]) -> Any:
    return vars(state_dict).get("_metadata") if isinstance(state_dict, OrderedDict) else None


def with_versions(state_dict: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    """Without their versions, some modules take a state dict for one of an old layout."""
    if versions:
        state_dict = OrderedDict(state_dict)
        vars(state_dict)["_metadata"] = versions
    return state_dict


def rebuilt(container: Any, values: list[Any]) -> Any:
    """A container of the same kind and keys, with other values."""
    if isinstance(container, Mapping):
        return with_versions(dict(zip(container, values, strict=True)), versions_of(container))
    return container._make(values) if hasattr(container, "_make") else type(container)(values)


def mapped(
    value: Any,
    change: Callable[[KeyPath, Any], Any],
    wanted: Callable[[Any], bool] = is_tensor,
    path: KeyPath = (),
) -> Any:
    """`value` with `change` applied to what is `wanted`. Containers without any are not copied."""
    if wanted(value):
        return change(path, value)
    if not holds(value, wanted):
        return value
    values = [mapped(child, change, wanted, (*path, key)) for key, child in children(value)]
    return rebuilt(value, values)


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """As DCP flattens: into every mapping, and into lists that hold tensors or mappings."""
    if is_tensor(value) or not holds(value, lambda each: is_tensor(each) or _is_mapping(each)):
        yield path, value
        return
    for key, child in children(value):
        yield from leaves(child, (*path, key))


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping)


def flattened(tree: Tree) -> dict[str, Any]:
    flat = {}
    for path, value in leaves(tree):
        if (key := dotted(path)) in flat:
            raise ValueError(f"Two values of the state have the dotted key {key!r}.")
        flat[key] = value
    return flat
