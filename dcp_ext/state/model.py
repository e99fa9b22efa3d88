"""A model's state by plain names, as views of its own memory. No weights are ever gathered."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import nn

from dcp_ext.compat.fsdp1 import fsdp1_hooks_muted
from dcp_ext.compat.internals import ShardedTensor
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import FlatSlice, flat_slices, plain_names
from dcp_ext.state.restorable import (
    is_extra_state,
    live_tensors,
    mode_for_load,
    prepare_for_load,
    unrestorable,
)
from dcp_ext.tensors.shards import declared_like, find_ties, mark_parameter


def refuse_meta(targets: Mapping[str, Any]) -> None:
    """Raises for targets on the meta device, where `load_state_dict` would silently do nothing."""
    if keys := [key for key, target in targets.items() if _is_meta(target)]:
        raise StateMismatchError(
            f"The model's {some_of(keys)} are on the meta device, which holds no values. Call "
            "model.to_empty(device=...) first."
        )


def _is_meta(value: Any) -> bool:
    if isinstance(value, ShardedTensor):  # Its own `is_meta` raises unless it has one shard here.
        return any(shard.tensor.is_meta for shard in value.local_shards())
    return isinstance(value, torch.Tensor) and value.is_meta


def state_dict_of(model: nn.Module) -> dict[str, Any]:
    """Returns the model's state dict, in which parameters and declared shards are still marked."""
    state_dict = model.state_dict()  # FSDP2 also puts its sharded parameters back.
    live = live_tensors(model)
    if not state_dict.keys() >= live.keys():
        plain = plain_names(model)
        by_name = {plain(key): tensor for key, tensor in live.items()}
        live = {key: by_name[name] for key in state_dict if (name := plain(key)) in by_name}
    for key, tensor in live.items():
        if isinstance(state_dict[key], torch.Tensor):
            state_dict[key] = declared_like(state_dict[key], tensor)
            if isinstance(tensor, nn.Parameter):
                mark_parameter(state_dict[key], is_trained=tensor.requires_grad)
    return state_dict


class _ModelPart(NamedTuple):
    """One of the modules that make up the model on this rank."""

    module: nn.Module
    plain: Callable[[str], str]  # from a key to its plain name
    raw: dict[str, Any]  # its own state dict
    keys: dict[str, str]  # of `raw`, by plain name


