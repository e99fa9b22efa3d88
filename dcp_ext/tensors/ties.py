"""Keys whose values are one tensor, such as an embedding that is also the output layer."""

from collections import Counter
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
    local_tensors = {}
    for key, value in state_dict.items():
        if layout_key(value):
            local_tensors[key] = value.to_local()
        elif isinstance(value, torch.Tensor) and is_whole_tensor(value):
            local_tensors[key] = value
    # Few tensors share an address, and only those are worth a closer look.
    addresses = {key: each.data_ptr() for key, each in local_tensors.items() if is_dense(each)}
    users = Counter(addresses.values())
    first: dict[Hashable, Key] = {}
    ties = {}
    for key in (key for key, address in addresses.items() if users[address] > 1):
        memory, layout = identity(local_tensors[key]), layout_key(state_dict[key])
        if memory and (original := first.setdefault((memory, layout), key)) != key:
            ties[key] = original
    return ties


def identity_of(tensor: torch.Tensor) -> Hashable:
    """A key that only tied tensors share, as long as they are alive."""
    return identity(tensor) or id(tensor)


def lies_in(part: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether `part` is in the memory of `value`, a tensor that `find_ties` has named."""
    local = value.to_local() if isinstance(value, DTensor) else value
    start, stop = address_range(local)
    return is_dense(part) and part.device == local.device and start <= part.data_ptr() < stop
