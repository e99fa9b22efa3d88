"""Finds the weights that hold NaN or infinity, on the device where they lie."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dcp_ext.compat.internals import norms_of
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.containers import is_state_of_optimizer
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.state.state_tree import held_by, statefuls
from dcp_ext.tensors.shards import allocated_parts, is_parameter, is_trained_parameter
from dcp_ext.tensors.tree import KeyPath, all_members, dotted, holds, leaves, versions_of

_CHECKED_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class _Weight(NamedTuple):
    """This rank's part of one weight."""

    path: KeyPath
    part: torch.Tensor  # this rank's
    may_be_infinite: bool  # It is not known to be trained, so it may be a mask.

    def rules_out(self, value: float) -> bool:
        return math.isnan(value) if self.may_be_infinite else not math.isfinite(value)

    def has_bad_extreme(self) -> bool:
        return self.rules_out(self.part.min().item()) or self.rules_out(self.part.max().item())


@autograd_paused
def non_finite_weights(state: Mapping[Any, Any], plain: Mapping[Any, Any]) -> list[str]:
    """Returns the keys of this rank's weights that are not finite. `plain` is `state`, expanded.

    Each weight is reduced to one number, and all numbers come back in one wait for the device.
    Finite values can overflow that number, so a weight that fails is then judged by its extremes.
    """
    suspects = _suspects(_weights(state, plain))
    return sorted({dotted(weight.path) for weight in suspects if weight.has_bad_extreme()})


def _weights(state: Mapping[Any, Any], plain: Mapping[Any, Any]) -> Iterator[_Weight]:
    """Yields models' parameters, and the tensors of their plain state dicts.

    In a state without any model, the weights may be anywhere, so every tensor but a scalar counts.
    """
    owners, marked, unmarked = dict(statefuls(state)), list[KeyPath](), list[KeyPath]()

    def members(path: KeyPath, value: Any) -> Any:
        if isinstance(owners.get(path), nn.Module) or Adapter.of(value) is not None:
            marked.append(path)
        elif _is_of_model(value) or _holds_module(owners.get(path)):
            unmarked.append(path)
        elif path in owners and not holds(value, _is_of_model):
            return ()  # such as a data loader, whose samples may well hold NaN
        if isinstance(value, Mapping):
            return [(k, each) for k, each in value.items() if not is_state_of_optimizer(value, k)]
        return all_members(path, value)

    def lies_in(path: KeyPath, containers: list[KeyPath]) -> bool:
        return any(path[: len(at)] == at for at in containers)

    tensors = [(path, value) for path, value in leaves(plain, members) if torch.is_tensor(value)]
    anywhere = not (marked or unmarked)
    for path, value in tensors:
        if is_parameter(value) or (
            value.dim() and not lies_in(path, marked) and (anywhere or lies_in(path, unmarked))
        ):
            parts = (p for p in allocated_parts(path, value) if p.dtype in _CHECKED_DTYPES)
            may_be_infinite = not is_trained_parameter(value)
            yield from (_Weight(path, part, may_be_infinite) for part in parts if part.numel())


def _holds_module(stateful: object) -> bool:
    return any(isinstance(each, nn.Module) for each in held_by(stateful))


def _is_of_model(value: object) -> bool:
    """Whether it is the state dict of a module or of a `TrainState`."""
    if not isinstance(value, dict):
        return False
    return versions_of(value) is not None or Adapter.of(value) is not None


def _suspects(weights: Iterable[_Weight]) -> list[_Weight]:
    """Returns the weights whose total is ruled out."""
    groups: dict[torch.device, dict[torch.dtype, list[_Weight]]] = defaultdict(dict)
    for weight in weights:
        groups[weight.part.device].setdefault(weight.part.dtype, []).append(weight)
    failing = []
    for by_dtype in groups.values():
        numbers = [torch.stack(tuple(_totals([w.part for w in of]))) for of in by_dtype.values()]
        in_order = (weight for group in by_dtype.values() for weight in group)
        values = torch.cat(numbers).tolist()  # It promotes them to the widest dtype.
        failing += [w for w, value in zip(in_order, values, strict=True) if w.rules_out(value)]
    return failing


def _totals(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Reduces each tensor to a norm, which devices do in a few kernels, or on the CPU to a sum."""
    return [each.sum() for each in tensors] if tensors[0].is_cpu else norms_of(tensors)
