"""A model, its optimizer and its scheduler as one `Stateful`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from dcp_ext.errors import CorruptCheckpointError, StateMismatchError, UnsupportedFormatError, warn
from dcp_ext.pauses import autograd_paused
from dcp_ext.state.model import ModelState, fingerprint
from dcp_ext.state.optimizer import OptimizerState, SavedForms

NOTES = "dcp_ext"
_NOTES_VERSION = 1


class _Notes(msgspec.Struct):
    version: int
    lazy: list[str] = []  # parameters whose optimizer state is a placeholder
    optimizer_entries: int = 0
    base: str | None = None  # the fingerprint of what `trainable_only` left out


class TrainState(Stateful):
    """The state of a plain, DDP, FSDP1, FSDP2 or tensor-parallel model, under its plain names.

    It restores into an optimizer that has not stepped yet, and `state_dict` changes nothing. All
    ranks call its methods together.

    Args:
        scheduler: Anything with `state_dict` and `load_state_dict`.
        trainable_only: Leave out the frozen weights, as for LoRA, and warn if they have changed
            when the rest is restored.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        *,
        trainable_only: bool = False,
    ) -> None:
        expected = {
            "model": (model, nn.Module, "a torch.nn.Module"),
            "optimizer": (optimizer, Optimizer | None, "one torch.optim.Optimizer"),
            "scheduler": (scheduler, Stateful | None, "an object with a state dict"),
        }
        for name, (value, kind, wanted) in expected.items():
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
        self.model = model
        self.optimizer = optimizer
        self.scheduler = scheduler
        self._trainable_only = trainable_only
        self._own_notes: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._state_dict(None)

    @autograd_paused
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        for key, part in parts.items():
            if part is not None and key not in state_dict:
                raise StateMismatchError(f"The state dict has no {key!r}.")
        notes = _decoded(state_dict.get(NOTES))
        # If not, the state came from a file without notes, and ours say nothing about it.
        are_loaded = state_dict.get(NOTES) is not self._own_notes
        model = ModelState(self.model, trainable_only=self._trainable_only)
        model.load(state_dict["model"])
        if self.optimizer is not None:
            entries = _entries(state_dict["optimizer"])
            if are_loaded and entries < notes.optimizer_entries:
                raise StateMismatchError(
                    f"Only {entries} of the {notes.optimizer_entries} saved entries of optimizer "
                    "state were loaded. Give the optimizer the class, the options and the "
                    "trainable parameters that it had."
                )
            optimizer = OptimizerState(self.optimizer, self.model, model.slices)
            optimizer.load(state_dict["optimizer"], set(notes.lazy))
        if self.scheduler is not None:
            saved = state_dict["scheduler"]
            saved = saved[0] if isinstance(saved, tuple) else saved
            self.scheduler.load_state_dict(_with_counters(saved, self.scheduler.state_dict()))
        if self._trainable_only and notes.base and notes.base != fingerprint(model.base()):
            warn(
                "The trainable weights were saved on top of other base weights than this model "
                "has: the frozen values, their dtypes or their names differ."
            )

    @autograd_paused
    def _state_dict(self, saved_optimizer: SavedForms | None) -> dict[str, Any]:
        model = ModelState(self.model, trainable_only=self._trainable_only)
        state: dict[str, Any] = {"model": model.stored()}
        notes = _Notes(_NOTES_VERSION)
        if self.optimizer is not None:
            optimizer = OptimizerState(self.optimizer, self.model, model.slices)
            state["optimizer"], notes.lazy = optimizer.stored()
            notes.optimizer_entries = _entries(state["optimizer"])
            if saved_optimizer:
                optimizer.fit(state["optimizer"], saved_optimizer)
        if self.scheduler is not None:
            # DCP keeps a tuple whole. Of a dict it loads only the keys that the target has.
            state["scheduler"] = (self.scheduler.state_dict(),)
        if self._trainable_only and not saved_optimizer:
            notes.base = fingerprint(model.base())
        state[NOTES] = self._own_notes = msgspec.json.encode(notes).decode()
        return state


def load_target(state: TrainState, saved_optimizer: SavedForms) -> dict[str, Any]:
    """As `state.state_dict()`, for a load that knows what the checkpoint has of the optimizer."""
    if type(state).state_dict is not TrainState.state_dict:
        return state.state_dict()
    return state._state_dict(saved_optimizer)


def _with_counters(saved: Any, live: Any) -> Any:
    """DCP's snapshots turn `MultiStepLR`'s Counter into a dict, which it cannot always use."""
    if isinstance(live, Counter) and isinstance(saved, Mapping):
        return Counter(saved)
    if type(saved) is dict and isinstance(live, dict):
        return {key: _with_counters(value, live.get(key)) for key, value in saved.items()}
    if type(saved) is list and isinstance(live, list) and len(saved) == len(live):
        return list(map(_with_counters, saved, live))
    return saved


def _entries(optimizer: Mapping[str, Any]) -> int:
    parts = (*optimizer["state"].values(), *optimizer["param_groups"])
    return sum(len(part) for part in parts if isinstance(part, Mapping))


def _decoded(text: str | None) -> _Notes:
    try:
        notes = msgspec.json.decode(text, type=_Notes) if text else _Notes(_NOTES_VERSION)
    except (msgspec.DecodeError, TypeError) as error:
        raise CorruptCheckpointError(f"TrainState's {NOTES!r} is malformed: {error}.") from None
    if notes.version != _NOTES_VERSION:
        raise UnsupportedFormatError(
            f"The TrainState has version {notes.version}, and this release reads version "
            f"{_NOTES_VERSION}. Upgrade dcp_ext."
        )
    return notes
