"""A model's parameters under their plain names, whatever wraps or shards them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from dcp_ext.errors import StateMismatchError
from dcp_ext.format.boxes import Box, boxes_of_range
from dcp_ext.torch_compat import FlatUnit, ShardedTensor, flat_units, sharded_tensor

_WRAPPER_PARTS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def plain_names(model: nn.Module) -> Callable[[str], str]:
    """A function that removes what DDP, FSDP1, compile and activation checkpointing add to keys."""
    replicated = {
        _unwrapped(f"{path}.module".removeprefix("."))
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    }

    def plain(key: str) -> str:
        parts = _unwrapped(key)
        return ".".join(part for end, part in enumerate(parts, 1) if parts[:end] not in replicated)

    return plain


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

    def cut_from(self, flat: torch.Tensor) -> torch.Tensor:
        """This parameter's run within a tensor that is laid out as the rank's flat one."""
        own = self.own
        first = self.start + own.start - self._position * self.unit.local.numel()
        return flat[first : first + len(own)] if own else flat[:0]

    def boxes(self, run: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        boxes = list(boxes_of_range(self.shape, self.own.start, self.own.stop))
        parts = run.detach().view(-1).split([box.volume for box in boxes]) if boxes else ()
        return [(box, part.view(box.sizes)) for box, part in zip(boxes, parts, strict=True)]

    def whole(self, run: torch.Tensor) -> torch.Tensor:
        """The tensor of the parameter's shape that the ranks' runs make up. It shares memory."""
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
            boxes.append((dist.get_rank(), end, tuple(own[0].shape)))
        return sharded_tensor(self.shape, boxes, own, own[0], group)

    def copy_into(self, run: torch.Tensor, whole: torch.Tensor) -> None:
        """`whole` is an ordinary tensor, or sharded as the method of that name shards it."""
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
    plain = plain_names(model)
    slices: list[FlatSlice] = []
    for unit in flat_units(model):
        if unit.is_tensor_parallel:
            raise ValueError(
                "TrainState cannot take FSDP1 on top of tensor parallelism. Shard the model with "
                "fully_shard, or use torch's get_state_dict and set_state_dict."
            )
        slices += (
            FlatSlice(list(map(plain, names)), shape, start, handle, unit)
            for names, shape, start, handle in unit.members
        )
    return slices
