"""Finds out which files each rank can see, and gets each rank its route."""

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcp_ext.compat.workarounds import attach
from dcp_ext.distributed.gloo import receive_from_first, send_to_all
from dcp_ext.distributed.job import NO_STORE, has_store, this_node
from dcp_ext.distributed.store import StoreChannel
from dcp_ext.engine.discovery import Found
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, LocalityError, located, warn
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog
from dcp_ext.fs.directory import Directory
from dcp_ext.load.peer_copies import other_holders
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.like_reads import reads_to_route
from dcp_ext.planning.plans import raise_if_failed
from dcp_ext.planning.routing import Locality, Route, Router
from dcp_ext.planning.save_choice import RankView, choose_save, warn_of_other_paths


def probe_files(
    directory: Directory,
    found: Found | CheckpointError,
    context: LoadContext,
    *,
    has_fallback: bool,
) -> RankView:
    """A rank looks up its own files, and lists the directory only if that is not enough."""
    catalog, files = context.catalog, None
    if not directory.is_local:
        files = frozenset[str]()
    elif isinstance(found, Found):
        files = _own_files_if_usual(directory, context)
    is_listed, sees_all = files is None, not directory.is_local
    if files is None:
        files = _usable_files(directory, catalog)
        is_here = isinstance(found, Found) and not found.from_fallback and catalog.directories == 1
        if sees_all := is_here and files >= catalog.file_names:
            files -= catalog.file_names  # All ranks' listings would be quadratic in the ranks.
    return RankView(
        node=this_node(),
        files=files,
        listed=is_listed,
        shared=sees_all,
        has_fallback=has_fallback,
        host=socket.gethostname(),
        url=directory.url,
        save_id=found.save_id if isinstance(found, Found) else None,
        absence=None if isinstance(found, Found) else found,
        created=catalog.manifest.created if catalog.manifest else 0,
        is_spread=catalog.directories > 1,
        uncoordinated_ranks=found.uncoordinated_ranks if isinstance(found, Found) else frozenset(),
        from_fallback=isinstance(found, Found) and found.from_fallback,
    )


def _usable_files(directory: Directory, catalog: Catalog) -> frozenset[str]:
    # An index may name files in other folders, which a listing does not show.
    files = {*directory.names(), *catalog.raw_files}
    if catalog.manifest and catalog.manifest.peer_copies:  # Another node's is then read instead.
        saved = files & catalog.records.keys()
        files -= {name for name in saved if directory.size(name) != catalog.records[name].size}
    return frozenset(files)


def _own_files_if_usual(directory: Directory, context: LoadContext) -> frozenset[str] | None:
    """None unless this job is like the saving one, on one directory, and its files are here."""
    catalog, rank = context.catalog, context.rank
    if rank is None or catalog.world_size != context.group.size or catalog.directories > 1:
        return None
    own = catalog.files_of_rank(rank)
    return own if own and all(directory.size(name) is not None for name in own) else None


def problems_with_own_files(directory: Directory, catalog: Catalog, rank: int) -> list[str]:
    """What a look-up alone can tell, for a load that fails before it has opened any file."""
    problems = []
    for name, file in catalog.records.items() if catalog.directories == 1 else ():
        if names.writer_of(name) == rank and (size := directory.size(name)) != file.size:
            state = "is missing" if size is None else f"has {size} bytes, not {file.size}"
            problems.append(f"{name!r} {state}")
    return problems


