"""DCP pickles a tuple whole, so a sharded tensor in one is stored as this rank's shard alone."""

from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import DTensor

from dcp_ext.errors import StateMismatchError, warn

_CONTAINERS = (tuple, list, dict)


def warn_of_pickled_shards(key: str, value: Any) -> None:
    if any(_layouts(value)):
        warn(
            f"{key!r} has sharded tensors in a tuple, which DCP pickles whole. They will load "
            "only with the same sharding. Put them in a list or a dict."
        )


def check_pickled_shards(key: str, target: Any, loaded: Any) -> None:
    if any(saved != own for own, saved in zip(_layouts(target), _layouts(loaded), strict=False)):
        raise StateMismatchError(
            f"{key!r} has sharded tensors in a tuple, which DCP pickled whole and cannot reshard. "
            "Load it with the sharding that it was saved with. The state dict is now partly loaded."
        )


def _layouts(value: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, DTensor):
        yield value.device_mesh.shape, value.placements
    elif isinstance(value, _CONTAINERS):
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, (DTensor, *_CONTAINERS)):
                yield from _layouts(member)
