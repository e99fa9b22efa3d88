"""Finds a file's values by dotted key, so that flat and nested forms load into each other."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dcp_ext.errors import some_of
from dcp_ext.planning.renaming import Rename, renamed, saved_keys_by_name, suggest_rename
from dcp_ext.single_file.tree import KeyPath, Tree, children, dotted, holds, is_tensor

ABSENT = object()


class SavedKeys:
    def __init__(self, tree: Tree, rename: Rename | None) -> None:
        nodes = dict(_nodes(tree))
        self._leaves = [key for key, value in nodes.items() if not _is_branch(value)]
        self._is_renamed = bool(rename)
        self._by_key = {
            renamed(f"{key}.", rename)[:-1] if isinstance(rename, Mapping) else key: value
            for key, value in nodes.items()
            if _is_branch(value)
        }
        for name, key in saved_keys_by_name(self._leaves, rename).items():
            self._by_key[name] = nodes[key]

    def find(self, path: KeyPath, siblings: Mapping[Any, Any]) -> Any:
        """`siblings` are the members of the saved container that stands for `path`'s parent."""
        if path[-1] in siblings and not self._is_renamed:
            return siblings[path[-1]]  # Two paths may have the same dotted key.
        return self._by_key.get(dotted(path), ABSENT)

    def advice(self, wanted: Collection[str]) -> str:
        if rename := suggest_rename(wanted, self._leaves):
            return f"It has them under other names: pass rename={rename}."
        return f"It has {some_of(self._leaves) or 'no keys'}."


def _is_branch(value: Any) -> bool:
    return isinstance(value, Mapping) or (holds(value) and not is_tensor(value))


def _nodes(value: Any, path: KeyPath = ()) -> Iterator[tuple[str, Any]]:
    if _is_branch(value):
        for key, child in children(value):
            yield dotted((*path, key)), child
            yield from _nodes(child, (*path, key))
