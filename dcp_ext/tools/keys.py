"""Dotted keys, the containers that they came from, and choosing among them."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from dcp_ext.errors import some_of
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.tree_spec import KINDS, TreeSpec, encoded_tree_spec, spec_members, tree_spec_of
from dcp_ext.tensors.tree import KeyPath, children, is_flattened, leaves

_MAPPINGS = (collections.OrderedDict, collections.Counter)


class PathStep(NamedTuple):
    """One step of a path: from a container of this kind to its member under `key`."""

    kind: type
    key: Any


TypedPath: TypeAlias = tuple[PathStep, ...]


def key_of(typed_path: TypedPath) -> str:
    return ".".join(str(step.key) for step in typed_path)


def typed_paths(state: Any) -> Iterator[tuple[TypedPath, Any]]:
    """Yields what DCP would store under a key of its own, and the empty mappings that it drops."""

    def members(path: KeyPath, value: Any) -> list[tuple[PathStep, Any]] | None:
        is_list = isinstance(value, list) and is_flattened(value)
        if not (is_list or (isinstance(value, Mapping) and (value or not path))):
            return None
        kind = list if is_list else type(value) if type(value) in _MAPPINGS else dict
        return [(PathStep(kind, key), child) for key, child in children(value)]

    return leaves(state, members)


def nested(values: Sequence[tuple[TypedPath, Any]], depth: int = 0) -> Any:
    """Builds the containers that `typed_paths` took apart. A list gets None for missing members."""
    members = collections.defaultdict(list)
    for typed_path, value in values:
        if len(typed_path) > depth:
            members[typed_path[depth].key].append((typed_path, value))
        elif len(values) == 1:
            return value
        else:
            raise ValueError(
                f"{key_of(typed_path)!r} would be both a value and a container of others."
            )
    built = {key: nested(inner, depth + 1) for key, inner in members.items()}
    kinds = {typed_path[depth].kind for typed_path, _ in values}
    kind = kinds.pop() if len(kinds) == 1 else dict
    return [built.get(at) for at in range(max(built) + 1)] if kind is list else kind(built)


class Selection(NamedTuple):
    """Chooses and renames keys. A glob may fit a key before its prefixes are changed, or after."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    strip_prefixes: Sequence[str] = ()
    renames: Sequence[tuple[str, str]] = ()  # of prefixes, in turn, once those are stripped

    def wants(self, key: str) -> bool:
        is_included = not self.include or self._fits(key, self.include)
        return is_included and not self._fits(key, self.exclude)

    def stripped(self, typed_path: TypedPath) -> TypedPath:
        for old, new in self._prefixes():
            if f"{key_of(typed_path)}.".startswith(old) and (new or key_of(typed_path) != old[:-1]):
                typed_path = _with_prefix(typed_path, len(old), new)
        return typed_path

    def apply(self, by_key: Mapping[str, TypedPath]) -> dict[str, TypedPath]:
        """Returns the new path of each key that is wanted."""
        chosen = {key: self.stripped(path) for key, path in by_key.items() if self.wants(key)}
        first: dict[str, str] = {}
        for key, typed_path in chosen.items():
            if first.setdefault(name := key_of(typed_path), key) != key:
                raise ValueError(f"{first[name]!r} and {key!r} would both become {name!r}.")
        return chosen

    def check_against(self, keys: Sequence[str]) -> None:
        """Raises if a glob or a prefix fits none of `keys`, since it is most likely mistyped."""
        globs, left = (*self.include, *self.exclude), keys
        idle = [glob for glob in globs if not any(self._fits(key, [glob]) for key in keys)]
        for old, new in self._prefixes():
            if not any(f"{key}.".startswith(old) for key in left):
                idle.append(old)
            left = [new + key[len(old) :] if key.startswith(old) else key for key in left]
        if idle:
            raise ValueError(f"No key matches {some_of(idle)}. There are {some_of(keys)}.")
        if any(self) and not any(map(self.wants, keys)):
            raise ValueError("No key is left once the excluded ones are taken away.")

    def _fits(self, key: str, globs: Sequence[str]) -> bool:
        forms = {key, key_of(self.stripped((PathStep(dict, key),)))}
        return any(_matches(form, glob) for form in forms for glob in globs)

    def _prefixes(self) -> list[tuple[str, str]]:
        """Returns each old prefix with its new one. They end in a dot, unless they are empty."""
        pairs = [*((prefix, "") for prefix in self.strip_prefixes), *self.renames]
        return [(_dotted_prefix(old), _dotted_prefix(new)) for old, new in pairs]


