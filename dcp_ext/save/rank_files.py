"""One rank's data files of one save: what goes into them, where they go, and the writing.

Nothing here talks to another rank, so a background process can do it too.
"""

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem

from dcp_ext.audit import records
from dcp_ext.audit.operation import progress_bar
from dcp_ext.compat.workarounds import CopyIndex, ScatteredData
from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.errors import CheckpointError, StorageError, warn
from dcp_ext.format import names
from dcp_ext.format.index import Row
from dcp_ext.format.manifest import RunStep
from dcp_ext.fs.directory import Appender, Directory
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.locations import Locations, PathLike, folder_path, shown, split_name
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.retries import BrokenUploadError
from dcp_ext.planning.plans import LocalityPlan
from dcp_ext.planning.replicas import planned_size
from dcp_ext.planning.results import Results
from dcp_ext.planning.save_planner import transforms_data
from dcp_ext.save.base import BaseView, RankBase, RankComparison
from dcp_ext.save.base_copy import BaseCopy
from dcp_ext.save.data_files import (
    FileWriter,
    WriteJob,
    WriteSource,
    partition,
    plan_resources,
    total_size,
    write_files,
)
from dcp_ext.tensors.buffers import Bytes

_MOST_REWRITES = 4


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """What a front end asks of a save. Up to `base`, these are `CheckpointWriter`'s arguments."""

    compression: Literal["zstd"] | None = None
    single_file_per_rank: bool = True
    sync_files: bool = True
    overwrite: bool = True
    thread_count: int | None = None
    memory_limit: int | None = None
    progress: bool = False
    peer_copies: int = 0
    direct_io: bool = False
    base: PathLike | None = None
    base_copy: BaseCopy | None = None
    transform: Callable[[WriteItem, io.IOBase], Any] | None = None  # stock's, of `_extensions`
    in_background: bool = False  # beside a training loop
    run_step: RunStep | None = None
    may_be_retried: bool = False  # A subclass may catch a failure, and try again.
    may_number_from_zero: bool = True
    has_one_directory: bool = False  # The caller knows that, and tells of failures by `abandon`.
    is_only_writer: bool = False  # It writes for all ranks, so nothing goes on after a failure.


@dataclass
class SaveAssignment(ScatteredData):
    """What the coordinator tells a rank before it writes."""

    rank: int
    world_size: int
    ranks_on_host: int
    replaces_files: bool  # so file numbers must not start at 0
    known: tuple[int, ...] = ()  # the digests of the results that it has from the last save

    @property
    def prefix(self) -> str:
        """As in stock's `storage_data`, for subclasses."""
        return f"__{self.rank}_"


@dataclass(frozen=True)
class RankItems:
    """The items that a rank is to write, and a function for each that gives its data."""

    items: list[WriteItem]
    reads: list[Callable[[], torch.Tensor | io.BytesIO]]
    tied_items: list[WriteItem]  # They get the location of the items that they are tied to.
    ties: Mapping[str, str]
    one_at_a_time: bool  # The planner may reuse its buffer for the next item.

    @classmethod
    def of(cls, plan: SavePlan, planner: SavePlanner) -> "RankItems":
        ties = plan.ties if isinstance(plan, LocalityPlan) else {}
        items = [item for item in plan.items if item.index.fqn not in ties]
        reads: Any = [functools.partial(planner.resolve_data, item) for item in items]
        tied_items = [item for item in plan.items if item.index.fqn in ties]
        return cls(items, reads, tied_items, ties, transforms_data(planner))

    def with_data(self, data: Sequence[torch.Tensor | io.BytesIO]) -> "RankItems":
        """The same items, read from a snapshot."""
        return replace(
            self, reads=[functools.partial(data.__getitem__, n) for n in range(len(data))]
        )


class RankOutput(NamedTuple):
    """What a rank has written, for the coordinator and for its own audit log."""

    results: Results
    files: list[records.File]
    keys: list[records.Key]
    base: str | None  # the name of the base, if it has written a delta
    base_bytes: int
    retries: int


class Mirror:
    """A save's second directory, whose failure is raised only after the first has committed."""

    def __init__(self, url: str, open_directory: Callable[[], Directory]) -> None:
        self.url = url
        self.failure: CheckpointError | None = None
        with self.noting_failure():
            self.directory = open_directory()
            self.directory.prepare()

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self.failure = self.failure or error.with_traceback(None)

    def beside(self, first: Appender, name: str, expected_size: int) -> Appender:
        if not self.failure:
            with self.noting_failure():
                return _Tee(first, self.directory.create(name, expected_size), self)
        return first


class _Tee:
    def __init__(self, first: Appender, second: Appender, mirror: Mirror) -> None:
        self._first, self._second, self._mirror = first, second, mirror

    def write(self, parts: Sequence[Bytes]) -> None:
        self._first.write(parts)
        if not self._mirror.failure:
            with self._mirror.noting_failure():
                self._second.write(parts)

    def close(self) -> None:
        self._first.close()
        if not self._mirror.failure:
            with self._mirror.noting_failure():
                self._second.close()
        if self._mirror.failure:
            self._second.discard()

    def discard(self) -> None:
        self._first.discard()
        self._second.discard()


