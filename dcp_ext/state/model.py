"""A model's state by plain names, as views of its own memory. No weights are ever gathered."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from dcp_ext.compat.fsdp1 import fsdp1_hooks_muted
from dcp_ext.compat.internals import ShardedTensor, local_chunks
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import FlatSlice, flat_slices, plain_names
from dcp_ext.tensors.buffers import MiB, as_bytes, checksum
from dcp_ext.tensors.views import is_dense

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 4 * MiB  # elements, each of which is widened to 8 bytes

_Groups = tuple[dist.ProcessGroup, ...]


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


def fingerprint(base: Mapping[str, Any]) -> str:
    """Collective over the ranks that share the weights."""
    sums: dict[_Groups, int] = defaultdict(int)
    total = 0
    for name, value in base.items():
        if not isinstance(value, torch.Tensor | FlatSlice):
            continue
        seed = checksum([as_bytes(f"{name}{list(value.shape)}".encode())])
        groups, parts = _parts(value)
        total += seed
        sums[groups] += (seed | 1) * sum(_weighted_sum(part, row) for row, part in parts)
    for groups, partial in sums.items():
        for group in groups:
            partials = [0] * group.size()
            dist.all_gather_object(partials, partial, group)
            partial = sum(partials)
        total += partial
    return f"{total % 2**64:016x}"


def _parts(value: torch.Tensor | FlatSlice) -> tuple[_Groups, list[tuple[int, torch.Tensor]]]:
    """The groups over which `value` is sharded, and this rank's parts with their first rows."""
    if isinstance(value, FlatSlice):
        parts = [(box.offsets[0], part) for box, part in value.boxes(value.local)]
        return (value.unit.group,) if value.unit.group else (), parts
    if not isinstance(value, DTensor):
        return (), [(0, value)]
    mesh = value.device_mesh
    if mesh.get_coordinate() is None:
        return (), []
    sharded = [dim for dim, each in enumerate(value.placements) if not each.is_replicate()]
    row = local_chunks(value)[0].offsets[0] if value.dim() else 0
    return tuple(map(mesh.get_group, sharded)), [(row, value.to_local())]


def _weighted_sum(part: torch.Tensor, first_row: int) -> int:
    """Each row's sum of raw bits, times an odd number that depends on the row."""
    if not is_dense(part) or part.is_meta or not part.numel():
        return 0
    part = torch.atleast_1d(part.detach())
    part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
    bits = part.view(_INTEGERS[part.itemsize])
    runs = bits.split(max(1, _AT_ONCE // bits[0].numel()))
    rows = torch.cat([run.reshape(len(run), -1).sum(1, dtype=torch.int64) for run in runs])
    numbers = torch.arange(first_row + 1, first_row + 1 + len(rows), device=part.device)
    mixed = numbers * 0x2545F4914F6CDD1D
    return int((rows * ((mixed ^ (mixed >> 29)) | 1)).sum())
