"""A model's parameters under their plain names, and FSDP1's flat runs of them and their state."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from dcp_ext.compat.fsdp1 import FlatUnit, flat_units, sharded_tensor
from dcp_ext.compat.internals import ShardedTensor
from dcp_ext.errors import StateMismatchError
from dcp_ext.tensors.boxes import Box, boxes_of_range

_WRAPPER_PARTS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def plain_names(model: nn.Module) -> Callable[[str], str]:
    """Returns a function that removes what DDP, FSDP1, compile and checkpointing add to keys."""
    replicated = {
        _unwrapped(f"{path}.module".removeprefix("."))
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    }

    def plain(key: str) -> str:
        parts = _unwrapped(key)
        return ".".join(part for end, part in enumerate(parts, 1) if parts[:end] not in replicated)

    return plain


def modules_by_prefix(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module of `model`, with what the plain names of its tensors start with."""
    plain = plain_names(model)
    for path, module in model.named_modules(remove_duplicate=False):
        yield plain(f"{path}.key".lstrip(".")).removesuffix("key"), module


def _unwrapped(key: str) -> tuple[str, ...]:
    return tuple(part for part in key.split(".") if part not in _WRAPPER_PARTS)


@dataclass(frozen=True)
class FlatSlice:
    """One of FSDP1's parameters, of which this rank has a run of elements, or none.

    A run is a few boxes of the parameter, so it is saved and loaded in place, with no gather.
    """

    names: list[str]  # several, if it is tied
    shape: torch.Size
    start: int
    handle: nn.Parameter  # what an optimizer is given
    unit: FlatUnit

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def own(self) -> range:
        """Which of the parameter's elements this rank has."""
        return self._run_of(self._position)

    @property
    def local(self) -> torch.Tensor:
        return self.cut_from(self.unit.local)

    @property
    def seen(self) -> torch.Tensor:
        """A tensor of the form in which the optimizer sees the handle."""
        if self.handle is self.unit.flat:
            return self.unit.local
        return self.local if self.unit.group else self.local.view(self.shape)

    def cut_from(self, flat: torch.Tensor) -> torch.Tensor:
        """Returns this parameter's run in a tensor that is laid out as the rank's flat one."""
        own = self.own
        first = self.start + own.start - self._position * self.unit.local.numel()
        return flat[first : first + len(own)] if own else flat[:0]

    def boxes(self, run: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        """Cuts this rank's run into boxes of the parameter, each with its view of `run`."""
        boxes = list(boxes_of_range(self.shape, self.own.start, self.own.stop))
        parts = run.detach().view(-1).split([box.volume for box in boxes]) if boxes else ()
        return [(box, part.view(box.sizes)) for box, part in zip(boxes, parts, strict=True)]

    def whole(self, run: torch.Tensor) -> torch.Tensor:
        """Returns the sharded tensor that the ranks' runs make up. It shares memory with `run`."""
        group, count = self.unit.group, math.prod(self.shape)
        if group is None or not count:
            return run.detach().view(self.shape)
        size = self.unit.local.numel()
        boxes = [
            (dist.get_global_rank(group, holder), *box)
            for holder in range(self.start // size, (self.start + count - 1) // size + 1)
            for elements in [self._run_of(holder)]
            for box in boxes_of_range(self.shape, elements.start, elements.stop)
        ]
        own = [part for _, part in self.boxes(run)]
        if not own:
            # Stock's load planner mistakes a tensor with no local shard for one of torch 2.3.
            own = [run.new_empty((0, *self.shape[1:]))]
            end = (self.shape[0], *[0] * len(self.shape[1:]))
            boxes.append((dist.get_global_rank(group, group.rank()), end, tuple(own[0].shape)))
        return sharded_tensor(self.shape, boxes, own, group)

    def copy_into(self, run: torch.Tensor, whole: torch.Tensor) -> None:
        """Fills `run` from `whole`, which is a plain tensor or sharded as `self.whole` gives it."""
        boxes = self.boxes(run)
        if whole.size() != self.shape:
            raise StateMismatchError(
                f"{self.name!r} has the shape {list(self.shape)}, not {list(whole.size())}."
            )
        if isinstance(whole, ShardedTensor):
            held = {
                Box(tuple(shard.metadata.shard_offsets), tuple(shard.tensor.shape)): shard.tensor
                for shard in whole.local_shards()
            }
        else:
            held = {box: box.of(whole) for box, _ in boxes}
        for box, part in boxes:
            if box not in held:
                raise StateMismatchError(
                    f"{self.name!r} is sharded in another way than TrainState.state_dict() has it."
                )
            part.copy_(held[box])

    @property
    def _position(self) -> int:
        return self.unit.group.rank() if self.unit.group else 0

    def _run_of(self, holder: int) -> range:
        size = self.unit.local.numel()
        first = holder * size - self.start
        return range(max(first, 0), min(first + size, math.prod(self.shape)))


def flat_slices(model: nn.Module) -> list[FlatSlice]:
    """Returns the parameters that FSDP1 has flattened in `model`."""
    plain = plain_names(model)
    return [
        FlatSlice(list(map(plain, names)), shape, start, handle, unit)
        for unit in flat_units(model)
        for names, shape, start, handle in unit.members
    ]


class _Array(NamedTuple):
    """Stands for optimizer state that is no scalar, among the ranks."""

    dtype: torch.dtype
    odd_shape: list[int] | None  # None if it has a value for each element of its parameter


def unflatten(
    held: Sequence[tuple[FlatSlice, dict[str, Any], bool]],
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Turns this rank's flat optimizer state into state by name. All ranks call it together.

    `held` has each parameter, its state, and whether that is a placeholder. A rank with no part of
    a parameter has no state for it, not even a step count, so the ranks tell each other what there
    is. It also returns the names whose state is a placeholder.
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
    """Returns this rank's state for the handle that `slices` share, from the states by name."""
    like, flat = slices[0].seen, {}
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
    """Returns what other ranks must know of one value of optimizer state."""
    if not isinstance(value, torch.Tensor):
        return value
    if not value.dim():
        return value.cpu()
    return _Array(value.dtype, None if value.shape == each.seen.shape else list(value.shape))


def _whole(each: FlatSlice, key: str, described: Any, own: Any) -> Any:
    """Builds one value of a parameter's state from its agreed form and this rank's `own` part."""
    if not isinstance(described, _Array):
        # A copy, because parameters of one flat tensor share its step count.
        return described.clone() if isinstance(described, torch.Tensor) else described
    if described.odd_shape:
        raise ValueError(
            f"The optimizer's {key!r} for {each.name!r} has the shape {described.odd_shape}. Under "
            "FSDP1, TrainState takes only scalars and state with a value for each element."
        )
    if own is None:
        return each.whole(torch.zeros_like(each.local, dtype=described.dtype))
    return each.whole(_run(each, own))


def _run(each: FlatSlice, state: torch.Tensor) -> torch.Tensor:
    return each.cut_from(state) if each.handle is each.unit.flat else state
