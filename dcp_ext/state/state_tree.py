"""Between a user's dict of Statefuls and values, and the plain state dict that DCP takes."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from dcp_ext.compat.internals import is_declared_shard
from dcp_ext.planning.containers import refill
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.state.model import state_dict_of
from dcp_ext.state.restorable import (
    mode_for_load,
    prepare_for_load,
    refuse_stand_ins_in,
    refuse_unrestorable,
    unrestorable,
)
from dcp_ext.state.unsaved import mend_unsaved_buffers
from dcp_ext.tensors.shards import declare
from dcp_ext.tensors.tree import (
    KeyPath,
    Members,
    children,
    dotted,
    holds,
    leaves,
    members_if,
    value_at,
    walk,
)
from dcp_ext.tensors.views import identity


def statefuls(state: Mapping[Any, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each Stateful in `state` with its path, in the same order on every rank."""
    for path, value in leaves(state, _in_common_order(lambda value: isinstance(value, Mapping))):
        if _is_stateful(value):
            yield path, value
        elif holds(value, _is_stateful):
            raise TypeError(
                f"{dotted(path)!r} has a Stateful in a list or tuple, where it would be pickled "
                "and never restored in place. Put it in a dict."
            )


def _in_common_order(is_container: Callable[[Any], bool]) -> Members:
    """Makes a walk go by sorted keys, since the methods of Statefuls may communicate."""

    def members(path: KeyPath, value: Any) -> list[tuple[Any, Any]] | None:
        if path and (_is_stateful(value) or not is_container(value)):
            return None
        return [(key, value[key]) for key in sorted(value, key=str)]

    return members


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "load_state_dict") and isinstance(value, Stateful)  # the first is quick


def expanded(
    state: Mapping[Any, Any], stand_in: Callable[[Any], Any] = lambda stateful: stateful
) -> dict[Any, Any]:
    """Returns `state` with a state dict for each Stateful. Only the dicts above one are copies.

    `stand_in` may give another object to ask in place of a Stateful.
    """
    plain = dict(state)
    for path, each in statefuls(state):
        holder = plain
        for key in path[:-1]:
            holder[key] = dict(holder[key])
            holder = holder[key]
        holder[path[-1]] = declared_state_dict(stand_in(each))
    return plain


def held_by(stateful: object) -> Iterator[Any]:
    """Yields its attributes, and the first members of those that are containers."""
    for value in getattr(stateful, "__dict__", {}).values():
        yield value
        yield from (each for _, (_, each) in zip(range(64), children(value), strict=False))


def declared_state_dict(stateful: Any) -> Any:
    """Returns its state dict, with the declarations of shards that `state_dict` itself drops."""
    if isinstance(stateful, nn.Module):
        state_dict = state_dict_of(stateful)
        refuse_unrestorable(unrestorable(stateful, state_dict))
        return state_dict
    state_dict = stateful.state_dict()
    owners = () if Adapter.of(state_dict) else (stateful, *held_by(stateful))
    refuse_stand_ins_in(state_dict, owners)
    declared = {identity(tensor): like for each in owners for tensor, like in _declarations(each)}
    for _, value in leaves(state_dict) if declared else ():
        if torch.is_tensor(value) and (memory := identity(value)) and memory in declared:
            declare(value, declared[memory])
    return state_dict


def _declarations(owner: object) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields its tensors that lie as a declared shard does, each with that shard."""
    if isinstance(owner, nn.Module):
        shards = filter(is_declared_shard, chain(owner.parameters(), owner.buffers()))
        yield from ((each, each) for each in shards)
    elif isinstance(owner, Optimizer):
        for shard in filter(is_declared_shard, getattr(owner, "state", ())):
            tensors = (each for _, each in leaves(owner.state[shard]) if torch.is_tensor(each))
            yield from ((each, shard) for each in tensors if each.shape == shard.shape)


def load_into(stateful: Any, state_dict: Any) -> None:
    """Calls its `load_state_dict`, once the models that it is or holds are ready for that."""
    for model in [stateful] if isinstance(stateful, nn.Module) else held_by(stateful):
        if isinstance(model, nn.Module):
            prepare_for_load(model, state_dict)
    with mode_for_load(state_dict):
        stateful.load_state_dict(state_dict)


def put_back(state: MutableMapping[Any, Any], loaded: Mapping[Any, Any]) -> None:
    """Loads each Stateful in `state` from `loaded`, and replaces the other values."""
    members = _in_common_order(
        lambda each: isinstance(each, MutableMapping) and any(statefuls(each))
    )
    for path, value in leaves(state, members):
        if _is_stateful(value):
            load_into(value, value_at(loaded, path))
            if isinstance(value, nn.Module):
                mend_unsaved_buffers([value], {})
        else:
            value_at(state, path[:-1])[path[-1]] = value_at(loaded, path)


@contextmanager
def containers_kept_on_failure(state: Any) -> Iterator[None]:
    """Restores lists and dicts after a failed load, since an earlier step's may be shorter."""
    nodes = walk(state, members_if(lambda value: isinstance(value, (dict, list))))
    before = [(each, dict(children(each))) for _, each, is_leaf in nodes if not is_leaf]
    try:
        yield
    except BaseException:
        for container, content in before:
            refill(container, content)
        raise
