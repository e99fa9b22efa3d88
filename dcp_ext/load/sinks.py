"""One stored item on its way into the tensors that want it. Nothing here knows of planners."""

import functools
import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TypeAlias

import msgspec
import torch

from dcp_ext.engine.data_file import NamingDamage
from dcp_ext.engine.pipeline import Worker
from dcp_ext.engine.read_loop import BlockFile, BlockRead, Landing, ReadQueue, Sink
from dcp_ext.errors import (
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedFormatError,
    is_out_of_memory,
    located,
)
from dcp_ext.format import archive, transform
from dcp_ext.format.blocks import Block, StoredItem
from dcp_ext.format.differences import decode_block
from dcp_ext.format.transform import DELTA, FRAMED, read_up_to, stream_of
from dcp_ext.format.values import load_item
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, as_bytes
from dcp_ext.tensors.casts import check_cast, describe_cast, may_lose
from dcp_ext.tensors.devices import stream_for
from dcp_ext.tensors.views import Layout, Window, address_range, is_dense, memory_of

# The number and the size of a block's planes, or None if its bytes are in their own order.
_PlaneShape: TypeAlias = tuple[int, int] | None


class Target:
    """The tensor that receives a box of a stored one.

    Workers write into `tensor`. If the given one is not dense, or not known yet, that is a
    temporary tensor on the host, which is copied over in one piece at the end.
    """

    def __init__(
        self, key: str, box: Box, given: torch.Tensor | None, *, checks_casts: bool = False
    ) -> None:
        self.key, self.box = key, box
        self.tensor = given if given is not None and is_dense(given) else None
        self.stream = None if self.tensor is None else stream_for(self.tensor)
        self.cast: str | None = None
        self._given, self._checks_casts = given, checks_casts
        self._temporary: torch.Tensor | None = None

    @property
    def own_tensor(self) -> torch.Tensor | None:
        """The given tensor, if workers write straight into it."""
        return self.tensor if self._temporary is None else None

    def memory_for(self, layout: Layout) -> Bytes | None:
        """The tensor's own memory, if all of the stored bytes belong there as they are."""
        tensor = self.tensor
        if tensor is None or tensor.dtype != layout.dtype or layout.order:
            return None
        is_whole = self.box.sizes == layout.shape and not any(self.box.offsets)
        return memory_of(tensor) if is_whole else None

    def window(self, layout: Layout, part: Box | None) -> Window:
        """Returns the target's window on the stored tensor, or on the `part` that will arrive."""
        self._check_within(layout.shape)
        if self.tensor is None:
            self.tensor = torch.empty(self.box.sizes, dtype=layout.dtype, device="cpu")
            self._temporary = self.tensor
        check = self._note_cast(layout.dtype, self.tensor)
        box = self.box
        if part:
            box, layout = box.relative_to(part), Layout(layout.dtype, part.sizes)
        return Window(self.tensor, box, layout, check)

    def take_from(self, stored: torch.Tensor) -> None:
        """Takes the target's box from a tensor that could only be loaded whole."""
        self._check_within(stored.shape)
        self._temporary = stored if self.box.sizes == stored.shape else self.box.of(stored)

    def commit(self) -> None:
        """Completes the given tensor, on the calling thread, once all blocks have arrived."""
        tensor = self._given
        assert tensor is not None
        if self._temporary is not None:
            if check := self._note_cast(self._temporary.dtype, tensor):
                check(self._temporary)
            self._copy(self._temporary, tensor)
        elif not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)  # autograd saw no write

    def _copy(self, stored: torch.Tensor, target: torch.Tensor) -> None:
        try:
            target.copy_(stored)
        except Exception as error:
            if is_out_of_memory(error) or (is_dense(stored) and is_dense(target)):
                raise
            mismatch = StateMismatchError(
                f"{self.key!r} was saved as a {type(stored).__name__}, which its target, a "
                f"{type(target).__name__}, does not take ({error}). The state dict is now partly "
                "loaded. Quantize or wrap the target as the saved one was."
            )
            raise located(mismatch, key=self.key) from error

    def _note_cast(
        self, stored: torch.dtype, target: torch.Tensor
    ) -> Callable[[torch.Tensor], None] | None:
        """Notes a change of dtype, and returns the check that the stored values need, if any."""
        if stored == target.dtype:
            return None
        self.cast = describe_cast(stored, target.dtype)
        if self._checks_casts and may_lose(stored, target.dtype):
            return functools.partial(check_cast, self.key, target=target.dtype)
        return None

    def _check_within(self, shape: Sequence[int]) -> None:
        if self.box.sizes != shape and not self.box.lies_within(shape):
            raise CorruptCheckpointError(f"its shape, {list(shape)}, is not the metadata's")


