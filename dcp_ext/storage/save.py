"""One rank's part in one save: choosing file names, writing the files, and committing."""

import dataclasses
import secrets
import socket
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.audit import records
from dcp_ext.audit.operation import Operation
from dcp_ext.audit.progress import progress_bar
from dcp_ext.errors import StorageError
from dcp_ext.format import names
from dcp_ext.planning.job import job_size
from dcp_ext.planning.replicas import planned_size
from dcp_ext.planning.save_plan import LocalityPlan
from dcp_ext.planning.save_planner import transforms_data
from dcp_ext.storage import occupancy
from dcp_ext.storage.commit import Commit, OtherDirectories
from dcp_ext.storage.directory import Appender, Directory
from dcp_ext.storage.file_writer import FileWriter, Transform, WriteJob
from dcp_ext.storage.locations import Locations, PathLike, shown
from dcp_ext.storage.mirror import Mirror
from dcp_ext.storage.pipeline import Pipeline
from dcp_ext.storage.remote import RemoteDirectory
from dcp_ext.storage.remote.failures import BrokenUploadError
from dcp_ext.storage.results import Results, results_of
from dcp_ext.storage.sealing import seal
from dcp_ext.storage.ticket import Applicant, SaveTicket, current_ticket, latest_ticket
from dcp_ext.storage.writing import allot, deal_out, write_files

_MOST_REWRITES = 4


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    compress: bool
    transform: Transform | None
    single_file_per_rank: bool
    durable: bool
    overwrite: bool
    thread_count: int | None
    memory_limit: int
    progress: bool
    is_coordinator: bool
    lone_rank: int | None  # set under use_collectives=False, where each rank commits for itself


