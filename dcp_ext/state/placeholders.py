"""Placeholders for optimizer state that does not exist yet, so that a load has somewhere to go.

Torch finds out what they look like by stepping the optimizer, which changes it. Here a second one
steps a dummy.
"""

import copy
import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from dcp_ext.compat.internals import (
    ShardedTensor,
    layout_key,
    local_tensor,
    with_inner_tensors,
    with_local_tensors,
)
from dcp_ext.errors import logger
from dcp_ext.state.stages import settings_of
from dcp_ext.tensors.tree import leaves, mapped
from dcp_ext.tensors.views import is_dense


class PlaceholderOptimizerState:
    """Makes placeholders for one optimizer. It steps a dummy once for each form of parameter."""

    def __init__(self, optimizer: Optimizer) -> None:
        # Accelerate's and Lightning's wrappers keep the real one in an attribute.
        while inner := [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]:
            optimizer = inner[0]
        self._optimizer = optimizer
        self._seen: dict[Hashable, dict[str, Any]] = {}

    def of(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Returns the state that a step would give `parameter`, as zeros. Empty if unknown."""
        form = parameter.shape, parameter.dtype, parameter.device, layout_key(parameter)
        kind = id(group), form
        if kind not in self._seen:
            self._seen[kind] = self._after_a_step(parameter, group)
            for tensor in _tensors_in(self._seen[kind]):
                tensor.detach().zero_()
            return self._seen[kind]
        clones: dict[str, Any] = mapped(self._seen[kind], lambda _, tensor: _cloned(tensor))
        return dict(clones)

    def _after_a_step(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        kind, device = type(self._optimizer), parameter.device
        dummy = torch.zeros_like(parameter).requires_grad_()
        dummy.grad = torch.zeros_like(parameter)
        accepted = inspect.signature(kind).parameters
        defaults = {k: v for k, v in self._optimizer.defaults.items() if k in accepted}
        devices = [] if device.type == "cpu" else [device]
        try:
            # Stochastic rounding draws random numbers.
            with torch.random.fork_rng(devices, device_type=device.type):
                groups = [{**copy.deepcopy(settings_of(group)), "params": [dummy]}]
                second = kind(groups, **copy.deepcopy(defaults))
                second.step()
                state = second.state[dummy]
        except Exception as error:
            logger.debug("Cannot tell what state %s would create: %r", kind.__name__, error)
            return {}
        return dict(state) if isinstance(state, Mapping) else {}


def _tensors_in(state: Any) -> list[torch.Tensor]:
    """Returns the state's tensors, but not subclasses such as low-bit ones, which can do little."""
    return [
        value
        for _, value in leaves(state)
        if isinstance(value, ShardedTensor)
        or (isinstance(value, DTensor) and is_dense(local_tensor(value)))
        or (isinstance(value, torch.Tensor) and is_dense(value))
    ]


def is_blank(state: Mapping[str, Any]) -> bool:
    """Whether nothing but zeros was loaded into a placeholder."""
    # Scalars first: a step count settles it with no need to look further.
    return not any(map(_has_values, sorted(_tensors_in(state), key=lambda each: len(each.size()))))


def _has_values(tensor: torch.Tensor) -> bool:
    """Whether any element is not zero. For a DTensor, all ranks of its mesh must ask."""
    if isinstance(tensor, ShardedTensor):
        return any(shard.tensor.any() for shard in tensor.local_shards())
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # With CPU offload the shard is on the host, for which the mesh may have no backend.
        found = local_tensor(tensor).any().to(mesh.device_type, torch.int32)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(found, group=group)
        return bool(found)
    return bool(tensor.any())


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return with_local_tensors(tensor, _cloned)
    like = with_inner_tensors(tensor, _cloned)
    return tensor.clone() if like is None else like
