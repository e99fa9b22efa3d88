"""Optimizers' state by parameter name, in the form of torch's `get_optimizer_state_dict`."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from dcp_ext.compat.internals import (
    SHARD_TAGS,
    ShardedTensor,
    global_shape,
    is_declared_shard,
    is_whole_tensor,
    layout_key,
    local_tensor,
    with_inner_tensors,
    with_local_tensors,
)
from dcp_ext.errors import StateMismatchError, logger, some_of, warn
from dcp_ext.planning.saved_tree import Form
from dcp_ext.state.model import ModelState
from dcp_ext.state.notes import Notes, OptimizerNotes
from dcp_ext.state.parameters import FlatSlice, flatten, plain_names, unflatten
from dcp_ext.state.stages import (
    OPAQUE,
    OTHERS,
    Match,
    match,
    optimizers_of,
    parameters_in,
    settings_of,
)
from dcp_ext.tensors.buffers import checksum_of
from dcp_ext.tensors.shards import declared_like, dense_parts
from dcp_ext.tensors.tree import dotted, leaves, mapped
from dcp_ext.tensors.views import is_dense


def is_optimizer_state(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("state"), Mapping)
        and isinstance(groups := value.get("param_groups"), list)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


class ParameterNames:
    """The plain names of each *handle*, a tensor in an optimizer. One of FSDP1's has many."""

    def __init__(self, model: ModelState) -> None:
        self.slices: dict[torch.Tensor, list[FlatSlice]] = defaultdict(list)
        for each in model.slices:
            self.slices[each.handle].append(each)
        self.of: dict[torch.Tensor, list[str]] = {}
        self.ties = {other: each.name for each in model.slices for other in each.names[1:]}
        self._module_order: dict[str, int] = {}
        for part in model.parts:
            plain = plain_names(part)
            for key, parameter in part.named_parameters(remove_duplicate=False):
                [first] = self.of.setdefault(parameter, [name := plain(key)])
                if name != first:
                    self.ties.setdefault(name, first)
            for path, _ in part.named_modules():
                self._module_order.setdefault(plain(path), len(self._module_order))
        self.of |= {handle: [each.name for each in of] for handle, of in self.slices.items()}

    def in_group(self, group: Mapping[str, Any]) -> list[str]:
        names = [name for handle in group["params"] for name in self.of[handle]]
        if len(names) > len(group["params"]):
            # As in the unwrapped model, for files that know parameters only by their position.
            names.sort(key=lambda name: self._module_order[name.rpartition(".")[0]])
        return names


class Optimizers:
    """Gives several optimizers the state dict of one, so that it loads into any number of them."""

    def __init__(self, optimizers: Sequence[Optimizer], model: ModelState) -> None:
        self.names = ParameterNames(model)
        self._each = [OptimizerState(optimizer, self.names) for optimizer in optimizers]
        self.handles: dict[str, nn.Parameter] = {}
        for each in self._each:
            if shared := [name for name in each.handles if name in self.handles]:
                raise ValueError(
                    f"{some_of(shared)} are in two optimizers. Give each of those a TrainState."
                )
            self.handles |= each.handles

    def stored(self) -> tuple[dict[str, Any], list[str], list[OptimizerNotes]]:
        """Returns the state dict, the parameters that have placeholders in it, and the notes."""
        stored: dict[str, Any] = {"state": {}, "param_groups": []}
        lazy, rests, notes = [], [], []
        for each in self._each:
            states, own_lazy, rest = each.stored()
            stored["state"] |= states
            stored["param_groups"] += each.groups()
            lazy += own_lazy
            rests.append(rest)
            notes.append(each.notes(rest))
        if len(rests) == 1 and OPAQUE not in rests[0]:
            stored["state"] |= rests[0].pop("state", {})
            stored |= rests[0]
        elif any(rests):
            stored[OTHERS] = rests
        return stored, lazy, notes

    def match(self, stages: Sequence[Mapping[str, Any]]) -> list[Match]:
        """Matches each optimizer with the saved groups, or raises. It needs none of their state."""
        saved = [optimizer for stage in stages for optimizer in optimizers_of(stage)]
        known = {name for each in saved for name in each.names}
        ties = {k: v for stage in stages for k, v in Notes.of(stage).ties.items() if k not in known}
        matches = [
            match([[ties.get(name, name) for name in group] for group in each.names], saved, at)
            for at, each in enumerate(self._each)
        ]
        for each, found in zip(self._each, matches, strict=True):
            each.check(found)
        return matches

    def packed(self, states: Mapping[Any, Any], matches: Sequence[Match]) -> dict[Any, Any]:
        """Returns what the `load` of each `OptimizerState` is to get."""
        if indices := [key for key in states if isinstance(key, int)]:
            raise StateMismatchError(
                f"The optimizer's state is keyed by position ({some_of(indices)}), not by name. "
                "Load a file of that form with load_full."
            )
        packed = {}
        for at, (each, found) in enumerate(zip(self._each, matches, strict=True)):
            rest = dict(found.main.rest)
            if OPAQUE not in rest:
                unnamed = rest.get("state", {}).items()
                rest["state"] = {key: value for key, value in unnamed if key not in self.handles}
            is_shared = any(found.main is other.main for other in matches[:at])
            packed[each] = each.packed(states, found, copy.deepcopy(rest) if is_shared else rest)
        return packed

    def new_state(self, name: str | None, form: Form) -> torch.Tensor | None:
        """Makes zeros, sharded like that parameter or all of that shape. None if not known."""
        names = self.handles if name is None else [name]
        likes = [like for each in names if (like := self._sharded(each, form.shape)) is not None]
        if not likes or len({_layout(like) for like in likes}) > 1:
            return None
        if isinstance(like := likes[0], FlatSlice):
            return like.whole(torch.zeros_like(like.local, dtype=form.dtype))
        return declared_like(torch.zeros_like(like, dtype=form.dtype, requires_grad=False), like)

    def _sharded(self, name: str, shape: tuple[int, ...]) -> FlatSlice | torch.Tensor | None:
        handle = self.handles[name]
        if slices := self.names.slices.get(handle):
            return next((each for each in slices if (each.name, each.shape) == (name, shape)), None)
        fits = shape and not is_whole_tensor(handle) and global_shape(handle) == shape
        return handle if fits else None


def _layout(like: FlatSlice | torch.Tensor) -> object:
    if is_declared_shard(like):
        return repr(vars(like).get("global_offsets")), like.shape
    return layout_key(like) or id(like)


