"""One piece of host memory for all tensors of a snapshot.

Torch's pinned allocator would round each tensor up to a power of two, and never give it back. And
torch would share each tensor with another process by a file descriptor of its own.
"""

import ctypes
import io
import mmap
import os
import pickle
import shutil
import weakref
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from dcp_ext.compat.internals import shared_bytes
from dcp_ext.compat.workarounds import CopyIndex
from dcp_ext.engine.resources import fair_share
from dcp_ext.errors import CheckpointError, warn
from dcp_ext.tensors.buffers import Bytes, MiB, aligned_bytes, cut
from dcp_ext.tensors.devices import beside_graph_capture
from dcp_ext.tensors.views import is_dense
from dcp_ext.threads import in_background, side_by_side

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_FAULTED_AT_ONCE = 64 * MiB


class Slab:
    """The memory of a snapshot. It is freed with the last array or tensor made from it."""

    def __init__(self, size: int, *, is_shared: bool, pinned_for: torch.device | None) -> None:
        self.size, self.kind = size, (is_shared, pinned_for)
        if is_shared:
            if (free := shutil.disk_usage("/dev/shm").free) < size:
                raise CheckpointError(
                    f"A snapshot for the background process needs {size} bytes of /dev/shm, and "
                    f"{free} are free. Enlarge it, or use background_type='thread'."
                )
            self.memory = shared_bytes(size)
        elif pinned_for:
            self.memory = torch.frombuffer(_mapping_to_pin(size), dtype=torch.uint8)
        else:
            self.memory = torch.from_numpy(aligned_bytes(size))
        if is_shared or pinned_for:
            _fault_in(self.memory.numpy())
        self.__array_interface__: dict[str, Any] = self.memory.numpy().__array_interface__
        self._lent: weakref.ref[Bytes] | None = None
        self.is_pinned = pinned_for is not None and _pin(self.memory, pinned_for)
        if pinned_for:
            device = pinned_for if self.is_pinned else None
            weakref.finalize(self, _release, self.memory, device, os.getpid()).atexit = False

    @property
    def is_lent(self) -> bool:
        return self._lent is not None and self._lent() is not None

    def lend(self) -> Bytes:
        """The memory, which counts as lent until nothing refers to any part of it."""
        self._lent = weakref.ref(lent := np.asarray(self))
        return lent


def tensor_at(memory: Bytes, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    """A tensor in `memory` with a storage of its own, or `torch.save` would take all along."""
    if not shape.numel():
        return torch.empty(shape, dtype=dtype, device="cpu")
    data = memory[offset : offset + shape.numel() * dtype.itemsize]
    return torch.from_numpy(data).view(dtype).view(shape).detach()


def can_pin(device: torch.device) -> bool:
    return device.type == "cuda"


def _mapping_to_pin(size: int) -> mmap.mmap:
    """A private mapping, since only that gets huge pages, which CUDA pins far faster."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_DONTFORK)  # A fork would copy all of it, since it is pinned.
    with suppress(OSError):  # The kernel may have none.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _fault_in(memory: Bytes) -> None:
    """Has several threads make the pages, where pinning or copying would make them one by one."""
    parts = cut(memory, _FAULTED_AT_ONCE)
    side_by_side(lambda part: part[:: mmap.PAGESIZE].fill(0), parts, fair_share(1))


def _pin(memory: torch.Tensor, device: torch.device) -> bool:
    if code := _call_cuda(device, "cudaHostRegister", memory.data_ptr(), len(memory), _PORTABLE):
        warn(
            f"A snapshot of {len(memory)} bytes could not be pinned (CUDA error {code}), so "
            "training waits longer for it. `dcp-ext doctor` shows the limits."
        )
    return not code


def _release(memory: torch.Tensor, pinned_for: torch.device | None, owner: int) -> None:
    if os.getpid() != owner:
        # A forked child lacks the mapping. Unmapping it would take what is there now.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    elif pinned_for:
        _call_cuda(pinned_for, "cudaHostUnregister", memory.data_ptr())


def _call_cuda(device: torch.device, name: str, *arguments: int) -> int:
    """Calls CUDA on a new thread, since it reports a failure again at a thread's next kernel."""

    @beside_graph_capture()
    def call() -> int:
        torch.cuda.set_device(device)
        return int(getattr(torch.cuda.cudart(), name)(*arguments))

    return in_background(call, "pin").result()


class SharedSnapshot(dict[str, Any]):
    """A snapshot in a shared slab, which reaches another process by one file descriptor."""

    def __init__(self, snapshot: dict[str, Any], slab: Slab) -> None:
        super().__init__(snapshot)
        _Pickler(stream := io.BytesIO(), slab.memory).dump(snapshot)
        self.packed = slab.memory, stream.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, memory: torch.Tensor) -> None:
        super().__init__(stream)
        self._start, self._size = memory.data_ptr(), len(memory)

    def persistent_id(self, value: object) -> object:
        if type(value) is torch.Tensor and is_dense(value) and value.is_contiguous():
            offset = value.data_ptr() - self._start
            if 0 <= offset < self._size:
                return offset, value.dtype, value.shape, vars(value)
        return None

    def reducer_override(self, value: object) -> Any:
        """Keeps a copy's index whole, which otherwise turns into its alias when pickled."""
        if not isinstance(value, CopyIndex):
            return NotImplemented
        return CopyIndex, (MetadataIndex(value.fqn, value.offset, value.index), value.alias)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, memory: torch.Tensor) -> None:
        super().__init__(stream)
        self._memory = memory.numpy()

    def persistent_load(self, part: Any) -> torch.Tensor:
        offset, dtype, shape, attributes = part
        vars(tensor := tensor_at(self._memory, offset, dtype, shape)).update(attributes)
        return tensor


def _unpack(memory: torch.Tensor, pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled), memory).load()


ForkingPickler.register(SharedSnapshot, lambda snapshot: (_unpack, snapshot.packed))
