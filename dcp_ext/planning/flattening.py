"""Keeps stock's flattening of nested ShardedTensors away from state dicts that have none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

from dcp_ext.torch_compat import ShardedTensor


@contextmanager
def lean_flattening(
    planner: DefaultLoadPlanner | DefaultSavePlanner, state_dict: Mapping[str, Any]
) -> Iterator[None]:
    """That step rebuilds every container, which takes time, drops empty ones and changes keys."""
    wanted = planner.flatten_sharded_tensors
    planner.flatten_sharded_tensors = wanted and _has_sharded_tensor(state_dict)
    try:
        yield
    finally:
        planner.flatten_sharded_tensors = wanted


def _has_sharded_tensor(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, ShardedTensor)
    if isinstance(value, list):
        return any(map(_has_sharded_tensor, value))
    return isinstance(value, Mapping) and any(map(_has_sharded_tensor, value.values()))
