"""A model, its optimizers and their schedulers as one `Stateful`."""

import copy
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from dcp_ext.compat.internals import runs_step_hooks
from dcp_ext.distributed.collective import whole_job
from dcp_ext.errors import StateMismatchError, warn
from dcp_ext.pauses import autograd_paused
from dcp_ext.state.export_casts import cast_to_host, check_export_dtype
from dcp_ext.state.model import ModelState
from dcp_ext.state.notes import NOTES, Notes, count_entries, restore_strides, unusual_strides
from dcp_ext.state.optimizer import Optimizers, is_blank
from dcp_ext.state.pretrained import Description, Pretrained
from dcp_ext.state.restorable import refuse_unrestorable
from dcp_ext.state.stages import (
    RESPLIT,
    STAGES,
    Match,
    parameters_in,
    scheduler_state,
    schedulers_of,
    warn_of_other_scheduler,
    with_counters,
)
from dcp_ext.state.state_tree import statefuls
from dcp_ext.state.targets import TrainStateTargets
from dcp_ext.state.unsaved import buffer_fingerprints, fingerprint, mend_unsaved_buffers
from dcp_ext.tensors.shards import dense_parts
from dcp_ext.tensors.tree import leaves


class TrainState(Stateful):
    """The state of a plain, DDP, FSDP1, FSDP2, tensor-parallel or pipelined model, by plain names.

    It restores into an optimizer that has not stepped yet, and `state_dict` changes nothing. All
    ranks call its methods together.

    Args:
        model: A module, or a list of this rank's parts of one, which keep the whole's names.
        optimizer: One, or a list of them with no parameter in common.
        scheduler: Anything with `state_dict` and `load_state_dict`, or a list of such.
        trainable_only: Leave out the weights that were never trained, as for LoRA, and warn if
            they have changed when the rest is restored.
        dtype: Save the model's floats in this dtype, as an export would, for an inference engine.
            It takes no optimizer.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: Any = None,
        *,
        trainable_only: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        for each in listed(model) or [model]:
            _check_type(each, isinstance(each, nn.Module), "model must be a torch.nn.Module")
        for each in listed(optimizer):  # Some wrappers are no subclass of `Optimizer`.
            fits = isinstance(each, Stateful) and hasattr(each, "param_groups")
            _check_type(each, fits, "optimizer must be a torch.optim.Optimizer with param_groups")
        for each in listed(scheduler):
            fits = isinstance(each, Stateful)
            _check_type(each, fits, "scheduler must be an object with a state dict")
        check_export_dtype(dtype)
        if dtype and (listed(optimizer) or listed(scheduler)):
            raise ValueError(
                "dtype= rounds the weights, so training could not resume from them exactly. Save "
                "the optimizer and the scheduler in another TrainState, without dtype=."
            )
        self.model: Any = model
        self.optimizer: Any = optimizer
        self.scheduler = scheduler
        self._trainable_only, self.dtype = trainable_only, dtype
        self._own_notes: str | None = None
        # A layer that is frozen later is no longer what a new job will find in its base.
        self._trained: set[str] = set()
        self._trainable_at_first = [p for each in listed(optimizer) for p in _trainable(each)]

    @autograd_paused
    def state_dict(self) -> dict[str, Any]:
        model, optimizers = self._live()
        notes = Notes(buffers=buffer_fingerprints(model.parts), model=Description.of(model.parts))
        state: dict[str, Any] = {"model": {}}
        if optimizers:
            state["optimizer"], notes.lazy, notes.optimizers = optimizers.stored()
            notes.ties = optimizers.names.ties
            notes.optimizer_entries, notes.optimizer_leaves = count_entries(state["optimizer"])
            for number, owner in enumerate(self._owners()):
                if owner is not None:
                    notes.optimizers[owner].schedulers.append(number)
        stored = set(model.names)
        if self._trainable_only:
            trained = self._once_trained(state, notes, optimizers)
            is_stage = isinstance(self.model, list | tuple) and whole_job().size > 1
            if not (is_stage or any(model.trains(trained).values())):
                raise ValueError(
                    "trainable_only=True, but no parameter requires a gradient. If this is a "
                    "frozen stage of a pipeline, pass it in a list."
                )
            stored = self._trained = model.changing(trained)
            notes.base = fingerprint(model.base(stored))
        refuse_unrestorable(model.unrestorable(), stored)
        state["model"] = model.stored(stored)
        if self.dtype:
            state["model"] = cast_to_host(state["model"], self.dtype, self._pretrained_dtypes)
        if schedulers := listed(self.scheduler):
            # DCP keeps a tuple whole. Of a dict it loads only the keys that the target has.
            state["scheduler"] = tuple(each.state_dict() for each in schedulers)
        notes.strides = unusual_strides(state, optimizers.handles if optimizers else {})
        state[NOTES] = self._own_notes = notes.encoded()
        return TrainStateTargets(model, self._needed(model), optimizers).on(state)

    @autograd_paused
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the model, the optimizers and the schedulers, once it has checked that they fit."""
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        for key, part in parts.items():
            if listed(part) and key not in state_dict:
                raise StateMismatchError(f"The state dict has no {key!r}.")
        stages = [state_dict, *state_dict.get(STAGES, ())]
        notes = list(map(Notes.of, stages))
        # If not, the state came from a file without notes, and ours say nothing about it.
        are_loaded = state_dict.get(NOTES) is not self._own_notes
        model, optimizers = self._live()
        model.check(state_dict["model"], self._needed(model))
        if optimizers and are_loaded and STAGES not in state_dict:
            _check_complete(state_dict["optimizer"], notes[0])
        if are_loaded and notes[0].strides is not None:
            strides = {k: v for each in notes[::-1] for k, v in (each.strides or {}).items()}
            restore_strides(state_dict, optimizers.handles if optimizers else {}, strides)
        matches, packed = [], {}
        if optimizers:
            matches = optimizers.match(stages)
            states = _real_states(state_dict["optimizer"]["state"], notes, are_loaded)
            packed = optimizers.packed(states, matches)
        schedulers = self._scheduler_states(state_dict, matches)

        model.load(state_dict["model"])
        for optimizer, saved in packed.items():
            optimizer.load(saved)
        for scheduler, saved in zip(listed(self.scheduler), schedulers, strict=True):
            _load_scheduler(scheduler, saved)

        buffers = {k: v for each in notes[::-1] for k, v in each.buffers.items() if are_loaded}
        mend_unsaved_buffers(model.parts, buffers)
        if notes[0].model and (pretrained := Pretrained.of(model.parts[0])):
            pretrained.base.adopt_generation_config(notes[0].model.generation_config)
        if self._trainable_only and notes[0].base:
            self._trained |= state_dict["model"].keys()
            _warn_of_other_base(model, state_dict, notes[0].base)

    @functools.cached_property
    def _pretrained_dtypes(self) -> dict[str, torch.dtype]:
        """What `from_pretrained(dtype=)` would give each key. Asking that builds the model."""
        assert self.dtype
        by_part = (Pretrained.dtypes_in(part, self.dtype, "") for part in listed(self.model))
        return {key: dtype for dtypes in by_part for key, dtype in dtypes.items()}

    def _live(self) -> tuple[ModelState, Optimizers | None]:
        model, optimizers = ModelState(listed(self.model)), listed(self.optimizer)
        return model, Optimizers(optimizers, model) if optimizers else None

    def _needed(self, model: ModelState) -> set[str]:
        return model.changing(set()) if self._trainable_only else set(model.names)

    def _once_trained(
        self, state: Mapping[str, Any], notes: Notes, optimizers: Optimizers | None
    ) -> set[str]:
        """Names the parameters that training has changed or may change, even if frozen now."""
        if not optimizers:
            return self._trained
        states, names = state["optimizer"]["state"], optimizers.names.of
        return self._trained.union(
            *(names.get(handle, ()) for handle in self._trainable_at_first),
            (
                name
                for name in states.keys() & optimizers.handles.keys() - {*notes.lazy}
                # Adagrad has state from the start, even for what is frozen.
                if optimizers.handles[name].requires_grad or _has_stepped(states[name])
            ),
        )

    def _owners(self) -> list[int | None]:
        """Returns the number of each scheduler's optimizer."""
        numbers = {id(each): number for number, each in enumerate(listed(self.optimizer))}
        only = 0 if len(numbers) == 1 else None
        optimizers = (getattr(each, "optimizer", None) for each in listed(self.scheduler))
        return [numbers.get(id(optimizer), only) for optimizer in optimizers]

    def _scheduler_states(self, state_dict: Mapping[str, Any], matches: list[Match]) -> list[Any]:
        """Returns each scheduler's saved state: that of its optimizer's match, or by position."""
        states, owners, in_order = [], self._owners(), schedulers_of(state_dict)
        for number, (each, owner) in enumerate(zip(listed(self.scheduler), owners, strict=True)):
            live, ordinal = each.state_dict(), owners[:number].count(owner)
            if owner is not None and ordinal < len(matches[owner].main.schedulers):
                saved = scheduler_state(matches[owner], ordinal, live)
            elif number < len(in_order):
                saved = in_order[number]
            else:
                raise StateMismatchError(
                    f"There are {len(owners)} schedulers, and {len(in_order)} were saved."
                )
            warn_of_other_scheduler(each, saved, live)
            states.append(with_counters(saved, live))
        for number, found in enumerate(matches if states else ()):
            if 0 < (own := owners.count(number)) < (stored := len(found.main.schedulers)):
                warn(f"An optimizer was saved with {stored} schedulers, and has {own} now.")
        return states


