"""The containers that a checkpoint's dotted keys came from."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from dcp_ext.format.outlines import KINDS, Outline, encoded_outline, outline_of
from dcp_ext.inspection.checkpoint import Checkpoint
from dcp_ext.inspection.keys import Route, Step, key_of

# A route, and the empty mapping at its end, or None if it leads to a stored value.
Ending: TypeAlias = tuple[Route, dict[Any, Any] | None]


def endings_by_rank(checkpoint: Checkpoint) -> list[list[Ending]]:
    """Ranks whose state dicts had the same form share one list."""
    metadata, known = checkpoint.metadata, {}
    encoded = [encoded_outline(metadata, rank) for rank in range(checkpoint.world_size)]
    for rank, each in enumerate(encoded):
        if each not in known:
            known[each] = [end for end in _endings(outline_of(metadata, rank), ()) if end[0]]
    return [known[each] for each in encoded]


def nesting_of(checkpoint: Checkpoint) -> tuple[dict[str, Route], list[Ending]]:
    """Each key's route, and the empty mappings, of all ranks together."""
    distinct = {id(endings): endings for endings in endings_by_rank(checkpoint)}
    known: dict[str, Ending] = {}
    for endings in distinct.values():
        for ending in endings:
            known.setdefault(key_of(ending[0]), ending)
    routes = {
        key: _with_indices(known[key][0], known) if key in known else (Step(dict, key),)
        for key in checkpoint.keys
    }
    filled = {key_of(route[:depth]) for route in routes.values() for depth in range(len(route) + 1)}
    return routes, [end for key, end in known.items() if end[1] is not None and key not in filled]


def _endings(outline: Outline, route: Route) -> Iterator[Ending]:
    if outline is None:
        yield route, None
    elif isinstance(outline, list):
        for number, member in enumerate(outline):
            yield from _endings(member, (*route, Step(list, number)))
    else:
        kind: type[dict[Any, Any]] = KINDS.get(outline[0], dict)
        if not outline[1]:
            yield route, kind()
        for key, member in outline[1].items():
            yield from _endings(member, (*route, Step(kind, key)))


def _with_indices(route: Route, known: dict[str, Ending]) -> Route:
    """Stock turns an optimizer's indices into strings, which `load_state_dict` would pass over."""
    for depth, (step, inner) in enumerate(itertools.pairwise(route)):
        is_index = step.key == "state" and isinstance(inner.key, str) and inner.key.isdecimal()
        if is_index and key_of((*route[:depth], Step(dict, "param_groups.0.params"))) in known:
            return *route[: depth + 1], Step(inner.kind, int(inner.key)), *route[depth + 2 :]
    return route
