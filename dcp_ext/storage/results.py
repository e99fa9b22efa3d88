"""What a rank reports of its writes. It travels to the coordinator as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.format.copies import CopyIndex
from dcp_ext.format.location_table import Offset, Row
from dcp_ext.format.manifest import FileRecord
from dcp_ext.storage.file_writer import FileWriter
from dcp_ext.torch_compat import StorageInfo


@dataclass(frozen=True)
class Written(WriteResult):
    file: FileRecord
    mirror_failure: str | None


@dataclass
class Results(Sequence[WriteResult]):
    files: list[FileRecord]
    mirror_failure: str | None
    rows: list[Row] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, at: int) -> WriteResult: ...

    @overload
    def __getitem__(self, at: slice) -> Sequence[WriteResult]: ...

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(self)[at]
        key, chunk, number, offset, length = self.rows[at]
        file = self.files[number]
        location = StorageInfo(file.name, offset, length, file.transforms or None)
        return Written(MetadataIndex(key, chunk), length, location, file, self.mirror_failure)


def results_of(
    files: Sequence[FileWriter],
    tied_items: Sequence[WriteItem],
    ties: Mapping[str, str],
    mirror_failure: str | None,
) -> Results:
    """`tied_items` were not written, and get the location of the items that they are tied to."""
    results = Results([file.record for file in files], mirror_failure)
    chunks: dict[Offset, Offset] = {None: None}  # equal offsets are pickled once
    for number, file in enumerate(files):
        for item in file.items:
            index = item.write_item.index
            index = index.alias if isinstance(index, CopyIndex) else index
            if index.offset not in chunks:
                chunks[index.offset] = tuple(index.offset or ())
            record = item.record
            results.rows.append(
                (index.fqn, chunks[index.offset], number, record.offset, record.stored_size)
            )
    results.rows += _rows_of_tied_items(tied_items, ties, results.rows)
    return results


def _rows_of_tied_items(
    tied_items: Sequence[WriteItem], ties: Mapping[str, str], rows: Sequence[Row]
) -> list[Row]:
    written = {row[:2]: row for row in rows} if tied_items else {}
    # Copies hang on their original's address, so a tied item shares them.
    indexes = (item.index for item in tied_items if not isinstance(item.index, CopyIndex))
    return [(index.fqn, *written[ties[index.fqn], index.offset][1:]) for index in indexes]
