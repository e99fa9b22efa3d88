"""Checks on what a model needs but no checkpoint holds: frozen weights, non-persistent buffers."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from dcp_ext.compat.internals import (
    global_shape,
    is_declared_shard,
    is_whole_tensor,
    unsaved_buffers,
)
from dcp_ext.errors import some_of, warn
from dcp_ext.state.parameters import FlatSlice, plain_names
from dcp_ext.state.pretrained import constructed_buffers, has_grown, initialised_buffer, library_of
from dcp_ext.tensors.buffers import MiB, checksum_of
from dcp_ext.tensors.shards import local_chunks, shards_of
from dcp_ext.tensors.views import is_dense

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 4 * MiB  # elements, each of which is widened to 8 bytes

_Groups = tuple[dist.ProcessGroup, ...]


def fingerprint(base: Mapping[str, Any]) -> str:
    """Hashes tensors, alike under any sharding and device. Ranks that share one all call it."""
    sums: dict[_Groups, int] = defaultdict(int)
    total = 0
    for name, value in base.items():
        if not isinstance(value, torch.Tensor | FlatSlice):
            continue
        shape = value.shape if isinstance(value, FlatSlice) else global_shape(value)
        seed = checksum_of(f"{name}{list(shape)}".encode())
        groups, parts = _parts(name, value)
        total += seed
        sums[groups] += (seed | 1) * sum(_weighted_sum(part, row) for row, part in parts)
    for groups, partial in sums.items():
        for group in groups:
            partials = [0] * group.size()
            dist.all_gather_object(partials, partial, group)
            partial = sum(partials)
        total += partial
    return f"{total % 2**64:016x}"


def _parts(
    name: str, value: torch.Tensor | FlatSlice
) -> tuple[_Groups, list[tuple[int, torch.Tensor]]]:
    """Returns the groups over which `value` is sharded, and this rank's parts by first row."""
    if isinstance(value, FlatSlice):
        parts = [(box.offsets[0], part) for box, part in value.boxes(value.local)]
        return (value.unit.group,) if value.unit.group else (), parts
    if not isinstance(value, DTensor):
        return (), [] if is_declared_shard(value) else [(0, value)]  # It names no group.
    mesh = value.device_mesh
    if mesh.get_coordinate() is None:
        return (), []
    sharded = [dim for dim, each in enumerate(value.placements) if not each.is_replicate()]
    shards = shards_of(name, value, local_chunks(name, value))
    parts = [(box.offsets[0] if box.offsets else 0, part) for box, part in shards]
    return tuple(map(mesh.get_group, sharded)), parts


def _weighted_sum(part: torch.Tensor, first_row: int) -> int:
    """Adds up each row's raw bits, times an odd number that depends on the row."""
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


def buffer_fingerprints(parts: Sequence[nn.Module]) -> dict[str, str]:
    """Fingerprints the non-persistent buffers, by name and shape, since a cache may grow."""
    return {
        _labelled(name, buffer): fingerprint({name: buffer})
        for name, buffer, *_ in _unsaved(parts)
        if not buffer.is_meta
    }


def mend_unsaved_buffers(parts: Sequence[nn.Module], saved: Mapping[str, str]) -> None:
    """Computes what `to_empty` has left arbitrary, where the model can, and warns of the rest.

    `saved` has the fingerprints that the buffers had in the job that saved, if it recorded any.
    """
    names = []
    for name, buffer, key, lineage in _unsaved(parts):
        known = saved.get(_labelled(name, buffer))
        if buffer.is_meta:
            names.append(name)
        elif not known or known != fingerprint({name: buffer}):
            fresh = None if has_grown(lineage[-1]) else initialised_buffer(key, lineage)
            if fresh is not None and not _is_close(buffer, fresh):
                _set(buffer, fresh)
            if known and known != fingerprint({name: buffer}):
                names.append(name)
    if names:
        warn(
            f"The buffers {some_of(names)} are not persistent, so they were not loaded, and they "
            "differ from what the model had when it was saved. If it was on the meta "
            "device, compute them again after to_empty(). If you changed them, all is well."
        )


def _labelled(name: str, buffer: torch.Tensor) -> str:
    return f"{name} {buffer.dtype} {list(buffer.shape)}"


def _unsaved(
    parts: Sequence[nn.Module],
) -> Iterator[tuple[str, torch.Tensor, str, list[nn.Module]]]:
    """Yields each non-persistent buffer with its name, its key, and the modules that lead to it."""
    for part in parts:
        modules = dict(part.named_modules())
        found = [(at, *each) for at, module in modules.items() for each in unsaved_buffers(module)]
        plain = plain_names(part) if found else str
        for at, key, buffer in found:
            if is_whole_tensor(buffer) and is_dense(buffer):
                steps = at.split(".") if at else []
                lineage = [modules[".".join(steps[:end])] for end in range(len(steps) + 1)]
                yield plain(".".join([*steps, key])), buffer, key, lineage


def initialise_buffers(model: nn.Module) -> None:
    """Computes a pretrained model's non-persistent buffers, as `from_pretrained` does."""
    left, constructed = [], functools.cache(constructed_buffers)
    for name, buffer, key, lineage in _unsaved([model]):
        owner = next((each for each in lineage if library_of(each) == "diffusers"), None)
        if owner is None:
            fresh = initialised_buffer(key, lineage)
        else:
            own_key = next(at for at, each in owner.named_buffers() if each is buffer)
            fresh = constructed(owner).get(plain_names(owner)(own_key))
        if not _set(buffer, fresh):
            left.append(name)
    if left:
        warn(
            f"The buffers {some_of(left)} are in no file, and could not be computed. If the model "
            "was on the meta device, set them yourself."
        )


def _set(buffer: torch.Tensor, fresh: torch.Tensor | None) -> bool:
    """Copies `fresh` into `buffer`. Returns False if there is none of the right shape."""
    if fresh is None or fresh.shape != buffer.shape:
        return False
    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
        buffer.copy_(fresh)
    return True


def _is_close(buffer: torch.Tensor, fresh: torch.Tensor) -> bool:
    """Compares loosely, because the model may have been cast to fewer bits and back."""
    own = buffer.to("cpu", torch.complex128)
    return fresh.shape == own.shape and torch.allclose(own, fresh.to(own), 0.01, 0, True)
