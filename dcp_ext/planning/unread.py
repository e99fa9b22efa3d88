"""Saved keys that no rank reads, which usually means a target that was not ready for them."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import some_of, warn

_NOT_WANTED, _UNREAD, _READ = range(3)
_OF_OPTIMIZER = " An optimizer has no state before its first step. TrainState restores it anyway."


def key_usage(
    names: Iterable[str], metadata: Metadata, read: Set[str], top_level: Set[str]
) -> bytes:
    """A byte for each saved key, given its name in the state dict.

    To leave out a whole top-level entry is a choice, unless the checkpoint has only that level.
    """
    paths: Any = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    is_flat = all(isinstance(path, tuple) and len(path) == 1 for path in paths.values())
    prefixes = tuple(f"{key}." for key in top_level) if paths and not is_flat else ("",)
    return bytes(
        _READ if name in read else _UNREAD if name.startswith(prefixes) else _NOT_WANTED
        for name in names
    )


def warn_of_unread(usages: Sequence[bytes], metadata: Metadata) -> None:
    keys = metadata.state_dict_metadata
    if any(len(usage) != len(keys) for usage in usages):
        return  # Some rank has planned for another save.
    best = np.maximum.reduce([np.frombuffer(usage, np.uint8) for usage in set(usages)])
    if unread := [key for key, usage in zip(keys, best.tolist(), strict=True) if usage == _UNREAD]:
        is_optimizers = any("state" in key.split(".") for key in unread)
        warn(
            f"The state dict has no place for {len(unread)} of the saved keys, so they were not "
            f"loaded: {some_of(unread)}.{_OF_OPTIMIZER if is_optimizers else ''}"
        )
