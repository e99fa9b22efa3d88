"""What one rank's tensors are compared with when it saves a delta."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import msgspec
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem

from dcp_ext.engine.data_file import NamingDamage
from dcp_ext.engine.delta_file import DeltaFile, StoredFile, stored_file
from dcp_ext.engine.discovery import find_base, find_metadata, save_id_in
from dcp_ext.engine.pipeline import Worker
from dcp_ext.engine.read_loop import Sink, read_blocks
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    located,
)
from dcp_ext.format import names
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import address_of
from dcp_ext.format.codec import Codec
from dcp_ext.format.delta_table import BaseFile, DeltaTable, ItemDelta
from dcp_ext.format.differences import decode_block, encode_smallest
from dcp_ext.format.manifest import MAX_DELTAS, Base
from dcp_ext.fs.directory import Directory
from dcp_ext.planning.replicas import planned_size
from dcp_ext.save.peer_copies import link_ranks
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, checksum, empty_bytes
from dcp_ext.tensors.views import Layout

ItemKey: TypeAlias = tuple[str, Sequence[int] | None]  # a key, and a chunk's offsets


class UnusableBaseError(CheckpointError):
    """The save would work without its base."""


def item_key(index: MetadataIndex) -> ItemKey:
    return index.fqn, index.offset


@dataclass
class BaseCopy:
    """The bytes of this rank's tensors in its last save, so that the next need not read them.

    A save brings them up to date in place, and gives them its id once it has written them. So they
    serve only as the base that they are, and only if that has committed.
    """

    save_id: str | None = None
    items: dict[ItemKey, Bytes] = field(default_factory=dict)


class BaseItem(NamedTuple):
    file: StoredFile
    item: StoredItem

    def read(self, start: int, out: Bytes, codec: Codec) -> None:
        """Whole blocks, from byte `start` of the tensor."""
        item, sink = self.item, Sink()
        sink.key, first = item.key, 1 + start // BLOCK_SIZE
        blocks = item.blocks[first : first - (-len(out) // BLOCK_SIZE)]
        worker = Worker(0, has_own_thread=False)  # The caller's holds what it has encoded so far.
        reads = sink.reads_of(blocks, self.file)
        try:
            for _, block, stored, _ in read_blocks(self.file, reads, len(out), worker):
                place = out[block.start - start :][: block.raw_size]
                if not item.is_framed:
                    place[:] = stored
                    continue
                with NamingDamage(item.key, self.file.url):
                    decode_block(block, stored, place, codec)
        except CorruptCheckpointError as error:
            raise _unreadable(error) from None
        finally:
            self.file.close()


@dataclass(frozen=True)
class BaseView:
    """What a rank tells the coordinator of the base."""

    save_id: str
    present: frozenset[str]  # the data files in its directory, if there are to be peer copies


class RankBase:
    """A rank takes differences from its own files alone, so a delta's loads stay as local."""

    def __init__(self, directory: Directory, name: str) -> None:
        try:
            found = find_metadata(directory, None)
        except (CheckpointNotFoundError, CorruptCheckpointError) as error:
            raise _unreadable(error) from None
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
        chains = (each.base_counts for each in self._files.values() if isinstance(each, DeltaFile))
        counts = [*(file.counts for file in self._files.values()), *itertools.chain(*chains)]
        return sum(each.stored_bytes for each in counts)

    def open(self, rank: int, *, lists_files: bool) -> BaseView:
        """Checks that this rank's files are there, and those of the whole chain."""
        self._rank, directory = rank, self.directory
        self._files = {
            name: stored_file(name, self._catalog, directory)
            for name in self._catalog.files_of_rank(rank)
        }
        try:
            directory.for_each(list(self._files), lambda name: self._files[name].open(0))
        except CorruptCheckpointError as error:
            raise _unreadable(error) from None
        present = self._catalog.records.keys() & directory.names() if lists_files else ()
        return BaseView(self.save_id, frozenset(present))

    def check_job(
        self,
        views: Sequence[BaseView],
        peer_copies: int,
        own: Directory,
        mirror: Directory | None = None,
    ) -> None:
        """On the coordinator: wherever the delta's files go, their bases must be."""
        url = self.directory.url
        if any(view.save_id != self.save_id for view in views):
            raise UnusableBaseError(f"The ranks have different saves at their base, {url!r}.")
        if mirror and not find_base(mirror, self.chain[0]):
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

    def match(self, items: Sequence[WriteItem]) -> dict[ItemKey, BaseItem]:
        """The base's tensors of the same key, place and form. None at all if most are new."""
        found, matched_size = {}, 0
        for item in items:
            if (size := planned_size(item)) and (base := self._find(item)):
                found[item_key(item.index)] = base
                matched_size += size
        return found if 2 * matched_size >= sum(map(planned_size, items)) else {}

    def files_behind(self, used: Collection[StoredFile]) -> list[BaseFile]:
        """`used` in their order, and then the files that those need."""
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
        try:
            stored = file.item(item.index.fqn, at, BLOCK_SIZE, in_part=False)
        except CorruptCheckpointError as error:
            raise _unreadable(error) from None
        starts = [block.start for block in stored.blocks[1:-1]]
        is_like = stored.layout == Layout(tensor.properties.dtype, tuple(tensor.chunk.sizes))
        is_cut_alike = starts == list(range(0, planned_size(item), BLOCK_SIZE))
        return BaseItem(file, stored) if is_like and is_cut_alike else None


