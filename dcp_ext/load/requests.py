"""The stored items that one rank handles in a load, from finding them to their audit records."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.audit import records
from dcp_ext.audit.operation import Operation
from dcp_ext.compat.internals import StorageInfo
from dcp_ext.engine.data_file import ADVICE, DeltaFile, FileHolder, StoredFile, stored_file
from dcp_ext.engine.pipeline import Pipeline, Worker
from dcp_ext.engine.read_loop import ReadQueue
from dcp_ext.errors import CorruptCheckpointError, some_of
from dcp_ext.format import names
from dcp_ext.format.blocks import StoredItem
from dcp_ext.format.catalog import Catalog, ItemAddress, address_of
from dcp_ext.fs.directory import Directory
from dcp_ext.load.sinks import ItemSink
from dcp_ext.pauses import collector_paused
from dcp_ext.planning.routing import Piece
from dcp_ext.planning.sources import Sources
from dcp_ext.tensors.buffers import MiB

_MOST_FILES_NAMED = 20
_BATCH_SIZE = 64 * MiB


class ReadRequest(msgspec.Struct):
    key: str
    location: StorageInfo
    reads: list[ReadItem] = msgspec.field(default_factory=list)  # none if read only for others
    item: StoredItem | None = None  # once it has been located


@dataclass(frozen=True)
class LoadJob:
    catalog: Catalog
    directory: FileHolder
    fallback: Directory | None
    sink_for: Callable[[StoredItem, str, Sequence[ReadItem]], ItemSink]  # given its file's URL
    operation: Operation
    peer_copies: Callable[[str], Sequence[FileHolder]] = lambda _: ()
    held: str | None = None  # the id of a save whose values the sinks can start from


class ReadRequests:
    @collector_paused
    def __init__(self, job: LoadJob, reads: Sequence[ReadItem], sources: Sources) -> None:
        self.job = job
        self.advance: Callable[[int], None] = lambda _: None
        self.by_address: dict[ItemAddress, ReadRequest] = {}
        self.files: dict[str, StoredFile] = {}
        for read in reads:
            index = read.storage_index
            location = sources.get(index) or job.catalog.location_of(index)
            self._request(index.fqn, location).reads.append(read)

    def of(self, piece: Piece) -> ReadRequest:
        return self._request(piece.key, piece.location)

    def item_of(self, piece: Piece) -> StoredItem:
        item = self.of(piece).item
        assert item, "locate comes first"
        return item

    @collector_paused
    def locate(self, requests: Iterable[ReadRequest], pipeline: Pipeline) -> None:
        """Checks the files of `requests` and finds their blocks. Touches no target."""
        by_file = defaultdict(list)
        damage: list[CorruptCheckpointError] = []
        for request in sorted(requests, key=lambda each: each.location.offset):
            by_file[request.location.relative_path].append(request)
        for name, in_file in by_file.items():
            if name not in self.files:
                job = self.job
                others = [*job.peer_copies(name), *filter(None, [job.fallback])]
                self.files[name] = stored_file(name, job.catalog, job.directory, others, job.held)
                self.job.operation.files.append(self.files[name].counts)
                end = max(request.location.offset + request.location.length for request in in_file)
                pipeline.submit(functools.partial(self._open, self.files[name], end, damage), 0)
        pipeline.drain()
        if damage:
            raise _all_of(damage)
        task_size = pipeline.budget.task_size
        for name, in_file in by_file.items():
            for request in in_file:
                if self.job.catalog.record_of(name):
                    self._find(request, task_size)
                else:
                    pipeline.submit(functools.partial(self._find, request, task_size), 0)
            pipeline.then(self.files[name].close)
        pipeline.drain()

    @collector_paused
    def read(self, requests: Iterable[ReadRequest], queue: ReadQueue) -> None:
        """Reads located requests from storage, in file order."""
        ordered = sorted(requests, key=lambda request: address_of(request.location))
        for name, in_file in itertools.groupby(ordered, lambda each: each.location.relative_path):
            file = self.files[name]
            for sinks in self._batches_of_sinks(in_file, file):
                for sink in sinks:
                    sink.read(file, queue)
                queue.then(functools.partial(self.commit, *sinks))
            queue.then(file.close)
        queue.flush()
        queue.pipeline.drain()

    def commit(self, *sinks: ItemSink, from_peer: bool = False) -> None:
        for sink in sinks:
            sink.commit()
            item = sink.item
            stored = round(item.stored_size * sink.stored_share)
            self.note(item, sink.raw_size, stored, "from peer" if from_peer else None, sink.cast)
            self.advance(item.location.length)

    def note(
        self,
        item: StoredItem,
        raw: int,
        stored: int,
        reason: records.Reason | None,
        cast: str | None = None,
    ) -> None:
        """Records an item in the audit log. Without a `reason`, this rank read it for itself."""
        file = item.location.relative_path
        opened = self.files.get(file)
        writer = opened.counts.writer_rank if opened else names.writer_of(file)
        record = records.Key(
            key=item.key,
            file=file,
            writer_rank=writer,
            raw_bytes=raw,
            stored_bytes=stored,
            reason=reason or self._reason_for(writer),
            cast=cast,
        )
        self.job.operation.keys.append(record)

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def _batches_of_sinks(
        self, requests: Iterable[ReadRequest], file: StoredFile
    ) -> Iterator[list[ItemSink]]:
        """Makes sinks many at a time, but ends a batch at one that may hold a temporary tensor.

        Python runs several times slower between copies of megabytes, which empty the caches.
        """
        batch, size = [], 0
        for request in requests:
            assert request.item
            batch.append(sink := self.job.sink_for(request.item, file.url, request.reads))
            size += sink.raw_size
            if size >= _BATCH_SIZE or sink.holds_copy:
                yield batch
                batch, size = [], 0
        yield batch

    def _request(self, key: str, location: StorageInfo) -> ReadRequest:
        return self.by_address.setdefault(address_of(location), ReadRequest(key, location))

    def _open(
        self, file: StoredFile, size: int, damage: list[CorruptCheckpointError], _: Worker
    ) -> None:
        try:
            file.open(size)
        except CorruptCheckpointError as error:
            damage.append(error)
        if isinstance(file, DeltaFile):
            self.job.operation.files.extend(file.base_counts)

    def _find(self, request: ReadRequest, task_size: int, _: Worker | None = None) -> None:
        file = self.files[request.location.relative_path]
        in_part = not self.job.catalog.record_of(file.name) and any(
            (shape := self.job.catalog.shape_of(read.storage_index)) and shape != read.lengths
            for read in request.reads
        )
        request.item = file.item(request.key, request.location, task_size, in_part=in_part)

    def _reason_for(self, writer: int | None) -> records.Reason:
        operation = self.job.operation
        if writer == operation.rank:
            return "own file"
        return "no own copy" if self.job.catalog.world_size == operation.world_size else "resharded"


def _all_of(damage: list[CorruptCheckpointError]) -> CorruptCheckpointError:
    if len(damage) == 1:
        return damage[0]
    each = sorted(str(error).removesuffix(f". {ADVICE}") for error in damage)
    listed = some_of(each, _MOST_FILES_NAMED, "\n- {}".format)
    return CorruptCheckpointError(f"{len(damage)} files are not sound:{listed}\n{ADVICE}")
