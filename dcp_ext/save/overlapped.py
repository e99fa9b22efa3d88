"""The part of a snapshot that is copied beside the next forward and backward pass.

Nothing keeps other code from changing those tensors meanwhile, and a tensor's version does not show
every change. So each is hashed at the call, where it lies, and its copy must have the same hash.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dcp_ext.engine.resources import fair_share
from dcp_ext.errors import CheckpointError, some_of
from dcp_ext.save.staging import TensorCopy, copy_now
from dcp_ext.tensors.buffers import Bytes, MiB, checksum
from dcp_ext.tensors.views import bytes_of
from dcp_ext.threads import side_by_side

_ROW = 8192  # bytes
# A device's copies queue in order. So few and small ones let a loop's `loss.item()` through.
_PIECE, _PIECES_IN_FLIGHT = 32 * MiB, 2
# A device multiplies the 32-bit words of each row by these, and sums them modulo 2**64. A changed
# row keeps its sum with a chance of at most 2**-32. Plain sums would miss swaps and sign changes.
_FACTORS = np.random.default_rng(0).integers(2**64, size=_ROW // 4, dtype=np.uint64).view(np.int64)


@dataclass
class _Deferred:
    """A tensor's whole rows, as bytes. It has a `digest` on the host, and `sums` on a device."""

    key: str
    source: torch.Tensor | None  # until it has been copied
    target: torch.Tensor
    digest: int | None = None
    sums: torch.Tensor | None = None

    def is_unchanged(self) -> bool:
        copy: Bytes = self.target.numpy()
        if self.sums is None:
            return checksum([copy]) == self.digest
        sums = np.einsum("ij,j->i", copy.view(np.int32).reshape(-1, len(_FACTORS)), _FACTORS)
        return np.array_equal(sums, self.sums.numpy())


def can_overlap(tensor: torch.Tensor) -> bool:
    """Whether its memory is at least one row of words."""
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    is_aligned = int(tensor.storage_offset()) * tensor.itemsize % 4 == 0
    return is_plain and is_aligned and tensor.nbytes >= _ROW


class OverlappedCopies:
    """Made on training's thread, where it hashes. Another thread calls `copy`, then `check`."""

    def __init__(self, copies: Sequence[TensorCopy]) -> None:
        devices = {each.source.device for each in copies if not each.source.is_cpu}
        factors = {device: torch.from_numpy(_FACTORS).to(device) for device in devices}
        self._deferred, ends = list[_Deferred](), []
        for key, *tensors in copies:
            source, target = (each.detach().view(-1).view(torch.uint8) for each in tensors)
            size = len(source) - len(source) % _ROW
            ends += [TensorCopy(key, source[size:], target[size:])] if len(source) > size else []
            self._deferred.append(_Deferred(key, source[:size], target[:size]))
        copy_now(ends)  # It waits for the device, so it comes before the sums.
        for each in self._deferred:
            if (source := _source_of(each)).is_cpu:
                each.digest = checksum([bytes_of(source)])
            else:
                rows = source.view(torch.int32).view(-1, len(_FACTORS)).split(_PIECE // _ROW)
                each.sums = torch.cat([(some * factors[source.device]).sum(1) for some in rows])
        self._streams = {device: torch.Stream(device) for device in devices}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.accelerator.current_stream(device))

    def copy(self) -> None:
        """Returns when training may change the tensors."""
        for device, stream in self._streams.items():
            with stream:
                there = [
                    e for e in self._deferred if e.sums is not None and e.sums.device == device
                ]
                _download(there, stream)
        for each in self._deferred:
            if each.sums is None:  # Torch would start a team of threads.
                np.copyto(each.target.numpy(), bytes_of(_source_of(each)))
            each.source = None

    def check(self) -> None:
        """Raises unless the copies hold what the tensors held at the call."""
        changed = []

        def compare(each: _Deferred) -> None:
            if not each.is_unchanged():
                changed.append(each.key)

        side_by_side(compare, self._deferred, fair_share(1, spare=True))
        if changed:
            raise _changed(sorted(changed))


def _download(deferred: list[_Deferred], stream: torch.Stream) -> None:
    """Brings one device's tensors to the host, and then their sums."""
    in_flight: deque[Any] = deque()
    try:
        for each in deferred:
            pieces = _source_of(each).split(_PIECE), each.target.split(_PIECE)
            for source, target in zip(*pieces, strict=True):
                target.copy_(source, non_blocking=True)
                in_flight.append(stream.record_event())
                if len(in_flight) == _PIECES_IN_FLIGHT:
                    in_flight.popleft().synchronize()
        on_device = [each.sums for each in deferred if each.sums is not None]
        on_host = torch.cat(on_device).cpu().split(list(map(len, on_device)))
    finally:
        stream.synchronize()
    for each, sums in zip(deferred, on_host, strict=True):
        each.sums = sums


def _source_of(deferred: _Deferred) -> torch.Tensor:
    if deferred.source is None or not deferred.source.untyped_storage().nbytes():
        raise _changed([deferred.key])
    return deferred.source


def _changed(keys: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{some_of(keys)} changed before an overlapped snapshot had them, so the step was not "
        "saved. Call wait_for_snapshot() before code that changes weights outside optimizer.step()."
    )