@dataclass(frozen=True)
class SecondRound:
    donor: int  # has the chosen save's metadata
    lagging: list[int]  # planned without it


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

    def __init__(
        self, plans: Sequence[LoadPlan], locality: Locality, *, must_vote: bool, may_cut: bool
    ) -> None:
        self._plans, self._must_vote, self._may_cut = plans, must_vote, may_cut
        self._items = [plan.items for plan in plans]
        self._views: list[RankView] = [plan.storage_data for plan in plans]
        self._locality = locality

    def assignments(self, load_id: str, catalog: Catalog) -> list[LoadAssignment]:
        views, routes, second_round = self._views, None, None
        if save_id := choose_save(views):
            saves = [view.save_id for view in views]
            lagging = [rank for rank, found in enumerate(saves) if found != save_id]
            for plan, found in zip(self._plans, saves, strict=True):
                if found == save_id:
                    raise_if_failed(plan)
            if not lagging:
                routes = self._routes(catalog)
            elif self._locality == "off" or not has_store():
                hindrance = "locality='off' forbids fetching it from another rank"
                raise LocalityError(
                    f"Rank {min(lagging)} lacks this save's metadata, and "
                    f"{hindrance if has_store() else NO_STORE}. {views[min(lagging)].absence or ''}"
                )
            else:
                warn_of_other_paths(views)
                second_round = SecondRound(saves.index(save_id), lagging)
        hosts = Counter(view.host for view in views)
        meets = self._must_vote or not routes or any(r.members or r.holders for r in routes)
        return [
            LoadAssignment(
                load_id,
                rank,
                len(views),
                hosts[view.host],
                routes[rank] if routes else None,
                second_round,
                meets,
            )
            for rank, view in enumerate(views)
        ]

    def route_again(
        self, channel: StoreChannel, lagging: list[int], catalog: Catalog, timeout: float
    ) -> None:
        for rank, items in zip(lagging, channel.gather("items", lagging, timeout), strict=True):
            self._items[rank] = items
            view = self._views[rank]  # What it has listed whole is another save.
            self._views[rank] = replace(
                view, like_reads=None, shared=view.shared and not view.listed
            )
        for rank, route in enumerate(self._routes(catalog)):
            channel.put(f"route/{rank}", route)

    def _routes(self, catalog: Catalog) -> list[Route]:
        views = self._views
        summaries, all_see_all = [each.like_reads for each in views], all(v.shared for v in views)
        router = Router(catalog, views, self._locality, may_cut=self._may_cut)
        try:
            routes, notice = router.route(
                *reads_to_route(summaries, self._items, catalog, all_see_all=all_see_all)
            )
        except (CorruptCheckpointError, LocalityError) as error:
            url = self._views[0].url
            named = type(error)(f"Cannot load {url!r}: {error}.")
            raise located(named, file=error.file and f"{url.rstrip('/')}/{error.file}") from None
        if notice:
            warn(notice)
        if catalog.manifest and catalog.manifest.peer_copies:
            for route, holders in zip(
                routes, other_holders(self._views, catalog.manifest.peer_copies), strict=True
            ):
                route.holders = holders
        return routes


def second_round(
    assignment: LoadAssignment,
    channel: StoreChannel,
    context: LoadContext,
    items: list[ReadItem],
    planner: LoadPlanner,
    dispatcher: Dispatcher | None,
    timeout: float,
) -> tuple[list[ReadItem], Route]:
    """Every rank's side. Lagging ranks get the metadata and plan again, then all are routed."""
    assert assignment.second_round
    rank, lagging = assignment.rank, assignment.second_round.lagging
    try:
        if rank == assignment.second_round.donor:
            send_to_all(channel, "metadata", context.catalog.metadata, 1 + len(lagging), timeout)
        if rank in lagging:
            if not isinstance(planner, DefaultLoadPlanner):
                raise CheckpointError(
                    f"This rank's directory lacks the metadata of the save being loaded, and "
                    f"{type(planner).__name__} cannot plan again. Use LocalityLoadPlanner."
                )
            member = 1 + lagging.index(rank)
            metadata = planner.metadata = receive_from_first(channel, "metadata", member, timeout)
            context.catalog = Catalog(metadata)
            attach(metadata, context)
            plan = planner.create_local_plan()
            raise_if_failed(plan)
            items = planner.finish_plan(plan).items
            channel.give("items", rank, items)
        if dispatcher:
            dispatcher.route_again(channel, lagging, context.catalog, timeout)
        route = channel.get(f"route/{rank}", timeout)
    except BaseException as error:
        channel.abort(rank, error)
        raise
    return items, route
