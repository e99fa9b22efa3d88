"""Who reads each stored item, and in which order ranks pass its pieces on to each other.

Routing is a pure function of the plans, the catalog and which files each rank can see.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.compat.internals import StorageInfo
from dcp_ext.errors import CorruptCheckpointError, LocalityError, located, some_of
from dcp_ext.format import names
from dcp_ext.format.blocks import block_size_for
from dcp_ext.format.catalog import Catalog, ItemAddress, address_of
from dcp_ext.format.transform import DELTA, is_framing
from dcp_ext.planning.packing import pack, unpack
from dcp_ext.planning.sources import Sources, choose_sources, is_per_rank
from dcp_ext.tensors.boxes import Box, hull
from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB

TRANSFER_SIZE = 32 * MiB

_WORTH_CUTTING = 0.9  # of the bytes that whole blocks would take
_MOST_OVERLAP = 2  # The parts of a block take at most this many times its memory.

Receivers: TypeAlias = tuple[int, ...]  # ranks that get the same bytes
# A source, its receivers, and whether it cuts the blocks up.
Link: TypeAlias = tuple[int, tuple[Receivers, ...], bool]

_Segment: TypeAlias = tuple[range | None, int, list[int]]  # elements, their size, who needs them

Locality: TypeAlias = Literal["prefer", "require", "off"]


class KeyGroup(NamedTuple):
    """The keys for which one piece stands: the same part of the same chunk of each."""

    keys: bytes  # packed
    chosen: range
    chunk: torch.Size | None


class Piece(NamedTuple):
    """The blocks of a stored item that hold `elements`, or with None all of its blocks."""

    key: str
    location: StorageInfo
    elements: range | None
    size: int  # an estimate
    boxes: tuple[Box, ...] = ()  # if the source cuts the blocks up: each receiver set's part
    key_group: KeyGroup | None = None


class Transfer(NamedTuple):
    """A batch of pieces. `source` reads them and passes them to the receivers that need them.

    All ranks have their transfers in one common order, so none can wait in a cycle. Only the
    source knows of other receiver sets than its own.
    """

    source: int
    # One object serves all transfers that have it, so it is pickled once.
    receiver_sets: tuple[Receivers, ...]
    pieces: list[Piece]

    @property
    def is_relayed(self) -> bool:
        """Whether the pieces go by messages. If not, the source reads into its own tensors."""
        return self.receiver_sets != ((self.source,),) or bool(self.pieces[0].boxes)

    def for_receivers(self, number: int) -> "Transfer":
        if len(self.receiver_sets) == 1:
            return self
        pieces = [each._replace(boxes=(each.boxes[number],)) for each in self.pieces]
        return Transfer(self.source, (self.receiver_sets[number],), pieces)

    def place_of(self, rank: int, number: int = 0) -> tuple[int | None, list[int]]:
        """The parent and the children of `rank` in the tree of the receiver set `number`.

        The member at position i only ever sends to those at 2i and 2i + 1, counted round. So all
        trees of one set, whatever their source in it, need four sockets on each rank.
        """
        members = sorted({self.source, *self.receiver_sets[number]})
        size, root, own = len(members), members.index(self.source), members.index(rank)

        def parent_of(position: int) -> int | None:
            depth = 0
            while (offset := (position - (root << depth)) % size) >= 1 << depth:
                depth += 1
            return ((root << depth - 1) + offset // 2) % size if depth else None

        parent, candidates = parent_of(own), (2 * own % size, (2 * own + 1) % size)
        children = [members[each] for each in candidates if parent_of(each) == own]
        return None if parent is None else members[parent], children


class _Schedule(list[Transfer]):
    """A rank's transfers. Ranks with the same, as under DDP, share one, which is pickled once."""

    @functools.cached_property
    def _packed(self) -> bytes:
        return pack(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (self._packed,)


def in_common_order(pieces_by_link: Mapping[Link, list[Piece]]) -> list[Transfer]:
    """Batches the pieces and interleaves the sources, so that they all read at once."""
    by_source: dict[int, list[Transfer]] = defaultdict(list)
    known: dict[tuple[Receivers, ...], tuple[Receivers, ...]] = {}
    for (source, receiver_sets, _), pieces in pieces_by_link.items():
        transfers, size = by_source[source], math.inf
        receiver_sets = known.setdefault(receiver_sets, receiver_sets)
        for piece in pieces:
            if size + piece.size > TRANSFER_SIZE:
                transfers.append(Transfer(source, receiver_sets, []))
                size = 0
            transfers[-1].pieces.append(piece)
            size += piece.size
    turns = sorted((turn, source) for source in by_source for turn in range(len(by_source[source])))
    return [by_source[source][turn] for turn, source in turns]


def connected_ranks(links: Iterable[Link]) -> list[Sequence[int]]:
    """The sets of ranks that need a common group. A range is the same size for any number."""
    sets: dict[int, list[int]] = {}
    for source, receiver_sets, _ in links:
        for rank in itertools.chain(*receiver_sets):
            own, other = sets.setdefault(source, [source]), sets.setdefault(rank, [rank])
            if own is not other:
                smaller, larger = sorted((own, other), key=len)
                larger += smaller
                sets.update(dict.fromkeys(smaller, larger))
    distinct = map(sorted, {id(ranks): ranks for ranks in sets.values()}.values())
    return [
        range(each[0], each[-1] + 1) if each[-1] - each[0] < len(each) else tuple(each)
        for each in distinct
    ]


@dataclass(frozen=True)
class FileView:
    """What a rank knows of the checkpoint's files."""

    node: str = ""
    files: frozenset[str] = frozenset()  # seen to exist
    listed: bool = False  # so no other file exists for this rank
    shared: bool = False  # it sees all of the checkpoint's files, as on a service
    has_fallback: bool = False

    def sees(self, file: str) -> bool:
        return self.shared or file in self.files

    def may_see(self, file: str) -> bool:
        return not self.listed or self.sees(file)


@dataclass
class Route:
    """One rank's part in a load. It reads for itself whatever is in none of its transfers."""

    sources: Sources
    transfers: list[Transfer] = field(default_factory=list)
    members: Sequence[int] = ()  # the ranks that its transfers connect it to, and itself
    # If there are peer copies: for each file that it sees, ranks that see another copy.
    holders: dict[str, list[int]] | None = None

    def neighbours_of(self, rank: int) -> set[int]:
        """Those that `rank`, whose route this is, sends to or receives from."""
        links = {(each.source, id(each.receiver_sets)): each for each in self.transfers}.values()
        places = [each.place_of(rank, n) for each in links for n in range(len(each.receiver_sets))]
        return {each for parent, rest in places for each in (parent, *rest) if each is not None}

    def expand(self, catalog: Catalog) -> None:
        """Gives each key its own pieces. In the order of the files, they take few requests."""
        keys_in = functools.cache(unpack)

        def pieces_of(piece: Piece) -> Iterator[Piece]:
            if not (key_group := piece.key_group):
                yield piece
                return
            size = piece.size // len(key_group.chosen)
            for key in map(keys_in(key_group.keys).__getitem__, key_group.chosen):
                location = catalog.location_of(MetadataIndex(key, key_group.chunk))
                yield Piece(key, location, piece.elements, size, piece.boxes)

        for transfer in self.transfers:
            pieces = (each for piece in transfer.pieces for each in pieces_of(piece))
            transfer.pieces[:] = sorted(pieces, key=lambda each: address_of(each.location))


@dataclass
class _Item:
    """A stored item, its equal copies, and what each rank wants of it."""

    index: MetadataIndex
    locations: list[StorageInfo]
    reads: dict[int, list[ReadItem]] = field(default_factory=lambda: defaultdict(list))

    def boxes(self, rank: int) -> list[Box]:
        boxes = (Box(tuple(read.storage_offsets), tuple(read.lengths)) for read in self.reads[rank])
        return [box for box in boxes if box.volume]


class Router:
    """Routes one load. Unless it `may_cut`, blocks travel as stored, as a follower needs them."""

    def __init__(
        self,
        catalog: Catalog,
        views: Sequence[FileView],
        locality: Locality,
        *,
        may_cut: bool = True,
    ) -> None:
        self._catalog, self._views, self._locality = catalog, views, locality
        self._may_cut = may_cut
        self._block_size = catalog.manifest.block_size if catalog.manifest else BLOCK_SIZE
        self._same_world = catalog.world_size == len(views)
        self._loads = [0] * len(views)
        self._pieces: dict[Link, list[Piece]] = defaultdict(list)
        self._unreachable: set[str] = set()
        self._key_groups: dict[str, tuple[bytes, int]] = {}  # packed keys, and how many

    def route(
        self, items: Sequence[Sequence[ReadItem]], key_groups: Mapping[str, Sequence[str]] = {}
    ) -> tuple[list[Route], str | None]:
        """Returns each rank's route, and a notice for the user.

        `key_groups` has all the keys that a key stands for.
        """
        self._key_groups = {
            key: (pack(keys), len(keys)) for key, keys in key_groups.items() if len(keys) > 1
        }
        by_rank, notice = choose_sources(items, self._catalog)
        routes = [Route(sources) for sources in by_rank]
        for item in self._stored_items(items, routes):
            for location, reader, ranks in self._receiver_sets(item):
                if len(item.locations) > 1:
                    for rank in ranks:
                        for read in item.reads[rank]:
                            routes[rank].sources[read.storage_index] = location
                self._schedule(item, location, reader, ranks)
        if self._unreachable:
            raise self._unreachable_error()
        for transfer in in_common_order(self._pieces):
            routes[transfer.source].transfers.append(transfer)
            for number, receivers in enumerate(transfer.receiver_sets):
                own = transfer.for_receivers(number)
                for rank in receivers:
                    if rank != transfer.source:
                        routes[rank].transfers.append(own)
        alike: dict[tuple[int, ...], _Schedule] = {}
        for route in routes:
            schedule = _Schedule(route.transfers)
            route.transfers = alike.setdefault(tuple(map(id, schedule)), schedule)
        for members in connected_ranks(self._pieces):
            for rank in members:
                routes[rank].members = members
        return routes, notice

    def _stored_items(
        self, items: Sequence[Sequence[ReadItem]], routes: Sequence[Route]
    ) -> list[_Item]:
        stored: dict[ItemAddress, _Item] = {}
        for rank, reads in enumerate(items):
            for read in reads:
                index = read.storage_index
                per_rank = is_per_rank(read, self._catalog)
                first = (
                    routes[rank].sources[index] if per_rank else self._catalog.location_of(index)
                )
                if (item := stored.get(address_of(first))) is None:
                    copies = {} if per_rank else self._catalog.copies_of(first)
                    locations = [first, *(copy.location for copy in copies.values())]
                    item = stored[address_of(first)] = _Item(index, locations)
                item.reads[rank].append(read)
        return [item for _, item in sorted(stored.items())]

    def _receiver_sets(self, item: _Item) -> Iterator[tuple[StorageInfo, int | None, list[int]]]:
        """Splits the ranks that need `item` by the copy that serves them.

        With each copy comes the rank that must read it, or None if any of its receivers can.
        """
        views, first = self._views, item.locations[0]
        spreads = self._locality == "prefer" and not self._same_world and len(item.locations) == 1
        if spreads and all(views[rank].sees(first.relative_path) for rank in item.reads):
            yield first, None, sorted(item.reads)  # Its writer would be a bottleneck.
            return
        at_hand = {
            writer: location
            for location in item.locations
            if (writer := self._writer(location)) is not None
            and views[writer].sees(location.relative_path)
        }
        # A writer that does not need the item reads for others only if the topology is its own.
        serving = [
            writer
            for writer in at_hand
            if writer in item.reads or self._same_world or self._locality == "require"
        ]
        on_node = {views[writer].node: writer for writer in reversed(serving)}
        receiver_sets: dict[int | None, list[int]] = defaultdict(list)
        for rank in item.reads:
            if rank in at_hand:
                receiver_sets[rank].append(rank)
            elif serving and self._locality != "off":
                receiver_sets[on_node.get(views[rank].node, serving[0])].append(rank)
            else:
                receiver_sets[None].append(rank)
        for writer, ranks in receiver_sets.items():
            if writer is not None:
                yield at_hand[writer], writer, ranks
            elif self._locality == "off":
                for rank in ranks:
                    yield from self._receivers_without_writer(item, [rank], [rank])
            else:
                yield from self._receivers_without_writer(item, ranks, range(len(views)))

    def _receivers_without_writer(
        self, item: _Item, ranks: list[int], helpers: Sequence[int]
    ) -> Iterator[tuple[StorageInfo, int | None, list[int]]]:
        views = self._views
        for can_read in (FileView.sees, FileView.may_see, lambda view, _: view.has_fallback):
            for candidates, location in itertools.product((ranks, helpers), item.locations):
                writer, file = self._writer(location), location.relative_path
                able = [rank for rank in candidates if can_read(views[rank], file)]
                if self._locality == "require":
                    able = [rank for rank in able if rank == writer]
                if not able:
                    continue
                if writer in able and writer in ranks:
                    yield location, writer, ranks
                else:
                    yield location, None if able == ranks else self._least_loaded(able), ranks
                return
        self._unreachable.add(item.locations[0].relative_path)

    def _schedule(
        self, item: _Item, location: StorageInfo, reader: int | None, ranks: list[int]
    ) -> None:
        keys, count = self._key_groups.get(item.index.fqn, (b"", 1))
        if len(ranks) == 1 and reader in (None, *ranks):
            self._loads[ranks[0]] += location.length * count
            return
        segments = self._segments(item, location, reader, ranks)
        if all(len(who) == 1 and reader in (None, *who) for _, _, who in segments):
            for _, size, (rank,) in segments:
                self._loads[rank] += size * count
            return
        parts = self._parts(item, location, ranks, segments)
        # Enough batches of keys for all that could read to take their turns.
        largest = max(size for _, size, _ in segments)
        turns = max(len(who) for _, _, who in segments) if reader is None else 1
        step = max(1, min(TRANSFER_SIZE // max(largest, 1), -(-count // turns)))
        for start in range(0, count, step):
            chosen = range(count)[start : start + step]
            key_group = KeyGroup(keys, chosen, item.index.offset) if keys else None
            for elements, size, needing in segments:
                source = self._least_loaded(needing) if reader is None else reader
                self._loads[source] += size * len(chosen)
                by_box = _by_box(parts, needing, source)
                piece = Piece(
                    item.index.fqn, location, elements, size * len(chosen), (*by_box,), key_group
                )
                receiver_sets = tuple(map(tuple, by_box.values() if parts else [needing]))
                self._pieces[source, receiver_sets, bool(parts)].append(piece)

    def _parts(
        self, item: _Item, location: StorageInfo, ranks: list[int], segments: Sequence[_Segment]
    ) -> dict[int, Box]:
        """The box that each rank gets, if that is much less than the blocks which hold it."""
        entry = self._catalog.tensor_entry(item.index.fqn)
        shape = self._catalog.shape_of(item.index)
        if not (self._may_cut and entry and shape) or any(at is None for at, _, _ in segments):
            return {}
        if all(len(box.span(shape)) == box.volume for rank in ranks for box in item.boxes(rank)):
            return {}
        parts = {rank: hull(item.boxes(rank) or [Box.empty(len(shape))]) for rank in ranks}
        cut = sum(box.volume for box in parts.values()) * entry.properties.dtype.itemsize
        whole = sum(size * len(who) for _, size, who in segments)
        if location.transform_descriptors == [DELTA]:  # Its bases' frames would travel too.
            whole = sum(len(at or ()) * len(who) for at, _, who in segments)
            whole *= entry.properties.dtype.itemsize
        fits = sum(box.volume for box in {*parts.values()}) <= _MOST_OVERLAP * shape.numel()
        return parts if fits and cut < _WORTH_CUTTING * whole else {}

    def _segments(
        self, item: _Item, location: StorageInfo, reader: int | None, ranks: list[int]
    ) -> list[_Segment]:
        """Cuts an item where the set of ranks that need it changes."""
        entry = self._catalog.tensor_entry(item.index.fqn)
        shape = self._catalog.shape_of(item.index)
        transforms = location.transform_descriptors
        raw = self._catalog.raw_files.get(location.relative_path)
        has_blocks = raw.has_checksums if raw else location.relative_path in self._catalog.records
        if (
            not (entry and shape and shape.numel())
            or item.index.fqn in self._catalog.per_rank_keys
            or (transforms and not (has_blocks and is_framing(transforms)))
        ):
            return [(None, location.length, ranks)]

        itemsize = entry.properties.dtype.itemsize
        block_size = block_size_for(shape.numel() * itemsize, self._block_size)
        step = max(block_size // itemsize, 1) if has_blocks else 1
        segments = _overlay(
            [
                (span.start - span.start % step, span.stop + -span.stop % step, rank)
                for rank in ranks
                for span in [box.span(shape) for box in item.boxes(rank)]
            ]
        )
        bytes_each = location.length / shape.numel()
        # Stock keeps a tensor's strides, so only its reader learns which bytes hold which rows.
        is_shared = reader is not None or any(len(who) > 1 for _, who in segments)
        if is_shared and not (has_blocks or raw):
            return [(None, location.length, ranks)]
        stride = step * max(1, int(TRANSFER_SIZE / bytes_each / step))
        return [
            (part, math.ceil(len(part) * bytes_each), needing)
            for span, needing in segments
            for start in range(span.start, span.stop, stride)
            for part in [range(start, min(start + stride, span.stop, shape.numel()))]
        ]

    def _writer(self, location: StorageInfo) -> int | None:
        """The loading rank whose file this is."""
        writer = names.writer_of(location.relative_path)
        return writer if writer is not None and writer < len(self._views) else None

    def _least_loaded(self, ranks: Sequence[int]) -> int:
        return min(ranks, key=self._loads.__getitem__)

    def _unreachable_error(self) -> Exception:
        files = sorted(self._unreachable)
        seen = [file for file in files if any(view.may_see(file) for view in self._views)]
        if missing := sorted({*files} - {*seen}):
            error = CorruptCheckpointError(
                f"no rank can see {some_of(missing)}. Restore the missing files, start ranks on "
                "the nodes that hold them, or pass fallback="
            )
            return located(error, file=missing[0])
        if self._locality == "off":
            return LocalityError(
                f"ranks need {some_of(files)}, which only other ranks can see, and "
                "locality='off' forbids passing data between them"
            )
        return LocalityError(
            f"{some_of(files)} would have to be read by ranks that did not write them, which "
            "locality='require' forbids. The topology or the order of the nodes has changed"
        )


def _by_box(parts: Mapping[int, Box], needing: Sequence[int], source: int) -> dict[Box, list[int]]:
    """The receiver sets of a piece that is cut. The source is in one, even if it wants nothing."""
    by_box = defaultdict(list)
    for rank in sorted({*needing, source}) if parts else ():
        by_box[parts.get(rank) or Box.empty(len(parts[needing[0]].sizes))].append(rank)
    return by_box


def _overlay(spans: Sequence[tuple[int, int, int]]) -> list[tuple[range, list[int]]]:
    """From (start, stop, rank) spans, disjoint ranges with the ranks that cover each."""
    edges = sorted({edge for start, stop, _ in spans for edge in (start, stop)})
    position = {edge: number for number, edge in enumerate(edges)}
    covering: list[set[int]] = [set() for _ in edges]
    for start, stop, rank in spans:
        for number in range(position[start], position[stop]):
            covering[number].add(rank)
    between = zip(itertools.pairwise(edges), covering, strict=False)
    return [(range(start, stop), sorted(ranks)) for (start, stop), ranks in between if ranks]
