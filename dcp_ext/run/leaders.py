"""Looks after a run's directories for a job: the root on each node's disk, and the mirror.

One rank, its leader, reads and changes each directory. The methods of `DirectoryLeaders` are
collective over `group`, which is rank 0 alone while that is the only leader. A mirror that fails is
left alone until the next survey, and `mirror_failure` says why.
"""

import functools
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.job import this_node
from dcp_ext.errors import CheckpointError, CheckpointNotFoundError, StorageError
from dcp_ext.format.names import METADATA
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.locations import Locations, PathLike, is_http, normalise, shown, split_query
from dcp_ext.run import run_files, step_folder
from dcp_ext.run.run_files import Rollback, SaveRef, StepRecord
from dcp_ext.run.scan import NEWEST_EXAMINED, Folder, Run, Scan, TierName, merged
from dcp_ext.run.step_folder import RemovalPlan, Sweep
from dcp_ext.save.claim import DEAD_AFTER, revoke_all

T = TypeVar("T")
R = TypeVar("R")

Wanted: TypeAlias = Callable[[Run], Iterable[int]]  # the steps to examine next
Names: TypeAlias = Mapping[TierName, str]  # of a step's folder


class Tier:
    """The root or the mirror. Its path may hold secrets, so ranks exchange `name`."""

    def __init__(self, name: TierName, path: Path | str, opener: Callable[..., Directory]) -> None:
        self.name, self.path = name, path
        self.url = str(shown(path))
        self.is_local = isinstance(path, Path)
        self.open = functools.partial(opener, path)

    def path_of(self, folder: str) -> str:
        address, query = split_query(str(self.path))
        return f"{address.rstrip('/')}/{folder}{query}"

    def scan(self, known: Mapping[str, Folder] = {}) -> Scan:
        """Lists the place. Raises if it is one checkpoint, or an HTTP address without an index."""
        directory = self.open()
        scan = Scan(directory, tier=self.name, known=known)
        if not scan.steps and directory.size(METADATA) is not None:
            raise CheckpointNotFoundError(
                f"{directory.url!r} is one checkpoint. Give Checkpointer the run's directory, "
                "which holds the checkpoint-N folders."
            )
        if not scan.steps and is_http(self.path):
            raise CheckpointNotFoundError(
                f"{directory.url!r} has no index page that lists steps, and HTTP is read-only."
            )
        return scan


class Tiers:
    """The root and the mirror that a `Checkpointer` was given."""

    def __init__(
        self, root: PathLike, options: Mapping[str, Any], *, is_mirror_late: bool = False
    ) -> None:
        self.is_mirror_late = is_mirror_late  # so saves leave it to `LateMirror`
        if root == "":  # as from os.environ.get("ROOT", "")
            raise ValueError("root cannot be an empty string. For the working directory, pass '.'.")
        root = normalise(root)
        locations = Locations(options.get("storage_options"), options.get("mirror"), None)
        mirror, durable = locations.second_tier, options.get("sync_files", True)
        opener = functools.partial(locations.open, checkpoint=root, durable=durable)
        self.root = Tier("root", root, opener)
        self.mirror = Tier("mirror", mirror, opener) if mirror else None
        if mirror and str(mirror).rstrip("/") == str(root).rstrip("/"):
            raise ValueError(f"The mirror must be another place than the root, {self.root.url!r}.")

    def __getitem__(self, name: TierName) -> Tier:
        tier = self.root if name == "root" else self.mirror
        assert tier
        return tier

    def check_mirror_is_own(self, newest: StepRecord) -> str | None:
        """Tells whether an empty root has lost its steps, or is a new run with another's mirror.

        Raises if the mirror's `newest` step was saved in another root that still serves its run. If
        that root is gone, as a job's scratch directory is, it returns a notice.
        """
        own = {tier.url.rstrip("/") for tier in (self.root, self["mirror"])}
        if not newest.root or newest.root.rstrip("/") in own:
            return None
        whose = f"The mirror {self['mirror'].url!r} has the steps of the run in {newest.root!r}"
        # A URL is not opened, since only a file has named it. Nor does one vanish with a job.
        if "://" in newest.root or _holds_run(Path(newest.root), newest.timeline.run_id):
            raise CheckpointError(
                f"{whose}, and {self.root.url!r} has none. Give a new run a new mirror. To go on "
                "with that run, use its root, or copy its steps into this one with `dcp-ext cp`."
            )
        return f"{whose}, which is not to be found here."


