"""Gets the state dicts of the objects in a state, and hands them back after a load."""

from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.state.model import ModelState
from dcp_ext.state.notes import NOTES
from dcp_ext.state.stages import parameters_in
from dcp_ext.state.state_tree import declared_state_dict, load_into
from dcp_ext.state.train_state import TrainState, listed
from dcp_ext.tensors.tree import KeyPath, dotted, mapped, with_versions


def is_stateful(value: object) -> bool:
    # `isinstance` of a protocol is slow, and this is asked of every value.
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class StateDicts:
    """Asks each object in `state` for its state dict, once.

    One that fails does not keep this rank from the others, whose `state_dict` may be a collective.
    """

    def __init__(self, state: Any) -> None:
        if not (is_stateful(state) or isinstance(state, dict)):
            raise TypeError(
                "state must be a dict, or have state_dict and load_state_dict. "
                f"It is a {type(state).__name__}."
            )
        self._by_id: dict[int, Any] = {}
        self._failure = FirstFailure()
        # Of bare models, by dotted key. A call may not touch them, as with an adapter's base.
        self.unrestorable: dict[str, str] = {}
        self.expanded = mapped(state, self._expand, is_stateful)
        self._failure.raise_if_any()

    def of(self, stateful: Stateful) -> Any:
        return self._by_id[id(stateful)]

    def _expand(self, path: KeyPath, stateful: Stateful) -> Any:
        with self._failure.deferring():
            if id(stateful) not in self._by_id:
                self._by_id[id(stateful)] = self._ask(path, stateful)
            return mapped(self.of(stateful), self._expand, is_stateful, path)
        return None

    def _ask(self, path: KeyPath, stateful: Stateful) -> Any:
        if not isinstance(stateful, nn.Module):
            return _state_dict(stateful)
        model = ModelState([stateful])  # sharded, and under plain names
        for name, reason in model.unrestorable().items():
            self.unrestorable[dotted((*path, name))] = reason
        return with_versions(model.stored(model.names), model.versions())


def is_notes(key: object, value: object) -> bool:
    """Whether this is `TrainState`'s bookkeeping, which it can do without."""
    return key == NOTES and isinstance(value, str)


def _state_dict(stateful: Stateful) -> Any:
    """Returns the state dict of any object but a model, in the form that plain torch saves."""
    groups = stateful.param_groups if isinstance(stateful, Optimizer) else []
    if any(map(_is_fsdp1s, parameters_in(groups))):
        raise ValueError(
            "The optimizer of a FullyShardedDataParallel model holds flat shards, which only the "
            "model can name. Pass TrainState(model, optimizer), or its state_dict()['optimizer']."
        )
    state_dict = declared_state_dict(stateful)
    if isinstance(stateful, TrainState):
        state_dict = dict(state_dict)
        if isinstance(schedulers := state_dict.get("scheduler"), tuple) and len(schedulers) == 1:
            [state_dict["scheduler"]] = schedulers  # Only DCP needs it wrapped.
        if "model" in state_dict:
            versions = ModelState(listed(stateful.model)).versions()
            state_dict["model"] = with_versions(state_dict["model"], versions)
    return state_dict


def _is_fsdp1s(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or hasattr(parameter, "_is_flat_param")


def load_state_dict(stateful: Stateful, state_dict: Any) -> None:
    """Hands a filled state dict back to the object that `StateDicts` has asked for it."""
    if isinstance(stateful, nn.Module):
        TrainState(stateful).load_state_dict({"model": state_dict})
    else:
        load_into(stateful, state_dict)
