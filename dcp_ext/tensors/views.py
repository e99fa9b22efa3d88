"""A tensor's elements as row-major bytes, a range at a time, wherever the tensor lives."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from dcp_ext.tensors import devices
from dcp_ext.tensors.boxes import Box, boxes_of_range
from dcp_ext.tensors.buffers import Bytes, empty_bytes
from dcp_ext.tensors.devices import stream_for

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Layout(NamedTuple):
    """How a dense tensor lies in memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None  # dimensions from slowest to fastest, unless row-major

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether dtype, shape and bytes say all about `tensor`."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


class _ArrayInterface:
    """Lends a tensor's memory to numpy. `Tensor.numpy` would make its storage unresizable for
    good, and FSDP frees parameters by resizing them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.data_ptr(), False),
        }


def memory_of(tensor: torch.Tensor) -> Bytes | None:
    """A dense tensor's own memory, if that is its row-major bytes on the host."""
    if not (tensor.is_cpu and _is_row_major(tensor)):
        return None
    return np.asarray(_ArrayInterface(tensor))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The same as `memory_of`, on a device."""
    if tensor.is_cpu or not _is_row_major(tensor):
        return None
    start = int(tensor.storage_offset()) * tensor.itemsize
    storage: torch.UntypedStorage = tensor.untyped_storage()[start : start + tensor.nbytes]
    return storage


def _is_row_major(tensor: torch.Tensor) -> bool:
    if not (tensor.is_contiguous() and tensor.nbytes) or tensor.is_conj() or tensor.is_neg():
        return False
    end = int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
    if tensor.untyped_storage().nbytes() < end:
        raise ValueError("the tensor's storage has been freed")
    return True


def identity(tensor: torch.Tensor) -> Hashable | None:
    """A key that dense tensors share if they are the same elements in the same memory."""
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
        return None
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def address_range(tensor: torch.Tensor) -> tuple[int, int]:
    """From the tensor's first byte to just past its last."""
    if not tensor.numel():
        return 0, 0
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """An integer view, since torch has no copy kernel for some dtypes, such as fp4."""
    if tensor.is_conj() or tensor.is_neg():
        return tensor
    return tensor.view(INTEGER_OF_SIZE.get(tensor.itemsize, tensor.dtype))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.dtype == source.dtype != torch.uint8:
        target_bits, source_bits = _bits(target), _bits(source)
        if target_bits.dtype == source_bits.dtype:
            target, source = target_bits, source_bits
    target.copy_(source, non_blocking=True)


def copy_whole(tensor: torch.Tensor, out: torch.Tensor) -> None:
    """Copies `tensor` into `out` bit for bit, on the current stream."""
    # Torch would flip the signs in pinned memory at once, before the device's bytes arrive there.
    _copy(out, tensor if tensor.is_cpu else tensor.resolve_conj().resolve_neg())


def copy_range(tensor: torch.Tensor, start: int, out: torch.Tensor) -> None:
    """Fills the uint8 tensor `out` with `tensor`'s bytes from `start`, on the current stream."""
    source = tensor.view(-1) if tensor.is_contiguous() else tensor
    elements = out.view(tensor.dtype)
    first = start // tensor.itemsize
    for box in boxes_of_range(source.shape, first, first + len(elements)):
        _copy(elements[: box.volume].view(box.sizes), box.of(source))
        elements = elements[box.volume :]


class DeviceBytes:
    """The row-major bytes of a dense tensor on a device. Its methods use the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.size, self.device, self.stream = tensor.nbytes, tensor.device, stream_for(tensor)
        self._tensor, self._storage = tensor, storage_of(tensor)

    def gather(self, start: int, stop: int, out: torch.Tensor) -> torch.Tensor:
        """Puts a range at the start of `out`, which is a new tensor on the device."""
        if self._storage is None:
            copy_range(self._tensor, start, out.view(-1).view(torch.uint8)[: stop - start])
        else:
            devices.copy_storage(out.untyped_storage()[: stop - start], self._storage[start:stop])
        return out

    def words(self, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A copy of the bytes from `start`, as a tensor of that form."""
        out = torch.empty(shape, dtype=dtype, device=self.device)
        return self.gather(start, start + out.nbytes, out)

    def download(self, start: int, pinned: Bytes) -> None:
        """Queues a copy of the bytes from `start` into `pinned`."""
        if self._storage is None:
            source = self.words(start, (pinned.size,), torch.uint8).untyped_storage()
        else:
            source = self._storage[start : start + pinned.size]
        devices.download(source, pinned)

    def download_planes(self, start: int, pinned: Bytes, planes: int, block_size: int) -> None:
        """As `download`, with each block split into its byte planes."""
        whole = pinned.size - pinned.size % block_size
        for low, high in ((0, whole), (whole, pinned.size)):
            if size := min(high - low, block_size):
                shape = (high - low) // size, size // planes, planes
                split = self.words(start + low, shape, torch.uint8).mT.contiguous()
                devices.download(split.untyped_storage(), pinned[low:high])


