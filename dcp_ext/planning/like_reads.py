"""Shortens the reads that the coordinator must route, since keys of one form are read alike.

A rank sends the reads of one key of each form, and the coordinator routes one key for all that
every rank reads alike. Keys that each rank reads whole from its own files are not routed at all.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog, address_of
from dcp_ext.format.index import LocationTable, count_items, table_of
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.planning.packing import pack, unpack
from dcp_ext.planning.sources import Sources, is_per_rank


class _ReadForm(NamedTuple):
    """One rank's reads of one key: a stored chunk's offsets and number, and a box of it."""

    is_local: bool
    reads: tuple[tuple[Any, int | None, tuple[int, ...], tuple[int, ...]], ...]


class LikeReads(NamedTuple):
    keys: bytes  # packed: each with the number of its form
    forms: list[_ReadForm]


class SortedReads(NamedTuple):
    """A rank's reads, in two parts."""

    summary: LikeReads  # of `items`, for the coordinator
    items: list[ReadItem]
    sources: Sources  # of those that its own files hold
    others: list[ReadItem]  # of each rank's own values, which the coordinator gets as they are


def sort_reads(
    items: Iterable[ReadItem], rank: int, own_files: Set[str], catalog: Catalog
) -> SortedReads:
    """Settles the reads that a rank's own files hold whole, and groups keys that are read alike."""
    own_copies, sources, kept, others = catalog.copies_in_rank(rank), {}, [], []
    by_key, foreign = defaultdict(list), set()
    for item in items:
        # An RNG key would make each rank's list of keys another.
        if is_per_rank(item, catalog) or item.storage_index.fqn.startswith(RNG_KEY_PREFIX):
            others.append(item)
            continue
        kept.append(item)
        location = catalog.location_of(index := item.storage_index)
        if own_copies and (copy := own_copies.get(address_of(location))):
            location = copy.location
        if location.relative_path in own_files and catalog.shape_of(index) in (item.lengths, None):
            sources[index] = location
        else:
            foreign.add(index.fqn)
        by_key[index.fqn].append((index.offset, index.index, item.storage_offsets, item.lengths))
    forms: dict[Any, int] = {}
    keys = {
        key: forms.setdefault((key not in foreign, tuple(reads)), len(forms))
        for key, reads in by_key.items()
    }
    summary = LikeReads(pack(keys), [_ReadForm(*each) for each in forms])
    return SortedReads(summary, kept, sources, others)


def reads_to_route(
    summaries: Sequence[LikeReads | None],
    others: Sequence[Sequence[ReadItem]],
    catalog: Catalog,
    *,
    all_see_all: bool,
) -> tuple[list[list[ReadItem]], dict[str, list[str]]]:
    """Each rank's items to be routed, and for each of their keys all those that it stands for."""
    ranks = [each or LikeReads(pack({}), []) for each in summaries]
    lists = {packed: unpack(packed) for packed in dict.fromkeys(each.keys for each in ranks)}
    foreign: dict[bytes, set[int]] = defaultdict(set)
    for each in ranks:
        foreign[each.keys].update(n for n, form in enumerate(each.forms) if not form.is_local)
    listed = {i.storage_index.fqn for of in others for i in of if not is_per_rank(i, catalog)}
    routed = listed.union(
        key for packed, at in foreign.items() if at for key, n in lists[packed].items() if n in at
    )
    items = list(map(list, others))
    if not routed:
        return items, {}

    kinds: dict[str, Hashable] = {}  # equal for keys that have the same form in every list
    numbered: dict[Hashable, int] = {}
    for at, keys in enumerate(lists.values()):
        for key, number in keys.items():
            kinds[key] = numbered.setdefault((kinds.get(key), at, number), len(numbered))
    key_groups = {key: [key] for key in kinds}
    if (table := table_of(catalog.metadata.storage_data)) is not None:
        tied = _tied_keys(table, {*kinds, *listed})
        routed |= tied if routed & tied else set()
        storage, alike = _Storage(table, catalog, all_see_all), defaultdict(list)
        for key in filter(routed.__contains__, kinds):
            is_apart = key in tied or key in listed
            alike[key if is_apart else (kinds[key], storage.kind_of(key))].append(key)
        key_groups = {keys[0]: keys for keys in alike.values()}
    wanted = {
        at: [(k, n) for k, n in keys.items() if k in key_groups] for at, keys in lists.items()
    }
    for each, own in zip(ranks, items, strict=True):
        own += (_read(key, *read) for key, n in wanted[each.keys] for read in each.forms[n].reads)
    return items, key_groups


def _read(key: str, chunk: Any, number: int | None, offsets: Any, lengths: Any) -> ReadItem:
    kind = LoadItemType.BYTE_IO if chunk is None else LoadItemType.TENSOR
    index = MetadataIndex(key, chunk, number)
    return ReadItem(kind, index, torch.Size(), index, offsets, lengths)


def _tied_keys(table: LocationTable, keys: Iterable[str]) -> set[str]:
    """The keys that share their items with another. All that want an item are routed together."""
    rows = {key: table.numbers.first[key] for key in keys if key in table.numbers.first}
    places = list(map(tuple, table.rows[list(rows.values()), :2].tolist()))
    users = Counter(places)
    return {key for key, place in zip(rows, places, strict=True) if users[place] > 1}


class _Storage:
    """Tells which keys are stored alike, in all that the router goes by."""

    def __init__(self, table: LocationTable, catalog: Catalog, all_see_all: bool) -> None:
        self._table, self._catalog = table, catalog
        kinds: dict[Hashable, int] = {}
        traits = (
            (names.writer_of(name) if all_see_all else name, name in catalog.records, *transforms)
            for name, transforms in table.files
        )
        self._file_kinds = np.array([kinds.setdefault(each, len(kinds)) for each in traits])
        originals = catalog.manifest.originals if catalog.manifest else []
        # The table and the manifest number the files alike.
        copied = [_code(file, offset) for file, offset, _ in originals]
        self._copied = np.sort(np.array([*copied, np.iinfo(np.int64).max], np.int64))

    def kind_of(self, key: str) -> Hashable:
        numbers, entry = self._table.numbers, self._catalog.tensor_entry(key)
        first = numbers.first[key]
        files, offsets, _ = self._table.rows[first : first + count_items(numbers.entries[key])].T
        codes = _code(files, offsets)
        if not entry or (self._copied[self._copied.searchsorted(codes)] == codes).any():
            return key
        return id(entry.chunks), entry.properties.dtype, self._file_kinds[files].tobytes()


def _code(file: Any, offset: Any) -> Any:
    """Hashes a place in a file into one number, which another place seldom has."""
    return (file << 40) + offset % (1 << 40)
