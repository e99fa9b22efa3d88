"""A tensor's elements as row-major bytes, a range at a time, wherever the tensor lives."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from dcp_ext.tensors.boxes import Box, boxes_of_range
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, empty_bytes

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
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.numel()):
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    end = int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
    if tensor.untyped_storage().nbytes() < end:
        raise ValueError("the tensor's storage has been freed")
    return np.asarray(_ArrayInterface(tensor))


def identity(tensor: torch.Tensor) -> Hashable | None:
    """Equal for dense tensors that are the same elements in the same memory, as tied ones are."""
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.data_ptr()
    return (
        (address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()) if address else None
    )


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
    """Bit for bit, on the current stream."""
    _copy(out, tensor)


def copy_range(tensor: torch.Tensor, start: int, out: torch.Tensor) -> None:
    """Fills the uint8 tensor `out` with `tensor`'s bytes from `start`, on the current stream."""
    source = tensor.view(-1) if tensor.is_contiguous() else tensor
    elements = out.view(tensor.dtype)
    first = start // tensor.itemsize
    for box in boxes_of_range(source.shape, first, first + len(elements)):
        _copy(elements[: box.volume].view(box.sizes), box.of(source))
        elements = elements[box.volume :]


def copy_range_as_planes(tensor: torch.Tensor, start: int, out: torch.Tensor, planes: int) -> None:
    """As `copy_range`, with each block split into byte planes on the tensor's own device."""
    plain, split = torch.empty(
        2, len(out) + -len(out) % 16, dtype=torch.uint8, device=tensor.device
    )
    copy_range(tensor, start, plain[: len(out)])
    whole_blocks = len(out) - len(out) % BLOCK_SIZE
    for low, high in ((0, whole_blocks), (whole_blocks, len(out))):
        if count := min(high - low, BLOCK_SIZE) // planes:
            by_element = plain[low:high].view(-1, count, planes)
            _copy(split[low:high].view(-1, planes, count), by_element.transpose(1, 2))
    _copy(out, split[: len(out)])


class Window:
    """The box of a stored tensor that one target receives. All positions are stored bytes."""

    def __init__(
        self,
        target: torch.Tensor,
        box: Box,
        layout: Layout,
        check: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        self._check = check  # sees the values, on the host, before they are copied
        shape = layout.shape
        if layout.order:
            target, box = target.permute(layout.order), box.permuted(layout.order)
            shape = tuple(shape[dim] for dim in layout.order)
        is_whole = box.sizes == shape
        elements = range(box.volume) if is_whole else box.span(shape)
        self._gapless = is_whole or len(elements) == box.volume
        self._memory = memory_of(target) if self._gapless and target.dtype == layout.dtype else None
        self._bytes: torch.Tensor | None = None  # the same on a device
        if self._memory is None and self._gapless and target.is_contiguous():
            # One copy for each block, not one for each of its boxes.
            target, box = target.view(-1), Box((elements.start,), (len(elements),))
            shape = (math.prod(shape),)
            if target.dtype == layout.dtype and not (target.is_conj() or target.is_neg()):
                self._bytes = target.view(torch.uint8) if target.stride() == (1,) else None
        self._target, self._box, self._shape, self._dtype = target, box, shape, layout.dtype
        self.start = elements.start * layout.dtype.itemsize
        self.stop = elements.stop * layout.dtype.itemsize

    def wants(self, start: int, stop: int) -> bool:
        if stop <= self.start or self.stop <= start:
            return False
        return self._gapless or any(map(self._box.intersection, self._boxes(start, stop)))

    def memory(self, start: int, stop: int) -> Bytes | None:
        """The target's own memory for these bytes, if they can be put there as they are."""
        if self._memory is None or start < self.start or self.stop < stop:
            return None
        return self._memory[start - self.start : stop - self.start]

    def joins_planes(self, start: int, stop: int) -> bool:
        """Whether `put_planes` can take these bytes."""
        return self._bytes is not None and self.start <= start and stop <= self.stop

    def put_planes(self, start: int, data: Bytes, planes: int) -> None:
        """As `put`, for a block whose byte planes the target's device is to join."""
        assert self._bytes is not None
        split = torch.empty(len(data), dtype=torch.uint8, device=self._bytes.device)
        _copy(split, torch.from_numpy(data))
        place = self._bytes[start - self.start : start - self.start + len(data)]
        _copy(place.view(-1, planes), split.view(planes, -1).t())

    def put(self, start: int, data: Bytes) -> None:
        """Copies what the target wants of `data`, on the current stream."""
        stop = start + len(data)
        if self._bytes is not None and self.joins_planes(start, stop):
            _copy(self._bytes[start - self.start : stop - self.start], torch.from_numpy(data))
            return
        if self._memory is not None:
            low, high = max(start, self.start), min(stop, self.stop)
            if low < high:
                self._memory[low - self.start : high - self.start] = data[
                    low - start : high - start
                ]
            return
        elements = torch.from_numpy(data).view(self._dtype)
        for box in self._boxes(start, stop):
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
