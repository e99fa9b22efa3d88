"""Quantized files: which of their tensors are codes, and how block-scaled FP8 becomes floats.

Every FP8 code is exact in a wider float. So the codes are loaded into the target like any other
tensor, and each rank then multiplies its own shard by the scales.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dcp_ext.errors import StateMismatchError
from dcp_ext.full_state.saved_tensors import SavedTensor
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import MiB
from dcp_ext.tensors.casts import check_cast
from dcp_ext.tensors.shards import Shard

FP8 = "fp8"

_AT_ONCE = MiB  # elements that are widened at a time
_EXPONENT_BIAS = 127  # of scales that are stored as bare exponents


class Codes(NamedTuple):
    """What is known of a saved tensor that holds codes, not values."""

    method: str
    scales: SavedTensor | None = None  # None unless it is block-scaled FP8
    stated_block: Sequence[int] = ()  # the config's, for the last dimensions

    def block_of(self, codes: SavedTensor) -> tuple[int, ...]:
        """Returns the shape of the part of `codes` that one scale is for."""
        assert self.scales
        shape, grid = codes.shape, self.scales.shape
        if math.prod(grid) == 1:
            return shape
        candidates = set()
        if len(grid) == len(shape) and all(grid):
            even = tuple(size // count for size, count in zip(shape, grid, strict=True))
            stated = (*even[: len(shape) - len(self.stated_block)], *self.stated_block)
            for block in (even, stated):
                if len(block) == len(shape) and all(block) and _grid(shape, block) == grid:
                    is_stated = bool(self.stated_block) and block == stated
                    if is_stated or not any(map(int.__mod__, shape, grid)):
                        candidates.add(tuple(map(min, block, shape)))
        if len(candidates) != 1:
            raise StateMismatchError(
                f"{codes.key!r} has the shape {list(shape)} and {list(grid)} FP8 scales, and the "
                f"config's blocks are {list(self.stated_block) or 'not given'}. That does not "
                "settle which elements each scale is for. Dequantize the files first."
            )
        return candidates.pop()


def settings_in(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a `config.json`'s quantization settings, which may be those of its text model."""
    parts = (each for each in (config, *config.values()) if isinstance(each, Mapping))
    found = (part.get("quantization_config") for part in parts)
    return next((each for each in found if each and isinstance(each, Mapping)), {})


def method_of(settings: Mapping[str, Any]) -> str | None:
    method = settings.get("quant_method", "an unnamed method") if settings else None
    return getattr(method, "value", method)


def find_codes(tensors: Mapping[str, SavedTensor], settings: Mapping[str, Any]) -> dict[int, Codes]:
    """Returns the tensors that a plain cast to floats would make nonsense of, by their numbers."""
    method, found = method_of(settings), {}
    for key, each in tensors.items():
        is_float = each.dtype.is_floating_point
        if is_float and each.dtype.itemsize > 1:
            continue
        scales = tensors.get(f"{key}_scale_inv")
        if scales and is_float and method in (None, FP8):
            found[each.number] = Codes(FP8, scales, settings.get("weight_block_size") or ())
        elif method or scales or f"{key}_scale" in tensors:
            found[each.number] = Codes(method or "an unnamed method")
    return found


def refusal(subject: str, method: str) -> StateMismatchError:
    return StateMismatchError(
        f"{subject} is quantized with {method}, and the target is not. Only FP8 with a "
        "'weight_scale_inv' for each weight is dequantized as it loads. Quantize the target in the "
        "same way, or dequantize the model with from_pretrained and save that."
    )


def scales_for(box: Box, block: Sequence[int]) -> Box:
    """Returns the box of the scales that this box of the codes needs."""
    firsts = tuple(map(int.__floordiv__, box.offsets, block))
    ends = _grid(tuple(map(int.__add__, box.offsets, box.sizes)), block)
    return Box(firsts, tuple(map(int.__sub__, ends, firsts)))


@torch.inference_mode()
def dequantize(
    key: str, shard: Shard, scales: torch.Tensor, block: Sequence[int], *, checks_casts: bool
) -> None:
    """Turns the codes in `shard` into values, in place. `scales` are those that it needs."""
    box, tensor = shard
    scales = scales.to(tensor.device).reshape(scales_for(box, block).sizes)
    scales = (scales - float(_EXPONENT_BIAS)).exp2() if scales.dtype == torch.uint8 else scales
    rows, *others = (
        torch.arange(start, start + size, device=tensor.device) // step - start // step
        for start, size, step in zip(box.offsets, box.sizes, block, strict=True)
    )
    count = max(1, _AT_ONCE // tensor[0].numel())
    for part, own_rows in zip(tensor.split(count), rows.split(count), strict=True):
        factors = scales.float()
        for dim, positions in enumerate((own_rows, *others)):
            factors = factors.index_select(dim, positions)
        values = part.float() * factors
        if checks_casts:
            check_cast(key, values, part.dtype)
        part.copy_(values)


def _grid(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
