"""`plan`: what each rank reads on the saved topology, as the load's own router decides it."""

from collections import defaultdict

import msgspec
import torch
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.engine.discovery import find_base, read_catalog
from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog, ItemAddress, ItemCopy, address_of
from dcp_ext.format.index import count_items
from dcp_ext.format.manifest import Base
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import split_name
from dcp_ext.planning.like_reads import reads_to_route, sort_reads
from dcp_ext.planning.routing import FileView, Route, Router
from dcp_ext.planning.sources import WholeValue
from dcp_ext.run.run_files import RECORD
from dcp_ext.tools.checkpoint import Checkpoint
from dcp_ext.tools.keys import endings_by_rank, key_of


class FileNeed(msgspec.Struct):
    """How much of one file a rank reads."""

    file: str
    size: int
    read_bytes: int


class RankPlan(msgspec.Struct):
    """What one rank reads from storage and gets from peers."""

    rank: int
    files: list[FileNeed]
    read_bytes: int
    peer_bytes: int  # an estimate: the metadata says who wrote an item, not who else holds it


class LoadPlan(msgspec.Struct, kw_only=True):
    """The result of `plan`, and its JSON."""

    version: int = 1
    path: str
    world_size: int
    metadata: list[str]  # the files that every rank needs
    ranks: list[RankPlan]


def plan_load(checkpoint: Checkpoint, only_rank: int | None) -> LoadPlan:
    """Plans a load of the whole state. It needs only the metadata, and assumes all files exist."""
    count = checkpoint.catalog.world_size
    if only_rank is not None and not 0 <= only_rank < count:
        raise ValueError(f"There is no rank {only_rank}: ranks 0 to {count - 1} saved it.")
    catalog, directory = checkpoint.catalog, checkpoint.directories[0]
    reads, sizes = _reads_by_rank(catalog), catalog.file_sizes()
    own_files = defaultdict(set)
    for name in sizes:
        own_files[names.writer_of(name)].add(name)
    # As in a load, a rank keeps to itself what its own files hold, and the router gets the rest.
    parts = [sort_reads(reads[rank], rank, own_files[rank], catalog) for rank in range(count)]
    summaries, others = [each.summary for each in parts], [each.others for each in parts]
    router = Router(catalog, [FileView(shared=True)] * count, "prefer")
    routes, _ = router.route(*reads_to_route(summaries, others, catalog, all_see_all=True))
    for route, part in zip(routes, parts, strict=True):
        route.sources = part.sources | route.sources
        route.expand(catalog)
    ranks = [
        _rank_plan(catalog, sizes, rank, reads[rank], routes[rank])
        for rank in (range(count) if only_rank is None else [only_rank])
    ]
    for base in catalog.bases:
        _add_files_of(base, directory, ranks)
    return LoadPlan(
        path=directory.url,
        world_size=count,
        metadata=checkpoint.metadata_names + [RECORD] * (directory.size(RECORD) is not None),
        ranks=ranks,
    )


def _add_files_of(base: Base, delta: Directory, ranks: list[RankPlan]) -> None:
    """Adds a base's files: at most those of the ranks whose files are read in the delta."""
    if not (folder := find_base(delta, base)):
        raise CorruptCheckpointError(
            f"The base {base.name!r} of {delta.url!r} is missing or replaced."
        )
    by_writer = defaultdict(list)
    for name, size in read_catalog(folder, names.METADATA).file_sizes().items():
        path = f"../{split_name(folder.url)[1]}/{name}"
        by_writer[names.writer_of(name)].append(FileNeed(path, size, size))
    for rank in ranks:
        writers = {names.writer_of(need.file) for need in rank.files}
        for writer in sorted(writers & by_writer.keys(), key=str):
            rank.files += by_writer[writer]
            rank.read_bytes += sum(need.size for need in by_writer[writer])


def _reads_by_rank(catalog: Catalog) -> list[list[ReadItem]]:
    """Guesses each rank's reads: what it stored, and the unsharded values under its keys."""
    count, by_rank = catalog.world_size, endings_by_rank(catalog)
    distinct = {id(endings): endings for endings in by_rank}
    keys = {form: {key_of(path) for path, _ in endings} for form, endings in distinct.items()}
    reads: list[list[ReadItem]] = [[] for _ in range(count)]
    for key in catalog.keys:
        pieces, is_per_rank = list(catalog.items_of(key)), key in catalog.per_rank_keys
        wanted = {(piece.rank, piece.index): piece for piece in pieces}
        if not is_per_rank and count_items(catalog.metadata.state_dict_metadata[key]) == 1:
            holders = (rank for rank in range(count) if key in keys[id(by_rank[rank])])
            wanted |= {(rank, pieces[0].index): pieces[0] for rank in holders}
        for (rank, _), piece in wanted.items():
            if piece.shape is None or all(piece.shape) or is_per_rank:
                reads[rank].append(_read_of(piece, WholeValue if is_per_rank else ReadItem))
    return reads


def _read_of(piece: ItemCopy, kind: type[ReadItem]) -> ReadItem:
    shape = torch.Size([0] if piece.shape is None else piece.shape)
    origin = torch.Size([0] * len(shape))
    of = LoadItemType.BYTE_IO if piece.shape is None else LoadItemType.TENSOR
    return kind(of, piece.index, origin, piece.index, origin, shape)


def _rank_plan(
    catalog: Catalog, sizes: dict[str, int], rank: int, reads: list[ReadItem], route: Route
) -> RankPlan:
    """Adds up, by file, the items that `route` has this rank read or receive."""
    served: dict[ItemAddress, int] = {}
    received: dict[ItemAddress, int] = {}
    for transfer in route.transfers:
        for piece in transfer.pieces:
            side = served if transfer.source == rank else received
            side[address_of(piece.location)] = piece.location.length
    for read in reads:
        index = read.storage_index
        location = route.sources.get(index) or catalog.location_of(index)
        if address_of(location) not in received:
            served[address_of(location)] = location.length
    by_file: dict[str, int] = defaultdict(int)
    for (name, _), length in served.items():
        by_file[name] += length
    for name in by_file.keys() & catalog.records.keys():
        by_file[name] += catalog.records[name].footer_size
    files = [FileNeed(name, sizes[name], by_file[name]) for name in sorted(by_file)]
    return RankPlan(rank, files, sum(by_file.values()), sum(received.values()))
