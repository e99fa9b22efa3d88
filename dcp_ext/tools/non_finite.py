"""`verify --finite`: which stored tensors hold NaN or infinity."""

import msgspec
import torch

from dcp_ext.tensors.buffers import MiB
from dcp_ext.tensors.tree import LazyTensor
from dcp_ext.tensors.views import DTYPE_NAMES, is_dense
from dcp_ext.tools.contents import ChunkedTensor, Openable, Value, contents_of

_AT_ONCE = 4 * MiB  # elements


class NonFinite(msgspec.Struct):
    """How many elements of a tensor are NaN, and how many are infinite."""

    key: str
    nan: int
    infinite: int
    step: int | None = None


def non_finite_in(
    source: Openable, *, trust_pickle: bool = False, step: int | None = None
) -> list[NonFinite]:
    """Returns the tensors that hold NaN or infinity. `step` only labels them."""
    contents, found = contents_of(source, trust_pickle=trust_pickle), []
    for key, first in contents.values.items():
        entry = NonFinite(key, 0, 0, step)
        for value in contents.per_rank.get(key, {0: first}).values():
            for tensor in _float_tensors(value):
                _count(tensor, entry)
        if entry.nan or entry.infinite:
            found.append(entry)
    return found


def _float_tensors(value: Value) -> list[torch.Tensor]:
    """Reads a value's float tensors. It unpickles nothing, so it misses those in a pickle."""
    if isinstance(value, LazyTensor):
        if not _is_float(value.dtype):
            return []
        parts = value.stored() if isinstance(value, ChunkedTensor) else [value.read()]
    else:
        parts = [value.stored()]
    return [p for p in parts if isinstance(p, torch.Tensor) and is_dense(p) and _is_float(p.dtype)]


def _is_float(dtype: torch.dtype) -> bool:
    """Whether the dtype can hold NaN or infinity, which four-bit floats cannot."""
    return (dtype.is_floating_point or dtype.is_complex) and "float4" not in DTYPE_NAMES[dtype]


def _count(tensor: torch.Tensor, entry: NonFinite) -> None:
    for part in tensor.reshape(-1).split(_AT_ONCE):
        values = part.float() if part.itemsize == 1 else part  # torch cannot test all 8-bit floats.
        entry.nan += int(values.isnan().sum())
        entry.infinite += int(values.isinf().sum())
