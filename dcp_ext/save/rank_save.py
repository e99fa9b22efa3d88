"""One rank's part in one save: choosing file names, writing the files, and committing."""

import functools
import io
import socket
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.audit import records
from dcp_ext.audit.operation import Operation, progress_bar
from dcp_ext.compat.workarounds import ScatteredData, note_scattered, take_scattered
from dcp_ext.distributed.job import NO_STORE, has_store, job_size
from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT
from dcp_ext.errors import CheckpointError, CheckpointExistsError, StorageError, warn
from dcp_ext.format import names
from dcp_ext.format.manifest import RunStep
from dcp_ext.fs.directory import Appender, Directory
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.locations import Locations, PathLike, folder_path, shown, split_name
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.retries import BrokenUploadError
from dcp_ext.planning.plans import LocalityPlan
from dcp_ext.planning.replicas import planned_size
from dcp_ext.planning.results import Columns, Locator, Results
from dcp_ext.planning.save_planner import transforms_data
from dcp_ext.save.base import BaseCopy, BaseView, Comparison, RankBase
from dcp_ext.save.claim import Claim, check_none_missing, claim_uncoordinated, is_occupied
from dcp_ext.save.commit import OtherDirectories
from dcp_ext.save.data_files import (
    FileWriter,
    Source,
    WriteJob,
    partition,
    plan_resources,
    total_size,
    write_files,
)
from dcp_ext.save.finalize import FinalMetadata, finalize_metadata, results_of
from dcp_ext.save.mirror import Mirror
from dcp_ext.save.peer_copies import PeerCopies

_MOST_REWRITES = 4


class RankSaveInfo(NamedTuple):
    """What a rank tells the coordinator before a save."""

    host: str
    is_occupied: bool  # its directory has files of another save
    base: BaseView | None = None


@dataclass
class SaveAssignment(ScatteredData):
    """The coordinator's answer."""

    rank: int
    world_size: int
    ranks_on_host: int
    replaces_files: bool  # so file numbers must not start at 0
    known: tuple[int, ...] = ()  # the digests of the results that it has from the last save

    @property
    def prefix(self) -> str:
        """As in stock's `storage_data`, for subclasses."""
        return f"__{self.rank}_"


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    compress: bool
    transform: Callable[[WriteItem, io.IOBase], Any] | None  # stock's `transform_save_stream`
    single_file_per_rank: bool
    durable: bool
    overwrite: bool
    thread_count: int | None
    memory_limit: int | None
    progress: bool
    peer_copies: int
    is_coordinator: bool
    uncoordinated_rank: (
        int | None
    )  # set under use_collectives=False, where each rank commits for itself
    may_be_retried: bool  # A subclass may catch a failure, and try again.
    may_number_from_zero: bool = True
    has_one_directory: bool = False  # The caller knows that, and tells of failures by `abandon`.
    direct_io: bool = False
    in_background: bool = False
    run_step: RunStep | None = None
    rank: int = 0
    base: PathLike | None = None
    base_copy: BaseCopy | None = None


