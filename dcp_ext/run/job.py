"""What a job's saves and restores share: its ranks, and where it stands in its run."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TypeAlias, TypeVar

from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.drop_in.options import Options
from dcp_ext.errors import CheckpointError, CheckpointNotFoundError, StorageError, warn
from dcp_ext.planning.plans import PlanCache
from dcp_ext.run.history import History
from dcp_ext.run.leaders import DirectoryLeaders, Survey
from dcp_ext.run.scan import Run
from dcp_ext.run.tiers import Tiers

_Own = TypeVar("_Own")
_Combined = TypeVar("_Combined")
_Shared = TypeVar("_Shared")
# What rank 0 tells of work that it has done alone: the result, what it has seen, and its warnings.
_News: TypeAlias = tuple[_Shared, StorageError | None, Run, list[str]]


class Job:
    """One rank's view of a run, kept from one call of its `Checkpointer` to the next."""

    def __init__(self, tiers: Tiers, options: Options, group: PrivateRankGroup) -> None:
        self.tiers, self.options, self.group = tiers, options, group
        self.timeout: float = options.given.get("timeout", DEFAULT_TIMEOUT)
        self.leaders = DirectoryLeaders(self.group, tiers)
        self.history = History(tiers.root.url)
        self.on_other_nodes = Run()  # for a rank that looks at the run alone
        self.warned_of: set[int] = set()  # steps that retention cannot remove
        self.mirror_outage: StorageError | None = None
        self.has_one_root = False  # as far as the ranks could tell when this call began
        self.plan_cache = PlanCache(generations=1)
        self._warnings: list[str] = []
        self._leaders_connection = 0

    def begin_call(
        self,
        call: int,
        arrive: Callable[[], tuple[str, _Own]],
        combine: Callable[[list[_Own]], _Shared],
        *,
        is_save: bool,
    ) -> _Shared:
        def with_root() -> tuple[str, tuple[_Own, object]]:
            description, own = arrive()
            root = None if is_save or not self.tiers.root.is_local else self.tiers.root.open()
            return description, (own, root and root.identity(""))

        def combined(all_: list[tuple[_Own, object]]) -> tuple[_Shared, bool, History]:
            owns, roots = zip(*all_, strict=True)
            return combine(list(owns)), len(set(roots)) == 1, self.history

        # Only the leaders follow the history, and after an interrupt the ranks may know different
        # things. So all go by rank 0's, and elect their leaders again.
        group = self.leaders.group = self.group
        shared, self.has_one_root, self.history = group.begin_call(call, with_root, combined)
        if self._leaders_connection != group.connections:
            self.leaders = DirectoryLeaders(group, self.tiers)
            self.plan_cache = PlanCache(generations=1)
            self._leaders_connection = group.connections
        return shared

    def lead(self, work: Callable[[], _Shared], *, alone: bool) -> _Shared:
        """Runs the leaders' `work` on all ranks, or on rank 0 `alone`, which tells the rest."""
        if not alone or self.group.size == 1:
            return work()
        if self.group.rank:
            self.leaders.stand_down()
        return self._heard(self.group.broadcast(lambda: self._work_alone(work)))

    def gather_and_lead(
        self,
        step: Callable[[], _Own],
        combine: Callable[[list[_Own]], _Combined],
        work: Callable[[_Combined], _Shared],
        *,
        alone: bool,
    ) -> _Shared:
        """A `gather`, and then `lead` with its result. Rank 0 `alone` answers both at once."""
        if not alone or self.group.size == 1:
            return work(self.group.gather(step, combine))

        def combine_and_work(results: list[_Own]) -> _News[_Shared]:
            return self._work_alone(functools.partial(work, combine(results)))

        return self._heard(self.group.gather(step, combine_and_work))

    def _work_alone(self, work: Callable[[], _Shared]) -> _News[_Shared]:
        self.leaders.group, self._warnings = RankGroup(None), []
        try:
            return work(), self.mirror_outage, self.on_other_nodes, self._warnings
        finally:
            self.leaders.group = self.group

    def _heard(self, news: _News[_Shared]) -> _Shared:
        result, self.mirror_outage, self.on_other_nodes, warnings = news
        for message in warnings if self.group.rank else ():
            warn(message)
        return result

    def warn(self, message: str) -> None:
        """Warns on every rank, even from work that rank 0 does alone."""
        if self.leaders.group is not self.group:
            self._warnings.append(message)
        warn(message)

    def close(self) -> None:
        self.plan_cache = PlanCache(generations=1)
        self.group.close()

    def survey_to_read(self, wanted: Callable[[Run], Iterable[int]]) -> Run:
        survey = self.leaders.survey_to_read(self._also_uneven(wanted), self.on_other_nodes)
        self.check_mirror()
        return self._noted(survey)

    def check_mirror(self) -> None:
        """Raises the mirror's failure, unless it is a late one, without which training goes on."""
        self.mirror_outage = self.leaders.mirror_failure()
        if self.mirror_outage and not self.tiers.is_mirror_late:
            raise self.mirror_outage

    def warn_of_outage(self) -> None:
        if self.mirror_outage:
            warn(f"The mirror cannot be reached, so only the root was used. {self.mirror_outage}")

    def survey_to_write(self, step: int, wanted: Callable[[Run], Iterable[int]]) -> Run:
        survey = self.leaders.survey_to_write(step, self._also_uneven(wanted), self.on_other_nodes)
        return self._noted(survey, is_save=True)

    def pin(self, step: int) -> None:
        """Pins `step`.

        It writes the pin and then looks for a removal marker. A remover does the reverse, so one of
        them notices.
        """
        run = self.survey_to_read(
            lambda run: [step] if step in run.all_numbers() else run.unexamined
        )
        if not (record := run.committed(step)):
            raise self.history.absence(step, run)
        self.leaders.pin(record.save)
        self.check_mirror()
        self.warn_of_outage()
        found = self.survey_to_read(lambda _: [step]).having("committed")
        if not any(folder.id == record.id and not folder.is_being_removed for folder in found):
            self.leaders.unpin(step)
            raise CheckpointNotFoundError(f"Step {step} has expired before it could be pinned.")

    def unpin(self, step: int) -> None:
        self.survey_to_read(lambda _: ())
        self.leaders.unpin(step)
        self.check_mirror()
        self.warn_of_outage()

    def forget(self, steps: Collection[int]) -> None:
        left = (folder for folder in self.on_other_nodes.folders if folder.step not in steps)
        self.on_other_nodes = replace(self.on_other_nodes, folders=tuple(left))

    def _also_uneven(self, wanted: Callable[[Run], Iterable[int]]) -> Callable[[Survey], list[int]]:
        known = self.on_other_nodes.all_numbers()
        return lambda survey: [*wanted(survey.run), *survey.uneven - known]

    def _check_mirror_is_own(self, run: Run, *, is_save: bool) -> None:
        is_empty = not any(f.tier == "root" and f.status != "unfinished" for f in run.folders)
        if not (is_empty and (newest := run.latest())):
            return
        is_known = self.history.knows_mirror
        if notice := self.leaders.group.broadcast(
            lambda: None if is_known else self.tiers.check_mirror_is_own(newest)
        ):
            if is_save:  # Retention would remove the other root's steps from the mirror.
                raise CheckpointError(
                    f"{notice} To go on with that run, call restore() first. Give a new run a new "
                    "mirror."
                )
            self.warn(f"{notice} That run goes on in {self.tiers.root.url!r}.")
        self.history.knows_mirror = True

    def _noted(self, survey: Survey, *, is_save: bool = False) -> Run:
        self._check_mirror_is_own(survey.run, is_save=is_save)
        as_before = survey.uneven & survey.run.unexamined
        kept = (folder for folder in self.on_other_nodes.folders if folder.step in as_before)
        self.on_other_nodes = Run((*kept, *survey.elsewhere), survey.run.rollbacks)
        return survey.run
