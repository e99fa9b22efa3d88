"""What a delta's block table has besides its items: the base that each of them differs from."""

from typing import Annotated

import msgspec

from dcp_ext.errors import CorruptCheckpointError
from dcp_ext.format.blocks import Count, StoredItem
from dcp_ext.format.manifest import MAX_DELTAS, FileRecord
from dcp_ext.format.names import check_file_names
from dcp_ext.tensors.buffers import Bytes


class BaseFile(msgspec.Struct, array_like=True):
    depth: Annotated[int, msgspec.Meta(ge=1, le=MAX_DELTAS)]  # 1 in the base, 2 in the base's base
    record: FileRecord


class ItemDelta(msgspec.Struct, array_like=True, gc=False):
    base_file: Count  # its place in `base_files`
    base_offset: Count
    # For each of the tensor's blocks, the checksum of its raw bytes; None if it is stored whole.
    rebuilt: list[int | None]


class DeltaTable(msgspec.Struct):
    """It lists the files of the whole chain, so that a reader can open them all at once."""

    base_files: list[BaseFile] = []
    deltas: dict[int, ItemDelta] = {}  # by the item's offset

    def rebuilt_checksums(self, item: StoredItem) -> list[int | None]:
        """One for each of the item's blocks."""
        if (delta := self.deltas.get(item.location.offset)) is None:
            return [None] * len(item.blocks)
        if not item.is_framed or len(delta.rebuilt) != len(item.blocks) - 2:
            raise CorruptCheckpointError("its differences do not fit its blocks")
        return [None, *delta.rebuilt, None]

    def base_of(self, item: StoredItem) -> tuple[BaseFile, int]:
        delta = self.deltas[item.location.offset]
        return self.base_files[delta.base_file], delta.base_offset


def decode_delta_table(footer: Bytes) -> DeltaTable:
    """It is empty for a file that needs no base."""
    try:
        table = msgspec.msgpack.decode(footer.data, type=DeltaTable)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"its table of bases is malformed ({error})") from None
    check_file_names(each.record.name for each in table.base_files)
    if any(delta.base_file >= len(table.base_files) for delta in table.deltas.values()):
        raise CorruptCheckpointError("it has a difference from an unknown file")
    return table
