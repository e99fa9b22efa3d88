"""Keeps the strides of optimizer state, which a checkpoint drops but rounding may depend on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dcp_ext.compat.internals import is_whole_tensor
from dcp_ext.state.restorable import is_extra_state
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, value_at
from dcp_ext.tensors.views import is_dense

_MEMBERS = members_if(lambda value: isinstance(value, dict | list))  # DCP keeps a tuple whole.


def unusual_strides(
    state_dict: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> dict[str, list[int]]:
    """Returns the strides of the tensors that a load would create with other ones."""
    tensors = _tensors(state_dict, parameters)
    return {dotted(path): list(tensor.stride()) for path, tensor, usual in tensors if usual}


def restore_strides(
    state_dict: Mapping[str, Any],
    parameters: Mapping[str, torch.Tensor],
    unusual: Mapping[str, list[int]],
) -> None:
    """Gives loaded tensors the `unusual` strides that were saved, or else their usual ones."""
    for path, tensor, usual in list(_tensors(state_dict, parameters)):
        strides = unusual.get(dotted(path), usual) if unusual else usual
        if strides and len(strides) == tensor.dim() and tuple(strides) != tensor.stride():
            value_at(state_dict, path[:-1])[path[-1]] = _with_strides(tensor, strides)


def _tensors(
    state_dict: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> Iterator[tuple[KeyPath, torch.Tensor, Sequence[int] | None]]:
    """Yields the tensors that a load creates, each with the usual strides if it has others."""
    extra = {name: each for name, each in state_dict["model"].items() if is_extra_state(name)}
    tree = {"model": extra, "optimizer": state_dict.get("optimizer")}
    for path, tensor in leaves(tree, _MEMBERS):
        is_plain = torch.is_tensor(tensor) and is_dense(tensor) and is_whole_tensor(tensor)
        if is_plain and tensor.numel() > 1:
            like = parameters.get(path[2]) if len(path) > 3 and path[1] == "state" else None
            if like is None or like.size() != tensor.shape or not is_dense(like):
                like = torch.empty(tensor.shape, device="meta")
            yield path, tensor, None if like.stride() == tensor.stride() else like.stride()


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    new = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    new[distinct].copy_(tensor[distinct])
    return new
