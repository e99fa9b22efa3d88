"""One rank's part in one load, once it has its route: check, exchange, read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.planner import ReadItem

from dcp_ext.audit.operation import progress_bar
from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT, Connection
from dcp_ext.distributed.job import LONGEST_WAIT, NO_STORE, has_store, job_timeout
from dcp_ext.distributed.point_to_point import Peers
from dcp_ext.distributed.store import STALL_FACTOR, NotConnectedError, StoreChannel
from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.engine.read_loop import ReadQueue
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, LocalityError, warn
from dcp_ext.format.catalog import address_of
from dcp_ext.load.dispatch import LoadAssignment
from dcp_ext.load.exchange import Exchange
from dcp_ext.load.requests import LoadJob, ReadRequests
from dcp_ext.planning.routing import Locality, Route
from dcp_ext.planning.sources import choose_sources

_READY = "ready"


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What a front end asks of a load. Up to `progress`, these are `CheckpointReader`'s."""

    locality: Locality = "prefer"
    process_group: dist.ProcessGroup | None = None
    timeout: float = DEFAULT_TIMEOUT
    thread_count: int | None = None
    memory_limit: int | None = None
    progress: bool = False
    untransform: Any = None  # stock's `transform_load_stream`, for a planner's targets
    unconnected: str | None = None  # why gloo cannot connect, if the caller knows and has warned
    changes_state: bool = True  # Otherwise a rank need not wait for the others' checks.

    def __post_init__(self) -> None:
        # Gloo takes no time at all for no limit, and cannot count very far.
        is_endless = self.timeout > LONGEST_WAIT / STALL_FACTOR
        timeout = job_timeout() if is_endless else max(self.timeout, 1e-3)
        object.__setattr__(self, "timeout", timeout)


@contextmanager
def channel_of(assignment: LoadAssignment, options: LoadOptions) -> Iterator[StoreChannel | None]:
    """Opens the load's channel, if the ranks talk, and tells the others if this rank fails."""
    is_alone = assignment.world_size == 1 or not assignment.is_shared
    if is_alone or options.locality == "off" or not has_store():
        yield None
        return
    channel = StoreChannel(assignment.load_id)
    try:
        yield channel
    except BaseException as error:
        with suppress(CheckpointError):
            cause = f"rank {assignment.rank}: {str(error) or repr(error):.2000}"
            objection = CheckpointError(f"Nothing was loaded because of {cause}")
            channel.vote(_READY, assignment.world_size, options.timeout, objection)
        raise
    finally:
        channel.leave(assignment.world_size)


@dataclass
class Load:
    job: LoadJob
    assignment: LoadAssignment
    options: LoadOptions
    channel: StoreChannel | None
    _connection: Connection | None = None  # until this rank has kept to its schedule

    def run(self, items: Sequence[ReadItem], route: Route | None) -> None:
        if not route:
            sources, _ = choose_sources([*[()] * self.assignment.rank, items], self.job.catalog)
            route = Route(sources[-1])
        route.expand(self.job.catalog)
        requests = ReadRequests(self.job, items, route.sources)
        total = sum(request.location.length for request in requests.by_address.values())
        shown = self.options.progress and self.assignment.rank == 0
        pipeline = Pipeline(self._budget(route, total))
        try:
            with progress_bar("Loading", total, shown=shown) as requests.advance, pipeline:
                self._load(route, requests, pipeline)
        finally:
            if self._connection:
                self._connection.hang_up()
            pipeline.stop()
            requests.close()
        self.job.operation.end_phase("read")

    def _load(self, route: Route, requests: ReadRequests, pipeline: Pipeline) -> None:
        rank, operation = self.assignment.rank, self.job.operation
        wanted = list(requests.by_address.values())
        pieces = [(transfer.source, p) for transfer in route.transfers for p in transfer.pieces]
        exchanged = {address_of(piece.location) for _, piece in pieces}
        direct = [request for request in wanted if address_of(request.location) not in exchanged]
        served = {address_of(p.location): requests.of(p) for source, p in pieces if source == rank}

        self._check_group()
        requests.locate([*direct, *served.values()], pipeline)
        peers = None
        try:
            # No rank touches a tensor before all have checked their files, or `timeout` has passed.
            if self.channel:
                self.channel.vote(_READY, self.assignment.world_size, self.options.timeout)
                self._connect_device_group()
            peers = self._meet(route) if route.members else None
        except NotConnectedError as reason:
            if route.members:
                direct = wanted
                self._do_without_peers(reason, requests, pipeline)
        operation.end_phase("check")

        queue = ReadQueue(pipeline)
        if peers:
            failure = Exchange(rank, route.transfers, peers, requests, queue).run()
            self._connection = None
            if failure:
                raise failure
            queue.flush()
            pipeline.drain()
            operation.end_phase("exchange")
        requests.read(direct, queue)

    def _connect_device_group(self) -> None:
        """Has all ranks use an NCCL group once, since only then may some of them send a batch."""
        group = self.options.process_group
        if group is not None and not has_cpu_backend(group):
            RankGroup(group).run(lambda: None)

    def _meet(self, route: Route) -> Peers:
        """Connects to the route's members. If that fails, all get the same `NotConnectedError`."""
        rank, members, timeout = self.assignment.rank, route.members, self.options.timeout
        if (group := self.options.process_group) is not None:
            return Peers(group, range(self.assignment.world_size), timeout)
        if self.options.unconnected or not self.channel:
            raise NotConnectedError(self.options.unconnected or NO_STORE)
        position = {member: at for at, member in enumerate(members)}
        neighbours = [position[each] for each in route.neighbours_of(rank)]
        self._connection = Connection(position[rank], len(members), neighbours)
        self._connection.open(self.channel, str(members[0]), timeout, timeout)
        return Peers(self._connection.group, members, timeout)

    def _do_without_peers(
        self, reason: NotConnectedError, requests: ReadRequests, pipeline: Pipeline
    ) -> None:
        if self.options.locality == "require":
            raise LocalityError(f"locality='require' needs ranks to pass data on, but {reason}.")
        try:
            requests.locate([r for r in requests.by_address.values() if not r.item], pipeline)
        except CorruptCheckpointError as error:
            raise LocalityError(
                f"This rank cannot read all that it needs, and no exchange could be set up: "
                f"{reason}. The checkpoint may well be sound. If ranks were late, try a longer "
                "timeout."
            ) from error
        is_first = self.channel.count("warned", 1) == 1 if self.channel else True
        if is_first and not self.options.unconnected:
            warn(f"Each rank reads for itself, because no exchange could be set up: {reason}.")

    def _check_group(self) -> None:
        group = self.options.process_group
        rank, size = self.assignment.rank, self.assignment.world_size
        if group is not None and size > 1 and (group.rank(), group.size()) != (rank, size):
            raise ValueError(
                f"process_group must have the ranks of the load. This is rank {rank} of {size} "
                f"there, and rank {group.rank()} of {group.size()} in process_group."
            )

    def _budget(self, route: Route, size: int) -> Budget:
        job, options = self.job, self.options
        remote = any(each and not each.is_local for each in (job.directory, job.fallback))
        ranks = self.assignment.ranks_on_host
        budget = Budget.of(options.memory_limit, options.thread_count, ranks, remote=remote)
        if not job.catalog.bases:  # A delta's own files say little of its size.
            budget = budget.for_size(size)
        if not route.transfers:
            return budget
        # Messages that wait to be sent take half, and a worker reads while the caller receives.
        return replace(budget, in_flight=budget.in_flight // 2, threads=max(budget.threads, 2))
