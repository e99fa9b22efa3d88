"""An item on its way to a file, as runs of bytes that workers can take a range at a time."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import torch
from torch.distributed.checkpoint.planner import WriteItem

from dcp_ext.errors import StateMismatchError
from dcp_ext.format.buffers import Bytes, as_bytes
from dcp_ext.format.codec import plane_count
from dcp_ext.format.envelope import DTYPE_NAMES, envelope
from dcp_ext.format.footer import ItemRecord
from dcp_ext.format.tensors import copy_range, copy_range_as_planes, is_dense, memory_of
from dcp_ext.storage.worker import Worker, caller_event


class _StagedTensor:
    """A tensor whose bytes must be gathered first: it is strided, or on a device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._ready = caller_event(tensor)

    def __len__(self) -> int:
        return self._tensor.nbytes

    @property
    def is_on_device(self) -> bool:
        return self._ready is not None

    def stage(self, start: int, stop: int, worker: Worker, planes: int) -> Bytes:
        staging = worker.staging(stop - start, self._ready)
        with worker.copying(self._ready):
            if planes > 1:
                copy_range_as_planes(self._tensor, start, torch.from_numpy(staging), planes)
            else:
                copy_range(self._tensor, start, torch.from_numpy(staging))
        return staging


@dataclass
class OutgoingItem:
    write_item: WriteItem
    raw_size: int
    record: ItemRecord  # its offset and blocks are filled in as it is written
    transforms: list[str] = field(default_factory=list)


class Span(msgspec.Struct, frozen=True):
    """Whole blocks of one item. Half of an envelope is `bytes`, the same for all like tensors."""

    item: OutgoingItem
    source: bytes | Bytes | _StagedTensor
    start: int
    stop: int
    planes: int = 1
    is_last: bool = False

    @property
    def splits_on_device(self) -> bool:
        return isinstance(self.source, _StagedTensor) and self.source.is_on_device

    def data(self, worker: Worker, *, compress: bool) -> bytes | Bytes:
        """Valid after `worker.await_copies()`."""
        if isinstance(self.source, _StagedTensor):
            planes = self.planes if compress and self.splits_on_device else 1
            return self.source.stage(self.start, self.stop, worker, planes)
        return self.source[self.start : self.stop]


def spans_of(write_item: WriteItem, data: torch.Tensor | io.BytesIO, size: int) -> Iterator[Span]:
    """Cuts what a planner resolved into spans of at most `size` bytes."""
    if isinstance(data, torch.Tensor) and is_dense(data):
        return _tensor_spans(write_item, data.detach() if data.requires_grad else data, size)
    return _stream_spans(write_item, data if isinstance(data, io.BytesIO) else _saved(data), size)


def _tensor_spans(write_item: WriteItem, tensor: torch.Tensor, size: int) -> Iterator[Span]:
    dtype, shape, body = tensor.dtype, tuple(tensor.shape), _bytes_of(write_item, tensor)
    item = OutgoingItem(write_item, len(body), ItemRecord(0, [], DTYPE_NAMES[dtype], shape))
    head, tail = envelope(dtype, shape)
    yield Span(item, head, 0, len(head))
    for start in range(0, item.raw_size, size):
        yield Span(item, body, start, min(start + size, item.raw_size), plane_count(dtype))
    yield Span(item, tail, 0, len(tail), is_last=True)


def _stream_spans(write_item: WriteItem, stream: io.BytesIO, size: int) -> Iterator[Span]:
    content = as_bytes(stream.getvalue())
    item = OutgoingItem(write_item, len(content), ItemRecord(0, []))
    for start in range(0, len(content) or 1, size):
        stop = min(start + size, len(content))
        yield Span(item, content, start, stop, is_last=stop == len(content))


def _bytes_of(write_item: WriteItem, tensor: torch.Tensor) -> Bytes | _StagedTensor:
    try:
        if tensor.is_meta and tensor.numel():
            raise ValueError("it is on the meta device and has no values")
        memory = memory_of(tensor)
    except ValueError as error:
        raise StateMismatchError(f"Cannot save {write_item.index.fqn!r}: {error}.") from None
    if memory is not None:
        return memory
    return _StagedTensor(tensor) if tensor.numel() else as_bytes(b"")


def _saved(tensor: torch.Tensor) -> io.BytesIO:
    """Quantized and sparse tensors and wrapper subclasses are stored as stock stores them."""
    stream = io.BytesIO()
    torch.save(tensor.detach().cpu(), stream)
    return stream
