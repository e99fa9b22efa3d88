"""Keys whose values are one tensor, such as an embedding that is also the output layer."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import is_whole_tensor, layout_key
from dcp_ext.pauses import autograd_paused
from dcp_ext.tensors.views import address_range, identity, is_dense

Key = TypeVar("Key")


@autograd_paused
def find_ties(state_dict: Mapping[Key, Any]) -> dict[Key, Key]:
    """For each key that repeats an earlier one's tensor on this rank, the first such key."""
    first: dict[Hashable, Key] = {}
    ties = {}
    for key, value in state_dict.items():
        if layout := layout_key(value):
            memory = identity(value.to_local())
        elif isinstance(value, torch.Tensor) and is_whole_tensor(value):
            memory = identity(value)
        else:
            continue
        if memory and (original := first.setdefault((memory, layout), key)) != key:
            ties[key] = original
    return ties


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal only for tied tensors, as long as they are alive."""
    return identity(tensor) or id(tensor)


def lies_in(part: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether `part` is in the memory of `value`, a tensor that `find_ties` has named."""
    local = value.to_local() if isinstance(value, DTensor) else value
    start, stop = address_range(local)
    return is_dense(part) and part.device == local.device and start <= part.data_ptr() < stop