class Destination(msgspec.Struct, frozen=True):
    """What is wanted of one stored item: boxes of a tensor, or else a value's bytes."""

    targets: Sequence[Target] = ()
    take_bytes: Callable[[bytes], None] | None = None
    untransform: Callable[[Sequence[str], IO[bytes]], IO[bytes]] = transform.untransform
    trust_pickle: bool = False


class ItemSink(Sink):
    """A sink that serves a `Destination`. The calling thread creates it and commits it."""

    raw_size, stored_share = 0, 1.0
    holds_copy = True  # of all of its item, perhaps, until it is committed
    _windows: Sequence[Window] = ()

    def __init__(self, item: StoredItem, url: str, destination: Destination) -> None:
        self.item, self.key, self.url = item, item.key, url
        self._destination, self.targets = destination, destination.targets

    @staticmethod
    def of(item: StoredItem, url: str, destination: Destination) -> "ItemSink":
        """Returns the fastest kind of sink that can serve `destination`."""
        if item.layout is None:
            return StreamSink(item, url, destination)
        if not item.has_crc and len(destination.targets) == 1 and not destination.take_bytes:
            memory = destination.targets[0].memory_for(item.layout)
            if memory is not None:
                return MemorySink(item, url, destination, memory)
        return WindowSink(item, url, destination)

    @property
    def cast(self) -> str | None:
        for target in self.targets:
            if target.cast:
                return target.cast
        return None

    def claim_targets(self, queue: ReadQueue) -> None:
        for target in self.targets:
            if target.tensor is not None:
                queue.claim(target.key, *address_range(target.tensor))

    def read(self, file: BlockFile, queue: ReadQueue, blocks: list[Block] | None = None) -> None:
        """Queues `blocks`, by default all that the targets want."""
        self.claim_targets(queue)
        queue.read(file, self, self.wanted_blocks() if blocks is None else blocks)

    def reads_of(self, blocks: Iterable[Block]) -> list[BlockRead]:
        return [(self, b, b.size if b.size > b.raw_size else b.raw_size) for b in blocks]

    def commit(self) -> None:
        for target in self.targets:
            target.commit()

    @property
    def _naming_damage(self) -> NamingDamage:
        return NamingDamage(self.key, self.url)

    def wanted_blocks(self) -> list[Block]:
        return self.item.blocks

    def _bind(self, layout: Layout) -> None:
        if self._destination.take_bytes:
            raise located(StateMismatchError(f"{self.key!r} was saved as a tensor."), key=self.key)
        self._windows = [target.window(layout, self.item.part) for target in self.targets]
        self.raw_size = sum(target.box.volume for target in self.targets) * layout.dtype.itemsize
        self.stored_share = min(1.0, self.raw_size / layout.size) if layout.size else 1.0

    def _put(self, start: int, data: Bytes, worker: Worker, *, is_staged: bool = False) -> None:
        """Copies `data` to each target. It is flat, or split as `Window.put_planes` takes it."""
        for target, window in zip(self.targets, self._windows, strict=True):
            source = data
            if target.stream is not None and not is_staged:
                source = worker.staging(data.size, target.stream)
                source[:] = data
            with worker.on(target.stream):
                (window.put if data.ndim == 1 else window.put_planes)(start, source)


