"""Checks that a load fills its targets. Stock leaves holes with their old values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.planning.reads import chunks_of


def check_coverage(
    state_dict: Mapping[str, Any], items: Sequence[ReadItem], metadata: Metadata
) -> None:
    """`state_dict` is the flattened one that `items` were planned for."""
    partly_stored = [
        key
        for key, target in state_dict.items()
        if isinstance(entry := metadata.state_dict_metadata.get(key), TensorStorageMetadata)
        and sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel()
        and isinstance(target, torch.Tensor)
    ]
    if not partly_stored:
        return
    planned: Counter[str] = Counter()
    for item in items:
        planned[item.dest_index.fqn] += item.lengths.numel()
    if holes := [key for key in partly_stored if planned[key] != _local_size(state_dict[key])]:
        raise StateMismatchError(
            f"The checkpoint holds only part of what this rank needs of {some_of(holes)}. Some "
            "ranks did not take part in the save, or their files are not here."
        )


def _local_size(target: torch.Tensor) -> int:
    return sum(chunk.sizes.numel() for chunk in chunks_of(target))
