"""The parts of a tensor that this rank holds, and copies between them and a message."""

from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor

from dcp_ext.format.boxes import Box
from dcp_ext.format.buffers import Bytes
from dcp_ext.format.tensors import copy_range, is_dense
from dcp_ext.planning.reads import LocalChunks, box_of
from dcp_ext.single_file.tree import bytes_of
from dcp_ext.torch_compat import is_whole_tensor


class Shard(NamedTuple):
    box: Box
    tensor: torch.Tensor


def is_shardable(value: object) -> bool:
    """Other tensors, such as sparse and quantized ones, travel whole like any other value."""
    return isinstance(value, torch.Tensor) and (not is_whole_tensor(value) or is_dense(value))


def local_shards(key: str, tensor: torch.Tensor) -> list[Shard]:
    """Those that are not empty."""
    if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
        raise ValueError(f"{key!r} has a Partial placement. Redistribute it first.")
    shards = []
    for number, chunk in enumerate(LocalChunks().of(tensor)):
        if not chunk.sizes.numel():
            continue
        local = find_tensor_shard(tensor, MetadataIndex(key, chunk.offsets, number))
        if local.is_meta:
            raise ValueError(f"{key!r} is on the meta device, where a tensor has no values.")
        if not is_dense(local) or local.shape != chunk.sizes:
            raise ValueError(f"The shards of {key!r} are not plain dense tensors.")
        shards.append(Shard(box_of(chunk), local.detach()))
    return shards


def pack(tensor: torch.Tensor, start: int, message: torch.Tensor) -> None:
    copy_range(tensor, start, message)
    _await_copies(message if tensor.is_cpu else tensor)


def unpack(message: torch.Tensor) -> Bytes:
    return bytes_of(message.cpu())


def _await_copies(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        torch.accelerator.current_stream(tensor.device).synchronize()
