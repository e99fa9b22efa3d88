"""Chooses which save a load is of, when the ranks' directories do not all say the same."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    some_of,
    warn,
)
from dcp_ext.format import names
from dcp_ext.planning.like_reads import LikeReads
from dcp_ext.planning.routing import FileView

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
    uncoordinated_ranks: frozenset[int] = (
        frozenset()
    )  # whose metadata it is, under use_collectives=False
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


def warn_of_other_paths(views: Sequence[RankView]) -> None:
    """An empty node has the others' path. A rank with its own may have meant another checkpoint."""
    found = [view for view in views if view.save_id]
    urls = {view.url for view in found}
    strays = {rank: each.url for rank, each in enumerate(views) if each.url not in urls}
    if strays and not found[0].is_spread:
        warn(
            f"Ranks {some_of(strays)} have no checkpoint at {some_of(strays.values())}, and load "
            f"the other ranks' {found[0].url!r}. {_EACH_ITS_OWN}"
        )


def _check_ranks_are_at_home(views: Sequence[RankView]) -> None:
    """Under use_collectives=False each node has only its own ranks' metadata."""
    parts = {view.save_id: view.uncoordinated_ranks for view in views}.values()
    if sum(map(len, parts)) != len(frozenset().union(*parts)):
        raise _unrelated(views)
    if strays := [
        rank for rank, found in enumerate(views) if rank not in found.uncoordinated_ranks
    ]:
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
