"""Fills the targets of a `load_full`, by the same `Router` and `Load` as a checkpoint's."""

import socket
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcp_ext.compat.internals import StorageInfo, has_cpu_backend
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.job import has_store, longest_timeout
from dcp_ext.distributed.store import STALL_FACTOR
from dcp_ext.engine.discovery import add_whole_tensor
from dcp_ext.format.blocks import RawFile, StoredItem
from dcp_ext.format.catalog import Catalog, address_of, whole_index
from dcp_ext.format.manifest import Headers, with_headers
from dcp_ext.fs.directory import Directory, RangeReader
from dcp_ext.full_state.calls import FullCall
from dcp_ext.full_state.matching import KeyedShard
from dcp_ext.full_state.saved_tensors import SavedTensor, SavedValues
from dcp_ext.load.dispatch import LoadAssignment
from dcp_ext.load.rank_load import Load, LoadOptions, channel_of
from dcp_ext.load.requests import LoadJob
from dcp_ext.load.sinks import Destination, ItemSink, Target
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.routing import FileView, Route, Router, Transfer
from dcp_ext.tensors.buffers import Bytes
from dcp_ext.tensors.shards import identity_of
from dcp_ext.tensors.views import Layout, copy_range, memory_of

_STRIDE = 1 << 40  # between the tensors of a file in memory, so an offset names its tensor


class SavedFiles:
    """The files that a `load_full` reads, as this rank may see them, and their catalog.

    Tensors in rank 0's memory, such as those of a `.pt` file, count as a file that it alone sees.
    `directory` is None on a rank that must not read the safetensors, since its own may be others.
    """

    def __init__(
        self, catalog: Catalog | None, directory: Directory | None, values: SavedValues, url: str
    ) -> None:
        self.catalog = catalog or Catalog(with_headers(Metadata({}, {}, {}), Headers({}, "", None)))
        self.stored = frozenset(self.catalog.raw_files)  # the names of the safetensors
        self.is_local = directory is None or directory.is_local
        self._directory, self._values, self._url = directory, values, url
        self._keys: dict[int, str] = {}  # in the catalog, of the tensors in memory

    def add_in_memory(self, name: str, tensors: Collection[SavedTensor]) -> None:
        """Enters these tensors in the catalog, as the file `name`."""
        metadata, file = self.catalog.metadata, RawFile(sys.maxsize, {}, False)
        for each in tensors:
            key, location = each.key, StorageInfo(name, each.number * _STRIDE, each.size)
            while key in metadata.state_dict_metadata:  # Two paths may have one dotted key.
                key += "'"
            self._keys[each.number] = key
            add_whole_tensor(metadata, key, each, location)
            file.tensors[location.offset] = Layout(each.dtype, each.shape), None
        self.catalog.raw_files[name] = file

    def index_of(self, saved: SavedTensor) -> MetadataIndex:
        return whole_index(self.catalog.metadata, self._keys.get(saved.number, saved.key))

    def url_of(self, name: str) -> str:
        return self._directory.url_of(name) if self._directory else self._url

    def sibling(self, name: str) -> "SavedFiles":
        raise AssertionError("Only a delta has a base beside it.")

    def size(self, name: str) -> int | None:
        if name in self.stored:
            return self._directory.size(name) if self._directory else None
        return self.catalog.raw_files[name].size if self._values.by_number else None

    def reader(self, name: str) -> RangeReader:
        return self._directory.reader(name) if self._directory and name in self.stored else self

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> None:
        """Reads a file in memory."""
        number, start = divmod(offset, _STRIDE)
        tensor = self._values.by_number[number].read()
        memory = memory_of(tensor)
        for buffer in buffers:
            if memory is not None:
                buffer[:] = memory[start : start + buffer.size]
            elif buffer.size:
                copy_range(tensor, start, torch.from_numpy(buffer))
            start += buffer.size

    def close(self) -> None:
        pass