class ItemComparison:
    """One tensor's. Workers use it side by side, each for blocks of its own."""

    def __init__(self, base: BaseItem | None, memory: Bytes | None, holds_base: bool) -> None:
        self.base, self._memory, self._holds_base = base, memory, holds_base
        self.rebuilt: list[int | None] = [None] * (len(base.item.blocks) - 2 if base else 0)

    def encode(
        self, start: int, blocks: list[Bytes], width: int, worker: Worker
    ) -> list[list[Bytes]]:
        """The frames of blocks that follow each other from the tensor's byte `start`."""
        assert self.base
        size, frames = sum(map(len, blocks)), []
        old = empty_bytes(size) if self._memory is None else self._memory[start : start + size]
        if not self._holds_base:
            self.base.read(start, old, worker.codec)
        for number, block in enumerate(blocks, start // BLOCK_SIZE):
            before, old = old[: len(block)], old[len(block) :]
            # A stack stays within twice its block's size, which bounds the memory of a load.
            room = 2 * len(block) - self.base.item.blocks[1 + number].size
            frame, needs_base = encode_smallest(
                block, before, width, room, worker.codec, worker.arena
            )
            self.rebuilt[number] = checksum([block]) if needs_base else None
            frames.append(frame)
        return frames

    def keep(self, start: int, content: Bytes) -> None:
        if self._memory is not None:
            self._memory[start : start + len(content)] = content


class Comparison:
    """One attempt at writing a rank's `items`: against `base`, and into `copy` for later."""

    def __init__(
        self, items: Sequence[WriteItem], base: RankBase | None, copy: BaseCopy | None
    ) -> None:
        self._base, self._copy = base, copy
        self._matches = base.match(items) if base else {}
        self.is_delta = bool(self._matches)
        self._holds_base = bool(base and copy and copy.save_id == base.save_id)
        self._spare: dict[ItemKey, Bytes] = {}
        if copy:
            sizes = {item_key(item.index): planned_size(item) for item in items}
            self._spare = {
                key: old for key, old in copy.items.items() if len(old) == sizes.get(key)
            }
            copy.save_id, copy.items = None, {}

    def of(self, index: MetadataIndex, layout: Layout) -> ItemComparison | None:
        """`layout` is that of the tensor which the planner has resolved."""
        key, memory, is_kept = item_key(index), None, False
        base = self._matches.get(key)
        base = base if base and base.item.layout == layout else None
        if self._copy:
            memory = self._spare.pop(key, None)
            if not (is_kept := memory is not None and len(memory) == layout.size):
                memory = empty_bytes(layout.size)
            assert memory is not None
            self._copy.items[key] = memory
        if not base and memory is None:
            return None
        return ItemComparison(base, memory, is_kept and self._holds_base)

    def footer_fields(self, compared: Mapping[int, ItemComparison]) -> dict[str, object]:
        """Of one file, given its tensors by their offsets."""
        if not (self._base and self.is_delta):
            return {}
        numbers: dict[StoredFile, int] = {}
        deltas = {
            offset: ItemDelta(
                numbers.setdefault(base.file, len(numbers)), base.item.location.offset, each.rebuilt
            )
            for offset, each in compared.items()
            if (base := each.base) and any(known is not None for known in each.rebuilt)
        }
        return msgspec.structs.asdict(DeltaTable(self._base.files_behind(numbers), deltas))


def _unreadable(error: CheckpointError) -> UnusableBaseError:
    return located(UnusableBaseError(f"The base cannot be read. {error}"), file=error.file)
