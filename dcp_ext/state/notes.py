"""What a `TrainState` writes down beside its values, for the load."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.state.description import Description
from dcp_ext.tensors.tree import leaves

NOTES = "dcp_ext"
_VERSION = 1


class OptimizerNotes(msgspec.Struct):
    """What a load must know of one saved optimizer."""

    groups: int  # how many of `param_groups` are its own
    kind: str = ""  # its class
    # Whether its state is by name, is in part by position, or is as its `state_dict` gave it.
    form: Literal["named", "mixed", "opaque"] = "named"
    schedulers: list[int] = []
    shards: str = ""  # where the declared shards lay, if some state is bound to that


class Notes(msgspec.Struct):
    """The JSON that a `TrainState` stores under the key `NOTES`."""

    version: int = _VERSION
    lazy: list[str] = []  # parameters whose optimizer state is a placeholder
    optimizer_entries: int = 0
    base: str | None = None  # the fingerprint of what `trainable_only` left out
    optimizer_leaves: int = 0
    optimizers: list[OptimizerNotes] = []
    strides: dict[str, list[int]] | None = None
    buffers: dict[str, str] = {}
    ties: dict[str, str] = {}  # from a parameter's other names to the one that has its state
    model: Description | None = None

    def encoded(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def of(state_dict: Mapping[str, Any]) -> "Notes":
        text = state_dict.get(NOTES)
        try:
            notes = msgspec.json.decode(text, type=Notes) if text else Notes()
        except (msgspec.DecodeError, TypeError) as error:
            raise CorruptCheckpointError(f"TrainState's {NOTES!r} is malformed: {error}.") from None
        if notes.version != _VERSION:
            raise UnsupportedFormatError(
                f"The TrainState has version {notes.version}, and this release reads version "
                f"{_VERSION}. Upgrade dcp_ext."
            )
        return notes


def count_entries(optimizer: Mapping[str, Any]) -> tuple[int, int]:
    """Counts the entries of parameters' states and of groups, and the state's leaves."""
    parts = (*optimizer["state"].values(), *optimizer["param_groups"])
    state = {key: value for key, value in optimizer.items() if key != "param_groups"}
    return sum(len(p) for p in parts if isinstance(p, Mapping)), sum(1 for _ in leaves(state))
