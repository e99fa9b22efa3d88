"""Between a user's dict of Statefuls and values, and the plain state dict that DCP takes."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.checkpoint.stateful import Stateful

from dcp_ext.state.model import state_dict_of
from dcp_ext.state.unsaved import warn_of_unset_buffers
from dcp_ext.tensors.tree import KeyPath, Members, dotted, holds, leaves, members_if, value_at, walk


def statefuls(state: Mapping[Any, Any]) -> Iterator[tuple[KeyPath, Any]]:
    for path, value in leaves(state, _in_common_order(lambda value: isinstance(value, Mapping))):
        if _is_stateful(value):
            yield path, value
        elif holds(value, _is_stateful):
            raise TypeError(
                f"{dotted(path)!r} has a Stateful in a list or tuple, where it would be pickled "
                "and never restored in place. Put it in a dict."
            )


def _in_common_order(is_container: Callable[[Any], bool]) -> Members:
    """One that all ranks share, since the methods of Statefuls may communicate."""

    def members(path: KeyPath, value: Any) -> list[tuple[Any, Any]] | None:
        if path and (_is_stateful(value) or not is_container(value)):
            return None
        return [(key, value[key]) for key in sorted(value, key=str)]

    return members


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "load_state_dict") and isinstance(value, Stateful)  # the first is quick


def expanded(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """With each Stateful's state dict in its place. Only the dicts that lead to one are copies."""
    plain = dict(state)
    for path, each in statefuls(state):
        holder = plain
        for key in path[:-1]:
            holder[key] = dict(holder[key])
            holder = holder[key]
        holder[path[-1]] = state_dict_of(each) if isinstance(each, nn.Module) else each.state_dict()
    return plain


def put_back(state: MutableMapping[Any, Any], loaded: Mapping[Any, Any]) -> None:
    members = _in_common_order(
        lambda each: isinstance(each, MutableMapping) and any(statefuls(each))
    )
    for path, value in leaves(state, members):
        if _is_stateful(value):
            value.load_state_dict(value_at(loaded, path))
            if isinstance(value, nn.Module):
                warn_of_unset_buffers([value], {})
        else:
            value_at(state, path[:-1])[path[-1]] = value_at(loaded, path)


@contextmanager
def containers_kept_on_failure(state: Any) -> Iterator[None]:
    """A load that fails may have filled lists and dicts that are shorter in an earlier step."""
    nodes = walk(state, members_if(lambda value: isinstance(value, (dict, list))))
    before = [(container, container.copy()) for _, container, is_leaf in nodes if not is_leaf]
    try:
        yield
    except BaseException:
        for container, content in before:
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                for key, value in content.items():
                    container[key] = value
        raise