class ModelState:
    """A model's values by plain name. FSDP swaps parameters, so each save or load makes one."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        self.parts = parts
        self.slices: list[FlatSlice] = []
        self._parts: list[_ModelPart] = []
        self._values: dict[str, Any] = {}  # with a `FlatSlice` for each of FSDP1's parameters
        for part in parts:
            self._add(part)

    @property
    def names(self) -> KeysView[str]:
        return self._values.keys()

    def stored(self, names: Container[str]) -> dict[str, Any]:
        """Returns the values of those names, in the form in which DCP saves them."""
        stored = {name: value for name, value in self._values.items() if name in names}
        for name, value in stored.items():
            if isinstance(value, FlatSlice):
                stored[name] = value.whole(value.local)
                mark_parameter(stored[name])
        return stored

    def unrestorable(self) -> dict[str, str]:
        """Returns the names whose values would not restore the model, each with the reason."""
        reasons: dict[str, str] = {}
        for part in self._parts:
            with fsdp1_hooks_muted(part.module):
                reasons |= unrestorable(part.module, part.raw)
        return reasons

    def versions(self) -> dict[str, Any]:
        """Returns the modules' versions, which `load_state_dict` looks for in `_metadata`."""
        return {
            part.plain(path): each
            for part in self._parts
            for path, each in getattr(part.raw, "_metadata", {}).items()
        }

    def base(self, stored: Container[str]) -> dict[str, Any]:
        """Returns the values that `trainable_only` leaves out."""
        return {name: value for name, value in self._values.items() if name not in stored}

    def check(self, values: Mapping[str, Any], needed: Container[str]) -> None:
        """Raises unless `values` has all `needed` names, and only such as the model can load."""
        if missing := [name for name in self.names if name in needed and name not in values]:
            raise StateMismatchError(f"The model's state lacks {some_of(missing)}.")
        if unknown := values.keys() - self.names:
            raise StateMismatchError(f"The model has no {some_of(sorted(unknown))}.")
        refuse_meta({name: self._values[name] for name in values})

    def load(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(each := self._values[name], FlatSlice):
                each.copy_into(each.local, value)
        for each in self.slices:
            # After a forward pass with no backward pass, FSDP1 would reuse its gathered copy.
            for gathered in each.unit.gathered:
                gathered.untyped_storage().resize_(0)
        for part in self._parts:
            _load_part(part, values)

    def trains(self, trained: Set[str]) -> dict[str, bool]:
        """Returns whether each parameter is trainable. The `trained` names count as that."""
        return {
            name: handle.requires_grad or not trained.isdisjoint(names)
            for names, handle in self._parameters()
            for name in names
        }

    def changing(self, trained: Set[str]) -> set[str]:
        """Names the trainable parameters, their modules' buffers, statistics and extra state."""
        trains = self.trains(trained)
        owners = {name.rpartition(".")[0] for name, is_trained in trains.items() if is_trained}
        owners.update(
            part.plain(path)
            for part in self._parts
            for path, module in part.module.named_modules(remove_duplicate=False)
            if getattr(module, "track_running_stats", False)
        )
        return {
            name
            for name in self.names
            if trains.get(name, name.rpartition(".")[0] in owners or is_extra_state(name))
        }

    def _parameters(self) -> Iterator[tuple[list[str], nn.Parameter]]:
        """Yields each parameter with its names, of which a tied one has several."""
        yield from ((each.names, each.handle) for each in self.slices)
        names: dict[nn.Parameter, list[str]] = defaultdict(list)
        for part in self._parts:
            for key, parameter in part.module.named_parameters(remove_duplicate=False):
                name = part.plain(key)
                names[parameter] += [name] if name in part.keys else []
        yield from ((each, parameter) for parameter, each in names.items())

    def _add(self, part: nn.Module) -> None:
        """Takes in a part's values. Raises if another part has other values by those names."""
        with fsdp1_hooks_muted(part):
            raw = state_dict_of(part)
        plain, slices = plain_names(part), flat_slices(part)
        values: dict[str, Any] = {name: each for each in slices for name in each.names}
        keys = {
            name: key
            for key in raw
            if (name := plain(key)) not in values and key.rpartition(".")[2] != "_flat_param"
        }
        values |= {name: raw[key] for name, key in keys.items()}
        shared = [name for name in values if name in self._values]
        if clashes := [name for name in shared if not _is_one(values[name], self._values[name])]:
            raise ValueError(
                f"Two parts of the model have different values named {some_of(clashes)}. Each "
                "part must keep the names that its layers have in the whole model."
            )
        self.slices += slices
        self._parts.append(_ModelPart(part, plain, raw, keys))
        self._values |= values


def _load_part(part: _ModelPart, values: Mapping[str, Any]) -> None:
    """Passes the part's `values` to its `load_state_dict`, under its own keys."""
    raw = copy.copy(part.raw)  # for the modules' versions, which are in an attribute
    raw.clear()
    raw.update({part.keys[name]: value for name, value in values.items() if name in part.keys})
    if len(raw) < len(part.keys):
        raw.update({key: part.raw[key] for key in _packed_keys(part) if key not in raw})
    prepare_for_load(part.module, raw)
    with fsdp1_hooks_muted(part.module), mode_for_load(part.raw):
        try:
            outcome = part.module.load_state_dict(raw, strict=False)
        except RuntimeError as error:
            raise StateMismatchError(str(error)) from error
        for key in raw.keys() & getattr(outcome, "unexpected_keys", ()):
            _load_unclaimed(key, part.raw[key], raw[key])


def _load_unclaimed(key: str, own: Any, saved: Any) -> None:
    """Loads what a state dict hook has renamed or added, and no module has taken back."""
    if isinstance(own, torch.Tensor):
        own.detach().copy_(saved)
    elif isinstance(own, str | int) and own != saved:
        raise StateMismatchError(
            f"{key!r} was saved as {saved!r}, but the model has {own!r} and no hook that loads it."
        )


def _packed_keys(part: _ModelPart) -> list[str]:
    """Returns the keys of modules that have state but no tensors, as torch.ao's quantized layers.

    Those fail on a state dict that lacks their keys, even if it is not loaded strictly.
    """
    packed = {part.plain(at) for at, each in part.module.named_modules() if not live_tensors(each)}
    return [key for key in part.raw if part.plain(key).rpartition(".")[0] in packed]


def _is_one(first: Any, second: Any) -> bool:
    return first is second or bool(find_ties({0: first, 1: second}))
