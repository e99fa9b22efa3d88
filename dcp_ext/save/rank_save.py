"""The one save: a rank's part in claiming a directory, writing its files and committing.

A front end calls `prepare` on every rank, `assign_ranks` on the coordinator, `write` on every rank,
and `commit` on the coordinator. It carries each step's results to the next.
"""

import functools
import socket
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.storage import WriteResult

from dcp_ext.audit.operation import Operation
from dcp_ext.distributed.job import NO_STORE, has_store
from dcp_ext.engine.resources import DEFAULT_MEMORY_LIMIT
from dcp_ext.errors import CheckpointError, CheckpointExistsError, StorageError
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.planning.results import Columns, Locator, Results
from dcp_ext.save.base import BaseView
from dcp_ext.save.claim import Claim, check_none_missing, claim_uncoordinated, is_occupied
from dcp_ext.save.commit import OtherDirectories
from dcp_ext.save.finalize import FinalMetadata, finalize_metadata
from dcp_ext.save.peer_copies import PeerCopies
from dcp_ext.save.rank_files import RankFiles, RankItems, RankOutput, SaveAssignment, SaveOptions

RunWriter: TypeAlias = Callable[[Callable[[], RankOutput]], RankOutput]


def run_here(write: Callable[[], RankOutput]) -> RankOutput:
    return write()


class Role(NamedTuple):
    """A rank's place in the group that saves."""

    rank: int
    is_coordinator: bool
    # Under use_collectives=False each rank commits for itself, and no other tells it their number.
    uncoordinated_ranks: int = 0


class RankSaveInfo(NamedTuple):
    """What a rank tells the coordinator before a save."""

    host: str
    is_occupied: bool  # its directory has files of another save
    base: BaseView | None = None


