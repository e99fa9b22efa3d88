"""Finds the tensors that, as a rule, nothing but an optimizer's step changes."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from dcp_ext.compat.internals import runs_step_hooks
from dcp_ext.state.state_tree import statefuls
from dcp_ext.state.train_state import TrainState, listed
from dcp_ext.tensors.shards import dense_parts
from dcp_ext.tensors.tree import leaves


def storage_id(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


def stepped_storages(state: Mapping[str, Any]) -> set[Hashable]:
    """Those of the trainable parameters in the optimizers of each `TrainState`, and of their state.

    A schedule-free optimizer is left out, because its `train` and `eval` change the weights too.
    """
    train_states = (each for _, each in statefuls(state) if isinstance(each, TrainState))
    stepped = []
    for optimizer in (each for owner in train_states for each in listed(owner.optimizer)):
        if runs_step_hooks(optimizer) and not hasattr(optimizer, "train"):
            trained = (p for g in optimizer.param_groups for p in g["params"] if p.requires_grad)
            stepped += [[each, optimizer.state.get(each)] for each in trained]
    return {storage_id(part) for _, value in leaves(stepped) for part in dense_parts(value)}
