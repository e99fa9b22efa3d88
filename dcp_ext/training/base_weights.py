"""A fingerprint of the weights that `trainable_only` leaves out, equal under every sharding.

It is a sum over all elements, so each rank adds up its own and only integers travel.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dcp_ext.format.buffers import MiB, as_bytes, checksum
from dcp_ext.format.tensors import is_dense
from dcp_ext.torch_compat import local_chunks
from dcp_ext.training.parameters import FlatSlice

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 4 * MiB  # elements, each of which is widened to 8 bytes

_Groups = tuple[dist.ProcessGroup, ...]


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