class Save:
    """One rank's part in one save. `operation` is its audit trail."""

    def __init__(
        self,
        path: PathLike,
        locations: Locations,
        options: SaveOptions,
        role: Role,
        operation: Operation,
    ) -> None:
        self.operation, self._options, self._role = operation, options, role
        self._open = functools.partial(RankFiles, path, locations, options)
        self._is_occupied = self._has_ended = False
        self._claims: dict[Directory, Claim] = {}
        self._others: OtherDirectories | None = None
        self._locator: Locator | None = None
        self._known: list[Columns] = []

    @functools.cached_property
    def _files(self) -> RankFiles:
        """Opened in the first step, whose failure reaches the other ranks."""
        return self._open()

    def prepare(self) -> RankSaveInfo:
        self._check_running()
        directory = self._files.directory
        if self._options.base:
            self._need_collectives("base")
        base_view = self._files.open_base(self._role.rank)
        directory.prepare()
        # A node's own disk may hold an earlier save that the coordinator cannot see.
        if directory.is_local and not self._role.uncoordinated_ranks:
            self._is_occupied = is_occupied(directory, overwrite=self._options.overwrite)
        return RankSaveInfo(socket.gethostname(), self._is_occupied, base_view)

    def assign_ranks(
        self, rank_infos: Sequence[RankSaveInfo], locator: Locator | None
    ) -> list[SaveAssignment]:
        """Claims the directory. Under use_collectives=False, every rank calls it for itself."""
        self._check_running()
        files, role, save_id = self._files, self._role, self.operation.id
        if files.base:
            views = [each.base for each in rank_infos if each.base]
            copies = self._options.peer_copies if files.directory.is_local else 0
            files.base.check_job(views, copies, *files.directories())
        occupied = self._claim_directories() or any(each.is_occupied for each in rank_infos)
        if role.uncoordinated_ranks:
            assignments = [
                SaveAssignment(save_id, role.rank, role.uncoordinated_ranks, 1, occupied)
            ]
        else:
            ranks_on = Counter(each.host for each in rank_infos if each.host)
            assignments = [
                SaveAssignment(save_id, rank, len(rank_infos), ranks_on[each.host], occupied)
                for rank, each in enumerate(rank_infos)
            ]
        if locator:
            self._locator, self._known = locator, locator.known
            for assignment, columns in zip(assignments, self._known, strict=False):
                assignment.known = tuple(columns)
        return assignments

    def write(
        self,
        items: RankItems,
        assignment: SaveAssignment,
        run: RunWriter = run_here,
    ) -> Results:
        """Writes this rank's files and their peer copies. `run` may have a process do the first."""
        self._check_running()
        operation, role = self.operation, self._role
        operation.announce(assignment.save_id, assignment.rank, assignment.world_size)
        operation.end_phase("plan")
        copies = self._peer_copies(assignment)
        try:
            self._join(assignment)
            claim = self._claim(self._files.directory)
            output = run(
                functools.partial(self._files.write, items, assignment, claim.first_number)
            )
            operation.end_phase("write")
            if copies and self._others:
                written, is_first = output.results.files, self._others.is_committer
                copies.make(written, claim.first_number, is_first_here=is_first)
                operation.peer_bytes = copies.received_bytes
                operation.end_phase("copy")
            # If another rank has failed meanwhile, its error is the one to be raised.
            if self._has_peers(assignment) and not claim.has_marker():
                for each in self._claims.values():
                    each.withdraw()
            if self._others:
                self._others.start_committer()
        except BaseException as error:
            if copies:
                copies.abort(error)
            if not self._options.may_be_retried:
                self._withdraw(error)
            raise
        operation.files += output.files
        operation.keys += output.keys
        operation.retries += output.retries
        operation.base, operation.base_bytes = output.base, output.base_bytes
        operation.finish("written", final=not (role.is_coordinator or role.uncoordinated_ranks))
        return output.results.without(assignment.known)

    def commit(self, metadata: Metadata, results: Sequence[Sequence[WriteResult]]) -> None:
        self._check_running()
        self.operation.end_phase("wait")
        others, base = self._others, self._files.base
        try:
            if others:
                others.begin_commit()
            final = finalize_metadata(
                metadata,
                results,
                save_id=self.operation.id,
                world_size=self.operation.world_size,
                directories=1 + (others.count if others else 0),
                run_step=self._options.run_step,
                peer_copies=self._options.peer_copies,
                bases=base.chain if base else (),
                locator=self._locator,
                known=self._known,
            )
            self._commit_in(self._files.directory, final, others)
            self._commit_in_mirror(final)
        except BaseException as error:
            if not self._options.may_be_retried or (others and others.count):
                self._withdraw(error)
            for claim in self._claims.values():
                claim.stand_down()
            raise
        self._has_ended = True
        self.operation.end_phase("commit")
        self.operation.finish("committed")

    def give_up(self, assignment: SaveAssignment, error: BaseException) -> None:
        """Takes the place of `write`, since the other nodes' threads wait to hear of this rank."""
        with suppress(CheckpointError):
            self.operation.announce(assignment.save_id, assignment.rank, assignment.world_size)
            self._join(assignment)
        self._withdraw(error)

    def abandon(self, error: BaseException) -> None:
        """Ends a save that has failed, perhaps on another rank, of which no step may have heard."""
        if self._role.is_coordinator and not self._has_ended:
            self._withdraw(error)
        elif self._others:  # Only the coordinator knows whether the save has committed.
            self._others.abort(error)
        self.operation.fail(error)

    def _check_running(self) -> None:
        if self._has_ended:
            raise CheckpointError(
                "This save has failed, or another one with the same writer has taken over, as from "
                "a signal handler. It was not committed."
            )

    def _need_collectives(self, option: str) -> None:
        if self._role.uncoordinated_ranks:
            raise ValueError(f"{option} needs the ranks to meet, so use_collectives must be True.")

    def _has_peers(self, assignment: SaveAssignment) -> bool:
        return assignment.world_size > 1 and not self._role.uncoordinated_ranks

    def _withdraw(self, error: BaseException) -> None:
        """Removes the files of a save that will not commit anywhere where it has not yet."""
        self._has_ended = True
        if self._role.uncoordinated_ranks:
            return
        stopped, claims = self._options.is_only_writer, self._claims.items()
        is_withdrawn = {at: claim.withdraw(has_stopped=stopped) for at, claim in claims}
        if self._others:
            if is_withdrawn[self._files.directory]:
                self._others.withdraw()
            self._others.abort(error)

    def _claim(self, directory: Directory) -> Claim:
        return self._claims.setdefault(directory, Claim(directory, self.operation.id))

    def _claim_directories(self) -> bool:
        """Returns whether this save must avoid the names of other saves' files."""
        mirror, occupied = self._files.mirror, self._claim_directory(self._files.directory)
        if mirror and not mirror.failure:
            with mirror.noting_failure():
                occupied |= self._claim_directory(mirror.directory)
        # Other ranks may reach a mirror that this one cannot, and must not overwrite its files.
        return occupied or bool(mirror and mirror.failure) or not self._options.may_number_from_zero

    def _claim_directory(self, directory: Directory) -> bool:
        rank, _, uncoordinated_ranks = self._role
        if not (uncoordinated_ranks and rank):
            directory.check_can_publish(lambda: names.marker(uuid.uuid4().hex))
        if uncoordinated_ranks:
            return claim_uncoordinated(directory, rank, uncoordinated_ranks)
        try:
            return self._claim(directory).claim_directory(overwrite=self._options.overwrite)
        except CheckpointExistsError as error:
            self._withdraw(error)
            raise

    def _join(self, assignment: SaveAssignment) -> None:
        """Takes up the coordinator's claim, and gets ready to commit if the disk is this node's."""
        own = self._files.directory
        for directory in self._files.directories():
            self._claim(directory).from_zero = not (assignment.replaces_files or self._is_occupied)
        if self._options.has_one_directory and not self._options.peer_copies:
            return
        if self._others or not (own.is_local and self._has_peers(assignment)):
            return
        if has_store():
            claim, is_coordinator = self._claim(own), self._role.is_coordinator
            self._others = OtherDirectories(claim, assignment.rank, is_coordinator=is_coordinator)
            # Another planner tells of no failure, but a writer that is gone will never commit.
            weakref.finalize(self, self._others.stop.set)
        elif not self._claim(own).has_marker():
            raise CheckpointError(
                f"The ranks do not share {own.url!r}, and {NO_STORE}. Use shared storage, or "
                "another backend for the default group."
            )

    def _peer_copies(self, assignment: SaveAssignment) -> PeerCopies | None:
        options = self._options
        if not (options.peer_copies and self._files.directory.is_local):
            return None
        self._need_collectives("peer_copies")
        if not (self._has_peers(assignment) and has_store()):
            return None
        place = assignment.save_id, assignment.rank, assignment.world_size
        memory_limit = options.memory_limit or DEFAULT_MEMORY_LIMIT
        return PeerCopies(self._files.directory, *place, options.peer_copies, memory_limit)

    def _commit_in_mirror(self, final: FinalMetadata) -> None:
        if not (mirror := self._files.mirror):
            return
        mirror.failure = mirror.failure or final.mirror_failure
        if not mirror.failure:
            try:
                self._commit_in(mirror.directory, final, None, ": all ranks must share one mirror")
            except CheckpointError as error:
                mirror.failure = error
        if mirror.failure:
            raise StorageError(
                f"The commit at {self._files.directory.url!r} stands, but the mirror at "
                f"{mirror.url!r} did not get this save. {mirror.failure}"
            )

    def _commit_in(
        self,
        directory: Directory,
        final: FinalMetadata,
        others: OtherDirectories | None,
        advice: str = "",
    ) -> None:
        if self._role.uncoordinated_ranks:
            missing = [name for name in final.own_files if directory.size(name) is None]
            check_none_missing(missing, directory.url, advice)
            content = b"".join(each.data for each in final.metadata)
            directory.replace(names.rank_metadata(self._role.rank), content)
            return
        claim = self._claim(directory)
        elsewhere = (
            functools.partial(others.prepare, final.metadata, final.files) if others else set
        )
        claim.check_and_commit(final.metadata, final.own_files, elsewhere, advice)
        if others:
            others.commit()
        claim.clean_up(final.files, is_one_of_several=bool(others and others.count))