class MemorySink(ItemSink):
    """Reads a whole tensor straight into a like one on the host, which is the usual case.

    `WindowSink` would do, but with tensors of a megabyte its set-up slows a load by a tenth.
    """

    holds_copy = False

    def __init__(self, item: StoredItem, url: str, destination: Destination, memory: Bytes) -> None:
        super().__init__(item, url, destination)
        self.raw_size, self._memory, self._is_framed = memory.size, memory, item.is_framed

    def claim_targets(self, queue: ReadQueue) -> None:
        [target] = self.targets
        assert target.tensor is not None
        start = target.tensor.data_ptr()
        queue.claim(target.key, start, start + self.raw_size)

    def landing_for(self, run: list[Block], worker: Worker) -> Landing:
        if self._is_framed:
            return super().landing_for(run, worker)
        memory, take = self._memory, worker.arena.take
        stored = [memory[b.start : b.start + b.size] if b.start >= 0 else take(b.size) for b in run]
        return stored, None

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        for block, content in zip(run, stored, strict=True):
            if block.start < 0:
                continue
            place = self._memory[block.start : block.start + block.raw_size]
            if self._is_framed:
                with self._naming_damage:
                    decode_block(block, content, place, worker.codec)
            else:
                place[:] = content


class WindowSink(ItemSink):
    """A dense tensor's blocks, for targets that want part of it, another dtype or a device.

    A run of blocks is staged and goes to each target with one copy, unless it can lie in place.
    """

    _tail = b""

    def __init__(self, item: StoredItem, url: str, destination: Destination) -> None:
        super().__init__(item, url, destination)
        assert item.layout
        self._layout, self._is_framed = item.layout, item.is_framed
        self._crcs: dict[int, tuple[int, int]] = {}
        with self._naming_damage:
            self._bind(item.layout)
        first, *others = self.targets
        self._only = None if others else self._windows[0]
        self.holds_copy = bool(others) or first.own_tensor is None
        has_host = others and any(each.stream is None for each in others)
        self._stream = None if has_host else first.stream
        self.takes_whole_tasks = self._is_framed and self._stream is not None

    def landing_for(self, run: list[Block], worker: Worker) -> Landing:
        data = [] if self._is_framed else [block for block in run if block.start >= 0]
        if not data:
            return super().landing_for(run, worker)
        start, (raw, in_place) = data[0].start, self._space_for(data, worker)
        stored = [
            raw[b.start - start :][: b.size] if b.start >= 0 else worker.arena.take(b.size)
            for b in run
        ]

        def finish() -> None:
            self._note_for_crc(run, stored)
            if not in_place:
                self._put(start, raw, worker, is_staged=self._stream is not None)

        return stored, None if in_place and not self.item.has_crc else finish

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        self._note_for_crc(run, stored)
        data = [pair for pair in zip(run, stored, strict=True) if pair[0].start >= 0]
        if self._is_framed and data:
            self._decode(data, worker)
            return
        for block, raw in data:
            self._put(block.start, raw, worker)

    def commit(self) -> None:
        # Stock's CRC covers only a whole tensor.
        if self._crcs and sum(size for _, size in self._crcs.values()) >= self._layout.size:
            crc = 0
            for _, part in sorted(self._crcs.items()):
                crc = archive.append_crc(crc, *part)
            with self._naming_damage:
                archive.check_crc(crc, self._tail)
        super().commit()

    def wanted_blocks(self) -> list[Block]:
        item = self.item
        if self._only and self.stored_share == 1:
            return item.blocks
        blocks = [block for block in item.blocks[1:-1] if self._wants(block)]
        if blocks and not item.has_checksums:
            start = min(window.start for window in self._windows)
            stop = max(window.stop for window in self._windows)
            blocks = [block.trimmed(start, stop) for block in blocks]
        return item.with_envelope(blocks)

    def _wants(self, block: Block) -> bool:
        stop = block.start + block.raw_size
        return any(window.wants(block.start, stop) for window in self._windows)

    def _space_for(self, run: list[Block], worker: Worker) -> tuple[Bytes, bool]:
        """Room for the raw bytes of `run`, and whether that is their place in the target."""
        start, stop = run[0].start, run[-1].start + run[-1].raw_size
        if self._only and (memory := self._only.memory(start, stop)) is not None:
            return memory, True
        return worker.staging(stop - start, self._stream), False

    def _decode(self, data: list[tuple[Block, Bytes]], worker: Worker) -> None:
        """Decodes a run of frames. A device joins the planes itself, of like blocks at once."""
        first, codec = data[0][0].start, worker.codec
        raw, in_place = self._space_for([block for block, _ in data], worker)
        stretches: list[tuple[_PlaneShape, int, int]] = []  # of like blocks, with start and stop
        with self._naming_damage:
            for block, stored in data:
                start, stop, planes = block.start, block.start + block.raw_size, 1
                out = raw[start - first : stop - first]
                if self._stream is None or block.rebuilt is not None:
                    decode_block(block, stored, out, codec)
                else:
                    planes = codec.decode_split(stored, out)
                shape = (planes, block.raw_size // planes) if planes > 1 else None
                if stretches and stretches[-1][0] == shape:
                    stretches[-1] = shape, stretches[-1][1], stop
                else:
                    stretches += ((shape, start, stop),)
        for shape, start, stop in () if in_place else stretches:
            part = raw[start - first : stop - first]
            part = part.reshape(-1, *shape) if shape and part.size else part
            self._put(start, part, worker, is_staged=self._stream is not None)

    def _note_for_crc(self, run: list[Block], stored: list[Bytes]) -> None:
        for block, content in zip(run, stored, strict=True) if self.item.has_crc else ():
            if block.start >= 0:
                self._crcs[block.start] = zlib.crc32(content.data), block.size
            elif block.number:
                self._tail = content[: archive.DESCRIPTOR.size].tobytes()


class CheckingSink(ItemSink):
    """Rebuilds a delta's blocks only to verify them."""

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        for block, stack in zip(run, stored, strict=True):
            if block.rebuilt is not None:
                with self._naming_damage:
                    decode_block(block, stack, worker.arena.take(block.raw_size), worker.codec)


class StreamSink(ItemSink):
    """An item that is decoded from its start: a value, or a tensor whose bytes cannot be found."""

    _content = b""

    def read(self, file: BlockFile, queue: ReadQueue, blocks: list[Block] | None = None) -> None:
        self.claim_targets(queue)
        if self.item.is_long_stream:
            queue.stream(file, self, self.item.blocks, self.take_stream)
        else:
            queue.read(file, self, self.item.blocks)

    def reads_of(self, blocks: Iterable[Block]) -> list[BlockRead]:
        """Guesses each block's cost. The dtype is not known yet; most take four bytes or less."""
        decoded = self.item.location.length if self.targets else 0
        if self.item.location.transform_descriptors:
            decoded = 4 * sum(target.box.volume for target in self.targets)
        return [(self, block, max(block.size, decoded)) for block in blocks]

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        """Decodes an item of one block."""
        self.take_stream(iter(stored), worker)

    def take_stream(self, blocks: Iterator[Bytes], worker: Worker) -> None:
        descriptors = self.item.location.transform_descriptors or ()
        descriptors = [FRAMED if each == DELTA else each for each in descriptors]  # It is whole.
        try:
            stream = self._destination.untransform(descriptors, stream_of(blocks))
        except ValueError as error:
            raise UnsupportedFormatError(
                f"{self.key!r} in {self.url!r} was written through {list(descriptors)}: {error}. "
                "Pass CheckpointReader an _extension_registry that has the transform."
            ) from None
        with self._naming_damage:
            try:
                self._decode(stream, worker)
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                if may_be_damage(self.item, error):
                    raise CorruptCheckpointError(f"it cannot be decoded ({error!r})") from error
                raise CheckpointError(
                    f"{self.key!r} in {self.url!r} cannot be decoded here: {error!r}."
                ) from error

    def commit(self) -> None:
        super().commit()
        if self._destination.take_bytes:
            self._destination.take_bytes(self._content)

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
        if self._destination.take_bytes:
            self._content = content
        if not self.targets:
            return
        trusted = self._destination.trust_pickle
        tensor = load_item(self.key, io.BytesIO(content), trust_pickle=trusted, map_location="cpu")
        for target in self.targets:
            target.take_from(tensor)

    def _decode_dense(self, layout: Layout, rest: bytes, stream: IO[bytes], worker: Worker) -> None:
        """Streams an archive's tensor to the targets. `rest` is what was read of it already."""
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
            worker.release_pinned()
        if not self.item.has_checksums:
            archive.check_crc(crc, rest + read_up_to(stream, archive.DESCRIPTOR.size))


def may_be_damage(item: StoredItem, error: Exception) -> bool:
    """Whether a failure to decode may be damage. With checksums, the bytes are as saved."""
    return not (item.has_checksums or is_out_of_memory(error))