def _holds_run(path: Path, run_id: str) -> bool:
    with suppress(StorageError):
        scan = Scan(LocalDirectory(path, durable=False))
        scan.examine(scan.newest(NEWEST_EXAMINED))
        return any(f.record and f.record.timeline.run_id == run_id for f in scan.folders())
    return False


class Survey(NamedTuple):
    run: Run
    elsewhere: tuple[Folder, ...]  # committed folders that some node's directory lacks
    uneven: frozenset[int]  # steps that some node's directory lacks


class DirectoryLeaders:
    def __init__(self, group: RankGroup, tiers: Tiers) -> None:
        self.group, self._tiers = group, tiers
        self._leaders: set[int] = set()  # of a save, once they are elected
        self._scans: list[Scan] = []  # of the directories that this rank keeps
        self._rollbacks: tuple[Rollback, ...] = ()
        self._pins: frozenset[SaveRef] = frozenset()
        self._mirror_failure: StorageError | None = None
        self._cannot_move: set[TierName] = set()  # tiers that cannot rename folders
        # Folders that no save changes, so that a save need not look into them again.
        self._inert: dict[TierName, dict[str, Folder]] = {"root": {}, "mirror": {}}

    @property
    def leads_root(self) -> bool:
        """Whether this rank looked at its root in the last survey."""
        return any(scan.tier == "root" for scan in self._scans)

    def elect(self) -> set[int]:
        """The ranks that lead a save. They are elected once."""
        self._leaders = self._leaders or (self._elect() if self._tiers.root.is_local else {0})
        return self._leaders

    def stand_down(self) -> None:
        self._scans = []

    def survey_to_read(self, wanted: Wanted, seen: Run) -> Survey:
        """Lists the run. It may not write a probe, so one rank on each node looks."""

        def view() -> object:
            root = self._tiers.root.open()
            return (this_node(), root.url, tuple(sorted(root.names()))) if root.is_local else None

        readers = self.group.gather(view, _first_of_each)
        return self._survey(self.group.rank in readers, wanted, seen, below=0, with_mirror=True)

    def survey_to_write(self, step: int, wanted: Wanted, seen: Run) -> Survey:
        is_leader = self.group.rank in self.elect()
        survey = self._survey(is_leader, wanted, seen, below=step)
        self._each(self._catch_up)
        moved = False
        if any(self._tiers[f.tier].is_local for f in _misplaced(survey.run)):
            moved = self._each(self._move_aside, any)
        return self._survey(is_leader, wanted, seen, below=step) if moved else survey

    def survey_again(self, step: int, first: int) -> Run:
        """Examines the steps from `first` on. Retention still goes by the last survey."""

        def look(scan: Scan) -> Run:
            again = self._scan(scan.tier, below=step)
            again.examine([later for later in again.steps.values() if later >= first])
            return again.run()

        return self._each(look, merged)

    def mirror_failure(self) -> StorageError | None:
        return self.group.broadcast(lambda: self._mirror_failure) if self._tiers.mirror else None

    def roll_back(self, rollback: Rollback) -> None:
        """Stores a rollback. The first directory to get it decides it for all the others."""
        self._rollbacks += (rollback,)
        self._each(self._catch_up)
        self._each(self._move_aside)

    def pin(self, pin: SaveRef) -> None:
        self._each(lambda scan: scan.catch_up(Run(pins=frozenset([pin]))))

    def unpin(self, step: int) -> None:
        self._each(
            lambda scan: [
                scan.root.remove(run_files.pin_name(pin)) for pin in scan.pins if pin.step == step
            ]
        )

    def revoke(self, steps: Collection[int]) -> None:
        """Stops the unfinished saves of `steps`, and frees their space. Their folders stay."""
        files: list[tuple[int, Directory, list[str]]] = []

        def stop(scan: Scan) -> Iterator[int]:
            live = scan.judged(self._rollbacks).having("committed", "unfinished", "damaged")
            for folder in (each for each in live if each.step in steps):
                directory, found = scan.root.child(folder.name), None
                with suppress(StorageError):  # Retention will say so.
                    found = None if directory.is_link() else revoke_all(directory)
                if found is None:
                    yield folder.step
                else:
                    files.append((folder.step, directory, found))

        def free() -> None:
            for step, directory, names in files:
                with suppress(StorageError):
                    directory.for_each([] if step in spared else names, directory.remove)

        spared = self._each(lambda scan: set(stop(scan)), lambda found: set[int]().union(*found))
        self.group.run(free)

    def begin(self, record: StepRecord, names: Names) -> None:
        self._each(lambda scan: step_folder.begin(_folder(scan, names), record))

    def finish(self, record: StepRecord, names: Names) -> bool:
        """Ends a save, and returns whether the step is still in every directory."""
        return self._each(lambda scan: step_folder.finish(_folder(scan, names), record), all)

    def tidy_alone(self, names: Names) -> None:
        """Ends a save that has failed, without the other ranks, which may be lost."""
        for scan in self._reachable():
            with suppress(CheckpointError):
                step_folder.finish(_folder(scan, names), None)

    def remove(self, plan: RemovalPlan, names: Names) -> dict[int, str]:
        """Removes steps. Returns those that were spared, each with the failure that kept it."""
        sweep = Sweep(plan)

        def mark() -> dict[int, str]:
            self._for_scans(lambda scan: sweep.mark_in(scan, self._rollbacks, names[scan.tier]))
            return sweep.spared

        for stage in (mark, sweep.withdraw, sweep.clear):
            sweep.spared = self.group.gather(stage, _all_reasons)
        return sweep.spared

    def _elect(self) -> set[int]:
        group, root = self.group, self._tiers.root.open()

        def stand_first() -> str:
            """Marks rank 0's directory first, since a mounted bucket cannot decide a race."""
            root.prepare()
            root.check_can_publish(run_files.probe_name)
            root.mark(probe := run_files.probe_name())
            return probe

        probe = group.broadcast(stand_first)

        def stand() -> bool:
            root.prepare()
            return group.rank == 0 or (root.size(probe) is None and root.mark(probe))

        def tidy() -> None:
            now = root.modified(probe) or 0
            for name in filter(run_files.is_probe_name, root.names()):
                if name == probe or (root.modified(name) or now) < now - DEAD_AFTER:
                    root.remove(name)

        leaders = group.gather(stand, lambda all_: {rank for rank, won in enumerate(all_) if won})
        group.run(lambda: tidy() if group.rank in leaders else None)
        return leaders

    def _survey(
        self, looks: bool, wanted: Wanted, seen: Run, below: int, *, with_mirror: bool = False
    ) -> Survey:
        """Examines the `wanted` steps. `seen` has rollbacks that these directories may lack."""

        def look() -> list[tuple[TierName, Run]]:
            self._scans, self._mirror_failure = [], None
            if looks:
                self._scans.append(self._scan("root", below))
            wants_mirror = with_mirror or not self._tiers.is_mirror_late
            if self._tiers.mirror and wants_mirror and self.group.rank == 0:
                with self._noting_failure("mirror"):
                    self._scans.append(self._scan("mirror", below))
            return examine(lambda scan: scan.newest(NEWEST_EXAMINED))

        def examine(steps: Callable[[Scan], Collection[int]]) -> list[tuple[TierName, Run]]:
            def of(scan: Scan) -> tuple[TierName, Run]:
                scan.examine(steps(scan))
                return scan.tier, scan.run()

            return self._for_scans(of)

        def judge(reports: list[list[tuple[TierName, Run]]]) -> tuple[Survey, set[int]]:
            survey = _combine([each for report in reports for each in report], seen)
            run = survey.run
            run.check_is_one(repr(self._tiers.root.url))
            # A step is known only once it has been examined in every directory.
            partly_known = [folder.step for folder in run.folders]
            uneven = survey.uneven - seen.all_numbers()
            return survey, set(run.unexamined.intersection([*partly_known, *wanted(run), *uneven]))

        survey, more = self.group.gather(look, judge)
        while more:
            survey, more = self.group.gather(lambda: examine(lambda _: more), judge)  # noqa: B023
        self._rollbacks, self._pins = survey.run.rollbacks, survey.run.pins
        for scan in self._scans if below else ():
            judged = scan.judged(self._rollbacks).having("set aside", "unrecognised")
            self._inert[scan.tier] = {f.name: f for f in judged if not f.error}
        return survey

    def _scan(self, tier: TierName, below: int) -> Scan:
        """Lists a tier. A save takes inert folders on trust, except its own step's."""
        inert = self._inert[tier].items() if below else ()
        known = {name: folder for name, folder in inert if folder.step != below}
        return self._tiers[tier].scan(known)

    def _catch_up(self, scan: Scan) -> None:
        scan.catch_up(merged([Run((), self._rollbacks, pins=self._pins)]))

    def _move_aside(self, scan: Scan) -> bool:
        """Renames the folders of abandoned steps where it can. Returns whether any has moved."""
        directory, has_moved = scan.root, False
        if not isinstance(directory, LocalDirectory) or scan.tier in self._cannot_move:
            return False
        taken = set(scan.present)
        for folder in _misplaced(scan.judged(self._rollbacks)):
            name = run_files.aside_name(folder.step, folder.id)
            if name in taken or not folder.record:  # The saves of one step share its id.
                name = run_files.aside_name(folder.step, uuid.uuid4().hex)
            taken.add(name)
            with suppress(MissingFileError):  # Another job has moved it.
                if not directory.move_if_possible(folder.name, name):
                    self._cannot_move.add(scan.tier)
                    break
            has_moved = True
        return has_moved

    def _reachable(self) -> list[Scan]:
        return [scan for scan in self._scans if scan.tier == "root" or not self._mirror_failure]

    def _for_scans(self, action: Callable[[Scan], T]) -> list[T]:
        """This rank's part of `_each`."""
        results = []
        for scan in self._reachable():
            with self._noting_failure(scan.tier):
                results.append(action(scan))
        return results

    def _each(self, action: Callable[[Scan], T], combine: Callable[[list[T]], R] = len) -> R:  # type: ignore[assignment]
        return self.group.gather(
            lambda: self._for_scans(action), lambda all_: combine([r for of in all_ for r in of])
        )

    @contextmanager
    def _noting_failure(self, tier: TierName) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if tier == "root":
                raise
            self._mirror_failure = error