class Save:
    def __init__(
        self, path: PathLike, locations: Locations, options: SaveOptions, operation: Operation
    ) -> None:
        note_scattered(None)
        self._options = options
        self._operation = operation
        self._directory = locations.open(path, path, durable=options.durable)
        self._is_occupied = False
        self._has_ended = False
        self._assignment: SaveAssignment | None = None
        self._claims: dict[Directory, Claim] = {}
        self._others: OtherDirectories | None = None
        self._mirror: Mirror | None = None
        self._base: RankBase | None = None
        self._locator: Locator | None = None
        self._known: list[Columns] = []
        if (url := locations.second_tier) is not None:
            self._mirror = Mirror(
                str(shown(url)), lambda: locations.open(url, path, durable=options.durable)
            )

    @property
    def id(self) -> str:
        return self._operation.id

    def note_failure(self, error: BaseException) -> None:
        self._operation.fail(error)

    def prepare(self) -> RankSaveInfo:
        """Runs on every rank before planning."""
        self._check_running()
        directory = self._directory
        base_view = self._open_base(self._options.base) if self._options.base else None
        directory.prepare()
        # A node's own disk may hold an earlier save that the coordinator cannot see.
        if directory.is_local and self._options.uncoordinated_rank is None:
            self._is_occupied = is_occupied(directory, overwrite=self._options.overwrite)
        return RankSaveInfo(socket.gethostname(), self._is_occupied, base_view)

    def assign_ranks(
        self, rank_infos: Sequence[object], locator: Locator | None
    ) -> list[SaveAssignment]:
        """Runs on the coordinator, or under use_collectives=False on every rank."""
        self._check_running()
        # A cached plan, or a subclass's, brings none.
        known = [
            each if isinstance(each, RankSaveInfo) else RankSaveInfo("", False)
            for each in rank_infos
        ]
        if self._base:
            views = [each.base for each in known if each.base]
            copies = self._options.peer_copies if self._directory.is_local else 0
            self._base.check_job(views, copies, *self._directories())
        occupied = self._claim_directory(self._directory) or any(each.is_occupied for each in known)
        if self._mirror and not self._mirror.failure:
            with self._mirror.noting_failure():
                occupied |= self._claim_directory(self._mirror.directory)
        # Other ranks may reach a mirror that this one cannot, and must not overwrite its files.
        occupied |= bool(self._mirror and self._mirror.failure)
        occupied |= not self._options.may_number_from_zero
        ranks_on = Counter(each.host for each in known if each.host)
        if (uncoordinated_rank := self._options.uncoordinated_rank) is not None:
            assignments = [SaveAssignment(self.id, uncoordinated_rank, job_size(), 1, occupied)]
        else:
            assignments = [
                SaveAssignment(self.id, rank, len(known), ranks_on[each.host], occupied)
                for rank, each in enumerate(known)
            ]
        if locator:
            self._locator, self._known = locator, locator.known
            for assignment, columns in zip(assignments, self._known, strict=False):
                assignment.known = tuple(columns)
        if len(assignments) == 1:
            note_scattered(assignments[0])  # It may never be pickled.
        return assignments

    def write(self, plan: SavePlan, planner: SavePlanner) -> Results:
        self._check_running()
        assignment = self._assignment = self._assignment or take_scattered(
            plan.storage_data, SaveAssignment
        )
        ties = plan.ties if isinstance(plan, LocalityPlan) else {}
        tied_items = [item for item in plan.items if item.index.fqn in ties]
        items = [item for item in plan.items if item.index.fqn not in ties]
        operation, options = self._operation, self._options
        operation.announce(assignment.save_id, assignment.rank, assignment.world_size)
        operation.end_phase("plan")
        copies = self._peer_copies(assignment)
        try:
            self._join(assignment)
            files = self._write_until_whole(items, planner, assignment)
            operation.end_phase("write")
            if copies and self._others:
                written, is_first = [file.record for file in files], self._others.is_committer
                copies.make(written, options.peer_copies, is_first_here=is_first)
                operation.peer_bytes = copies.received_bytes
                operation.end_phase("copy")
            # If another rank has failed meanwhile, its error is the one to be raised.
            if self._has_peers(assignment) and not self._claim(self._directory).has_marker():
                for claim in self._claims.values():
                    claim.withdraw()
            if self._others:
                self._others.start_committer()
        except BaseException as error:
            if copies:
                copies.abort(error)
            if not options.may_be_retried:
                self._withdraw(error)
            raise
        for file in files:
            self._note(file, assignment.rank)
        commits = options.is_coordinator or options.uncoordinated_rank is not None
        operation.finish("written", final=not commits)
        failure = self._mirror.failure if self._mirror else None
        return results_of(files, tied_items, ties, failure).without(assignment.known)

    def commit(self, metadata: Metadata, results: Sequence[Sequence[WriteResult]]) -> None:
        self._check_running()
        self._operation.end_phase("wait")
        others = self._others
        try:
            if others:
                others.begin_commit()
            final = finalize_metadata(
                metadata,
                results,
                save_id=self.id,
                world_size=self._operation.world_size,
                directories=1 + (others.count if others else 0),
                run_step=self._options.run_step,
                peer_copies=self._options.peer_copies,
                bases=self._base.chain if self._base else (),
                locator=self._locator,
                known=self._known,
            )
            self._commit_in(self._directory, final, others)
            self._commit_in_mirror(final)
        except BaseException as error:
            if not self._options.may_be_retried or (others and others.count):
                self._withdraw(error)
            for claim in self._claims.values():
                claim.stand_down()
            raise
        self._has_ended = True
        self._operation.end_phase("commit")
        self._operation.finish("committed")

    def give_up(self, plan: SavePlan, error: BaseException) -> None:
        """In place of `write`. The other nodes' threads are waiting to hear of this rank."""
        with suppress(CheckpointError):
            assignment = take_scattered(plan.storage_data, SaveAssignment)
            self._operation.announce(assignment.save_id, assignment.rank, assignment.world_size)
            self._join(assignment)
        self._withdraw(error)

    def abandon(self, error: BaseException) -> None:
        """For a caller that knows that DCP's call has failed, as no hook may have heard."""
        if self._options.is_coordinator and not self._has_ended:
            self._withdraw(error)
        elif self._others:  # Only the coordinator knows whether the save has committed.
            self._others.abort(error)

    def _check_running(self) -> None:
        if self._has_ended:
            raise CheckpointError(
                "This save has failed, or another one with the same writer has taken over, as from "
                "a signal handler. It was not committed."
            )

    def _withdraw(self, error: BaseException) -> None:
        """For a rank that knows that the save will not commit anywhere where it has not yet."""
        self._has_ended = True
        if self._options.uncoordinated_rank is not None:
            return
        own = self._claims.get(self._directory)
        is_withdrawn = {claim: claim.withdraw() for claim in self._claims.values()}
        if self._others and own:
            if is_withdrawn[own]:
                self._others.withdraw()
            self._others.abort(error)

    def _claim(self, directory: Directory) -> Claim:
        return self._claims.setdefault(directory, Claim(directory, self.id))

    def _directories(self) -> list[Directory]:
        mirror = self._mirror
        return [self._directory, *([mirror.directory] if mirror and not mirror.failure else [])]

    def _join(self, assignment: SaveAssignment) -> None:
        for directory in self._directories():
            self._claim(directory).from_zero = not (assignment.replaces_files or self._is_occupied)
        if self._options.has_one_directory and not self._options.peer_copies:
            return
        if self._directory.is_local and self._has_peers(assignment) and not self._others:
            claim, is_coordinator = self._claim(self._directory), self._options.is_coordinator
            if not has_store():
                if claim.has_marker():
                    return
                raise CheckpointError(
                    f"The ranks do not share {self._directory.url!r}, and {NO_STORE}. Use shared "
                    "storage, or another backend for the default group."
                )
            self._others = OtherDirectories(
                claim, assignment.rank, assignment.world_size, is_coordinator=is_coordinator
            )
            # Another planner tells of no failure, but a writer that is gone will never commit.
            weakref.finalize(self, self._others.stop.set).atexit = False
            weakref.finalize(self, self._others.stop.set)  # The writer is gone, and so the save.

    def _peer_copies(self, assignment: SaveAssignment) -> PeerCopies | None:
        options, directory = self._options, self._directory
        if not (options.peer_copies and directory.is_local):
            return None
        if options.uncoordinated_rank is not None:
            raise ValueError(
                "peer_copies needs the ranks to meet, so use_collectives must be True."
            )
        if not (self._has_peers(assignment) and has_store()):
            return None
        place = assignment.save_id, assignment.rank, assignment.world_size
        return PeerCopies(directory, *place, options.memory_limit or DEFAULT_MEMORY_LIMIT)

    def _has_peers(self, assignment: SaveAssignment) -> bool:
        return assignment.world_size > 1 and self._options.uncoordinated_rank is None

    def _claim_directory(self, directory: Directory) -> bool:
        """Whether `directory` has files whose names this save must avoid."""
        if not self._options.uncoordinated_rank:
            directory.check_can_publish(lambda: names.marker(uuid.uuid4().hex))
        if self._options.uncoordinated_rank is not None:
            return claim_uncoordinated(directory, self._options.uncoordinated_rank)
        try:
            return self._claim(directory).claim_directory(overwrite=self._options.overwrite)
        except CheckpointExistsError as error:
            self._withdraw(error)
            raise

    def _open_base(self, path: PathLike) -> BaseView:
        options, name = self._options, split_name(folder_path(path))[1]
        if options.uncoordinated_rank is not None:
            raise ValueError("base needs the ranks to meet, so use_collectives must be True.")
        self._base = RankBase(self._directory.sibling(name), name)
        return self._base.open(options.rank, lists_files=bool(options.peer_copies))

    def _source(self, item: WriteItem, planner: SavePlanner) -> Source:
        size, transform = planned_size(item) if item.tensor_data else None, self._options.transform
        read = functools.partial(planner.resolve_data, item)
        return Source(item.index, size, read, transform and functools.partial(transform, item))

    def _write_until_whole(
        self, items: list[WriteItem], planner: SavePlanner, assignment: SaveAssignment
    ) -> list[FileWriter]:
        """A plain fsspec stream cannot repeat a part, so the rank starts again."""
        for attempt in range(1, _MOST_REWRITES + 1):
            try:
                return self._write_files(items, planner, assignment)
            except BrokenUploadError as error:
                assert isinstance(self._directory, RemoteDirectory)
                self._directory.retrier.pause(attempt, error)
        return self._write_files(items, planner, assignment)

    def _write_files(
        self, items: list[WriteItem], planner: SavePlanner, assignment: SaveAssignment
    ) -> list[FileWriter]:
        options, mirror, base = self._options, self._mirror, self._base
        sources = [self._source(item, planner) for item in items]
        one_at_a_time, compress, comparison = transforms_data(planner), options.compress, None
        if base or options.base_copy:
            same_ranks = base and base.world_size == assignment.world_size
            comparison = Comparison(items, base if same_ranks else None, options.base_copy)
        directories = self._directories()
        total, is_delta = total_size(sources), bool(comparison and comparison.is_delta)
        budget, most_open, most_files = plan_resources(
            directories,
            total,
            options.memory_limit,
            options.thread_count,
            assignment.ranks_on_host,
            is_direct=options.direct_io,
            is_delta=is_delta,
            in_background=options.in_background,
        )
        if base and is_delta:
            compress, self._operation.base = True, base.chain[0].name
        if one_at_a_time:
            most_open = 1
        contents = [[source] for source in sources]
        if options.single_file_per_rank:
            contents = partition(sources, 1 if one_at_a_time else most_files)
        first = self._claim(self._directory).first_number
        files = [
            FileWriter(names.data_file(assignment.rank, number), items)
            for number, items in enumerate(contents, first)
        ]
        with progress_bar(
            "Saving", total, shown=options.progress and assignment.rank == 0
        ) as advance:
            job = WriteJob(
                Pipeline(budget), self._create, one_at_a_time, compress, advance, comparison
            )
            write_files(files, job, most_open)
        self._operation.base_bytes = base.bytes_read if base else 0
        if options.base_copy:
            options.base_copy.save_id = assignment.save_id
        for each in directories:
            if isinstance(each, LocalDirectory) and each.direct_io and each.direct_io.is_refused:
                warn(
                    f"The filesystem at {str(each.mount)!r} refuses direct I/O, so the save went "
                    "through the page cache. Leave direct_io out."
                )
        self._directory.sync()
        if mirror and not mirror.failure:
            with mirror.noting_failure():
                mirror.directory.sync()
        return files

    def _create(self, name: str, expected_size: int) -> Appender:
        file = self._directory.create(name, expected_size)
        return self._mirror.beside(file, name, expected_size) if self._mirror else file

    def _note(self, file: FileWriter, rank: int) -> None:
        self._operation.files.append(
            records.File(file=file.name, writer_rank=rank, stored_bytes=file.record.size)
        )
        self._operation.keys += (
            records.Key(
                key=item.source.index.fqn,
                file=file.name,
                writer_rank=rank,
                raw_bytes=item.raw_size,
                stored_bytes=item.record.stored_size,
            )
            for item in file.items
        )

    def _commit_in_mirror(self, final: FinalMetadata) -> None:
        if not (mirror := self._mirror):
            return
        mirror.failure = mirror.failure or final.mirror_failure
        if not mirror.failure:
            try:
                self._commit_in(mirror.directory, final, None, ": all ranks must share one mirror")
            except CheckpointError as error:
                mirror.failure = error
        if mirror.failure:
            raise StorageError(
                f"The commit at {self._directory.url!r} stands, but the mirror at "
                f"{mirror.url!r} did not get this save. {mirror.failure}"
            )

    def _commit_in(
        self,
        directory: Directory,
        final: FinalMetadata,
        others: OtherDirectories | None,
        advice: str = "",
    ) -> None:
        files = final.own_files
        if (rank := self._options.uncoordinated_rank) is not None:
            missing = [name for name in files if directory.size(name) is None]
            check_none_missing(missing, directory.url, advice)
            directory.replace(
                names.rank_metadata(rank), b"".join(each.data for each in final.metadata)
            )
            return
        claim = self._claim(directory)
        missing = [*files - claim.prepare(final.metadata, files)]
        found = others.prepare(final.metadata, final.files) if others else set()
        check_none_missing({*missing} - found, directory.url, advice)
        claim.commit()
        if others:
            others.commit()
            others.clean_up()
        claim.clean_up(final.files, is_one_of_several=bool(others and others.count))
