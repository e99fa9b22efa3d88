"""One set of keyword arguments, for whichever of the four classes take them."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from dcp_ext.errors import some_of
from dcp_ext.load.reader import CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.save.writer import CheckpointWriter

_CLASSES = (CheckpointWriter, CheckpointReader, LocalitySavePlanner, LocalityLoadPlanner)

_Made = TypeVar("_Made")


class Options:
    """`refused` has the options that `owner` cannot pass on, each with the reason."""

    def __init__(
        self, owner: str, given: Mapping[str, Any], refused: Mapping[str, str], path: Any
    ) -> None:
        for name in refused.keys() & given.keys():
            raise TypeError(f"{owner} does not take {name}=: {refused[name]}.")
        known = {name for kind in _CLASSES for name in _parameters(kind)} - {"path", *refused}
        if unknown := sorted(given.keys() - known):
            raise TypeError(
                f"{owner} got the unknown options {some_of(unknown)}. It passes on "
                f"{', '.join(sorted(name for name in known if not name.startswith('_')))}."
            )
        self.given = dict(given)
        # A bad value should show now, and not hours later at the first save.
        for kind in _CLASSES:
            self.make(kind, **{"path": path} if "path" in _parameters(kind) else {})

    def make(self, kind: type[_Made], **arguments: Any) -> _Made:
        """`arguments` win over the options."""
        accepted = _parameters(kind)
        return kind(**{k: v for k, v in self.given.items() if k in accepted} | arguments)


def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters
