"""What a job's saves and restores share: its ranks, and where it stands in its run."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch.distributed as dist

from dcp_ext.distributed.collective import RankGroup
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.private_group import PrivateRankGroup
from dcp_ext.drop_in.options import Options
from dcp_ext.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnfinishedCheckpointError,
    some_of,
    warn,
)
from dcp_ext.planning.plan_cache import PlanCache
from dcp_ext.run.leaders import DirectoryLeaders, Survey
from dcp_ext.run.run_files import Pin
from dcp_ext.run.scan import Folder, Run
from dcp_ext.run.tiers import Tiers

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


class Job:
    def __init__(self, tiers: Tiers, options: Options, group: dist.ProcessGroup | None) -> None:
        self.tiers, self.options = tiers, options
        self.timeout: float = options.given.get("timeout", DEFAULT_TIMEOUT)
        self.team = PrivateRankGroup(group, self.timeout)
        self.leaders = DirectoryLeaders(self.team, tiers)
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
        team = self.leaders.team = self.team
        shared, self.has_one_root, self.history = team.begin_call(call, with_root, combined)
        if self._leaders_connection != team.connections:
            self.leaders = DirectoryLeaders(team, self.tiers)
            self.plan_cache = PlanCache(generations=1)
            self._leaders_connection = team.connections
        return shared

    def lead(self, work: Callable[[], _Shared], *, alone: bool) -> _Shared:
        """Runs the leaders' `work` on all ranks, or on rank 0 `alone`, which tells the rest."""
        if not alone or self.team.size == 1:
            return work()

        def work_alone() -> tuple[_Shared, StorageError | None, Run, list[str]]:
            self.leaders.team = RankGroup(None, is_alone=True)
            try:
                return work(), self.mirror_outage, self.on_other_nodes, self._warnings
            finally:
                self.leaders.team = self.team

        self._warnings = []
        if self.team.rank:
            self.leaders.stand_down()
        result, self.mirror_outage, self.on_other_nodes, warnings = self.team.decide(work_alone)
        for message in warnings if self.team.rank else ():
            warn(message)
        return result

    def warn(self, message: str) -> None:
        """On every rank, even from work that rank 0 does alone."""
        if self.leaders.team is not self.team:
            self._warnings.append(message)
        warn(message)

    def close(self) -> None:
        self.plan_cache = PlanCache(generations=1)
        self.team.close()

    def survey_to_read(self, wanted: Callable[[Run], Iterable[int]]) -> Run:
        survey = self.leaders.survey_to_read(self._also_uneven(wanted))
        self.check_mirror()
        return self._noted(survey)

    def check_mirror(self) -> None:
        """Training goes on without a late mirror."""
        self.mirror_outage = self.leaders.mirror_failure()
        if self.mirror_outage and not self.tiers.is_mirror_late:
            raise self.mirror_outage

    def warn_of_outage(self) -> None:
        if self.mirror_outage:
            warn(f"The mirror cannot be reached, so only the root was used. {self.mirror_outage}")

    def survey_to_write(self, step: int, wanted: Callable[[Run], Iterable[int]]) -> Run:
        return self._noted(self.leaders.survey_to_write(step, self._also_uneven(wanted)))

    def pin(self, step: int) -> None:
        """A remover marks the folder and then looks for pins. So one of the two sees the other."""
        run = self.survey_to_read(
            lambda run: [step] if step in run.all_numbers() else run.unexamined
        )
        if not (record := run.committed(step)):
            raise self.history.absence(step, run)
        self.leaders.pin(Pin(step, record.id))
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

    def _noted(self, survey: Survey) -> Run:
        as_before = survey.uneven & survey.run.unexamined
        kept = (folder for folder in self.on_other_nodes.folders if folder.step in as_before)
        self.on_other_nodes = Run((*kept, *survey.elsewhere), survey.run.rollbacks)
        return survey.run


