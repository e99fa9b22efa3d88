"""Gets each rank its route: with DCP's scatter, or in a second round if some rank must replan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, LocalityError, warn
from dcp_ext.format.manifest import manifest_of
from dcp_ext.planning.agreement import Sighting, choose_save, raise_if_failed, warn_of_other_paths
from dcp_ext.planning.reader_link import link_reader, reader_of
from dcp_ext.planning.routes import Locality, Route, Router
from dcp_ext.storage.meeting import Meeting


@dataclass(frozen=True)
class SecondRound:
    donor: int  # has the chosen save's metadata
    lagging: frozenset[int]  # planned without it


@dataclass(frozen=True)
class LoadTicket:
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
        self._sightings: list[Sighting] = [plan.storage_data for plan in plans]
        self._locality = locality

    def tickets(self, load_id: str, metadata: Metadata) -> list[LoadTicket]:
        sightings, routes, second_round = self._sightings, None, None
        if save_id := choose_save(sightings):
            saves = [sighting.save_id for sighting in sightings]
            lagging = frozenset(rank for rank, found in enumerate(saves) if found != save_id)
            for rank, plan in enumerate(self._plans):
                if rank not in lagging:
                    raise_if_failed(plan)
            if not lagging:
                routes = self._routes(metadata)
            elif self._locality == "off":
                raise LocalityError(
                    f"Rank {min(lagging)} lacks this save's metadata, and locality='off' forbids "
                    f"fetching it from another rank. {sightings[min(lagging)].absence or ''}"
                )
            else:
                warn_of_other_paths(sightings)
                second_round = SecondRound(saves.index(save_id), lagging)
        hosts = Counter(sighting.host for sighting in sightings)
        return [
            LoadTicket(
                load_id,
                rank,
                len(sightings),
                hosts[sighting.host],
                routes[rank] if routes else None,
                second_round,
            )
            for rank, sighting in enumerate(sightings)
        ]

    def route_again(
        self, meeting: Meeting, lagging: frozenset[int], metadata: Metadata, timeout: float
    ) -> None:
        for rank in lagging:
            self._items[rank] = meeting.fetch(f"items/{rank}", timeout)
            self._sightings[rank] = replace(self._sightings[rank], settled=frozenset())
        for rank, route in enumerate(self._routes(metadata)):
            meeting.post(f"route/{rank}", route)

    def _routes(self, metadata: Metadata) -> list[Route]:
        router = Router(metadata, manifest_of(metadata), self._sightings, self._locality)
        try:
            routes, notice = router.route(self._items)
        except (CorruptCheckpointError, LocalityError) as error:
            raise type(error)(f"Cannot load {self._sightings[0].url!r}: {error}.") from None
        if notice:
            warn(notice)
        return routes


def second_round(
    ticket: LoadTicket,
    meeting: Meeting,
    metadata: Metadata,
    items: list[ReadItem],
    planner: LoadPlanner,
    dispatcher: Dispatcher | None,
    timeout: float,
) -> tuple[Metadata, list[ReadItem], Route]:
    """Every rank's side. Lagging ranks get the metadata and plan again, then all are routed."""
    assert ticket.second_round
    rank, lagging = ticket.rank, ticket.second_round.lagging
    try:
        if rank == ticket.second_round.donor:
            meeting.post("metadata", metadata)
        if rank in lagging:
            if not isinstance(planner, DefaultLoadPlanner):
                raise CheckpointError(
                    f"This rank's directory lacks the metadata of the save being loaded, and "
                    f"{type(planner).__name__} cannot plan again. Use LocalityLoadPlanner."
                )
            link = reader_of(metadata)
            metadata = planner.metadata = meeting.fetch("metadata", timeout)
            link_reader(metadata, link)
            plan = planner.create_local_plan()
            raise_if_failed(plan)
            items = planner.finish_plan(plan).items
            meeting.post(f"items/{rank}", items)
        if dispatcher:
            dispatcher.route_again(meeting, lagging, metadata, timeout)
        route = meeting.fetch(f"route/{rank}", timeout)
    except BaseException as error:
        meeting.call_off(rank, error)
        raise
    return metadata, items, route
