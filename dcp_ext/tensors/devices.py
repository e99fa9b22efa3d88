"""Bytes on their way between a device's tensors and pinned memory, on the current stream.

They are copied between storages. Making a view of a tensor gives up the interpreter lock up to six
times, and a storage is sliced and copied without giving it up at all.
"""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy.typing as npt
import torch

# Workers queue their copies and kernels on the stream that was current for the calling thread. So
# those follow the caller's work, and take their memory from its pool. None stands for the host.
DeviceStream: TypeAlias = torch.Stream | None

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@contextmanager
def beside_graph_capture() -> Iterator[None]:
    """Lets this thread call CUDA without spoiling a graph that another thread is capturing."""
    if not torch.cuda.is_initialized() or torch.version.cuda is None:
        yield
        return
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    exchange(mode := ctypes.pointer(ctypes.c_int(_RELAXED)))
    try:
        yield
    finally:
        exchange(mode)


def stream_for(tensor: torch.Tensor) -> DeviceStream:
    return None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device)


def await_copies(tensors: Iterable[torch.Tensor]) -> None:
    """Waits for the current stream of each device on which one of `tensors` lies."""
    for device in {each.device for each in tensors if not each.is_cpu}:
        torch.accelerator.current_stream(device).synchronize()


def wait_for(stream: torch.Stream) -> None:
    """Waits for what is queued now, and not for what other threads add meanwhile."""
    event = torch.Event(stream.device)
    event.record(stream)
    event.synchronize()


def pinned_bytes(size: int) -> npt.NDArray[Any]:
    """Allocates pinned memory. Torch caches it, and rounds its size up to a power of two."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def copy_storage(target: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
    """Queues a copy. Each side must be pinned or on a device, or it blocks and holds the lock."""
    target.copy_(source, non_blocking=True)


def upload(pinned: npt.NDArray[Any], target: torch.UntypedStorage) -> None:
    """Queues a copy to a device. `pinned` must not change until the stream has been waited for."""
    copy_storage(target, torch.from_numpy(pinned).untyped_storage())


def download(source: torch.UntypedStorage, pinned: npt.NDArray[Any]) -> None:
    """Queues a copy from a device. `pinned` is valid once the stream has been waited for."""
    copy_storage(torch.from_numpy(pinned).untyped_storage(), source)


def uploaded(pinned: npt.NDArray[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A new tensor with those bytes. It has their shape, but for the last dimension's unit."""
    *outer, last = pinned.shape
    shape = (*outer, last * pinned.itemsize // dtype.itemsize)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    upload(pinned, tensor.untyped_storage())
    return tensor