@dataclass
class History:
    url: str
    restored: int = 0
    # Saves after the restored step. Until a save follows, a restore may be just to have a look.
    abandoned: dict[str, int] = field(default_factory=dict)
    abandoned_unexamined: frozenset[int] = frozenset()  # steps whose ids that save will look up
    abandoned_bases: set[int] = field(default_factory=set)  # the steps that their deltas need
    own: set[str] = field(default_factory=set)  # saves that this job restored or made

    def go_back_to(self, step: int, run: Run) -> None:
        self.restored = step
        self.abandoned, self.abandoned_bases = {}, set()
        self._abandon([folder for folder in finished(run) if folder.step > step])
        self.abandoned_unexamined = frozenset(later for later in run.unexamined if later > step)
        self.own |= {folder.id for folder in finished(run) if folder.step == step}

    def look_up_abandoned(self, run: Run) -> None:
        self._abandon([f for f in finished(run) if f.step in self.abandoned_unexamined])
        self.abandoned_unexamined = frozenset()

    def _abandon(self, folders: list[Folder]) -> None:
        self.abandoned |= {folder.id: folder.step for folder in folders}
        bases = (base for folder in folders if folder.record for base in folder.record.bases)
        self.abandoned_bases |= {base for base in bases if base <= self.restored}

    def check_may_save(self, step: int, run: Run) -> None:
        """Judges the run as it will be once the abandoned saves are set aside."""
        for folder in run.having("unrecognised"):
            if folder.error and folder.step >= step:
                raise folder.error
            if folder.step == step:
                raise CheckpointExistsError(
                    f"Cannot save step {step}: {self._stranger(folder)}. Move it away."
                )
        in_the_way = {
            folder.step
            for folder in finished(run)
            if folder.id not in self.abandoned
            and (folder.step > step or (folder.step == step and folder.id not in self.own))
        }
        if in_the_way:
            raise CheckpointExistsError(
                f"Cannot save step {step}: {self.url!r} already has the steps "
                f"{some_of(sorted(in_the_way))}. Call restore() first to continue that run, "
                "restore(state, step=...) to roll it back, or give a new run another root."
            )

    def newest(self, run: Run, damaged: Collection[int]) -> int | None:
        """The step to try next. Without any damage, None only if the run has really not begun."""
        step = max({folder.step for folder in finished(run)} - {*damaged}, default=None)
        if step is not None or not damaged:
            self._check_recognised(run, since=step or 0)
        if step is None and not damaged and (aside := run.having("set aside")):
            raise CheckpointNotFoundError(
                f"{self.url!r} has only steps that were set aside: "
                f"{some_of([folder.name for folder in aside])}. To start afresh, use another root."
            )
        return step

    def _check_recognised(self, run: Run, since: int) -> None:
        """Older ones do no harm: they would not be restored even if they were ours."""
        if strangers := [f for f in run.having("unrecognised") if f.step >= since]:
            raise strangers[-1].error or CheckpointError(
                f"Cannot tell where to resume: {self._stranger(strangers[-1])}. Load it by its "
                "own path with dcp.load or load_full and save a later step, or move it away."
            )

    def absence(self, step: int, run: Run) -> CheckpointError:
        """Why `step` is not among the committed ones."""
        of_step = {folder.status: folder for folder in run.folders if folder.step == step}
        where = f"Step {step} of {self.url!r}"
        if error := next((f.error for f in run.folders if f.step == step and f.error), None):
            return error
        if folder := of_step.get("damaged"):
            return CorruptCheckpointError(folder.problem)
        if folder := of_step.get("unrecognised"):
            return CheckpointNotFoundError(f"Cannot use step {step}: {self._stranger(folder)}.")
        if folder := of_step.get("set aside"):
            return CheckpointNotFoundError(
                f"{where} was set aside by a rollback. dcp.load still reads it, in {folder.name!r}."
            )
        if "unfinished" in of_step:
            return UnfinishedCheckpointError(f"{where} has not finished saving.")
        latest = some_of(run.steps()[::-1])
        return CheckpointNotFoundError(f"{where} does not exist. It has {latest or 'no steps'}.")

    def _stranger(self, folder: Folder) -> str:
        where = "the mirror" if folder.tier == "mirror" else repr(self.url)
        return f"{folder.name!r} in {where} is not Checkpointer's ({folder.problem})"


def finished(run: Run) -> list[Folder]:
    return run.having("committed", "damaged")


def unfinished(run: Run) -> set[int]:
    """A save that is unfinished in one directory may have committed in another."""
    in_doubt = {folder.step for folder in run.folders if folder.error}
    done = {folder.step for folder in finished(run)}
    return {folder.step for folder in run.having("unfinished")} - done - in_doubt