class OptimizerState:
    """Converts one optimizer's state dict between keys by position and keys by name."""

    def __init__(self, optimizer: Optimizer, names: ParameterNames) -> None:
        self._optimizer, self._names = optimizer, names
        handles = parameters_in(optimizer.param_groups)
        if strays := sum(each not in names.of for each in handles):
            raise ValueError(
                f"{strays} of the optimizer's {len(handles)} parameters are not the model's. "
                "Create the optimizer after wrapping or sharding the model. If it trains several "
                "modules, give TrainState a torch.nn.ModuleDict of them."
            )
        self.handles = {name: handle for handle in handles for name in names.of[handle]}
        self.names = list(map(names.in_group, optimizer.param_groups))
        self._placeholders = PlaceholderOptimizerState(optimizer)
        self._packed = optimizer.state_dict()
        self._is_opaque = not self._has_torchs_form(self._packed)
        self._declared = {
            name: [getattr(handle, tag) for tag in SHARD_TAGS]
            for name, handle in self.handles.items()
            if is_declared_shard(handle)
        }

    def stored(self) -> tuple[dict[str, Any], list[str], dict[str, Any]]:
        """Returns the state by name, the names with placeholders, and all else but the groups."""
        if self._is_opaque:
            self._warn_of_lost_sharding({}, self._packed)
            return {}, [], {OPAQUE: self._packed}
        others = dict(self._packed["state"])
        states, lazy, held = {}, [], []
        for index, handle, group in self._handles():
            slices = self._names.slices.get(handle, [])
            like = slices[0].seen if slices else handle
            state = dict(others.pop(index, {}))
            is_lazy = not state
            if is_lazy and handle.requires_grad and like.numel():
                state = self._placeholders.of(like, group)
            held += [(each, state, is_lazy) for each in slices]
            if state and not slices:
                states[self._names.of[handle][0]] = _declared(state, handle)
                lazy += self._names.of[handle] if is_lazy else []
        rest = {k: v for k, v in self._packed.items() if k not in ("state", "param_groups")}
        rest |= {"state": others} if others else {}  # It belongs to no parameter.
        self._warn_of_lost_sharding(states, rest)
        flat_states, flat_lazy = unflatten(held)
        return states | flat_states, lazy + flat_lazy, rest

    def groups(self) -> list[dict[str, Any]]:
        groups = [{}] * len(self.names) if self._is_opaque else self._packed["param_groups"]
        return [{**group, "params": names} for group, names in zip(groups, self.names, strict=True)]

    def notes(self, rest: Mapping[str, Any]) -> OptimizerNotes:
        notes = OptimizerNotes(len(self.names), type(self._optimizer).__name__)
        shapes = {each.size() for _, each in leaves(rest) if torch.is_tensor(each) and each.dim()}
        if self._is_opaque:
            notes.form = "opaque"
        elif shapes and any(handle.size() in shapes for handle in self.handles.values()):
            notes.form = "mixed"
        if bound := self._declared and self._bound_to_shards(rest):
            notes.shards = self._shards()
            warn(
                f"The optimizer's {some_of(bound)} cannot follow the parameters' declared shards. "
                "They will load only where each rank declares the shards that it has now."
            )
        return notes

    def check(self, found: Match) -> None:
        """Raises if another kind of optimizer was saved, or state that is bound to other shards."""
        saved, own = found.main.notes, type(self._optimizer).__name__
        lacking = self._lacking(found) if saved.kind not in ("", own) else []
        if lacking or (saved.kind and self._is_opaque != (saved.form == "opaque")):
            detail = f", which has no {some_of(lacking)}" if lacking else ", in another form"
            raise StateMismatchError(f"The optimizer is {own}, but {saved.kind} was saved{detail}.")
        bound = (source.optimizer.notes.shards for source in found.sources if source)
        if any(each and each != self._shards() for each in bound):
            raise StateMismatchError(
                f"{saved.kind} saved state that belongs to the shards which a rank had declared, "
                "and this rank declares others. Restore it with those, or leave out the optimizer."
            )

    def packed(self, states: Mapping[str, Any], found: Match, rest: Mapping[str, Any]) -> Any:
        """Returns the optimizer's own form of state dict, with the saved states and settings."""
        if self._is_opaque:
            if OPAQUE not in rest:
                raise StateMismatchError("The optimizer's state dict was saved in another form.")
            return rest[OPAQUE]
        if not found.main.notes.kind and (lacking := self._lacking(found)):
            warn(
                f"The saved optimizer has no {some_of(lacking)}, so they keep their defaults. Make "
                f"sure that it was {type(self._optimizer).__name__} too."
            )
        packed = {**self._packed, **rest, "param_groups": []}
        for source, own in zip(found.sources, self._packed["param_groups"], strict=True):
            positions = {key: own[key] for key in ("params", "param_names") if key in own}
            packed["param_groups"].append({**(source.settings if source else own), **positions})
        for index, handle, _ in self._handles():
            named = {name: states[name] for name in self._names.of[handle] if name in states}
            slices = self._names.slices.get(handle)
            if state := flatten(slices, named) if slices else next(iter(named.values()), {}):
                packed["state"][index] = state
        return packed

    def load(self, packed: Any) -> None:
        before = list(map(settings_of, self._optimizer.param_groups))
        self._optimizer.load_state_dict(packed)
        if self._is_opaque:
            return
        defaults = getattr(self._optimizer, "defaults", {})
        for group, settings in zip(self._optimizer.param_groups, before, strict=True):
            # Torch's optimizers fill in a setting that is newer than the checkpoint. Not all do.
            group.update({k: v for k, v in settings.items() if k in defaults and k not in group})
        self._undo_casts(packed)

    def _has_torchs_form(self, packed: Any) -> bool:
        if not is_optimizer_state(packed):
            return False
        groups, own = packed["param_groups"], self._optimizer.param_groups
        states = (packed["state"].get(index, {}) for index in parameters_in(groups))
        saved, live = ([len(group["params"]) for group in of] for of in (groups, own))
        return saved == live and all(isinstance(each, Mapping) for each in states)

    def _handles(self) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        """Yields each parameter's key in the state dict, itself and its group, unless opaque."""
        saved = [] if self._is_opaque else self._packed["param_groups"]
        for settings, group in zip(saved, self._optimizer.param_groups, strict=False):
            for index, handle in zip(settings["params"], group["params"], strict=True):
                yield index, handle, group

    def _lacking(self, found: Match) -> list[str]:
        """Returns the optimizer's settings that some saved group does not have."""
        defaults = () if self._is_opaque else getattr(self._optimizer, "defaults", ())
        saved = [source.settings for source in found.sources if source]
        return [key for key in defaults if any(key not in settings for settings in saved)]

    def _shards(self) -> str:
        """Returns a checksum of the declared shards, the same for tuples, lists and sizes."""
        declarations = [self._declared[name] for name in sorted(self._declared)]
        numbers = [int(each) for _, each in leaves(declarations)]
        return f"{checksum_of(repr(numbers).encode()):016x}"

    def _bound_to_shards(self, rest: Mapping[str, Any]) -> list[str]:
        """Names the state that may describe a declared shard, but may not lie as that does."""
        names = [dotted(path) for path, value in leaves(rest.get(OPAQUE, rest)) if _is_array(value)]
        for index, handle, _ in self._handles():
            state = self._packed["state"].get(index, {}) if is_declared_shard(handle) else {}
            for path, each in leaves(state):
                if _is_array(each) and each.shape != handle.shape:
                    names.append(f"{path[0]} of {self._names.of[handle][0]}")
        return list(dict.fromkeys(names))

    def _warn_of_lost_sharding(self, states: Mapping[str, Any], rest: Any) -> None:
        """Warns of state whose sharding neither a parameter nor a placeholder would tell."""
        odd = []
        for _, handle, group in self._handles():
            if handle in self._names.slices or is_whole_tensor(handle) or is_declared_shard(handle):
                continue
            name = self._names.of[handle][0]
            for path, value in leaves(states.get(name, {})):
                if not torch.is_tensor(value) or value.size() == handle.size():
                    continue
                if layout_key(value) and path[0] not in self._placeholders.of(handle, group):
                    odd.append(f"{path[0]} of {name}")
        for path, value in leaves(rest):
            if layout := layout_key(value):
                likes = {layout_key(p) for p in self.handles.values() if p.size() == value.size()}
                odd += [dotted(path)] if likes != {layout} else []
        if odd:
            warn(
                f"The optimizer's {some_of(dict.fromkeys(odd))} are sharded, but not like a "
                "parameter. Restore them on the same ranks, into an optimizer that has stepped."
            )

    def _undo_casts(self, packed: Mapping[str, Any]) -> None:
        """Puts back state that torch has cast, which would round fp32 moments of bf16 weights."""
        for index, handle, _ in self._handles():
            live = self._optimizer.state.get(handle, {})
            for key, value in packed["state"].get(index, {}).items():
                cast = live.get(key)
                is_pair = isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor)
                if is_pair and key != "step" and cast.dtype != value.dtype and _holds_bits(value):
                    live[key] = value.to(cast.device)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1


