"""Where one read item's values go."""

import functools
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TypeAlias

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from dcp_ext.compat.overrides import overrides
from dcp_ext.engine.pipeline import Worker, caller_event
from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedFormatError,
    is_out_of_memory,
)
from dcp_ext.format import archive
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.transform import read_up_to, stream_of
from dcp_ext.format.values import load_item
from dcp_ext.load.data_file import NamingDamage
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, as_bytes
from dcp_ext.tensors.casts import check_cast, describe_cast, may_lose
from dcp_ext.tensors.views import Layout, Window, is_dense

# Stock's `transform_load_stream`.
Untransform: TypeAlias = Callable[[ReadItem, Sequence[str], IO[bytes]], IO[bytes]]


class Target:
    """Workers write into `tensor`. That is the planner's own, or else a temporary one on the host
    that is copied over in one piece at the end."""

    def __init__(self, read: ReadItem, planner: LoadPlanner) -> None:
        self.read = read
        self.box = Box(tuple(read.storage_offsets), tuple(read.lengths))
        self._planner = planner
        # A planner with a commit step may rely on stock's rhythm: resolve one, commit that one.
        ours = planner if isinstance(planner, LocalityLoadPlanner) else None
        base = LocalityLoadPlanner if ours else DefaultLoadPlanner
        commits = overrides(planner, base, "commit_tensor")
        self._checks_casts = ours is not None and not ours.allow_lossy_cast
        self.cast: str | None = None
        self._resolved = None if commits else self._resolve()
        is_writable = self._resolved is not None and is_dense(self._resolved)
        self.tensor = self._resolved if is_writable else None
        self.ready = None if self.tensor is None else caller_event(self.tensor)
        self._temporary: torch.Tensor | None = None

    def window(self, layout: Layout) -> Window:
        self._check_within(layout.shape)
        if self.tensor is None:
            self.tensor = torch.empty(self.box.sizes, dtype=layout.dtype, device="cpu")
            self._temporary = self.tensor
        return Window(self.tensor, self.box, layout, self._note_cast(layout.dtype, self.tensor))

    def take_from(self, stored: torch.Tensor) -> None:
        """For a tensor that could only be loaded whole."""
        self._check_within(stored.shape)
        self._temporary = stored if self.box.sizes == stored.shape else self.box.of(stored)

    def commit(self) -> None:
        tensor = self._resolve() if self._resolved is None else self._resolved
        if self._temporary is not None:
            if check := self._note_cast(self._temporary.dtype, tensor):
                check(self._temporary)
            tensor.copy_(self._temporary)
        elif not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)  # autograd saw no write
        self._planner.commit_tensor(self.read, tensor)

    def _note_cast(
        self, stored: torch.dtype, target: torch.Tensor
    ) -> Callable[[torch.Tensor], None] | None:
        """The check that the stored values need, if any."""
        if stored == target.dtype:
            return None
        self.cast = describe_cast(stored, target.dtype)
        if self._checks_casts and may_lose(stored, target.dtype):
            return functools.partial(check_cast, self.read.dest_index.fqn, target.dtype)
        return None

    def _resolve(self) -> torch.Tensor:
        tensor = self._planner.resolve_tensor(self.read)
        if tensor.shape != self.read.lengths:
            raise StateMismatchError(
                f"The target for {self.read.dest_index.fqn!r} has shape {list(tensor.shape)}, "
                f"but the planner asked for {list(self.read.lengths)}."
            )
        return tensor.detach() if tensor.requires_grad else tensor

    def _check_within(self, shape: Sequence[int]) -> None:
        if self.box.sizes != shape and not self.box.lies_within(shape):
            raise CorruptCheckpointError(f"its shape, {list(shape)}, is not the metadata's")


