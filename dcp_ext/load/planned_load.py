"""The one load of a state dict: a rank's part in routing what a planner asks for, and reading it.

A front end calls `offer` on every rank, `route` on the coordinator, and `read` on every rank. It
carries each step's results to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcp_ext.audit.operation import Operation
from dcp_ext.compat.workarounds import PendingMetadata, attach, detach
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.store import STALL_FACTOR, StoreChannel
from dcp_ext.engine.discovery import Found, is_replaced
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    FailureListener,
    report_failure,
)
from dcp_ext.format.catalog import Catalog
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.load.dispatch import (
    Dispatcher,
    LoadAssignment,
    probe_files,
    problems_with_own_files,
    second_round,
)
from dcp_ext.load.patching import Patching
from dcp_ext.load.peer_copies import peer_copies
from dcp_ext.load.planner_targets import PlannerTargets
from dcp_ext.load.rank_load import Load, LoadOptions, channel_of
from dcp_ext.load.requests import LoadJob
from dcp_ext.pauses import autograd_paused, collector_paused
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.like_reads import SortedReads, sort_reads
from dcp_ext.planning.routing import Route


class LoadSource(NamedTuple):
    """Where a rank has looked for the checkpoint, and what it has found."""

    directory: Directory
    fallback: Directory | None
    found: Found | CheckpointError  # Another rank may have the metadata that this one lacks.
    catalog: Catalog  # that the planner gets


def pending_metadata(
    error: CheckpointError, on_failure: FailureListener | None = None
) -> PendingMetadata:
    """Stands in for metadata that another rank may hand over. Any use before that is `error`."""

    def fail() -> NoReturn:
        report_failure(error, on_failure)
        raise error

    return PendingMetadata(fail)


class PlannedLoad:
    """One rank's part in one load. `rank` is None where DCP does not tell it."""

    def __init__(
        self,
        source: LoadSource,
        options: LoadOptions,
        group: RankGroup,
        rank: int | None,
        operation: Operation,
        patching: Patching | None = None,
    ) -> None:
        self.operation, self._patching = operation, patching
        self._source, self._options = source, options
        self._dispatcher: Dispatcher | None = None
        self._sorted: SortedReads | None = None
        directory, fallback, _, catalog = source
        problems = functools.partial(problems_with_own_files, directory, catalog, rank or 0)
        self.context = LoadContext(
            catalog,
            group,
            checkpoint=directory.url,
            rank=rank,
            reader_checks=True,
            file_problems=list if fallback else problems,
            on_failure=operation.fail,
        )
        attach(catalog.metadata, self.context)

    def offer(self, plan: LoadPlan, *, keeps_reads: bool) -> LoadPlan:
        """Adds which files this rank sees. With `keeps_reads`, it sends only their summary."""
        (directory, fallback, found, _), context = self._source, self.context
        items = self._patching.still_wanted(plan.items) if self._patching else plan.items
        view = probe_files(directory, found, context, has_fallback=bool(fallback))
        self._sorted = None
        if keeps_reads and context.rank is not None:
            own = set(filter(view.sees, context.catalog.files_of_rank(context.rank)))
            reads = self._sorted = sort_reads(items, context.rank, own, context.catalog)
            items, view = reads.others, dataclasses.replace(view, like_reads=reads.summary)
        return dataclasses.replace(plan, items=items, storage_data=view)

    @collector_paused
    def route(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Chooses the save, and tells each rank from which file or rank it gets what."""
        catalog, patching = self.context.catalog, self._patching
        with self._unless_replaced():
            self._dispatcher = Dispatcher(
                plans,
                self._options.locality,
                must_vote=self._options.changes_state,
                may_cut=not (patching and (catalog.bases or patching.only_fetches)),
            )
            assignments = self._dispatcher.assignments(self.operation.id, catalog)
        return [
            dataclasses.replace(plan, storage_data=assignment)
            for plan, assignment in zip(plans, assignments, strict=True)
        ]

    @autograd_paused
    def read(
        self,
        plan: LoadPlan,
        planner: LoadPlanner,
        on_second_round: Callable[[Catalog], None] = lambda _: None,
    ) -> None:
        """Fills the planner's targets. A second round may first bring another rank's metadata."""
        operation, context, assignment = self.operation, self.context, plan.storage_data
        if not isinstance(assignment, LoadAssignment):
            size = context.group.size
            assignment = LoadAssignment(operation.id, operation.rank, size, 1, is_shared=False)
        operation.announce(assignment.load_id, assignment.rank, assignment.world_size)
        with channel_of(assignment, self._options) as channel, self._unless_replaced():
            items, route = self._final_reads(plan.items, assignment, planner, channel)
            if assignment.second_round:
                on_second_round(context.catalog)
            detach(context.catalog.metadata)  # They would keep each other alive.
            operation.end_phase("plan")
            operation.base = next((base.name for base in context.catalog.bases), None)
            directory, fallback, *_ = self._source
            holders = route.holders if route else None
            place = assignment.rank, assignment.world_size, self._options.timeout
            with peer_copies(holders, channel, directory, *place) as copies:
                targets = PlannerTargets(planner, self._options.untransform)
                targets.check_plan(items, context)
                job = LoadJob(
                    context.catalog, directory, fallback, targets.sink_for, operation, copies
                )
                job = self._patching.watching(job) if self._patching else job
                Load(job, assignment, self._options, channel).run(items, route)

    def _final_reads(
        self,
        items: list[ReadItem],
        assignment: LoadAssignment,
        planner: LoadPlanner,
        channel: StoreChannel | None,
    ) -> tuple[list[ReadItem], Route | None]:
        """This rank's reads and their route, with those that `offer` has kept."""
        route, dispatcher, kept = assignment.route, self._dispatcher, self._sorted
        self._dispatcher = self._sorted = None
        if assignment.second_round:
            assert channel
            if assignment.rank in assignment.second_round.lagging:
                kept = None
            timeout = STALL_FACTOR * self._options.timeout
            items, route = second_round(
                assignment, channel, self.context, items, planner, dispatcher, timeout
            )
        if kept and route:
            route.sources = kept.sources | route.sources
        return [*kept.items, *items] if kept else items, route

    @contextmanager
    def _unless_replaced(self) -> Iterator[None]:
        """Files that went with their checkpoint, while it was being loaded, are no damage."""
        try:
            yield
        except (CorruptCheckpointError, MissingFileError) as error:
            directory, _, found, _ = self._source
            if not (isinstance(found, Found) and is_replaced(directory, found)):
                raise
            raise CheckpointNotFoundError(
                f"The checkpoint at {directory.url!r} was replaced or removed while it was being "
                "loaded. The state dict may be partly loaded. Load again."
            ) from error