class RankFiles:
    """Opens a save's directory, its mirror and its base, and writes this rank's files there."""

    def __init__(self, path: PathLike, locations: Locations, options: SaveOptions) -> None:
        self._path, self._locations, self._options = path, locations, options
        open_directory = functools.partial(locations.open, durable=options.sync_files)
        self.directory = open_directory(path, path)
        self.mirror: Mirror | None = None
        self.base: RankBase | None = None
        if (url := locations.second_tier) is not None:
            self.mirror = Mirror(str(shown(url)), lambda: open_directory(url, path))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the directories anew."""
        return RankFiles, (self._path, self._locations, self._options)

    def directories(self) -> list[Directory]:
        """The directory, and the mirror unless that has failed."""
        mirror = self.mirror
        return [self.directory, *([mirror.directory] if mirror and not mirror.failure else [])]

    def open_base(self, rank: int) -> BaseView | None:
        if self._options.base is None:
            return None
        name = split_name(folder_path(self._options.base))[1]
        self.base = RankBase(self.directory.sibling(name), name)
        return self.base.open(rank, lists_files=bool(self._options.peer_copies))

    def write(self, items: RankItems, assignment: SaveAssignment, first_number: int) -> RankOutput:
        """Writes all files, numbered from `first_number`, or leaves none."""
        if not self.base:
            self.open_base(assignment.rank)
        for attempt in range(1, _MOST_REWRITES + 1):
            try:
                return self._write(items, assignment, first_number)
            except BrokenUploadError as error:  # A plain fsspec stream cannot repeat a part.
                assert isinstance(self.directory, RemoteDirectory)
                self.directory.retrier.pause(attempt, error)
        return self._write(items, assignment, first_number)

    def _write(self, items: RankItems, assignment: SaveAssignment, first_number: int) -> RankOutput:
        options, base, sources = self._options, self.base, self._sources(items)
        comparison = None
        if base or options.base_copy:
            same_ranks = base and base.world_size == assignment.world_size
            comparison = RankComparison(
                items.items,
                base if same_ranks else None,
                options.base_copy,
                is_snapshot=options.in_background,
            )
        total, is_delta = total_size(sources), bool(comparison and comparison.is_delta)
        budget, most_open, most_files = plan_resources(
            self.directories(),
            total,
            options.memory_limit,
            options.thread_count,
            assignment.ranks_on_host,
            is_direct=options.direct_io,
            is_delta=is_delta,
            in_background=options.in_background,
        )
        if items.one_at_a_time:
            most_open = most_files = 1
        contents = [[source] for source in sources]
        if options.single_file_per_rank:
            contents = partition(sources, most_files)
        files = [
            FileWriter(names.data_file(assignment.rank, number), of_file)
            for number, of_file in enumerate(contents, first_number)
        ]
        compress = is_delta or options.compression is not None
        is_shown = options.progress and assignment.rank == 0
        with progress_bar("Saving", total, shown=is_shown) as advance:
            job = WriteJob(
                Pipeline(budget), self._create, items.one_at_a_time, compress, advance, comparison
            )
            write_files(files, job, most_open)
        if options.base_copy:
            options.base_copy.save_id = assignment.save_id
        self._sync()
        return self._output(files, items, assignment.rank, is_delta=is_delta)

    def _sources(self, items: RankItems) -> list[WriteSource]:
        transform = self._options.transform
        return [
            WriteSource(
                item.index,
                planned_size(item) if item.tensor_data else None,
                read,
                transform and functools.partial(transform, item),
            )
            for item, read in zip(items.items, items.reads, strict=True)
        ]

    def _create(self, name: str, expected_size: int) -> Appender:
        file = self.directory.create(name, expected_size)
        return self.mirror.beside(file, name, expected_size) if self.mirror else file

    def _sync(self) -> None:
        for each in self.directories():
            if isinstance(each, LocalDirectory) and each.direct_io and each.direct_io.is_refused:
                warn(
                    f"The filesystem at {str(each.mount)!r} refuses direct I/O, so the save went "
                    "through the page cache. Leave direct_io out."
                )
        self.directory.sync()
        if self.mirror and not self.mirror.failure:
            with self.mirror.noting_failure():
                self.mirror.directory.sync()

    def _output(
        self, files: list[FileWriter], items: RankItems, rank: int, *, is_delta: bool
    ) -> RankOutput:
        rows: list[Row] = []
        keys = []
        for number, file in enumerate(files):
            for item in file.items:
                index, size = item.source.index, item.record.stored_size
                filed = index.alias if isinstance(index, CopyIndex) else index
                rows.append((filed.fqn, filed.offset, number, item.record.offset, size))
                keys.append(
                    records.Key(
                        key=index.fqn,
                        file=file.name,
                        writer_rank=rank,
                        raw_bytes=item.raw_size,
                        stored_bytes=size,
                    )
                )
        results = Results.of(
            [file.record for file in files],
            rows + _rows_of_tied_items(items, rows),
            mirror_failure=self.mirror.failure if self.mirror else None,
            raw_size=sum(key.raw_bytes for key in keys),
        )
        return RankOutput(
            results,
            [
                records.File(file=f.name, writer_rank=rank, stored_bytes=f.size)
                for f in results.files
            ],
            keys,
            self.base.chain[0].name if self.base and is_delta else None,
            self.base.bytes_read if self.base else 0,
            self._locations.retries.take(),
        )


def _rows_of_tied_items(items: RankItems, rows: Sequence[Row]) -> list[Row]:
    written = {row[:2]: row for row in rows} if items.tied_items else {}
    # Copies hang on their original's address, so a tied item shares them.
    indexes = (item.index for item in items.tied_items if not isinstance(item.index, CopyIndex))
    return [(index.fqn, *written[items.ties[index.fqn], index.offset][1:]) for index in indexes]