def _holds_bits(tensor: torch.Tensor) -> bool:
    """Whether its dtype is its real one. That of a low-bit subclass is only what it passes for."""
    return bool(layout_key(tensor)) or is_dense(tensor)


def _declared(state: dict[str, Any], parameter: torch.Tensor) -> Any:
    """Declares a parameter's state as the same shards as the parameter."""
    if not is_declared_shard(parameter):
        return state
    return mapped(state, lambda _, each: declared_like(each, parameter))


class PlaceholderOptimizerState:
    """Makes placeholders for state that does not exist yet, so that a load has somewhere to go.

    Torch finds out what they look like by stepping the optimizer, which changes it. Here a second
    one steps a dummy, once for each form of parameter.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        # Accelerate's and Lightning's wrappers keep the real one in an attribute.
        while inner := [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]:
            optimizer = inner[0]
        self._optimizer = optimizer
        self._seen: dict[Hashable, dict[str, Any]] = {}

    def of(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Returns the state that a step would give `parameter`, as zeros. Empty if unknown."""
        form = parameter.shape, parameter.dtype, parameter.device, layout_key(parameter)
        kind = id(group), form
        if kind not in self._seen:
            self._seen[kind] = self._after_a_step(parameter, group)
            for tensor in _tensors_in(self._seen[kind]):
                tensor.detach().zero_()
            return self._seen[kind]
        return dict(mapped(self._seen[kind], lambda _, tensor: _cloned(tensor)))

    def _after_a_step(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        kind, device = type(self._optimizer), parameter.device
        dummy = torch.zeros_like(parameter).requires_grad_()
        dummy.grad = torch.zeros_like(parameter)
        accepted = inspect.signature(kind).parameters
        defaults = {k: v for k, v in self._optimizer.defaults.items() if k in accepted}
        devices = [] if device.type == "cpu" else [device]
        try:
            # Stochastic rounding draws random numbers.
            with torch.random.fork_rng(devices, device_type=device.type):
                groups = [{**copy.deepcopy(settings_of(group)), "params": [dummy]}]
                second = kind(groups, **copy.deepcopy(defaults))
                second.step()
                state = second.state[dummy]
        except Exception as error:
            logger.debug("Cannot tell what state %s would create: %r", kind.__name__, error)
            return {}
        return dict(state) if isinstance(state, Mapping) else {}


def _tensors_in(state: Any) -> list[torch.Tensor]:
    """Returns the state's tensors, but not subclasses such as low-bit ones, which can do little."""
    return [
        value
        for _, value in leaves(state)
        if isinstance(value, ShardedTensor)
        or (isinstance(value, DTensor) and is_dense(local_tensor(value)))
        or (isinstance(value, torch.Tensor) and is_dense(value))
    ]


def is_blank(state: Mapping[str, Any]) -> bool:
    """Whether nothing but zeros was loaded into a placeholder."""
    # Scalars first: a step count settles it with no need to look further.
    return not any(map(_has_values, sorted(_tensors_in(state), key=lambda each: len(each.size()))))


def _has_values(tensor: torch.Tensor) -> bool:
    """Whether any element is not zero. For a DTensor, all ranks of its mesh must ask."""
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        # With CPU offload the shard is on the host, for which the mesh may have no backend.
        found = local_tensor(tensor).any().to(mesh.device_type, torch.int32)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(found, group=group)
        return bool(found)
    return any(part.any() for part in dense_parts(tensor))


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return with_local_tensors(tensor, _cloned)
    like = with_inner_tensors(tensor, _cloned)
    return tensor.clone() if like is None else like
