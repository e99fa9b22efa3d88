"""One stored item on its way into the targets that want it."""

import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TypeAlias

from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedFormatError,
    is_out_of_memory,
)
from dcp_ext.format import archive
from dcp_ext.format.archive import Layout
from dcp_ext.format.buffers import BLOCK_SIZE, Bytes, as_bytes
from dcp_ext.format.streams import read_up_to, stream_of
from dcp_ext.format.tensors import Window
from dcp_ext.format.values import load_item
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.subclassing import overrides
from dcp_ext.storage.data_file import NamingDamage
from dcp_ext.storage.stored import Block, StoredItem
from dcp_ext.storage.target import Target
from dcp_ext.storage.worker import Worker

# Stock's `transform_load_stream`.
Untransform: TypeAlias = Callable[[ReadItem, Sequence[str], IO[bytes]], IO[bytes]]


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
