"""A model's state by plain names, as views of its own memory. No weights are ever gathered."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.torch_compat import ShardedTensor, fsdp1_hooks_muted
from dcp_ext.training.parameters import flat_slices, plain_names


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


class ModelState:
    """Made anew for each save and load, because FSDP swaps parameters as it pleases."""

    def __init__(self, model: nn.Module, *, trainable_only: bool) -> None:
        self._model = model
        with fsdp1_hooks_muted(model):
            self._raw = model.state_dict()  # FSDP2 also puts its sharded parameters back.
        plain = plain_names(model)
        self.slices = flat_slices(model)
        self._sliced = {name: each for each in self.slices for name in each.names}
        self._raw_keys = {
            plain(key): key
            for key in self._raw
            if plain(key) not in self._sliced and key.rpartition(".")[2] != "_flat_param"
        }
        self._stored = [*self._sliced, *self._raw_keys]
        self._base: list[str] = []
        if trainable_only:
            changing = self._changing()
            self._base = [name for name in self._stored if name not in changing]
            self._stored = [name for name in self._stored if name in changing]

    def stored(self) -> dict[str, Any]:
        return {
            name: each.whole(each.local) if (each := self._sliced.get(name)) else self._value(name)
            for name in self._stored
        }

    def versions(self) -> dict[str, Any]:
        """What a module's `load_state_dict` looks for in a state dict's `_metadata`."""
        plain = plain_names(self._model)
        return {plain(path): each for path, each in getattr(self._raw, "_metadata", {}).items()}

    def base(self) -> dict[str, Any]:
        """What `trainable_only` leaves out, with a `FlatSlice` for each of FSDP1's parameters."""
        return {name: self._sliced.get(name) or self._value(name) for name in self._base}

    def load(self, values: Mapping[str, Any]) -> None:
        if missing := [name for name in self._stored if name not in values]:
            raise StateMismatchError(f"The model's state lacks {some_of(missing)}.")
        if unknown := values.keys() - self._sliced.keys() - self._raw_keys.keys():
            raise StateMismatchError(f"The model has no {some_of(sorted(unknown))}.")
        refuse_meta({name: self._value(name) for name in values if name in self._raw_keys})
        raw = copy.copy(self._raw)  # for the modules' versions, which are in an attribute
        raw.clear()
        for name, value in values.items():
            if each := self._sliced.get(name):
                each.copy_into(each.local, value)
            else:
                raw[self._raw_keys[name]] = value
        for each in self.slices:
            # After a forward pass with no backward pass, FSDP1 would reuse its gathered copy.
            for gathered in each.unit.gathered:
                gathered.untyped_storage().resize_(0)
        with fsdp1_hooks_muted(self._model):
            try:
                self._model.load_state_dict(raw, strict=False)
            except RuntimeError as error:
                raise StateMismatchError(str(error)) from error

    def _value(self, name: str) -> Any:
        return self._raw[self._raw_keys[name]]

    def _changing(self) -> set[str]:
        """Trainable parameters and their modules' buffers, running statistics, and extra state."""
        plain = plain_names(self._model)
        trains = {name: each.handle.requires_grad for name, each in self._sliced.items()}
        for key, parameter in self._model.named_parameters(remove_duplicate=False):
            if plain(key) in self._raw_keys:
                trains[plain(key)] = parameter.requires_grad
        owners = {name.rpartition(".")[0] for name, is_trained in trains.items() if is_trained}
        if not owners:
            raise ValueError("trainable_only=True, but no parameter requires a gradient.")
        owners.update(
            plain(path)
            for path, module in self._model.named_modules(remove_duplicate=False)
            if getattr(module, "track_running_stats", False)
        )
        return {
            name
            for name in self._stored
            for owner, _, last in [name.rpartition(".")]
            if trains.get(name, owner in owners or last == "_extra_state")
        }
