"""Finds the weights that hold NaN or infinity, on the device where they lie."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from dcp_ext.compat.internals import norms_of
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.containers import is_state_of_optimizer
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.state.state_tree import held_by, statefuls
from dcp_ext.tensors.shards import allocated_parts, is_parameter
from dcp_ext.tensors.tree import KeyPath, all_members, dotted, leaves, value_at

_CHECKED_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class _Weight(NamedTuple):
    path: KeyPath
    part: torch.Tensor  # this rank's
    may_be_infinite: bool  # It is not known to be a parameter, so it may be a mask.

    def rules_out(self, value: float) -> bool:
        return math.isnan(value) if self.may_be_infinite else not math.isfinite(value)


@autograd_paused
def non_finite_weights(state: Mapping[Any, Any], plain: Mapping[Any, Any]) -> list[str]:
    """The keys of this rank's weights that are not finite. `plain` is `state`, expanded.

    Each weight is reduced to one number, and all numbers come back in one wait for the device.
    Finite values can overflow that number, so a weight that fails is then judged by its extremes.
    """
    suspects = _failing(list(_weights(state, plain)), _totals)
    found = [*_failing(suspects, _minima), *_failing(suspects, _maxima)]
    return sorted({dotted(weight.path) for weight in found})


def _weights(state: Mapping[Any, Any], plain: Mapping[Any, Any]) -> Iterator[_Weight]:
    """A model's parameters. Where no model tells which those are, every tensor but a scalar."""
    owners = dict(statefuls(state))

    def members(path: KeyPath, value: Any) -> Any:
        if path in owners and not _may_hold_weights(owners[path], value):
            return ()
        if isinstance(value, Mapping):
            return [(k, each) for k, each in value.items() if not is_state_of_optimizer(value, k)]
        return all_members(path, value)

    models = {at for at, each in owners.items() if _is_model(each, value_at(plain, at))}
    for path, value in leaves(plain, members):
        if not torch.is_tensor(value):
            continue
        is_known = is_parameter(value)
        if is_known or (value.dim() and not any(path[: len(at)] == at for at in models)):
            parts = (p for p in allocated_parts(path, value) if p.dtype in _CHECKED_DTYPES)
            yield from (_Weight(path, part, not is_known) for part in parts if part.numel())


def _is_model(stateful: object, state_dict: Any) -> bool:
    """Whether its parameters are marked, as those of a module and of a `TrainState` are."""
    return isinstance(stateful, nn.Module) or Adapter.of(state_dict) is not None


def _may_hold_weights(stateful: object, state_dict: Any) -> bool:
    """A data loader does not, and its samples may well hold NaN."""
    has_module = any(isinstance(each, nn.Module) for each in held_by(stateful))
    return has_module or _is_model(stateful, state_dict)


def _failing(
    weights: Sequence[_Weight], reduce: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
) -> list[_Weight]:
    """Those whose number from `reduce` is ruled out. It gets tensors of one device and dtype."""
    groups: dict[torch.device, dict[torch.dtype, list[_Weight]]] = defaultdict(dict)
    for weight in weights:
        groups[weight.part.device].setdefault(weight.part.dtype, []).append(weight)
    failing = []
    for by_dtype in groups.values():
        numbers = [torch.stack(tuple(reduce([w.part for w in of]))) for of in by_dtype.values()]
        in_order = (weight for group in by_dtype.values() for weight in group)
        values = torch.cat(numbers).tolist()  # It promotes them to the widest dtype.
        failing += [w for w, value in zip(in_order, values, strict=True) if w.rules_out(value)]
    return failing


def _totals(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """An accelerator takes a whole list's norms in a few kernels. A CPU is quickest at sums."""
    return [each.sum() for each in tensors] if tensors[0].is_cpu else norms_of(tensors)


def _minima(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [each.min() for each in tensors]


def _maxima(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [each.max() for each in tensors]