def _dotted_prefix(prefix: str) -> str:
    return prefix and f"{prefix.removesuffix('.')}."


def _matches(key: str, glob: str) -> bool:
    """Whether `glob` matches `key` or a key above it. Brackets may also be meant as they stand."""
    below = f"{glob.removesuffix('.')}."
    return f"{key}.".startswith(below) or fnmatchcase(key, glob) or fnmatchcase(key, f"{below}*")


def _with_prefix(typed_path: TypedPath, length: int, new: str) -> TypedPath:
    """Puts `new` in place of the dotted key's first `length` characters, which end in a dot."""
    while typed_path and length > len(str(typed_path[0].key)):
        length -= len(str(typed_path[0].key)) + 1
        typed_path = typed_path[1:]
    if length:  # The prefix ends within a dotted key.
        return PathStep(dict, new + str(typed_path[0].key)[length:]), *typed_path[1:]
    outer = (PathStep(dict, part) for part in new.split(".")[:-1])
    return *outer, *(PathStep(dict, step.key) for step in typed_path[:1]), *typed_path[1:]


# A path, and the empty mapping at its end, or None if it leads to a stored value.
Ending: TypeAlias = tuple[TypedPath, dict[Any, Any] | None]


def endings_by_rank(catalog: Catalog) -> list[list[Ending]]:
    """Returns the paths in each rank's state dict. Ranks with the same form share one list."""
    metadata, known = catalog.metadata, {}
    encoded = [encoded_tree_spec(metadata, rank) for rank in range(catalog.world_size)]
    for rank, each in enumerate(encoded):
        if each not in known:
            known[each] = [end for end in _endings(tree_spec_of(metadata, rank)) if end[0]]
    return [known[each] for each in encoded]


def nesting_of(catalog: Catalog) -> tuple[dict[str, TypedPath], list[Ending]]:
    """Returns each key's path, and the empty mappings, of all ranks together."""
    distinct = {id(endings): endings for endings in endings_by_rank(catalog)}
    known: dict[str, Ending] = {}
    for endings in distinct.values():
        for ending in endings:
            known.setdefault(key_of(ending[0]), ending)
    typed_paths = {
        key: _with_indices(known[key][0], known) if key in known else (PathStep(dict, key),)
        for key in catalog.keys
    }
    paths = typed_paths.values()
    filled = {key_of(path[:depth]) for path in paths for depth in range(len(path) + 1)}
    empty = [end for key, end in known.items() if end[1] is not None and key not in filled]
    return typed_paths, empty


def _endings(spec: TreeSpec) -> Iterator[Ending]:
    def kind_of(spec: Any) -> Any:
        return list if isinstance(spec, list) else KINDS.get(spec[0], dict)

    def members(path: KeyPath, spec: TreeSpec) -> list[tuple[PathStep, TreeSpec]] | None:
        inner = [(PathStep(kind_of(spec), k), each) for k, each in spec_members(path, spec) or ()]
        return inner if inner or isinstance(spec, list) else None

    return ((path, end and kind_of(end)()) for path, end in leaves(spec, members))


def _with_indices(typed_path: TypedPath, known: dict[str, Ending]) -> TypedPath:
    """Turns an optimizer's indices, which stock made strings, back into integers."""
    for depth, (step, inner) in enumerate(itertools.pairwise(typed_path)):
        is_index = step.key == "state" and isinstance(inner.key, str) and inner.key.isdecimal()
        sibling = (*typed_path[:depth], PathStep(dict, "param_groups.0.params"))
        if is_index and key_of(sibling) in known:
            index = PathStep(inner.kind, int(inner.key))
            return *typed_path[: depth + 1], index, *typed_path[depth + 2 :]
    return typed_path
