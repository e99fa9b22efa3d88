"""Which tensors an export's `dtype` applies to."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from dcp_ext.tensors.casts import describe_cast, loss_of
from dcp_ext.tensors.tree import TensorStub

_T = TypeVar("_T", bound=TensorStub)

_SCALE = re.compile(r"scale|absmax|amax|quant_map|zero_point|^SCB$")


def check_export_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and _is_wide_float(dtype)):
        raise ValueError(f"dtype must be a torch float of 16 bits or more, not {dtype!r}")


def check_export_cast(key: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    if loss := loss_of(values, dtype):
        cast = describe_cast(values.dtype, dtype)
        raise ValueError(f"{key!r} does not survive the cast from {cast}: {loss}.")


def cast_dtypes(
    values: Mapping[str, Any], dtype: torch.dtype | None, of_models: Mapping[str, torch.dtype]
) -> dict[str, torch.dtype]:
    """Returns the dtype in which each tensor among `values` is exported.

    `of_models` has what `from_pretrained` would give the keys that it knows. Of the other floats,
    counters and the scales of quantized weights keep their precision.
    """
    tensors = {key: each for key, each in values.items() if isinstance(each, TensorStub)}
    quantized = {
        owner
        for key, each in tensors.items()
        if len(each.shape) > 1 and not _is_wide_float(each.dtype) and each.dtype != torch.bool
        for owner in (key, key.rpartition(".")[0])
    }

    def dtype_of(key: str, tensor: TensorStub) -> torch.dtype:
        if dtype is None or not _is_wide_float(tensor.dtype):
            return tensor.dtype
        if (known := of_models.get(key.replace(".base_layer.", "."))) and _is_wide_float(known):
            return known
        owner, _, name = key.rpartition(".")
        is_scale = owner in quantized and _SCALE.search(name)
        return tensor.dtype if is_scale or not tensor.shape else dtype

    return {key: dtype_of(key, each) for key, each in tensors.items()}


def cast_tensors(
    tensors: Mapping[str, _T], dtype: torch.dtype | None, of_models: Mapping[str, torch.dtype]
) -> dict[str, _T]:
    """Returns the stubs with their exported dtypes. Tied ones stay one object."""
    pairs = {key: (tensors[key], to) for key, to in cast_dtypes(tensors, dtype, of_models).items()}
    cast = {pair: dataclasses.replace(pair[0], dtype=pair[1]) for pair in pairs.values()}
    return {key: cast[pair] for key, pair in pairs.items()}


def first_float_dtype(tensors: Mapping[str, TensorStub]) -> torch.dtype | None:
    """Returns the dtype that transformers notes in a model's config."""
    return next((each.dtype for each in tensors.values() if each.dtype.is_floating_point), None)


def _is_wide_float(dtype: torch.dtype) -> bool:
    """Whether it may be cast. Floats of one byte are quantized, and need their scales."""
    return dtype.is_floating_point and dtype.itemsize > 1
