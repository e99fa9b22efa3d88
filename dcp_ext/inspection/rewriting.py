"""Writes a checkpoint of any number of ranks from one process, one piece at a time."""

import io
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from dcp_ext.format import names
from dcp_ext.inspection.piece_reader import MEMORY_LIMIT
from dcp_ext.storage.claim import Claim, check_none_missing
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.file_writer import FileWriter, WriteJob
from dcp_ext.storage.pipeline import Pipeline
from dcp_ext.storage.results import Results, Row
from dcp_ext.storage.sealing import finalize_metadata
from dcp_ext.storage.writing import partition, plan_resources, write_files


@dataclass(frozen=True, slots=True)
class Output:
    """Outputs of one rank that have the same `origin` are stored once."""

    index: MetadataIndex  # an alias, for a copy
    rank: int
    origin: Hashable
    size: int
    read: Callable[[], torch.Tensor | bytes]


class _Supplier(DefaultSavePlanner):
    def __init__(self, outputs: Sequence[Output], advance: Callable[[int], None]) -> None:
        self._outputs, self._advance = {output.index: output for output in outputs}, advance

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        output = self._outputs[write_item.index]
        data = output.read()
        self._advance(output.size)
        return io.BytesIO(data) if isinstance(data, bytes) else data


def write_checkpoint(
    directory: Directory,
    metadata: Metadata,
    outputs: Sequence[Output],
    *,
    world_size: int,
    compress: bool,
    advance: Callable[[int], None],
) -> None:
    """Commits as a save does, so a checkpoint that is there survives any failure."""
    claim = Claim(directory, uuid.uuid4().hex)
    by_rank: dict[int, list[Output]] = defaultdict(list)
    for output in outputs:
        by_rank[output.rank].append(output)
    directory.prepare()
    try:
        claim.from_zero = not claim.claim_directory(overwrite=True)
        results = [
            _write_rank(directory, of_rank, claim.first_number, compress, advance)
            for _, of_rank in sorted(by_rank.items())
        ]
        directory.sync()
        final = finalize_metadata(
            metadata, results, save_id=claim.save_id, world_size=world_size, directories=1
        )
        found = claim.prepare(final.metadata, final.files)
        check_none_missing(final.files - found, directory.url)
        claim.commit()
    except BaseException:
        claim.withdraw(has_stopped=True)
        raise
    claim.clean_up(final.files)


def _write_rank(
    directory: Directory,
    outputs: Sequence[Output],
    first_number: int,
    compress: bool,
    advance: Callable[[int], None],
) -> Results:
    distinct = {output.origin: output for output in outputs}
    size = sum(output.size for output in distinct.values())
    budget, _, most_files = plan_resources([directory], size, MEMORY_LIMIT, None, 1)
    contents = partition(list(map(_write_item, distinct.values())), most_files)
    files = [
        FileWriter(names.data_file(outputs[0].rank, number), items)
        for number, items in enumerate(contents, first_number)
    ]
    supplier, pipeline = _Supplier(outputs, advance), Pipeline(budget)
    one_at_a_time = any(output.size > budget.in_flight // 8 for output in outputs)
    job = WriteJob(
        supplier, pipeline, directory.create, one_at_a_time, compress, None, lambda _: None
    )
    write_files(files, job, most_open=1)
    places = {
        item.write_item.index: (number, item.record.offset, item.record.stored_size)
        for number, file in enumerate(files)
        for item in file.items
    }
    rows: list[Row] = [
        (each.index.fqn, each.index.offset, *places[distinct[each.origin].index])
        for each in outputs
    ]
    return Results([file.record for file in files], None, rows)


def _write_item(output: Output) -> WriteItem:
    """Only its size matters, by which files are balanced and uploads cut into parts."""
    size = torch.Size([output.size])
    data = TensorWriteData(
        ChunkStorageMetadata(torch.Size([0]), size), TensorProperties(torch.uint8), size
    )
    return WriteItem(output.index, WriteItemType.TENSOR, tensor_data=data)
