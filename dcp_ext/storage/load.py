"""One rank's part in one load, once it has its route: check, exchange, read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.audit.progress import progress_bar
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, LocalityError, warn
from dcp_ext.format.collector import collector_paused
from dcp_ext.format.copies import Copies, place_of
from dcp_ext.planning.coverage import find_holes
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.mismatches import Mismatches
from dcp_ext.planning.routes import Locality, Route
from dcp_ext.planning.sources import Settled, choose_sources
from dcp_ext.storage.dispatch import LoadTicket
from dcp_ext.storage.exchange import Exchange
from dcp_ext.storage.meeting import Meeting
from dcp_ext.storage.needs import LoadJob, Need, Needs
from dcp_ext.storage.peers import Peers
from dcp_ext.storage.pipeline import Pipeline
from dcp_ext.storage.reading import Reading
from dcp_ext.storage.resources import Budget
from dcp_ext.storage.straight import read_straight

_FAILED = "failed: "


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    locality: Locality
    process_group: dist.ProcessGroup | None
    timeout: float
    thread_count: int | None
    memory_limit: int
    progress: bool


class Load:
    def __init__(self, job: LoadJob, ticket: LoadTicket, options: LoadOptions) -> None:
        self._job, self._ticket, self._options = job, ticket, options

    def run(self, items: Sequence[ReadItem], route: Route | None, settled: Settled) -> None:
        route = route or self._route_alone(items)
        items = [*settled.items, *items]
        with collector_paused():
            needs = Needs(self._job, items, settled.sources | route.sources)
        total = sum(need.location.length for need in needs.by_place.values())
        shown = self._options.progress and self._ticket.rank == 0
        pipeline = Pipeline(self._budget(route))
        try:
            with progress_bar("Loading", total, shown=shown) as needs.advance, pipeline:
                self._load(items, route, needs, pipeline)
        finally:
            pipeline.stop()
            needs.close()
        self._job.operation.end_phase("read")

    def _load(
        self, items: Sequence[ReadItem], route: Route, needs: Needs, pipeline: Pipeline
    ) -> None:
        rank, operation = self._ticket.rank, self._job.operation
        wanted = list(needs.by_place.values())
        pieces = [(transfer.source, p) for transfer in route.transfers for p in transfer.pieces]
        exchanged = {place_of(piece.location) for _, piece in pieces}
        direct = [need for need in wanted if place_of(need.location) not in exchanged]
        served = {place_of(p.location): needs.of(p) for source, p in pieces if source == rank}

        try:
            self._check_plan(items)
            with collector_paused():
                needs.locate([*direct, *served.values()], pipeline)
        except Exception as error:
            self._agree(f"{_FAILED}{rank}: {error}")
            raise
        delay = self._agree(None)
        if delay and delay.startswith(_FAILED):
            raise CheckpointError(f"Nothing was loaded because of rank {delay[len(_FAILED) :]}")
        peers = (delay or self._meet(route.members)) if route.members else None
        if isinstance(peers, str):
            direct = wanted
            self._do_without_peers(peers, needs, wanted, pipeline)
        operation.end_phase("check")

        reading = Reading(pipeline)
        if isinstance(peers, Peers):
            Exchange(rank, route.transfers, peers, needs, reading).run()
            reading.flush()
            pipeline.drain()
            operation.end_phase("exchange")
        needs.read(read_straight(needs, direct, pipeline), reading)

    def _agree(self, objection: str | None) -> str | None:
        """No rank touches a tensor before all have checked their files, or `timeout` has passed."""
        ticket, options = self._ticket, self._options
        if ticket.world_size == 1 or not ticket.is_shared or options.locality == "off":
            return objection
        return Meeting(ticket.load_id).agree("ready", ticket.world_size, options.timeout, objection)

    def _meet(self, members: Sequence[int]) -> Peers | str:
        """A connection to all `members`, or the reason, the same for all, why there is none."""
        meeting, objection = Meeting(f"{self._ticket.load_id}/{members[0]}"), None
        try:
            peers = self._connect(meeting, members)
        except RuntimeError as error:
            objection = f"rank {self._ticket.rank} could not connect: {error}"
        return meeting.agree("connected", len(members), self._options.timeout, objection) or peers

    def _do_without_peers(
        self, reason: str, needs: Needs, wanted: list[Need], pipeline: Pipeline
    ) -> None:
        if self._options.locality == "require":
            raise LocalityError(f"locality='require' needs ranks to pass data on, but {reason}.")
        if Meeting(self._ticket.load_id).count("warned", 1) == 1:
            warn(f"Each rank reads for itself, because no exchange could be set up: {reason}.")
        try:
            needs.locate([need for need in wanted if not need.item], pipeline)
        except CorruptCheckpointError as error:
            raise LocalityError(
                f"This rank cannot read all that it needs, and no exchange could be set up: "
                f"{reason}. The checkpoint may well be sound; try a longer timeout."
            ) from error

    def _check_plan(self, items: Sequence[ReadItem]) -> None:
        planner, group = self._job.planner, self._options.process_group
        if isinstance(planner, DefaultLoadPlanner) and not isinstance(planner, LocalityLoadPlanner):
            holes = find_holes(getattr(planner, "state_dict", {}), items, self._job.metadata)
            if holes:
                raise Mismatches(holes=holes).error(self._job.directory.url)
        rank, size = self._ticket.rank, self._ticket.world_size
        if group is not None and size > 1 and (group.rank(), group.size()) != (rank, size):
            raise ValueError(
                f"process_group must have the ranks of the load. This is rank {rank} of {size} "
                f"there, and rank {group.rank()} of {group.size()} in process_group."
            )

    def _connect(self, meeting: Meeting, members: Sequence[int]) -> Peers:
        timeout = self._options.timeout
        if (group := self._options.process_group) is None:
            return Peers.private(meeting, self._ticket.rank, members, timeout)
        return Peers(group, range(self._ticket.world_size), timeout, is_private=False)

    def _route_alone(self, items: Sequence[ReadItem]) -> Route:
        job = self._job
        by_rank = [*[()] * self._ticket.rank, items]
        choice = choose_sources(by_rank, job.metadata, Copies(job.metadata, job.manifest))
        return Route(choice.sources[-1])

    def _budget(self, route: Route) -> Budget:
        job, options = self._job, self._options
        remote = not job.directory.is_local or (
            job.fallback is not None and not job.fallback.is_local
        )
        budget = Budget.of(
            options.memory_limit, options.thread_count, self._ticket.ranks_on_host, remote=remote
        )
        if not route.transfers:
            return budget
        # Parcels that wait to be sent take half, and a worker reads while the caller receives.
        return dataclasses.replace(
            budget, in_flight=budget.in_flight // 2, threads=max(budget.threads, 2)
        )