class Window:
    """The box of a stored tensor that one target receives. All positions are stored bytes."""

    def __init__(
        self,
        target: torch.Tensor,
        box: Box,
        layout: Layout,
        check: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        self._check = check  # sees the values before they are copied
        dtype, shape, order = layout
        if order:
            target, box = target.permute(order), box.permuted(order)
            shape = tuple(shape[dim] for dim in order)
        is_whole = box.sizes == shape
        elements = range(box.volume) if is_whole else box.span(shape)
        self._gapless = is_whole or len(elements) == box.volume
        self.start, self.stop = elements.start * dtype.itemsize, elements.stop * dtype.itemsize
        # If the target holds the stored bytes as they are, one of these two is its memory.
        self._memory: Bytes | None = None
        self._storage: torch.UntypedStorage | None = None
        if self._gapless and target.dtype == dtype and target.is_cpu:
            self._memory = memory_of(target)
        elif self._gapless and target.dtype == dtype:
            self._storage = storage_of(target)
        elif self._gapless and target.is_contiguous():  # One cast for each run, not for each box.
            target, box = target.view(-1), Box((elements.start,), (len(elements),))
            shape = (math.prod(shape),)
        self._target, self._box, self._shape, self._dtype = target, box, shape, dtype

    def wants(self, start: int, stop: int) -> bool:
        """Whether the target needs any of these bytes."""
        if stop <= self.start or self.stop <= start:
            return False
        return self._gapless or any(map(self._box.intersection, self._boxes(start, stop)))

    def memory(self, start: int, stop: int) -> Bytes | None:
        """The target's own memory for these bytes, if they can be put there as they are."""
        if self._memory is None or start < self.start or self.stop < stop:
            return None
        return self._memory[start - self.start : stop - self.start]

    def put(self, start: int, data: Bytes) -> None:
        """Copies what the target wants of `data`. For a device, that must be pinned."""
        low, high = max(start, self.start), min(start + data.size, self.stop)
        wanted, place = data[low - start : high - start], slice(low - self.start, high - self.start)
        if low >= high:
            return
        if self._memory is not None:
            self._memory[place] = wanted
        elif self._storage is not None:
            devices.upload(wanted, self._storage[place])
        elif self._target.is_cpu:
            self._put_boxes(low, torch.from_numpy(wanted))
        else:  # A device cuts and casts far faster than the host.
            self._put_boxes(low, devices.uploaded(wanted, torch.uint8, self._target.device))

    def put_planes(self, start: int, split: Bytes) -> None:
        """As `put`, for bytes by block, plane and element. The target's device joins the planes."""
        stop = start + split.size
        joined = devices.uploaded(split, torch.uint8, self._target.device).mT.contiguous()
        if self._storage is not None and self.start <= start and stop <= self.stop:
            place = self._storage[start - self.start : stop - self.start]
            devices.copy_storage(place, joined.untyped_storage())
        else:
            self._put_boxes(start, joined.view(-1))

    def _put_boxes(self, start: int, data: torch.Tensor) -> None:
        elements = data.view(self._dtype)
        for box in self._boxes(start, start + data.nbytes):
            if common := box.intersection(self._box):
                source = common.relative_to(box).of(elements[: box.volume].view(box.sizes))
                if self._check:
                    self._check(source)
                _copy(common.relative_to(self._box).of(self._target), source)
            elements = elements[box.volume :]

    def _boxes(self, start: int, stop: int) -> list[Box]:
        itemsize = self._dtype.itemsize
        return list(boxes_of_range(self._shape, start // itemsize, stop // itemsize))


def parts_within(box: Box, layout: Layout, start: int, data: Bytes) -> tuple[int, list[Bytes]]:
    """Of a tensor's bytes from `start`, views of those in `box`, and their start in its own."""
    itemsize, first, views = layout.dtype.itemsize, 0, list[Bytes]()
    for each in boxes_of_range(layout.shape, start // itemsize, (start + len(data)) // itemsize):
        own, data = data[: each.volume * itemsize], data[each.volume * itemsize :]
        if common := each.intersection(box):
            first = first if views else common.relative_to(box).span(box.sizes).start * itemsize
            views.append(own.reshape(*each.sizes, itemsize)[common.relative_to(each).slices])
    return first, views


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """A host tensor's row-major bytes: its own memory if it is contiguous."""
    if (memory := memory_of(tensor)) is None:
        memory = empty_bytes(tensor.nbytes)
        if tensor.numel():
            copy_range(tensor, 0, torch.from_numpy(memory))
    return memory
