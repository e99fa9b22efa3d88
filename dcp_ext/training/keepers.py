"""Looks after a run's directories for a job: the root on each node's disk, and the mirror.

One rank, its keeper, reads and changes each directory. All methods of `Keepers` are collective.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from dcp_ext.errors import CheckpointExistsError, StorageError
from dcp_ext.planning.job import this_node
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.local import LocalDirectory
from dcp_ext.training import retention, run_files
from dcp_ext.training.place import Place
from dcp_ext.training.run import Folder, Run, merged
from dcp_ext.training.run_files import RECORD, UNFINISHED, Record, Rollback
from dcp_ext.training.team import Team


@dataclass
class _Charge:
    """A directory that this rank keeps, and what it held at the last survey."""

    directory: Directory
    in_mirror: bool
    run: Run


class Survey(NamedTuple):
    run: Run
    elsewhere: tuple[Folder, ...]  # committed folders that some node's directory lacks


class Keepers:
    def __init__(self, team: Team, place: Place) -> None:
        self._team, self._place = team, place
        self._is_keeper: bool | None = None
        self._charges: list[_Charge] = []
        self._rollbacks: tuple[Rollback, ...] = ()
        self._mirror_failure: StorageError | None = None

    def survey_to_read(self) -> Survey:
        """Writes nothing, so one rank on each node looks, even if the nodes share the directory."""

        def view() -> object:
            root = self._place.open()
            return (this_node(), root.url, tuple(sorted(root.names()))) if root.is_local else None

        readers = self._team.gather(view, _first_of_each)
        survey = self._survey(self._team.rank in readers)
        if failure := self.mirror_failure():
            raise failure
        return survey

    def survey_to_write(self) -> Survey:
        """A mirror that fails from here on is left alone, and `mirror_failure` says why."""
        if self._is_keeper is None:
            self._is_keeper = self._elect()
        survey = self._survey(self._is_keeper)
        self._each(self._catch_up)
        moved = any(self._place.is_local(in_mirror=f.in_mirror) for f in _misplaced(survey.run))
        return self._survey(self._is_keeper) if moved else survey

    def mirror_failure(self) -> StorageError | None:
        return self._team.decide(lambda: self._mirror_failure)

    def set_aside(self, save_ids: Collection[str], step: int) -> None:
        """The first directory to get the file decides it for all saves and all directories."""
        rollback = self._team.decide(
            lambda: Rollback(uuid.uuid4().hex, step, time.time(), tuple(sorted(save_ids)))
        )
        self._rollbacks += (rollback,)
        self._each(self._catch_up)

    def begin(self, record: Record, name: str, name_in_mirror: str) -> None:
        def claim(charge: _Charge) -> None:
            folder = charge.directory.child(name_in_mirror if charge.in_mirror else name)
            if folder.is_link():
                raise CheckpointExistsError(
                    f"{folder.url!r} is a link, and saving step {record.step} again would replace "
                    "what it leads to. Save a later step, or put a copy in the link's place."
                )
            folder.prepare()
            folder.mark(UNFINISHED)
            folder.sync()
            if folder.size(RECORD) is None:
                folder.replace(RECORD, run_files.encode(record))

        self._each(claim)

    def finish(self, name: str, name_in_mirror: str, new_record: Record | None) -> None:
        def release(charge: _Charge) -> None:
            folder = charge.directory.child(name_in_mirror if charge.in_mirror else name)
            if new_record:
                folder.replace(RECORD, run_files.encode(new_record))
            folder.remove(UNFINISHED)

        self._each(release)

    def remove(self, steps: Collection[int]) -> None:
        for action in (retention.withdraw, retention.clear):

            def act(charge: _Charge, action: Callable[[Directory], None] = action) -> None:
                for folder in retention.removable(self._judged(charge), steps):
                    action(charge.directory.child(folder.name))

            self._each(act)

    def _elect(self) -> bool:
        team = self._team
        if not self._place.is_local() or team.size == 1:
            return team.rank == 0
        root = self._place.open()
        probe = run_files.probe_name(team.decide(lambda: uuid.uuid4().hex))

        def stand() -> bool:
            root.prepare()
            return root.mark(probe)

        def tidy() -> None:
            for name in filter(run_files.is_probe_name, root.names() if is_keeper else ()):
                root.remove(name)

        is_keeper = team.run(stand)
        team.run(tidy)
        return is_keeper

    def _survey(self, looks: bool) -> Survey:
        def look() -> list[tuple[bool, Run]]:
            self._charges, self._mirror_failure = [], None
            if looks:
                self._take_charge(in_mirror=False)
            if self._place.mirror and self._team.rank == 0:
                with self._noting_failure(in_mirror=True):
                    self._take_charge(in_mirror=True)
            return [(charge.in_mirror, charge.run) for charge in self._charges]

        survey = self._team.gather(look, _combine)
        self._rollbacks = survey.run.rollbacks
        return survey

    def _take_charge(self, *, in_mirror: bool) -> None:
        directory = self._place.open(in_mirror=in_mirror)
        self._charges.append(_Charge(directory, in_mirror, self._place.scan(in_mirror=in_mirror)))

    def _judged(self, charge: _Charge) -> Run:
        return merged([charge.run, Run(rollbacks=self._rollbacks)])

    def _catch_up(self, charge: _Charge) -> None:
        """Records the rollbacks that the directory lacks, and moves their folders if it can."""
        directory = charge.directory
        for rollback in self._rollbacks:
            if rollback not in charge.run.rollbacks:
                directory.prepare()
                directory.replace(rollback.name, run_files.encode(rollback))
        if isinstance(directory, LocalDirectory):
            for folder in _misplaced(self._judged(charge)):
                tag = folder.id if folder.record else uuid.uuid4().hex
                directory.rename(folder.name, run_files.aside_name(folder.step, tag))

    def _each(self, action: Callable[[_Charge], None]) -> None:
        def act() -> None:
            for charge in self._charges:
                if not (charge.in_mirror and self._mirror_failure):
                    with self._noting_failure(in_mirror=charge.in_mirror):
                        action(charge)

        self._team.run(act)

    @contextmanager
    def _noting_failure(self, *, in_mirror: bool) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if not in_mirror:
                raise
            self._mirror_failure = error


def _misplaced(run: Run) -> list[Folder]:
    return [f for f in run.having("set aside") if not run_files.is_aside_name(f.name)]


def _first_of_each(views: Iterable[object]) -> set[int]:
    first: dict[object, int] = {}
    for rank, view in enumerate(views):
        first.setdefault(view, rank)
    return set(first.values())


def _combine(reports: list[list[tuple[bool, Run]]]) -> Survey:
    found = [each for report in reports for each in report]
    run = merged(each for _, each in found)
    on_nodes = [{f.id for f in each.having("committed")} for tier, each in found if not tier]
    everywhere = set.intersection(*on_nodes)
    elsewhere = (f for f in run.having("committed") if not f.in_mirror and f.id not in everywhere)
    return Survey(run, tuple(elsewhere))
