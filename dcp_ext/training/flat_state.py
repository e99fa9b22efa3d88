"""FSDP1's optimizer state, between each rank's flat runs and tensors of the parameters' shapes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dcp_ext.training.parameters import FlatSlice

States = dict[str, dict[str, Any]]


class _PerElement(NamedTuple):
    dtype: torch.dtype


class _Unshardable(NamedTuple):
    shape: list[int]


def local_like(slices: Sequence[FlatSlice]) -> torch.Tensor:
    """A tensor of the form in which the optimizer sees the handle that `slices` share."""
    first = slices[0]
    if first.handle is first.unit.flat:
        return first.unit.local
    return first.local if first.unit.group else first.local.view(first.shape)


def unflatten(
    held: Sequence[tuple[FlatSlice, dict[str, Any], bool]],
) -> tuple[States, list[str]]:
    """Takes this rank's state of each parameter, and whether that is a placeholder. Collective.

    A rank with no part of a parameter has no state for it, not even a step count, so the ranks
    tell each other what there is. Returns all states, and the names of those that are placeholders.
    """
    saved_forms: dict[Any, dict[str, tuple[bool, dict[str, Any]]]] = defaultdict(dict)
    for each, state, is_placeholder in held:
        of_group = saved_forms[each.unit.group]
        if each.own and state:
            of_group[each.name] = is_placeholder, {k: _forms_of(v, each) for k, v in state.items()}
    agreed: dict[str, tuple[bool, dict[str, Any]]] = {}
    for group, own in saved_forms.items():
        everyone = [own] * (group.size() if group else 1)
        if group:
            dist.all_gather_object(everyone, own, group)
        for name, forms in (pair for of_rank in everyone for pair in of_rank.items()):
            if name not in agreed or forms[0] < agreed[name][0]:
                agreed[name] = forms
    states = {
        each.name: {
            key: _whole(each, key, described, state.get(key))
            for key, described in agreed[each.name][1].items()
        }
        for each, state, _ in held
        if each.name in agreed
    }
    return states, [name for name in states if agreed[name][0]]


def flatten(slices: Sequence[FlatSlice], states: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """This rank's state for the handle that `slices` share."""
    like, flat = local_like(slices), {}
    for each in slices:
        if not each.own and each.handle is not each.unit.flat:
            continue
        for key, value in states.get(each.name, {}).items():
            if not isinstance(value, torch.Tensor) or not value.size():
                flat[key] = value
                continue
            if key not in flat:
                flat[key] = torch.zeros_like(like, dtype=value.dtype)
            each.copy_into(_run(each, flat[key]), value)
    return flat


def _forms_of(value: Any, each: FlatSlice) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not value.dim():
        return value.cpu()
    if value.shape == local_like([each]).shape:
        return _PerElement(value.dtype)
    return _Unshardable(list(value.shape))


def _whole(each: FlatSlice, key: str, described: Any, own: Any) -> Any:
    if isinstance(described, _Unshardable):
        raise ValueError(
            f"The optimizer's {key!r} for {each.name!r} has the shape {described.shape}. Under "
            "FSDP1, TrainState takes only scalars and state with a value for each element."
        )
    if not isinstance(described, _PerElement):
        # A copy, because parameters of one flat tensor share its step count.
        return described.clone() if isinstance(described, torch.Tensor) else described
    if own is None:
        return each.whole(torch.zeros_like(each.local, dtype=described.dtype))
    return each.whole(_run(each, own))


def _run(each: FlatSlice, state: torch.Tensor) -> torch.Tensor:
    return each.cut_from(state) if each.handle is each.unit.flat else state