def without_dtype(stateful: Any) -> Any:
    """For a `TrainState` that casts, returns a twin whose tensors are the model's own, to fill."""
    if isinstance(stateful, TrainState) and stateful.dtype:
        stateful = copy.copy(stateful)
        stateful.dtype = None
    return stateful


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _check_type(value: object, fits: bool, rule: str) -> None:
    if not fits:
        raise TypeError(f"{rule} or a list of them, not {type(value).__name__}")


def _trainable(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for each in parameters_in(optimizer.param_groups) if each.requires_grad]


def _has_stepped(state: Mapping[str, Any]) -> bool:
    return bool(torch.as_tensor(state.get("step", 1)).any())


def _real_states(states: Mapping[str, Any], notes: list[Notes], are_loaded: bool) -> dict[str, Any]:
    """Returns the parameters' optimizer states, without those that are still placeholders."""
    lazy = {name for each in notes for name in each.lazy}
    lazy |= {other for each in notes for other, name in each.ties.items() if name in lazy}
    # A file without notes, or a stage that shares the parameter, may have filled one.
    is_certain = are_loaded and len(notes) == 1
    return {
        name: state
        for name, state in states.items()
        if name not in lazy or not (is_certain or is_blank(state))
    }


def _load_scheduler(scheduler: Any, saved: Any) -> None:
    try:
        scheduler.load_state_dict(saved)
    except KeyError as error:
        raise StateMismatchError(
            f"{type(scheduler).__name__} needs {error}, which the saved scheduler lacks. "
            "The model and the optimizer have been loaded."
        ) from error


