"""The containers that a checkpoint's dotted keys came from."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from dcp_ext.format.outlines import KINDS, TreeSpec, encoded_tree_spec, tree_spec_of
from dcp_ext.inspection.checkpoint import Checkpoint
from dcp_ext.inspection.keys import PathStep, TypedPath, key_of

# A path, and the empty mapping at its end, or None if it leads to a stored value.
Ending: TypeAlias = tuple[TypedPath, dict[Any, Any] | None]


def endings_by_rank(checkpoint: Checkpoint) -> list[list[Ending]]:
    """Ranks whose state dicts had the same form share one list."""
    metadata, known = checkpoint.metadata, {}
    encoded = [encoded_tree_spec(metadata, rank) for rank in range(checkpoint.world_size)]
    for rank, each in enumerate(encoded):
        if each not in known:
            known[each] = [end for end in _endings(tree_spec_of(metadata, rank), ()) if end[0]]
    return [known[each] for each in encoded]


def nesting_of(checkpoint: Checkpoint) -> tuple[dict[str, TypedPath], list[Ending]]:
    """Each key's path, and the empty mappings, of all ranks together."""
    distinct = {id(endings): endings for endings in endings_by_rank(checkpoint)}
    known: dict[str, Ending] = {}
    for endings in distinct.values():
        for ending in endings:
            known.setdefault(key_of(ending[0]), ending)
    typed_paths = {
        key: _with_indices(known[key][0], known) if key in known else (PathStep(dict, key),)
        for key in checkpoint.keys
    }
    filled = {
        key_of(typed_path[:depth])
        for typed_path in typed_paths.values()
        for depth in range(len(typed_path) + 1)
    }
    return typed_paths, [
        end for key, end in known.items() if end[1] is not None and key not in filled
    ]


def _endings(tree_spec: TreeSpec, typed_path: TypedPath) -> Iterator[Ending]:
    if tree_spec is None:
        yield typed_path, None
    elif isinstance(tree_spec, list):
        for number, member in enumerate(tree_spec):
            yield from _endings(member, (*typed_path, PathStep(list, number)))
    else:
        kind: type[dict[Any, Any]] = KINDS.get(tree_spec[0], dict)
        if not tree_spec[1]:
            yield typed_path, kind()
        for key, member in tree_spec[1].items():
            yield from _endings(member, (*typed_path, PathStep(kind, key)))


def _with_indices(typed_path: TypedPath, known: dict[str, Ending]) -> TypedPath:
    """Stock turns an optimizer's indices into strings, which `load_state_dict` would pass over."""
    for depth, (step, inner) in enumerate(itertools.pairwise(typed_path)):
        is_index = step.key == "state" and isinstance(inner.key, str) and inner.key.isdecimal()
        if (
            is_index
            and key_of((*typed_path[:depth], PathStep(dict, "param_groups.0.params"))) in known
        ):
            return (
                *typed_path[: depth + 1],
                PathStep(inner.kind, int(inner.key)),
                *typed_path[depth + 2 :],
            )
    return typed_path