class IncomingItem:
    """Created and committed on the calling thread, and filled by workers in between."""

    def __init__(
        self,
        item: StoredItem,
        url: str,
        reads: Sequence[ReadItem],
        planner: LoadPlanner,
        untransform: Untransform,
    ) -> None:
        self.item = item
        self.targets = [Target(r, planner) for r in reads if r.type == LoadItemType.TENSOR]
        self.raw_size = 0
        self.stored_share = 1.0
        self._url, self._reads, self._planner, self._untransform = url, reads, planner, untransform
        self._naming_damage = NamingDamage(item.key, url)
        self._ready = next((target.ready for target in self.targets if target.ready), None)
        self._windows: list[Window] = []
        self._content = b""
        self._crcs: dict[int, tuple[int, int]] = {}
        self._tail = b""
        if item.layout:
            with self._naming_damage:
                self._bind(item.layout)

    @property
    def cast(self) -> str | None:
        return next(filter(None, (target.cast for target in self.targets)), None)

    def wanted_blocks(self) -> list[Block]:
        item = self.item
        if item.layout is None or (len(self._windows) == 1 and self.stored_share == 1):
            return item.blocks
        blocks = [block for block in item.blocks[1:-1] if self._wants(block)]
        if not item.has_checksums:
            blocks = list(map(self._trimmed, blocks))
        return item.with_envelope(blocks)

    def landing(self, block: Block, worker: Worker) -> tuple[Bytes, bool]:
        """Where to read `block`, and whether that is its place in the target."""
        if block.start < 0 or self.item.is_framed:
            return worker.arena.take(block.size), False
        return self._space_for(block, worker)

    def take(self, block: Block, stored: Bytes, worker: Worker, *, in_place: bool = False) -> None:
        """Puts a verified block where it belongs. Not for the blocks of a long stream."""
        if self.item.layout is None:
            self.take_stream(iter([stored]), worker)
            return
        if not self.item.has_checksums:
            self._note_for_crc(block, stored)
        if in_place or block.start < 0 or not self._wants(block):
            return
        data = stored
        if self.item.is_framed:
            data, in_place = self._space_for(block, worker)
            if self._ready and self._joins_on_device(block):
                with self._naming_damage, worker.copying(self._ready):
                    planes = worker.codec.decode_split(stored, data)
                    self._windows[0].put_planes(block.start, data, planes)
                return
            with self._naming_damage:
                worker.codec.decode(stored, data)
        if not in_place:
            self._put(block.start, data, worker)

    def take_stream(self, blocks: Iterator[Bytes], worker: Worker) -> None:
        key, descriptors = self.item.key, self.item.location.transform_descriptors or ()
        try:
            stream = self._untransform(self._reads[0], descriptors, stream_of(blocks))
        except ValueError as error:
            raise UnsupportedFormatError(
                f"{key!r} in {self._url!r} was written through {list(descriptors)}: {error}. "
                "Pass CheckpointReader an _extension_registry that has the transform."
            ) from None
        with self._naming_damage:
            try:
                self._decode(stream, worker)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                if self._may_be_damage(error):
                    raise CorruptCheckpointError(f"it cannot be decoded ({error!r})") from error
                raise CheckpointError(
                    f"{key!r} in {self._url!r} cannot be decoded here: {error!r}."
                ) from error

    def commit(self) -> None:
        if self.item.layout and self._crcs:
            self._check_crc(self.item.layout)
        for target in self.targets:
            target.commit()
        for read in self._reads:
            if read.type == LoadItemType.BYTE_IO:
                self._load_bytes(read)

    def _load_bytes(self, read: ReadItem) -> None:
        try:
            self._planner.load_bytes(read, io.BytesIO(self._content))
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            if overrides(self._planner, LocalityLoadPlanner, "load_bytes"):
                raise
            kind = CorruptCheckpointError if self._may_be_damage(error) else CheckpointError
            raise kind(
                f"The value of {self.item.key!r} in {self._url!r} cannot be unpickled: {error!r}."
            ) from error

    def _may_be_damage(self, error: Exception) -> bool:
        """With checksums the bytes are as saved, and the cause is a class that has changed, say."""
        return not (self.item.has_checksums or is_out_of_memory(error))

    def _bind(self, layout: Layout) -> None:
        if len(self.targets) != len(self._reads):
            raise StateMismatchError(f"{self.item.key!r} was saved as a tensor.")
        self._windows = [target.window(layout) for target in self.targets]
        self.raw_size = sum(target.box.volume for target in self.targets) * layout.dtype.itemsize
        self.stored_share = min(1.0, self.raw_size / layout.size) if layout.size else 1.0

    def _wants(self, block: Block) -> bool:
        stop = block.start + block.raw_size
        return any(window.wants(block.start, stop) for window in self._windows)

    def _joins_on_device(self, block: Block) -> bool:
        stop = block.start + block.raw_size
        return len(self._windows) == 1 and self._windows[0].joins_planes(block.start, stop)

    def _trimmed(self, block: Block) -> Block:
        start = max(block.start, min(window.start for window in self._windows))
        size = min(block.start + block.size, max(window.stop for window in self._windows)) - start
        return Block(block.number, block.offset + start - block.start, size, start, size, None)

    def _space_for(self, block: Block, worker: Worker) -> tuple[Bytes, bool]:
        if len(self._windows) == 1:
            memory = self._windows[0].memory(block.start, block.start + block.raw_size)
            if memory is not None:
                return memory, True
        return worker.staging(block.raw_size, self._ready), False

    def _put(self, start: int, data: Bytes, worker: Worker) -> None:
        for target, window in zip(self.targets, self._windows, strict=True):
            with worker.copying(target.ready):
                window.put(start, data)

    def _note_for_crc(self, block: Block, stored: Bytes) -> None:
        if block.start >= 0:
            self._crcs[block.start] = zlib.crc32(stored.data), block.size
        elif block.number:
            self._tail = stored[: archive.DESCRIPTOR.size].tobytes()

    def _check_crc(self, layout: Layout) -> None:
        if sum(size for _, size in self._crcs.values()) < layout.size:
            return  # Stock's CRC covers only a whole tensor.
        crc = 0
        for _, part in sorted(self._crcs.items()):
            crc = archive.append_crc(crc, *part)
        with self._naming_damage:
            archive.check_crc(crc, self._tail)

    def _decode(self, stream: IO[bytes], worker: Worker) -> None:
        head = read_up_to(stream, archive.HEAD_SIZE)
        if self.targets and (found := archive.find_tensor(head)):
            layout, data_at = found
            self._decode_dense(layout, head[data_at:], stream, worker)
            return
        content = head + stream.read()
        self.raw_size = len(content)
        if not self.item.has_checksums:
            archive.check_crcs(content)
        if not self.targets:
            self._content = content
            return
        trusted = getattr(self._planner, "_trust_pickle", False)
        stream = io.BytesIO(content)
        tensor = load_item(self.item.key, stream, trust_pickle=trusted, map_location="cpu")
        for target in self.targets:
            target.take_from(tensor)

    def _decode_dense(self, layout: Layout, rest: bytes, stream: IO[bytes], worker: Worker) -> None:
        self._bind(layout)
        crc = 0
        for start in range(0, layout.size, BLOCK_SIZE):
            size = min(BLOCK_SIZE, layout.size - start)
            data = bytearray(rest[:size])
            data += read_up_to(stream, size - len(data))
            rest = rest[size:]
            if len(data) < size:
                raise CorruptCheckpointError("the archive is cut short")
            if not self.item.has_checksums:
                crc = zlib.crc32(data, crc)
            self._put(start, as_bytes(data), worker)
            worker.await_copies()
        if not self.item.has_checksums:
            archive.check_crc(crc, rest + read_up_to(stream, archive.DESCRIPTOR.size))
