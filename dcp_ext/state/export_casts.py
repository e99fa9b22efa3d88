"""Which tensors an export's `dtype` applies to, and the cast of a `TrainState` that has one."""

import dataclasses
import functools
import re
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import ShardedTensor, global_shape, local_tensor, with_local_tensors
from dcp_ext.tensors.casts import describe_cast, loss_of
from dcp_ext.tensors.devices import await_copies
from dcp_ext.tensors.shards import (
    identity_of,
    is_parameter,
    is_trained_parameter,
    mark_parameter,
    tags_of,
)
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import is_dense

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


def cast_to_host(
    values: Mapping[str, Any], dtype: torch.dtype, of_models: Mapping[str, torch.dtype]
) -> dict[str, Any]:
    """Returns a model's values in their exported dtypes, with their sharding and their ties.

    The casts go to the host one by one, so a device never holds more than one of them.
    """
    stubs = {
        key: TensorStub(each.dtype, tuple(global_shape(each)))
        for key, each in values.items()
        if isinstance(each, torch.Tensor)
    }
    copies: dict[Hashable, torch.Tensor] = {}
    sources: list[torch.Tensor] = []

    def cast_local(key: str, to: torch.dtype, local: torch.Tensor) -> torch.Tensor:
        if (same := (identity_of(local), to)) not in copies:
            check_export_cast(key, local, to)
            # From a device, this casts there and copies into pinned memory.
            copies[same] = local.detach().to("cpu", to, non_blocking=True)
            sources.append(local)
        return copies[same].detach()

    cast = dict(values)
    for key, to in cast_dtypes(stubs, dtype, of_models).items():
        tensor, of_local = values[key], functools.partial(cast_local, key, to)
        if tensor.dtype == to or not _has_plain_values(tensor):
            continue
        is_sharded = isinstance(tensor, DTensor | ShardedTensor)
        cast[key] = with_local_tensors(tensor, of_local, to) if is_sharded else of_local(tensor)
        vars(cast[key]).update(tags_of(tensor))
        if is_parameter(tensor):
            mark_parameter(cast[key], is_trained=is_trained_parameter(tensor))
    await_copies(sources)
    return cast


def _has_plain_values(tensor: torch.Tensor) -> bool:
    """False on the meta device, and for a subclass such as a quantized weight."""
    if isinstance(tensor, ShardedTensor):
        return all(_has_plain_values(shard.tensor) for shard in tensor.local_shards())
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    return is_dense(local) and not local.is_meta


def first_float_dtype(tensors: Mapping[str, TensorStub]) -> torch.dtype | None:
    """Returns the dtype that transformers notes in a model's config."""
    return next((each.dtype for each in tensors.values() if each.dtype.is_floating_point), None)


def _is_wide_float(dtype: torch.dtype) -> bool:
    """Whether it may be cast. Floats of one byte are quantized, and need their scales."""
    return dtype.is_floating_point and dtype.itemsize > 1
