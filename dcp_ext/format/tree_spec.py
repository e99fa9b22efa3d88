"""The containers of each rank's state dict, of which DCP's flat keys keep only a part.

Flattening drops empty containers, turns keys into strings, and pools the keys of all ranks.
"""

import base64
import collections
import pickle
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.format.pickles import MAX_NESTING, PROTOCOL, check_pickle, unpickle_metadata
from dcp_ext.format.values import load_pickle
from dcp_ext.tensors.tree import KeyPath, all_members, dotted, is_tensor, reduce_tree

# None for a value that is stored under one key; a list; or a mapping's kind and its members.
TreeSpec: TypeAlias = "list[TreeSpec] | tuple[str, dict[Any, TreeSpec]] | None"

KINDS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
UNKNOWN_KEYS = "unknown keys"  # the kind of a mapping whose keys are known only as strings
PICKLED = "pickled "  # begins the kind of one whose class and keys follow, in base64

# Checkpointer's key for each rank. In tree specs it would make them all differ, and so add up.
RNG_KEY_PREFIX = "dcp_ext_rng_"

_ATTRIBUTE = "dcp_ext_outlines"
_MOST_GAPS = 100
_PLAIN_KEYS = (str, int, float, bool, bytes, type(None))


def encode_tree_spec(state_dict: Mapping[Any, Any], flat_keys: Container[str]) -> bytes | None:
    """Pickles the state dict's tree spec. Returns None if a reader would refuse that."""

    def members(path: KeyPath, value: Any) -> Iterable[tuple[Any, Any]] | None:
        if not isinstance(value, (list, Mapping)) or (path and dotted(path) in flat_keys):
            return None
        return all_members(path, value)

    def spec_of(container: Any, specs: dict[Any, TreeSpec]) -> TreeSpec:
        if isinstance(container, list):
            return list(specs.values())
        if not all(map(_is_plain, specs)):
            kind = _pickled_kind(container) or UNKNOWN_KEYS
            return kind, {str(key): member for key, member in specs.items()}
        if isinstance(container, collections.defaultdict):
            return _pickled_kind(container) or "dict", specs
        return (type(container).__name__ if type(container) in KINDS.values() else "dict"), specs

    shared = {k: value for k, value in state_dict.items() if not str(k).startswith(RNG_KEY_PREFIX)}
    encoded = pickle.dumps(reduce_tree(shared, _no_spec, spec_of, members), PROTOCOL)
    try:
        check_pickle(encoded)
    except CorruptCheckpointError:
        return None
    return encoded


def spec_members(_: KeyPath, spec: TreeSpec) -> Iterable[tuple[Any, TreeSpec]] | None:
    """The `Members` by which to walk a tree spec."""
    if spec is None or type(spec) is list:
        return None if spec is None else enumerate(spec)
    _kind, members = spec
    return members.items()  # type: ignore[union-attr]


def _pickled_kind(mapping: Mapping[Any, Any]) -> str | None:
    """Pickles a mapping without its values, for keys or a factory that a spec cannot hold."""
    if any(map(is_tensor, mapping)):
        return None
    shell = dict.fromkeys(mapping)
    shells = [shell]
    if isinstance(mapping, collections.defaultdict):
        shells.insert(0, collections.defaultdict(mapping.default_factory, shell))
    for each in shells:
        with suppress(Exception):
            return PICKLED + base64.b64encode(pickle.dumps(each, 2)).decode()
    return None


def unpickled_kind(kind: str, *, trust_pickle: bool) -> dict[Any, None]:
    """Returns the mapping that `_pickled_kind` stored, with None for each value."""
    data = base64.b64decode(kind.removeprefix(PICKLED))
    shell = pickle.loads(data) if trust_pickle else load_pickle(data)
    if not isinstance(shell, dict):
        raise CorruptCheckpointError("a mapping's outline is no mapping")
    return shell


def _no_spec(_: KeyPath, value: object) -> TreeSpec:
    return None


def _is_plain(key: object) -> bool:
    return type(key) in _PLAIN_KEYS or (type(key) is tuple and all(map(_is_plain, key)))


def attach_tree_specs(metadata: Metadata, by_rank: Sequence[bytes | None]) -> None:
    """Stores each rank's tree spec. Equal ones become one object, which is pickled once."""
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
    """Returns the tree spec that `rank` loads by, or None if nothing certain is known."""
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


def _checked(unpickled: Any) -> TreeSpec:
    """Rebuilds an unpickled tree spec, which raises if it has another form."""

    def spec_of(node: Any, specs: dict[Any, TreeSpec]) -> TreeSpec:
        return list(specs.values()) if type(node) is list else (str(node[0]), specs)

    return reduce_tree(unpickled, _no_spec, spec_of, spec_members)


def _from_paths(paths: Mapping[str, Sequence[str | int]]) -> TreeSpec:
    """Guesses a tree spec from DCP's paths, in which an integer is a position in a list."""
    root: dict[Any, Any] = {}
    for path in paths.values():
        node = root
        for part in path[:MAX_NESTING]:
            node = node.setdefault(part, {})

    def spec_of(node: dict[Any, Any], specs: dict[Any, TreeSpec]) -> TreeSpec:
        if all(type(part) is int and 0 <= part < len(paths) + _MOST_GAPS for part in node):
            gap: TreeSpec = "dict", {}  # Flattening drops an empty dict.
            return [specs.get(at, gap) for at in range(max(node) + 1)]
        return UNKNOWN_KEYS, specs

    return reduce_tree(root, _no_spec, spec_of, lambda _, node: node.items() or None)