def _folder(scan: Scan, names: Names) -> Directory:
    return scan.root.child(names[scan.tier])


def _misplaced(run: Run) -> list[Folder]:
    return [f for f in run.having("set aside") if not run_files.is_aside_name(f.name)]


def _first_of_each(views: Iterable[object]) -> set[int]:
    first: dict[object, int] = {}
    for rank, view in enumerate(views):
        first.setdefault(view, rank)
    return set(first.values())


def _all_reasons(by_rank: list[dict[int, str]]) -> dict[int, str]:
    return dict(sorted(item for spared in by_rank for item in spared.items()))


def _combine(found: list[tuple[TierName, Run]], seen: Run) -> Survey:
    run = merged(each for _, each in found)
    stored = {rollback.id for rollback in run.rollbacks}
    if lacking := tuple(each for each in seen.rollbacks if each.id not in stored):
        run = merged([run, Run(rollbacks=lacking)])
    nodes = [each for tier, each in found if tier == "root"]
    everywhere = set.intersection(*({f.id for f in each.having("committed")} for each in nodes))
    elsewhere = (f for f in run.having("committed") if f.tier == "root" and f.id not in everywhere)
    numbers = [each.all_numbers() for each in nodes]
    uneven = set.union(*numbers) - set.intersection(*numbers)
    return Survey(run, tuple(elsewhere), frozenset(uneven))
