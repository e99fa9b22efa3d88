"""What one rank's tensors are compared with when it saves a delta."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem

from dcp_ext.engine.data_file import DeltaFile, NamingDamage, StoredFile, stored_file
from dcp_ext.engine.discovery import find_metadata, lost_bases, save_id_in
from dcp_ext.engine.pipeline import Worker
from dcp_ext.engine.read_loop import Sink, fill_sinks
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    located,
)
from dcp_ext.format import names
from dcp_ext.format.blocks import MAX_DELTAS, BaseFile, Block, DeltaTable, ItemDelta, StoredItem
from dcp_ext.format.catalog import address_of
from dcp_ext.format.codec import Codec
from dcp_ext.format.differences import (
    BYTES_PER_CHANGE,
    changed_words,
    decode_block,
    encode_smallest,
    seems_sparse,
)
from dcp_ext.format.manifest import Base
from dcp_ext.fs.directory import Directory
from dcp_ext.planning.replicas import planned_size
from dcp_ext.save.base_copy import BaseCopy, ItemKey, KeptTensor
from dcp_ext.save.peer_copies import link_ranks
from dcp_ext.tensors.boxes import Positions
from dcp_ext.tensors.buffers import BLOCK_SIZE, LARGE_BLOCK_SIZE, Bytes, checksum, cut, empty_bytes
from dcp_ext.tensors.devices import download, uploaded
from dcp_ext.tensors.views import INTEGER_OF_SIZE, DeviceBytes, Layout

_BLOCK_SIZES = (BLOCK_SIZE, 2 * BLOCK_SIZE, LARGE_BLOCK_SIZE)


class UnusableBaseError(CheckpointError):
    """The base cannot serve a delta. The save would work without it."""


@contextmanager
def _reading_base() -> Iterator[None]:
    """Makes a missing or damaged base an `UnusableBaseError`."""
    try:
        yield
    except (CheckpointNotFoundError, CorruptCheckpointError) as error:
        unusable = UnusableBaseError(f"The base cannot be read. {error}")
        raise located(unusable, file=error.file) from None


def item_key(index: MetadataIndex) -> ItemKey:
    return index.fqn, index.offset


class BaseItem(NamedTuple):
    """The tensor of the base that a new one is compared with."""

    file: StoredFile
    item: StoredItem  # as that file itself has it, without the frames of its own bases

    @property
    def block_size(self) -> int:
        """The size of its blocks, which the delta's tensor then has too."""
        return max(BLOCK_SIZE, self.item.blocks[1].raw_size)

    def blocks_from(self, start: int, size: int, *, stacked: bool = False) -> list[Block]:
        item, first = self.item, 1 + start // self.block_size
        if stacked and isinstance(self.file, DeltaFile):
            item = self.file.item(item.key, item.location, BLOCK_SIZE, in_part=False)
        return item.blocks[first : first - (-size // self.block_size)]

    def read(self, start: int, out: Bytes, codec: Codec) -> None:
        """Fills `out` with whole blocks, from byte `start` of the tensor."""
        blocks = self.blocks_from(start, out.size, stacked=True)
        reads = _BaseSink(self, start, out, codec).reads_of(blocks)
        worker = Worker(0, has_own_thread=False)  # The caller's holds what it has encoded so far.
        request_size = LARGE_BLOCK_SIZE if self.file.is_local else out.size
        with closing(self.file):
            fill_sinks(self.file, reads, request_size, worker)


class _BaseSink(Sink):
    """Decodes blocks into `out`, which holds the tensor's bytes from `start`."""

    def __init__(self, base: BaseItem, start: int, out: Bytes, codec: Codec) -> None:
        self.key, self._base, self._start, self._out = base.item.key, base, start, out
        self._codec = codec

    def take(self, run: list[Block], stored: list[Bytes], worker: Worker) -> None:
        for block, content in zip(run, stored, strict=True):
            place = self._out[block.start - self._start :][: block.raw_size]
            if self._base.item.is_framed:
                with NamingDamage(self.key, self._base.file.url):
                    decode_block(block, content, place, self._codec)
            else:
                place[:] = content


@dataclass(frozen=True)
class BaseView:
    """What a rank tells the coordinator of the base."""

    save_id: str
    present: frozenset[str]  # the data files in its directory, if there are to be peer copies


class RankBase:
    """A rank's view of the base. It uses only the rank's own files, so that loads stay local."""

    def __init__(self, directory: Directory, name: str) -> None:
        with _reading_base():
            found = find_metadata(directory, None)
        catalog = self._catalog = found.catalog
        if not (manifest := catalog.manifest) or found.uncoordinated_ranks:
            raise UnusableBaseError(
                f"The base {directory.url!r} was not saved by CheckpointWriter with collectives, "
                "so it has no id to be named by. Use dcp-ext convert, or save without base=."
            )
        if len(catalog.bases) >= MAX_DELTAS:
            raise UnusableBaseError(f"A chain can have {MAX_DELTAS} deltas. Save without base=.")
        self.directory, self.save_id = directory, manifest.save_id
        self.world_size = manifest.world_size
        step = manifest.run_step.step if manifest.run_step else None
        own = Base(name, manifest.save_id, sum(file.size for file in manifest.files), step)
        self.chain = [own, *catalog.bases]
        self._files: dict[str, StoredFile] = {}
        self._rank = 0

    @property
    def bytes_read(self) -> int:
        counts = []
        for file in self._files.values():
            counts += [file.counts, *(file.base_counts if isinstance(file, DeltaFile) else ())]
        return sum(each.stored_bytes for each in counts)

    def open(self, rank: int, *, lists_files: bool) -> BaseView:
        """Checks that this rank's files are there, and those of the whole chain."""
        self._rank, directory = rank, self.directory
        self._files = {
            name: stored_file(name, self._catalog, directory)
            for name in self._catalog.files_of_rank(rank)
        }
        with _reading_base():
            directory.for_each(self._files.values(), lambda file: file.open(0))
        present = self._catalog.records.keys() & directory.names() if lists_files else ()
        return BaseView(self.save_id, frozenset(present))

    def check_job(
        self,
        views: Sequence[BaseView],
        peer_copies: int,
        own: Directory,
        mirror: Directory | None = None,
    ) -> None:
        """Checks, on the coordinator, that the bases are wherever the delta's files will go."""
        url = self.directory.url
        if any(view.save_id != self.save_id for view in views):
            raise UnusableBaseError(f"The ranks have different saves at their base, {url!r}.")
        if mirror and lost_bases(mirror, self.chain):
            raise UnusableBaseError(f"The base {url!r} is not beside the mirror, {mirror.url!r}.")
        present = [view.present for view in views]
        for rank, links in enumerate(link_ranks(present, peer_copies) if peer_copies else ()):
            files = {name for name in present[rank] if names.writer_of(name) == rank}
            if not all(files <= present[receiver] for receiver in links.receivers):
                raise UnusableBaseError(f"The nodes for the peer copies lack the base, {url!r}.")
        for target in filter(None, (own, mirror)):
            if save_id_in(target) in {base.save_id for base in self.chain}:
                raise ValueError(
                    f"{target.url!r} is the base, or one that it needs. Save to a new path."
                )

    @_reading_base()
    def match(self, items: Sequence[WriteItem]) -> dict[ItemKey, BaseItem]:
        """The base's tensors of the same key, place and form. None at all if most are new."""
        found, matched_size = {}, 0
        for item in items:
            size = planned_size(item)
            if size and (base := self._find(item)):
                found[item_key(item.index)] = base
                matched_size += size
        return found if 2 * matched_size >= sum(map(planned_size, items)) else {}

    def files_behind(self, used: Collection[StoredFile]) -> list[BaseFile]:
        """Lists the base's files that are `used`, and then the files that those need."""
        files = {(1, file.name): self._catalog.records[file.name] for file in used}
        for file in used:
            deeper = file.table.base_files if isinstance(file, DeltaFile) else ()
            files |= {(each.depth + 1, each.record.name): each.record for each in deeper}
        return [BaseFile(depth, record) for (depth, _), record in files.items()]

    def _find(self, item: WriteItem) -> BaseItem | None:
        catalog, tensor = self._catalog, item.tensor_data
        assert tensor
        if not (at := catalog.metadata.storage_data.get(MetadataIndex(*item_key(item.index)))):
            return None
        if copy := catalog.copies_in_rank(self._rank).get(address_of(at)):
            at = copy.location
        if not (file := self._files.get(at.relative_path)):
            return None
        own = file.own if isinstance(file, DeltaFile) else file
        stored = own.item(item.index.fqn, at, BLOCK_SIZE, in_part=False)
        if stored.layout != Layout(tensor.properties.dtype, tuple(tensor.chunk.sizes)):
            return None
        base, starts = BaseItem(file, stored), [block.start for block in stored.blocks[1:-1]]
        is_regular = starts == list(range(0, planned_size(item), base.block_size))
        return base if is_regular and base.block_size in _BLOCK_SIZES else None


class ItemComparison:
    """Compares one tensor with its base. Workers use it side by side, each for its own blocks."""

    def __init__(
        self, base: BaseItem | None, earlier: KeptTensor | None, kept: KeptTensor | None
    ) -> None:
        """`earlier` has the base's bytes, if they are in memory. `kept` gets the new ones."""
        self.base, self._earlier, self._kept = base, earlier, kept
        self._stack_sizes = kept.stack_sizes if kept else {}
        if base and earlier:
            self._stack_sizes |= earlier.stack_sizes
        self.rebuilt: list[int | None] = [None] * (len(base.item.blocks) - 2 if base else 0)

    @_reading_base()
    def encode(
        self, start: int, data: Bytes, width: int, worker: Worker, on_device: DeviceBytes | None
    ) -> list[list[Bytes]]:
        """The frames of whole blocks from the tensor's byte `start`, whose new bytes are `data`."""
        assert self.base
        if self._earlier:
            old = self._earlier.read(start, data.size, worker.arena)
        else:
            self.base.read(start, old := worker.arena.take(data.size), worker.codec)
        if not seems_sparse(data, old, width):
            positions = None
        elif on_device:
            positions = _changed_on_device(on_device, start, old, width, worker)
        else:
            positions = changed_words(data, old, width)
        size, stacks = self.base.block_size, self._stack_sizes
        blocks, rooms = self.base.blocks_from(start, data.size), self._rooms(start, data.size)
        encoded = encode_smallest(
            data, old, size, width, rooms, worker.codec, worker.arena, positions
        )
        for block, raw, (parts, needs_base) in zip(blocks, cut(data, size), encoded, strict=True):
            self.rebuilt[block.number - 1] = checksum([raw]) if needs_base else None
            stacks[block.number] = needs_base * stacks[block.number] + sum(map(len, parts))
        return [each.parts for each in encoded]

    def keep(self, start: int, content: Bytes) -> None:
        """Brings the `BaseCopy` up to date, which costs nothing if `content` lies in it."""
        if self._kept:
            self._kept.memory[start : start + len(content)] = content

    def _rooms(self, start: int, size: int) -> list[int]:
        """How large each block's difference may be, so that its stack stays within twice its size.

        That bounds the memory of a load.
        """
        assert self.base
        blocks, stacks = self.base.blocks_from(start, size), self._stack_sizes
        if any(block.number not in stacks for block in blocks):
            stacked = self.base.blocks_from(start, size, stacked=True)
            stacks.update({block.number: block.size for block in stacked})
        return [2 * block.raw_size - stacks[block.number] for block in blocks]


def _changed_on_device(
    new: DeviceBytes, start: int, old: Bytes, width: int, worker: Worker
) -> Positions | None:
    """As `changed_words`, by the device's kernels."""
    staging = worker.staging(old.size, new.stream)
    staging[:] = old
    dtype, shape = INTEGER_OF_SIZE[width], (old.size // width,)
    with worker.on(new.stream):
        found = (uploaded(staging, dtype, new.device) != new.words(start, shape, dtype)).nonzero()
        if not 0 < len(found) <= old.size // BYTES_PER_CHANGE:
            return None if len(found) else np.empty(0, np.int64)
        download(found.untyped_storage()[: found.nbytes], staging[: found.nbytes])
    worker.await_device()
    return staging[: found.nbytes].view(np.int64)


class RankComparison:
    """One attempt at writing a rank's `items`: against `base`, and into `copy` for later."""

    def __init__(
        self,
        items: Sequence[WriteItem],
        base: RankBase | None,
        copy: BaseCopy | None,
        *,
        is_snapshot: bool,
    ) -> None:
        self._base, self._copy = base, copy
        self._matches = base.match(items) if base else {}
        self.is_delta = bool(self._matches)
        self._holds_base = bool(base and copy and copy.save_id == base.save_id)
        self._shares_memory = is_snapshot and bool(copy and copy.shares_snapshots)
        self._spare: dict[ItemKey, KeptTensor] = {}
        if copy:
            sizes = {item_key(item.index): planned_size(item) for item in items}
            self._spare = {
                key: old for key, old in copy.items.items() if old.memory.size == sizes.get(key)
            }
            copy.save_id, copy.items = None, {}

    def of(self, index: MetadataIndex, layout: Layout, data: object) -> ItemComparison | None:
        """`layout` and `data` are those of the tensor which the planner has resolved."""
        key, kept = item_key(index), None
        base, earlier = self._matches.get(key), self._spare.pop(key, None)
        base = base if base and base.item.layout == layout else None
        earlier = earlier if earlier and earlier.memory.size == layout.size else None
        if self._copy:
            stays_apart = bool(earlier and earlier.changes_all_over)
            if self._shares_memory and isinstance(data, np.ndarray) and not stays_apart:
                memory = data
            else:
                memory = earlier.memory if earlier else empty_bytes(layout.size)
            kept = self._copy.items[key] = KeptTensor(memory, {}, changes_all_over=stays_apart)
        if not (base or kept):
            return None
        return ItemComparison(base, earlier if self._holds_base else None, kept)

    def delta_table(self, compared: Mapping[int, ItemComparison]) -> DeltaTable | None:
        """Returns the table for one file's footer, given its tensors by their offsets."""
        if not (self._base and self.is_delta):
            return None
        numbers: dict[StoredFile, int] = {}
        deltas = {}
        for offset, each in compared.items():
            if each.base and any(known is not None for known in each.rebuilt):
                number = numbers.setdefault(each.base.file, len(numbers))
                deltas[offset] = ItemDelta(number, each.base.item.location.offset, each.rebuilt)
        return DeltaTable(self._base.files_behind(numbers), deltas)