def _warn_of_other_base(model: ModelState, state_dict: Mapping[str, Any], saved: str) -> None:
    # A stage's fingerprint says nothing of another set of layers.
    if fingerprint(model.base(state_dict["model"])) != saved and not state_dict.get(RESPLIT):
        warn(
            "The trainable weights were saved on top of other base weights than this model has: "
            "the frozen values, their dtypes or their names differ."
        )


def _check_complete(optimizer: Mapping[str, Any], notes: Notes) -> None:
    """Raises if saved state was left out, as stock's planner loads only what has placeholders."""
    saved_counts = notes.optimizer_entries, notes.optimizer_leaves
    for loaded, saved in zip(count_entries(optimizer), saved_counts, strict=True):
        if loaded < saved:
            raise StateMismatchError(
                f"Only {loaded} of the {saved} saved entries of optimizer state were loaded. Load "
                "with LocalityLoadPlanner and without rename, or give the optimizer the class, the "
                "options and the trainable parameters that it had."
            )


def storage_id(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


def stepped_storages(state: Mapping[str, Any]) -> set[Hashable]:
    """Returns the storages that, as a rule, nothing but an optimizer's step changes.

    Those are of the trainable parameters in each `TrainState`'s optimizers, and of their state. A
    schedule-free optimizer is left out, because its `train` and `eval` change the weights too.
    """
    train_states = (each for _, each in statefuls(state) if isinstance(each, TrainState))
    stepped = []
    for optimizer in (each for owner in train_states for each in listed(owner.optimizer)):
        if runs_step_hooks(optimizer) and not hasattr(optimizer, "train"):
            stepped += [[each, optimizer.state.get(each)] for each in _trainable(optimizer)]
    return {storage_id(part) for _, value in leaves(stepped) for part in dense_parts(value)}
