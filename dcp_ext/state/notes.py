"""What a `TrainState` writes down beside its values, for the load.

That includes the strides of optimizer state, which a checkpoint drops but rounding may depend on.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
import torch

from dcp_ext.compat.internals import is_whole_tensor
from dcp_ext.errors import CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.state.pretrained import Description
from dcp_ext.state.restorable import is_extra_state
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, value_at
from dcp_ext.tensors.views import is_dense

NOTES = "dcp_ext"
_VERSION = 1
_MEMBERS = members_if(lambda value: isinstance(value, dict | list))  # DCP keeps a tuple whole.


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


def unusual_strides(
    state_dict: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> dict[str, list[int]]:
    """Returns the strides of the tensors that a load would create with other ones."""
    tensors = _created_tensors(state_dict, parameters)
    return {dotted(path): list(tensor.stride()) for path, tensor, usual in tensors if usual}


def restore_strides(
    state_dict: Mapping[str, Any],
    parameters: Mapping[str, torch.Tensor],
    unusual: Mapping[str, list[int]],
) -> None:
    """Gives loaded tensors the `unusual` strides that were saved, or else their usual ones."""
    for path, tensor, usual in list(_created_tensors(state_dict, parameters)):
        strides = unusual.get(dotted(path), usual) if unusual else usual
        if strides and len(strides) == tensor.dim() and tuple(strides) != tensor.stride():
            value_at(state_dict, path[:-1])[path[-1]] = _with_strides(tensor, strides)


def _created_tensors(
    state_dict: Mapping[str, Any], parameters: Mapping[str, torch.Tensor]
) -> Iterator[tuple[KeyPath, torch.Tensor, Sequence[int] | None]]:
    """Yields the tensors that a load creates, each with the usual strides if it has others."""
    extra = {name: each for name, each in state_dict["model"].items() if is_extra_state(name)}
    tree = {"model": extra, "optimizer": state_dict.get("optimizer")}
    for path, tensor in leaves(tree, _MEMBERS):
        is_plain = torch.is_tensor(tensor) and is_dense(tensor) and is_whole_tensor(tensor)
        if is_plain and tensor.numel() > 1:
            like = parameters.get(path[2]) if len(path) > 3 and path[1] == "state" else None
            if like is None or like.size() != tensor.shape or not is_dense(like):
                like = torch.empty(tensor.shape, device="meta")
            yield path, tensor, None if like.stride() == tensor.stride() else like.stride()


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    new = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    new[distinct].copy_(tensor[distinct])
    return new
