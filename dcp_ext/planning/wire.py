"""How plans travel between ranks: as flat rows, in which like items share one description.

Pickling an item costs ten times as much as building it, and the coordinator does it for all ranks.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import ReadItem, WriteItem

from dcp_ext.pauses import collector_paused


def reduce_save_plan(plan: object, *item_fields: str) -> tuple[Any, ...]:
    return _reduce(plan, item_fields, _pack_writes, _unpack_writes)


def reduce_load_plan(plan: object) -> tuple[Any, ...]:
    return _reduce(plan, ["items"], _pack_reads, _unpack_reads)


@collector_paused
def _reduce(
    plan: object, item_fields: Sequence[str], pack: Callable[[Any], Any], unpack: object
) -> tuple[Any, ...]:
    fields = dict(vars(plan))
    packed = {name: pack(fields.pop(name)) for name in item_fields}
    return _rebuild, (type(plan), fields, packed, unpack)


@collector_paused
def _rebuild(
    kind: type, fields: dict[str, Any], packed: dict[str, Any], unpack: Callable[[Any], Any]
) -> object:
    plan: object = object.__new__(kind)
    vars(plan).update(fields, **{name: unpack(rows) for name, rows in packed.items()})
    return plan


def _pack_writes(items: Sequence[WriteItem]) -> list[Any]:
    """A key and a form for each item, or the item itself and None."""
    forms: dict[Hashable, tuple[Any, ...]] = {}
    rows: list[Any] = []
    for item in items:
        index, tensor = item.index, item.tensor_data
        if type(item) is WriteItem and type(index) is MetadataIndex and not item.bytes_io_data:
            form = index.offset, index.index, item.type, tensor
            rows += index.fqn, forms.setdefault((*form[:2], id(item.type), id(tensor)), form)
        else:
            rows += item, None
    return rows


def _unpack_writes(rows: list[Any]) -> list[WriteItem]:
    return [
        key if form is None else WriteItem(MetadataIndex(key, *form[:2]), form[2], None, form[3])
        for key, form in zip(rows[::2], rows[1::2], strict=True)
    ]


def _pack_reads(items: Sequence[ReadItem]) -> list[Any]:
    """Two keys and a form for each item, or the item itself and two Nones."""
    forms: dict[Hashable, tuple[Any, ...]] = {}
    rows: list[Any] = []
    for item in items:
        target, source = item.dest_index, item.storage_index
        if type(item) is ReadItem:
            chunks = (target.offset, target.index), (source.offset, source.index)
            form = item.type, *chunks, item.dest_offsets, item.storage_offsets, item.lengths
            rows += target.fqn, source.fqn, forms.setdefault(tuple(map(_hashable, form)), form)
        else:
            rows += item, None, None
    return rows


def _hashable(field: Any) -> Hashable:
    return tuple(field) if isinstance(field, list) else field  # a subclass's, for a torch.Size


def _unpack_reads(rows: list[Any]) -> list[ReadItem]:
    return [
        key if form is None else _read_item(key, saved_key, form)
        for key, saved_key, form in zip(rows[::3], rows[1::3], rows[2::3], strict=True)
    ]


def _read_item(key: str, saved_key: str, form: tuple[Any, ...]) -> ReadItem:
    kind, target, source, target_offsets, source_offsets, lengths = form
    indexes = MetadataIndex(key, *target), MetadataIndex(saved_key, *source)
    return ReadItem(kind, indexes[0], target_offsets, indexes[1], source_offsets, lengths)
