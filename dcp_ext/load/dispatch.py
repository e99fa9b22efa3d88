"""Finds out which save and which files each rank sees, and gets each rank its route."""

import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcp_ext.compat.workarounds import attach
from dcp_ext.distributed.gloo import receive_from_first, send_to_all
from dcp_ext.distributed.job import NO_STORE, has_store, this_node
from dcp_ext.distributed.store import StoreChannel
from dcp_ext.engine.discovery import Found
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    LocalityError,
    located,
    some_of,
    warn,
)
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog
from dcp_ext.fs.directory import Directory
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.like_reads import LikeReads, reads_to_route
from dcp_ext.planning.plans import raise_if_failed
from dcp_ext.planning.routing import FileView, Locality, Route, Router

_EACH_ITS_OWN = "To load one for each rank or group, pass dcp.load no_dist=True or a process_group."


@dataclass(frozen=True, kw_only=True)
class RankView(FileView):
    """A rank's view, and the save that it found."""

    host: str
    url: str
    save_id: str | None
    absence: CheckpointError | None = None  # why it found none
    created: float = 0
    is_spread: bool = False  # over several directories
    # Under use_collectives=False, the ranks whose metadata it is.
    uncoordinated_ranks: frozenset[int] = frozenset()
    from_fallback: bool = False
    like_reads: LikeReads | None = None  # those that are not among its plan's items


def choose_save(views: Sequence[RankView]) -> str | None:
    """The id of the save to load, or None if each rank is to load the one that it found."""
    found = [view for view in views if view.save_id]
    if not found:
        raise views[0].absence or CheckpointError("No rank found a checkpoint.")
    found = [view for view in found if not view.from_fallback] or found
    if len({view.save_id for view in found}) == 1:
        return found[0].save_id
    if all(view.uncoordinated_ranks for view in views):
        _check_ranks_are_at_home(views)
        return None
    # A save commits nowhere until all its data is written, and each directory keeps that data and
    # the save's marker until all have committed. So such a save is whole.
    newest_first = sorted(found, key=lambda view: -view.created)
    for save_id in dict.fromkeys(str(view.save_id) for view in newest_first):
        if all(s.save_id == save_id or names.marker(save_id) in s.files for s in found):
            return save_id
    raise _unrelated(views)


def _warn_of_other_paths(views: Sequence[RankView]) -> None:
    """Warns of ranks that found nothing at a path of their own. They may mean another save."""
    found = [view for view in views if view.save_id]
    urls = {view.url for view in found}
    strays = {rank: each.url for rank, each in enumerate(views) if each.url not in urls}
    if strays and not found[0].is_spread:
        warn(
            f"Ranks {some_of(strays)} have no checkpoint at {some_of(strays.values())}, and load "
            f"the other ranks' {found[0].url!r}. {_EACH_ITS_OWN}"
        )


def _check_ranks_are_at_home(views: Sequence[RankView]) -> None:
    """Raises unless each rank sees its own part of a save made with use_collectives=False."""
    parts = {view.save_id: view.uncoordinated_ranks for view in views}.values()
    if sum(map(len, parts)) != len(frozenset().union(*parts)):
        raise _unrelated(views)
    if strays := [rank for rank, view in enumerate(views) if rank not in view.uncoordinated_ranks]:
        raise CheckpointNotFoundError(
            f"{views[0].url!r} was saved with use_collectives=False to several directories, "
            f"and ranks {some_of(strays)} do not see their own part. Start the ranks where they "
            "saved, or copy the directories into one."
        )


def _unrelated(views: Sequence[RankView]) -> CorruptCheckpointError:
    ranks = defaultdict(list)
    for rank, view in enumerate(views):
        if view.save_id:
            ranks[view.save_id].append(rank)
    saves = "; ".join(
        f"save {save_id} in {views[who[0]].url!r} on {views[who[0]].host!r} (ranks {some_of(who)})"
        for save_id, who in ranks.items()
    )
    advice = "Remove the stale directories."
    if len({view.url for view in views}) > 1:
        advice = f"Point all ranks at one checkpoint. {_EACH_ITS_OWN}"
    return CorruptCheckpointError(f"The ranks found unrelated saves: {saves}. {advice}")


def probe_files(
    directory: Directory,
    found: Found | CheckpointError,
    context: LoadContext,
    *,
    has_fallback: bool,
) -> RankView:
    """Finds the files that this rank sees. It lists them only if its own are not enough."""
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
    """This rank's files, if all are here and the job is like the saving one, on one directory."""
    catalog, rank = context.catalog, context.rank
    if rank is None or catalog.world_size != context.group.size or catalog.directories > 1:
        return None
    own = catalog.files_of_rank(rank)
    return own if own and all(directory.size(name) is not None for name in own) else None


def problems_with_own_files(directory: Directory, catalog: Catalog, rank: int) -> list[str]:
    """Names a rank's files that are missing or of another size, for a load that opened none."""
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
    """The coordinator's answer to a rank. With no route or second round, the rank reads alone."""

    load_id: str
    rank: int
    world_size: int
    ranks_on_host: int
    route: Route | None = None
    second_round: SecondRound | None = None
    is_shared: bool = True  # all ranks have this `load_id`, and can meet under it


class Dispatcher:
    """Runs on the coordinator, and turns the ranks' plans into their assignments."""

    def __init__(
        self, plans: Sequence[LoadPlan], locality: Locality, *, must_vote: bool, may_cut: bool
    ) -> None:
        self._plans, self._must_vote, self._may_cut = plans, must_vote, may_cut
        self._items = [plan.items for plan in plans]
        self._views: list[RankView] = [plan.storage_data for plan in plans]
        self._locality = locality

    def assignments(self, load_id: str, catalog: Catalog) -> list[LoadAssignment]:
        views, second_round, size = self._views, None, len(self._views)
        routes: Sequence[Route | None] = [None] * size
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
                _warn_of_other_paths(views)
                second_round = SecondRound(saves.index(save_id), lagging)
        hosts = Counter(view.host for view in views)
        meets = self._must_vote or any(not each or each.members or each.holders for each in routes)
        return [
            LoadAssignment(load_id, rank, size, hosts[view.host], routes[rank], second_round, meets)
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
            _note_holders(routes, views, catalog.manifest.peer_copies)
        return routes


def _note_holders(routes: Sequence[Route], views: Sequence[RankView], copies: int) -> None:
    """Tells each rank, for each data file that it sees, a rank in each other directory with it."""
    first: dict[object, int] = {}
    leaders = [first.setdefault((v.node, v.url, v.files), rank) for rank, v in enumerate(views)]
    if len(first) == 1 or any(view.shared for view in views):
        return
    holders: dict[str, list[int]] = defaultdict(list)
    for leader in first.values():
        for name in views[leader].files:
            if names.writer_of(name) is not None and len(holders[name]) <= copies:
                holders[name].append(leader)
    for leader in first.values():
        files = (name for name in views[leader].files if name in holders)
        routes[leader].holders = {name: [r for r in holders[name] if r != leader] for name in files}
    for route, leader in zip(routes, leaders, strict=True):
        route.holders = routes[leader].holders


def second_round(
    assignment: LoadAssignment,
    channel: StoreChannel,
    context: LoadContext,
    items: list[ReadItem],
    planner: LoadPlanner,
    dispatcher: Dispatcher | None,
    timeout: float,
) -> tuple[list[ReadItem], Route]:
    """Gets lagging ranks the metadata to plan again, and then routes all. Each rank calls it."""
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