class Reading:
    """One rank's reads. If `are_shared`, all ranks see the safetensors, and otherwise rank 0."""

    def __init__(self, call: FullCall, files: SavedFiles, *, are_shared: bool) -> None:
        self._call, self._files, self._are_shared = call, files, are_shared
        self._reads: list[ReadItem] = []
        self._targets: list[Target] = []  # by the `index` of a read's `dest_index`

    def plan(
        self,
        saved: Sequence[SavedTensor],
        targets: Mapping[int, list[KeyedShard]],
        *,
        checks_casts: bool,
    ) -> tuple[str, list[ReadItem]]:
        """Makes one read for each distinct target, and returns what `assign` needs of this rank."""
        distinct = {
            (shard.box, identity_of(shard.tensor)): (saved[number], key, shard)
            for number in sorted(targets)
            for key, shard in targets[number]
        }
        for source, key, (box, tensor) in distinct.values():
            own, index = MetadataIndex(key, None, len(self._targets)), self._files.index_of(source)
            offsets, sizes = map(torch.Size, box)
            self._reads.append(ReadItem(LoadItemType.TENSOR, own, offsets, index, offsets, sizes))
            self._targets.append(Target(key, box, tensor, checks_casts=checks_casts))
        return socket.gethostname(), self._reads

    def assign(self, plans: list[tuple[str, list[ReadItem]]]) -> list[LoadAssignment]:
        """Runs on rank 0, and decides who reads what for whom."""
        hosts = Counter(host for host, _ in plans)
        routes = self._routes([reads for _, reads in plans], on_one_host=len(hosts) == 1)
        # Each rank has just looked at the files. So they need to meet only for an exchange.
        load_id, meets = self._call.operation.id, any(each.members for each in routes)
        return [
            LoadAssignment(load_id, rank, len(plans), hosts[host], routes[rank], is_shared=meets)
            for rank, (host, _) in enumerate(plans)
        ]

    @autograd_paused
    def run(self, assignment: LoadAssignment) -> None:
        """Reads this rank's share, and exchanges it. All ranks call it."""
        call, files, group = self._call, self._files, self._call.ranks.process_group
        # If all can read for themselves, they may do without a group that is only for devices.
        is_optional = self._are_shared and files.stored == files.catalog.raw_files.keys()
        is_unfit = not (group and has_cpu_backend(group) and has_store())
        options = LoadOptions(
            process_group=None if is_optional and is_unfit else group,
            timeout=max(DEFAULT_TIMEOUT, 0 if is_optional else longest_timeout() / STALL_FACTOR),
            memory_limit=call.memory_limit,
            progress=call.progress,
        )
        job = LoadJob(files.catalog, files, None, self._sink_for, call.operation)
        with channel_of(assignment, options) as store:
            Load(job, assignment, options, store).run(self._reads, assignment.route)

    def _routes(self, reads: list[list[ReadItem]], *, on_one_host: bool) -> list[Route]:
        """Routes what a rank cannot read itself, or should not, since another reads it too."""
        catalog, seen = self._files.catalog, self._files.stored if self._are_shared else frozenset()
        if len(reads) == 1:
            return [Route({})]
        if on_one_host and self._files.is_local:
            # The page cache reads each byte once, and hands it on far faster than gloo.
            reads = [
                [r for r in own if catalog.location_of(r.storage_index).relative_path not in seen]
                for own in reads
            ]
        views = [FileView(shared=True), *[FileView(files=seen, listed=True)] * (len(reads) - 1)]
        routes, _ = Router(catalog, views, "prefer").route(reads)
        if not self._are_shared:  # Otherwise the last rank would wait until all others are served.
            for route in routes:
                route.transfers.sort(key=_place_in_files)
        return routes

    def _sink_for(self, item: StoredItem, url: str, reads: Sequence[ReadItem]) -> ItemSink:
        targets = [self._targets[read.dest_index.index or 0] for read in reads]
        return ItemSink.of(item, url, Destination(targets))


def _place_in_files(transfer: Transfer) -> tuple[object, ...]:
    first = transfer.pieces[0]
    return address_of(first.location), first.elements.start if first.elements else 0
