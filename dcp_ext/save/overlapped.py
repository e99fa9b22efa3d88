"""The part of a snapshot that is copied beside the next forward and backward pass.

Nothing keeps other code from changing those tensors meanwhile, and a tensor's version does not show
every change. So their words are summed at the call, and the copies must have the same sums.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dcp_ext.engine.resources import fair_share
from dcp_ext.errors import CheckpointError, some_of
from dcp_ext.save.staging import TensorCopy, copy_now
from dcp_ext.tensors.buffers import MiB
from dcp_ext.tensors.views import memory_of
from dcp_ext.threads import side_by_side

_ROW = 8192  # bytes. Sums of rows and of columns also show values that have changed places.
# A device's copies queue in order. So few and small ones let a loop's `loss.item()` through.
_PIECE, _PIECES_IN_FLIGHT = 32 * MiB, 2


class _Deferred(NamedTuple):
    """A tensor's whole rows, as matrices of 64-bit words."""

    key: str
    source: torch.Tensor
    target: torch.Tensor
    sums: torch.Tensor  # of the source's columns and rows at the call, on its device


def can_overlap(tensor: torch.Tensor) -> bool:
    """Whether it has at least one row of words."""
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    is_aligned = int(tensor.storage_offset()) * tensor.itemsize % 8 == 0
    return is_plain and is_aligned and tensor.nbytes >= _ROW


class OverlappedCopies:
    """Made on training's thread, where it takes the sums. Another calls `copy`, then `check`."""

    def __init__(self, copies: Sequence[TensorCopy]) -> None:
        self._deferred: list[_Deferred] = []
        self._copied: list[_Deferred] = []
        ends = []
        for key, *tensors in copies:
            source, target = (each.detach().view(-1).view(torch.uint8) for each in tensors)
            size = len(source) - len(source) % _ROW
            ends += [TensorCopy(key, source[size:], target[size:])] if len(source) > size else []
            source, target = (
                t[:size].view(torch.int64).view(-1, _ROW // 8) for t in (source, target)
            )
            sums = torch.cat([source.sum(0), source.sum(1)])
            self._deferred.append(_Deferred(key, source, target, sums))
        copy_now(ends)
        devices = {each.source.device for each in self._deferred if not each.source.is_cpu}
        self._streams = {device: torch.Stream(device) for device in devices}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.accelerator.current_stream(device))

    def copy(self) -> None:
        """Returns when training may change the tensors."""
        deferred, self._deferred = self._deferred, []
        for each in deferred:
            if not each.source.untyped_storage().nbytes():
                raise _changed([each.key])
            if each.source.is_cpu:  # Torch would start a team of threads.
                np.copyto(each.target.numpy().reshape(-1).view(np.uint8), memory_of(each.source))  # type: ignore[arg-type]
                self._copied.append(each._replace(source=each.target))
        for device, stream in self._streams.items():
            with stream:
                self._download([each for each in deferred if each.source.device == device], stream)

    def check(self) -> None:
        """Raises unless the copies hold what the tensors held at the call."""
        changed = []

        def compare(each: _Deferred) -> None:
            words = each.target.numpy()
            if not np.array_equal(np.concatenate([words.sum(0), words.sum(1)]), each.sums.numpy()):
                changed.append(each.key)

        side_by_side(compare, self._copied, fair_share(1, spare=True))
        if changed:
            raise _changed(sorted(changed))

    def _download(self, deferred: list[_Deferred], stream: torch.Stream) -> None:
        in_flight: deque[Any] = deque()
        try:
            for each in deferred:
                pieces = (tensor.split(_PIECE // _ROW) for tensor in (each.source, each.target))
                for source, target in zip(*pieces, strict=True):
                    target.copy_(source, non_blocking=True)
                    in_flight.append(stream.record_event())
                    if len(in_flight) == _PIECES_IN_FLIGHT:
                        in_flight.popleft().synchronize()
            sums = torch.cat([each.sums for each in deferred]).cpu()
        finally:
            stream.synchronize()
        for each, own in zip(deferred, sums.split([len(d.sums) for d in deferred]), strict=True):
            self._copied.append(each._replace(source=each.target, sums=own))


def _changed(keys: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{some_of(keys)} changed before an overlapped snapshot had them, so the step was not "
        "saved. Call wait_for_snapshot() before code that changes weights outside optimizer.step()."
    )
