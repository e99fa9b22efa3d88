"""Placeholders for optimizer state that does not exist yet, so that a load has somewhere to go.

Torch finds out what the state looks like by stepping the optimizer, which changes it. Here a
second optimizer of the same class steps a dummy parameter.
"""

import copy
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from dcp_ext.errors import logger
from dcp_ext.torch_compat import ShardedTensor, layout_key


class PlaceholderOptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        # Accelerate's and Lightning's wrappers keep the real one in an attribute.
        while inner := [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]:
            optimizer = inner[0]
        self._optimizer = optimizer
        self._seen: dict[Hashable, dict[str, Any]] = {}

    def of(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """What a step would give `parameter`, but all zeros. Empty if that is not known."""
        kind = (
            id(group),
            parameter.shape,
            parameter.dtype,
            parameter.device,
            layout_key(parameter),
        )
        if kind not in self._seen:
            self._seen[kind] = self._after_a_step(parameter, group)
            for tensor in tensors_in(self._seen[kind]):
                tensor.zero_()
            return self._seen[kind]
        return {key: _cloned(value) for key, value in self._seen[kind].items()}

    def _after_a_step(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        kind, device = type(self._optimizer), parameter.device
        dummy = torch.zeros_like(parameter).requires_grad_()
        dummy.grad = torch.zeros_like(parameter)
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        accepted = inspect.signature(kind).parameters
        defaults = {k: v for k, v in self._optimizer.defaults.items() if k in accepted}
        devices = [] if device.type == "cpu" else [device]
        try:
            # Stochastic rounding draws random numbers.
            with torch.random.fork_rng(devices, device_type=device.type):
                groups = [{**copy.deepcopy(settings), "params": [dummy]}]
                second = kind(groups, **copy.deepcopy(defaults))
                second.step()
        except Exception as error:
            logger.debug("Cannot tell what state %s would create: %r", kind.__name__, error)
            return {}
        return dict(second.state[dummy])


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def is_blank(state: Mapping[str, Any]) -> bool:
    """Whether nothing but zeros was loaded into a placeholder."""
    # Scalars first: a step count settles it with no need to look further.
    return not any(map(_has_values, sorted(tensors_in(state), key=lambda each: len(each.size()))))


def _has_values(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return any(shard.tensor.any() for shard in tensor.local_shards())
    if isinstance(tensor, DTensor):
        return bool(tensor.abs().sum().full_tensor())  # type: ignore[attr-defined]
    return bool(tensor.any())


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
