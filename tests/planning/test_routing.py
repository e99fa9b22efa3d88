"""The router, on made-up checkpoints: rows of a matrix, with a block for each row."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dcp_ext import CorruptCheckpointError, LocalityError
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.format.blocks import FileRecord
from dcp_ext.format.catalog import Catalog, replica_alias
from dcp_ext.format.manifest import Manifest, with_manifest
from dcp_ext.planning.routing import FileView, Route, Router, Transfer, connected_ranks

ROWS, COLUMNS = 12, 16
ALL = (0, ROWS)


def file_of(rank):
    return f"__{rank}_0.distcp"


def chunk(start, stop):
    return ChunkStorageMetadata(torch.Size([start, 0]), torch.Size([stop - start, COLUMNS]))


def saved(rows_by_rank):
    """Of ranks that hold the same rows, the first stores the original and the others replicas."""
    chunks, locations = [], {}
    for rank, rows in enumerate(rows_by_rank):
        index = MetadataIndex("w", (rows[0], 0))
        if index in locations:
            index = replica_alias(index, rank)
        else:
            chunks.append(chunk(*rows))
        locations[index] = StorageInfo(file_of(rank), 0, (rows[1] - rows[0]) * COLUMNS)
    entry = TensorStorageMetadata(
        TensorProperties(torch.uint8), torch.Size([ROWS, COLUMNS]), chunks
    )
    manifest = Manifest(
        save_id="0" * 32,
        created=0,
        user="",
        host="",
        world_size=len(rows_by_rank),
        directories=1,
        block_size=COLUMNS,
        files=[FileRecord(at.relative_path, at.length, 0, 0, []) for at in locations.values()],
    )
    return with_manifest(Metadata({"w": entry}, storage_data=locations), manifest)


def route(metadata, rows_by_rank, views, locality="prefer"):
    """For each rank, the file rows that it reads itself, and those that it gets from peers."""
    entry = metadata.state_dict_metadata["w"]
    items = [create_read_items_for_chunk_list("w", entry, [chunk(*rows)]) for rows in rows_by_rank]
    routes, _ = Router(Catalog(metadata), views, locality).route(items)
    reads, receives = [set() for _ in views], [set() for _ in views]
    for rank, own in enumerate(routes):
        exchanged = set()
        for transfer in own.transfers:
            [receivers] = transfer.receiver_sets
            assert {transfer.source, *receivers} <= {*own.members}
            assert all(transfer in routes[other].transfers for other in receivers)
            for piece in transfer.pieces:
                file = piece.location.relative_path
                rows = {(file, element // COLUMNS) for element in piece.elements}
                (reads if transfer.source == rank else receives)[rank] |= rows
                exchanged.add(file)
        for item in items[rank]:
            at = own.sources.get(item.storage_index) or metadata.storage_data[item.storage_index]
            first = item.storage_offsets[0]
            wanted = {(at.relative_path, row) for row in range(first, first + item.lengths[0])}
            if at.relative_path not in exchanged:
                reads[rank] |= wanted
            assert wanted <= reads[rank] | receives[rank]
    for first, second in itertools.combinations(routes, 2):  # Otherwise they could wait in a cycle.
        in_order = [transfer for transfer in first.transfers if transfer in second.transfers]
        assert in_order == [each for each in second.transfers if each in first.transfers]
    return reads, receives


def seeing(*writers, **more):
    return FileView(files=frozenset(map(file_of, writers)), listed=True, **more)


def files(rows):
    return {file for file, _ in rows}


@st.composite
def layouts(draw):
    """Rows for each rank: sharded, then replicated, as under FSDP, HSDP and DDP."""
    cuts = sorted({*ALL, *draw(st.sets(st.integers(1, ROWS - 1), max_size=3))})
    return list(itertools.pairwise(cuts)) * draw(st.integers(1, 2))


@given(layouts(), st.sampled_from(["prefer", "require", "off"]))
def test_on_the_saved_topology_a_rank_needs_only_its_own_file(layout, locality):
    views = [seeing(rank) for rank in range(len(layout))]
    reads, receives = route(saved(layout), layout, views, locality)
    assert [files(rows) for rows in reads] == [{file_of(rank)} for rank in range(len(layout))]
    assert not any(receives)


@given(layouts(), layouts())
def test_on_shared_storage_no_block_is_read_twice(before, after):
    reads, _ = route(saved(before), after, [FileView(shared=True)] * len(after))
    assert sum(map(len, reads)) == len(set().union(*reads))


@given(layouts(), layouts(), st.data())
def test_on_nodes_disks_ranks_read_only_files_that_they_see(before, after, data):
    homes = [data.draw(st.integers(0, len(after) - 1)) for _ in before]
    views = [seeing(*(w for w, at in enumerate(homes) if at == r)) for r in range(len(after))]
    reads, _ = route(saved(before), after, views)
    assert all(files(rows) <= view.files for rows, view in zip(reads, views, strict=True))


@given(layouts(), layouts())
def test_without_locality_nothing_passes_between_ranks(before, after):
    _, receives = route(saved(before), after, [FileView(shared=True)] * len(after), "off")
    assert not any(receives)


def test_a_replica_replaces_a_lost_file():
    reads, receives = route(saved([ALL, ALL]), [ALL, ALL], [seeing(), seeing(1)])
    assert (reads[0], files(reads[1]), receives[0]) == (set(), {file_of(1)}, reads[1])


def test_a_rank_gets_a_replica_from_its_own_node():
    views = [seeing(0, node="a"), seeing(1, node="b"), seeing(node="b")]
    _, receives = route(saved([ALL] * 3), [ALL] * 3, views)
    assert files(receives[2]) == {file_of(1)}


def test_the_fallback_is_read_only_for_a_file_that_no_rank_sees():
    views = [seeing(has_fallback=True), seeing(0, has_fallback=True)]
    reads, _ = route(saved([(0, 6), (6, 12)]), [(0, 6), (6, 12)], views)
    assert [files(rows) for rows in reads] == [set(), {file_of(0), file_of(1)}]


@pytest.mark.parametrize(
    ("views", "locality", "error", "cause"),
    [
        ([seeing(0), seeing()], "prefer", CorruptCheckpointError, "no rank can see '__1_0"),
        ([seeing(1), seeing(0)], "off", LocalityError, "only other ranks can see"),
        ([seeing(1), seeing(0)], "require", LocalityError, "did not write them"),
    ],
)
def test_data_that_cannot_arrive_is_refused_with_the_cause(views, locality, error, cause):
    with pytest.raises(error, match=cause):
        route(saved([(0, 6), (6, 12)]), [(0, 6), (6, 12)], views, locality)


def test_ranks_that_exchange_nothing_share_no_group():
    links = [(0, (0, 2)), (1, (1, 3)), (4, (2,)), (2, (0, 2))]
    assert sorted(connected_ranks((source, (to,), False) for source, to in links)) == [
        (0, 2, 4),
        (1, 3),
    ]


@pytest.mark.parametrize("size", [2, 3, 5, 16, 17, 100])
def test_every_sources_tree_is_shallow_and_all_together_need_four_neighbours(size):
    receivers = tuple(range(3, 3 + 2 * size, 2))
    transfers = [Transfer(source, (receivers,), []) for source in receivers]
    for transfer in transfers:
        level, reached = [transfer.source], [transfer.source]
        assert transfer.place_of(transfer.source)[0] is None
        for _ in range((size - 1).bit_length()):
            edges = [(rank, child) for rank in level for child in transfer.place_of(rank)[1]]
            assert all(transfer.place_of(child)[0] == rank for rank, child in edges)
            reached += (level := [child for _, child in edges])
        assert sorted(reached) == list(receivers)
    assert max(len(Route({}, transfers).neighbours_of(rank)) for rank in receivers) <= 4
