"""The containers of each rank's state dict, of which DCP's flat keys keep only a part.

Flattening drops empty containers, turns keys into strings, and pools the keys of all ranks.
"""

import collections
import pickle
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.pickles import MAX_NESTING, PROTOCOL, check_pickle, unpickle_metadata

# None for a value that is stored under one key; a list; or a mapping's kind and its members.
TreeSpec: TypeAlias = "list[TreeSpec] | tuple[str, dict[Any, TreeSpec]] | None"

KINDS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
UNKNOWN_KEYS = "unknown keys"  # the kind of a mapping whose keys are known only as strings

# Checkpointer's key for each rank. In tree specs it would make them all differ, and so add up.
RNG_KEY_PREFIX = "dcp_ext_rng_"

_ATTRIBUTE = "dcp_ext_outlines"
_MOST_GAPS = 100
_PLAIN_KEYS = (str, int, float, bool, bytes, type(None))


def encode_tree_spec(state_dict: Mapping[Any, Any], flat_keys: Container[str]) -> bytes | None:
    """None if a reader would refuse it. Containers are then loaded as from stock's planner."""

    def tree_spec(value: Any, name: str) -> TreeSpec:
        if name in flat_keys:
            return None
        if isinstance(value, Mapping):
            return of_mapping(value, f"{name}.")
        if isinstance(value, list):
            return [tree_spec(member, f"{name}.{number}") for number, member in enumerate(value)]
        return None

    def of_mapping(mapping: Mapping[Any, Any], prefix: str) -> TreeSpec:
        members = {key: tree_spec(value, f"{prefix}{key!s}") for key, value in mapping.items()}
        if not all(map(_is_plain, members)):
            return UNKNOWN_KEYS, {str(key): member for key, member in members.items()}
        return (type(mapping).__name__ if type(mapping) in KINDS.values() else "dict"), members

    shared = {k: value for k, value in state_dict.items() if not str(k).startswith(RNG_KEY_PREFIX)}
    encoded = pickle.dumps(of_mapping(shared, ""), PROTOCOL)
    try:
        check_pickle(encoded)
    except CorruptCheckpointError:
        return None
    return encoded


def _is_plain(key: object) -> bool:
    return type(key) in _PLAIN_KEYS or (type(key) is tuple and all(map(_is_plain, key)))


def attach_tree_specs(metadata: Metadata, by_rank: Sequence[bytes | None]) -> None:
    """Equal tree specs become one object, which is pickled once."""
    if by_rank and by_rank[0]:
        distinct: dict[bytes | None, bytes | None] = {}
        setattr(metadata, _ATTRIBUTE, [distinct.setdefault(each, each) for each in by_rank])


def encoded_tree_spec(metadata: Metadata, rank: int | None) -> bytes | None:
    """A rank's own, or the lowest rank's. For an unknown rank, only one that all ranks share."""
    by_rank = getattr(metadata, _ATTRIBUTE, None)
    if not (isinstance(by_rank, list) and by_rank):
        return None
    if rank is None:
        return by_rank[0] if by_rank.count(by_rank[0]) == len(by_rank) else b""
    own: bytes | None = by_rank[rank] if rank < len(by_rank) else None
    return own or by_rank[0]


def tree_spec_of(metadata: Metadata, rank: int | None) -> TreeSpec:
    """None if nothing certain is known."""
    encoded = encoded_tree_spec(metadata, rank)
    try:
        if encoded is None:
            return _from_paths(metadata.planner_data)
        return _checked(unpickle_metadata(encoded)) if encoded else None
    except CheckpointError as error:
        raise CorruptCheckpointError(f"The metadata's outline is damaged: {error}.") from None
    except MemoryError:
        raise
    except Exception:
        return None  # A planner has its own use for `planner_data`.


def _checked(tree_spec: Any) -> TreeSpec:
    if type(tree_spec) is list:
        return list(map(_checked, tree_spec))
    if tree_spec is None:
        return None
    kind, members = tree_spec
    return str(kind), {key: _checked(member) for key, member in members.items()}


def _from_paths(paths: Mapping[str, Sequence[str | int]]) -> TreeSpec:
    """For a save without tree specs. In a path, an integer is a position in a list."""
    root: dict[Any, Any] = {}
    for path in paths.values():
        node = root
        for part in path[:MAX_NESTING]:
            node = node.setdefault(part, {})

    def tree_spec(node: dict[Any, Any]) -> TreeSpec:
        if not node:
            return None
        if all(type(part) is int and 0 <= part < len(paths) + _MOST_GAPS for part in node):
            gap: TreeSpec = "dict", {}  # Flattening drops an empty dict.
            return [tree_spec(node[at]) if at in node else gap for at in range(max(node) + 1)]
        return UNKNOWN_KEYS, {key: tree_spec(member) for key, member in node.items()}

    return tree_spec(root)
