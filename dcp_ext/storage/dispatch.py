"""Gets each rank its route: with DCP's scatter, or in a second round if some rank must replan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, LocalityError, warn
from dcp_ext.format.manifest import manifest_of
from dcp_ext.planning.agreement import RankView, choose_save, raise_if_failed, warn_of_other_paths
from dcp_ext.planning.reader_link import link_reader, reader_of
from dcp_ext.planning.routes import Locality, Route, Router
from dcp_ext.storage.meeting import StoreChannel


@dataclass(frozen=True)
class SecondRound:
    donor: int  # has the chosen save's metadata
    lagging: frozenset[int]  # planned without it


@dataclass(frozen=True)
class LoadAssignment:
    """With neither a route nor a second round, the rank reads what it needs by itself."""

    load_id: str
    rank: int
    world_size: int
    ranks_on_host: int
    route: Route | None = None
    second_round: SecondRound | None = None
    is_shared: bool = True  # all ranks have this `load_id`, and can meet under it


class Dispatcher:
    """The coordinator's side."""

    def __init__(self, plans: Sequence[LoadPlan], locality: Locality) -> None:
        self._plans = plans
        self._items = [plan.items for plan in plans]
        self._views: list[RankView] = [plan.storage_data for plan in plans]
        self._locality = locality

    def assignments(self, load_id: str, metadata: Metadata) -> list[LoadAssignment]:
        views, routes, second_round = self._views, None, None
        if save_id := choose_save(views):
            saves = [view.save_id for view in views]
            lagging = frozenset(rank for rank, found in enumerate(saves) if found != save_id)
            for rank, plan in enumerate(self._plans):
                if rank not in lagging:
                    raise_if_failed(plan)
            if not lagging:
                routes = self._routes(metadata)
            elif self._locality == "off":
                raise LocalityError(
                    f"Rank {min(lagging)} lacks this save's metadata, and locality='off' forbids "
                    f"fetching it from another rank. {views[min(lagging)].absence or ''}"
                )
            else:
                warn_of_other_paths(views)
                second_round = SecondRound(saves.index(save_id), lagging)
        hosts = Counter(view.host for view in views)
        return [
            LoadAssignment(
                load_id,
                rank,
                len(views),
                hosts[view.host],
                routes[rank] if routes else None,
                second_round,
            )
            for rank, view in enumerate(views)
        ]

    def route_again(
        self, channel: StoreChannel, lagging: frozenset[int], metadata: Metadata, timeout: float
    ) -> None:
        for rank in lagging:
            self._items[rank] = channel.get(f"items/{rank}", timeout)
            self._views[rank] = replace(self._views[rank], local_reads=frozenset())
        for rank, route in enumerate(self._routes(metadata)):
            channel.put(f"route/{rank}", route)

    def _routes(self, metadata: Metadata) -> list[Route]:
        router = Router(metadata, manifest_of(metadata), self._views, self._locality)
        try:
            routes, notice = router.route(self._items)
        except (CorruptCheckpointError, LocalityError) as error:
            raise type(error)(f"Cannot load {self._views[0].url!r}: {error}.") from None
        if notice:
            warn(notice)
        return routes


def second_round(
    assignment: LoadAssignment,
    channel: StoreChannel,
    metadata: Metadata,
    items: list[ReadItem],
    planner: LoadPlanner,
    dispatcher: Dispatcher | None,
    timeout: float,
) -> tuple[Metadata, list[ReadItem], Route]:
    """Every rank's side. Lagging ranks get the metadata and plan again, then all are routed."""
    assert assignment.second_round
    rank, lagging = assignment.rank, assignment.second_round.lagging
    try:
        if rank == assignment.second_round.donor:
            channel.put("metadata", metadata)
        if rank in lagging:
            if not isinstance(planner, DefaultLoadPlanner):
                raise CheckpointError(
                    f"This rank's directory lacks the metadata of the save being loaded, and "
                    f"{type(planner).__name__} cannot plan again. Use LocalityLoadPlanner."
                )
            link = reader_of(metadata)
            metadata = planner.metadata = channel.get("metadata", timeout)
            link_reader(metadata, link)
            plan = planner.create_local_plan()
            raise_if_failed(plan)
            items = planner.finish_plan(plan).items
            channel.put(f"items/{rank}", items)
        if dispatcher:
            dispatcher.route_again(channel, lagging, metadata, timeout)
        route = channel.get(f"route/{rank}", timeout)
    except BaseException as error:
        channel.abort(rank, error)
        raise
    return metadata, items, route