class Save:
    def __init__(
        self, path: PathLike, locations: Locations, options: SaveOptions, operation: Operation
    ) -> None:
        latest_ticket.set(None)
        self._options = options
        self._operation = operation
        self._started = time.time()
        self._directory = locations.open(path, path, durable=options.durable)
        self._is_occupied = False
        self._others: OtherDirectories | None = None
        self._mirror: Mirror | None = None
        if (url := locations.second_tier) is not None:
            self._mirror = Mirror(
                str(shown(url)), lambda: locations.open(url, path, durable=options.durable)
            )

    @property
    def id(self) -> str:
        return self._operation.id

    def prepare(self) -> Applicant:
        """Runs on every rank before planning."""
        directory = self._directory
        directory.prepare()
        # A node's own disk may hold an earlier save that the coordinator cannot see.
        if directory.is_local and self._options.lone_rank is None:
            self._is_occupied = occupancy.is_occupied(directory, overwrite=self._options.overwrite)
        return Applicant(socket.gethostname(), self._is_occupied)

    def issue_tickets(self, applicants: Sequence[object]) -> list[SaveTicket]:
        """Runs on the coordinator, or under use_collectives=False on every rank."""
        # A cached plan, or a subclass's, brings none.
        known = [
            each if isinstance(each, Applicant) else Applicant("", False) for each in applicants
        ]
        occupied = self._enter(self._directory) or any(each.is_occupied for each in known)
        if self._mirror and not self._mirror.failure:
            with self._mirror.noting_failure():
                occupied |= self._enter(self._mirror.directory)
        # Other ranks may reach a mirror that this one cannot, and must not overwrite its files.
        occupied |= bool(self._mirror and self._mirror.failure)
        ranks_on = Counter(each.host for each in known if each.host)
        if (lone_rank := self._options.lone_rank) is not None:
            tickets = [SaveTicket(self.id, lone_rank, job_size(), 1, occupied)]
        else:
            tickets = [
                SaveTicket(self.id, rank, len(known), ranks_on[each.host], occupied)
                for rank, each in enumerate(known)
            ]
        if len(tickets) == 1:
            latest_ticket.set(tickets[0])  # It may never be pickled.
        return tickets

    def write(self, plan: SavePlan, planner: SavePlanner) -> Results:
        ticket = current_ticket(plan.storage_data)
        ties = plan.ties if isinstance(plan, LocalityPlan) else {}
        twins = [item for item in plan.items if item.index.fqn in ties]
        plan = dataclasses.replace(
            plan, items=[item for item in plan.items if item.index.fqn not in ties]
        )
        operation, options, directory = self._operation, self._options, self._directory
        operation.announce(ticket.save_id, ticket.rank, ticket.world_size)
        operation.end_phase("plan")
        try:
            if directory.is_local and self._has_peers(ticket):
                self._others = OtherDirectories(self.id)
                # Only a rank that cannot see the coordinator's marker can create it.
                if directory.mark(names.marker(self.id)):
                    self._others.volunteer(directory, ticket.rank, self._started)
            files = self._write_until_whole(plan, planner, ticket)
        except BaseException as error:
            if self._others:
                self._others.call_off(ticket.rank, error)
            raise
        for file in files:
            self._note(file, ticket.rank)
        operation.end_phase("write")
        commits = options.is_coordinator or options.lone_rank is not None
        operation.finish("written", final=not commits)
        return results_of(files, twins, ties, self._mirror.failure if self._mirror else None)

    def commit(self, metadata: Metadata, results: Sequence[Sequence[WriteResult]]) -> None:
        self._operation.end_phase("wait")
        others = self._others if self._others and self._others.count() else None
        try:
            sealed, files, mirror_failure = seal(
                metadata,
                results,
                save_id=self.id,
                world_size=self._operation.world_size,
                directories=1 + (others.count() if others else 0),
            )
            self._commit_in(self._directory, sealed, files, others)
        except BaseException as error:
            if others:
                others.call_off(self._operation.rank, error)
            raise
        if mirror := self._mirror:
            mirror.failure = mirror.failure or mirror_failure
            if not mirror.failure:
                with mirror.noting_failure():
                    mirror.check_holds(files)
                    self._commit_in(mirror.directory, sealed, files, None)
            if mirror.failure:
                raise StorageError(
                    f"The commit at {self._directory.url!r} stands, but the mirror at "
                    f"{mirror.url!r} did not get this save. {mirror.failure}"
                )
        self._operation.end_phase("commit")
        self._operation.finish("committed")

    def _has_peers(self, ticket: SaveTicket) -> bool:
        return ticket.world_size > 1 and self._options.lone_rank is None

    def _enter(self, directory: Directory) -> bool:
        """Whether `directory` has files whose names this save must avoid."""
        if self._options.lone_rank is not None:
            return occupancy.enter_alone(directory, self._options.lone_rank)
        return occupancy.enter(directory, self.id, overwrite=self._options.overwrite)

    def _write_until_whole(
        self, plan: SavePlan, planner: SavePlanner, ticket: SaveTicket
    ) -> list[FileWriter]:
        """A plain fsspec stream cannot repeat a part, so the rank starts again."""
        for attempt in range(1, _MOST_REWRITES + 1):
            try:
                return self._write_files(plan, planner, ticket)
            except BrokenUploadError as error:
                assert isinstance(self._directory, RemoteDirectory)
                self._directory.retrier.pause(attempt, error)
        return self._write_files(plan, planner, ticket)

    def _write_files(
        self, plan: SavePlan, planner: SavePlanner, ticket: SaveTicket
    ) -> list[FileWriter]:
        options, mirror = self._options, self._mirror
        directories = [
            self._directory,
            *([mirror.directory] if mirror and not mirror.failure else []),
        ]
        total = sum(map(planned_size, plan.items))
        budget, most_open, most_files = allot(
            directories, total, options.memory_limit, options.thread_count, ticket.ranks_on_host
        )
        one_at_a_time = transforms_data(planner)
        if one_at_a_time:
            most_open = 1
        contents = [[item] for item in plan.items]
        if options.single_file_per_rank:
            contents = deal_out(plan.items, 1 if one_at_a_time else most_files)
        first = secrets.randbits(48) if ticket.replaces_files or self._is_occupied else 0
        files = [
            FileWriter(names.data_file(ticket.rank, number), items)
            for number, items in enumerate(contents, first)
        ]
        with progress_bar("Saving", total, shown=options.progress and ticket.rank == 0) as advance:
            job = WriteJob(
                planner,
                Pipeline(budget),
                self._create,
                one_at_a_time,
                options.compress,
                options.transform,
                advance,
            )
            write_files(files, job, most_open)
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
                key=item.write_item.index.fqn,
                file=file.name,
                writer_rank=rank,
                raw_bytes=item.raw_size,
                stored_bytes=item.record.stored_size,
            )
            for item in file.items
        )

    def _commit_in(
        self, directory: Directory, sealed: bytes, files: set[str], others: OtherDirectories | None
    ) -> None:
        if self._options.lone_rank is not None:
            directory.replace(names.rank_metadata(self._options.lone_rank), sealed)
            return
        commit = Commit(directory, sealed, is_one_of_several=bool(others))
        if others:
            others.commit(sealed, files)
            others.clean_up()
        commit.clean_up(self.id, files, self._started)
