"""A model's state by plain names, as views of its own memory. No weights are ever gathered."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any

import torch
from torch import nn

from dcp_ext.compat.fsdp1 import fsdp1_hooks_muted
from dcp_ext.compat.internals import ShardedTensor
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import FlatSlice, flat_slices, plain_names
from dcp_ext.state.restorable import live_tensors, prepare_for_load, unrestorable
from dcp_ext.tensors.shards import declared_like, mark_parameter
from dcp_ext.tensors.ties import find_ties


def refuse_meta(targets: Mapping[str, Any]) -> None:
    """`load_state_dict` would copy into them, which does nothing."""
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
    """With what `detach` drops: which tensors are parameters, and which are declared as shards."""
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


def is_extra_state(name: object) -> bool:
    return str(name).rpartition(".")[2] == "_extra_state"


class ModelState:
    """Made anew for each save and load, because FSDP swaps parameters as it pleases."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        self.parts = parts
        self.slices: list[FlatSlice] = []
        self._raw: list[dict[str, Any]] = []
        self._raw_keys: list[dict[str, str]] = []  # of each part, by plain name
        self._values: dict[str, Any] = {}  # with a `FlatSlice` for each of FSDP1's parameters
        for part in parts:
            self._add(part)

    @property
    def names(self) -> KeysView[str]:
        return self._values.keys()

    def stored(self, names: Container[str]) -> dict[str, Any]:
        return {
            name: _as_parameter(value.whole(value.local)) if isinstance(value, FlatSlice) else value
            for name, value in self._values.items()
            if name in names
        }

    def unrestorable(self) -> dict[str, str]:
        """Returns the names whose values would not restore the model, each with the reason."""
        reasons: dict[str, str] = {}
        for part, raw in zip(self.parts, self._raw, strict=True):
            with fsdp1_hooks_muted(part):
                reasons |= unrestorable(part, raw)
        return reasons

    def versions(self) -> dict[str, Any]:
        """What a module's `load_state_dict` looks for in a state dict's `_metadata`."""
        return {
            plain(path): each
            for raw, plain in zip(self._raw, map(plain_names, self.parts), strict=True)
            for path, each in getattr(raw, "_metadata", {}).items()
        }

    def base(self, stored: Container[str]) -> dict[str, Any]:
        """What `trainable_only` leaves out."""
        return {name: value for name, value in self._values.items() if name not in stored}

    def check(self, values: Mapping[str, Any], needed: Container[str]) -> None:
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
        for part, live, keys in zip(self.parts, self._raw, self._raw_keys, strict=True):
            raw = copy.copy(live)  # for the modules' versions, which are in an attribute
            raw.clear()
            raw.update({keys[name]: value for name, value in values.items() if name in keys})
            if len(raw) < len(keys):
                raw.update({key: live[key] for key in _packed_keys(part, live) if key not in raw})
            prepare_for_load(part, raw)
            with fsdp1_hooks_muted(part):
                try:
                    outcome = part.load_state_dict(raw, strict=False)
                except RuntimeError as error:
                    raise StateMismatchError(str(error)) from error
            for key in raw.keys() & getattr(outcome, "unexpected_keys", ()):
                _load_unclaimed(key, live[key], raw[key])

    def trains(self, trained: Set[str]) -> dict[str, bool]:
        """Whether each parameter is trainable. The `trained` names count as that."""
        return {
            name: handle.requires_grad or not trained.isdisjoint(names)
            for names, handle in self._parameters()
            for name in names
        }

    def changing(self, trained: Set[str]) -> set[str]:
        """Trainable parameters and their modules' buffers, running statistics, and extra state."""
        trains = self.trains(trained)
        owners = {name.rpartition(".")[0] for name, is_trained in trains.items() if is_trained}
        owners.update(
            plain(path)
            for part, plain in zip(self.parts, map(plain_names, self.parts), strict=True)
            for path, module in part.named_modules(remove_duplicate=False)
            if getattr(module, "track_running_stats", False)
        )
        return {
            name
            for name in self.names
            if trains.get(name, name.rpartition(".")[0] in owners or is_extra_state(name))
        }

    def _parameters(self) -> Iterator[tuple[list[str], nn.Parameter]]:
        """Each with its names, of which a tied one has several."""
        yield from ((each.names, each.handle) for each in self.slices)
        names: dict[nn.Parameter, list[str]] = defaultdict(list)
        for part, keys in zip(self.parts, self._raw_keys, strict=True):
            plain = plain_names(part)
            for key, parameter in part.named_parameters(remove_duplicate=False):
                names[parameter] += [plain(key)] * (plain(key) in keys)
        yield from ((each, parameter) for parameter, each in names.items())

    def _add(self, part: nn.Module) -> None:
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
        self._raw.append(raw)
        self._raw_keys.append(keys)
        self._values |= values


def _load_unclaimed(key: str, own: Any, saved: Any) -> None:
    """Loads what a state dict hook has renamed or added, and no module has taken back."""
    if isinstance(own, torch.Tensor):
        own.detach().copy_(saved)
    elif isinstance(own, str | int) and own != saved:
        raise StateMismatchError(
            f"{key!r} was saved as {saved!r}, but the model has {own!r} and no hook that loads it."
        )


def _packed_keys(model: nn.Module, state_dict: Mapping[str, Any]) -> list[str]:
    """Returns the keys of modules that have state but no tensors, as torch.ao's quantized layers.

    Those fail on a state dict that lacks their keys, even if it is not loaded strictly.
    """
    plain = plain_names(model)
    packed = {plain(path) for path, module in model.named_modules() if not live_tensors(module)}
    return [key for key in state_dict if plain(key).rpartition(".")[0] in packed]


def _as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    mark_parameter(tensor)
    return tensor


def _is_one(first: Any, second: Any) -> bool:
    return first is second or bool(find_ties({0: first, 1: second}))
