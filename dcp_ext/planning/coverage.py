"""Checks that another planner's load fills its targets. Stock leaves holes as they were."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.format.boxes import Box, fill
from dcp_ext.planning.reads import LocalChunks, box_of


def find_holes(
    state_dict: Mapping[str, Any], items: Sequence[ReadItem], metadata: Metadata
) -> list[str]:
    """`state_dict` is the flattened one that `items` were planned for."""
    planned = defaultdict(list)
    for item in items:
        box = Box(tuple(item.dest_offsets), tuple(item.lengths))
        planned[item.dest_index.fqn, item.dest_index.offset].append(box)
    chunks = LocalChunks()
    return [
        key
        for key, target in state_dict.items()
        if isinstance(entry := metadata.state_dict_metadata.get(key), TensorStorageMetadata)
        and isinstance(target, torch.Tensor)
        and not all(
            fill(planned[key, chunk.offsets], chunk.sizes.numel()) for chunk in chunks.of(target)
        )
        # If all of it is stored, the planner has chosen to read less.
        and not fill(list(map(box_of, entry.chunks)), entry.size.numel())
    ]
