"""What a job's saves and restores share: its ranks, and what they have seen of the run."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from dcp_ext.training.history import History
from dcp_ext.training.keepers import DirectoryLeaders, Survey
from dcp_ext.training.options import Options
from dcp_ext.training.place import RunLocation
from dcp_ext.training.private_team import PrivateRankGroup
from dcp_ext.training.run import Run
from dcp_ext.training.unwrap import ContactLostError

_Own = TypeVar("_Own")
_Shared = TypeVar("_Shared")


class Job:
    """A collective call begins with `meet`, and ends with `succeed` or `fail`."""

    team: PrivateRankGroup
    leaders: DirectoryLeaders

    def __init__(self, location: RunLocation, options: Options) -> None:
        self.location, self.options = location, options
        self.history = History(location.url)
        self.on_other_nodes = Run()  # for a rank that looks at the run alone
        self.warned_of: set[int] = set()  # steps that retention cannot remove
        self._connected: PrivateRankGroup | None = None

    def meet(self, arrive: Callable[[], _Own], combine: Callable[[list[_Own]], _Shared]) -> _Shared:
        """`RankGroup.gather`, on a new connection if some rank has given up the last one."""

        def gather() -> _Shared:
            self.team.begin_call()
            # After an interrupt the ranks' histories may differ, so all go by rank 0's.
            shared, self.history = self.team.gather(arrive, lambda of: (combine(of), self.history))
            return shared

        timeout = None
        if (team := self._connected) and team.is_usable():
            try:
                return gather()
            except ContactLostError as error:
                if (timeout := team.time_to_reconnect()) is None:
                    raise
                team.give_up(error)
        self.close()
        self.team = PrivateRankGroup(timeout)
        self.leaders = DirectoryLeaders(self.team, self.location)
        self._connected = self.team
        return gather()

    def succeed(self) -> None:
        self.team.end_call()

    def fail(self, error: BaseException) -> BaseException:
        """Tells the other ranks, and returns what to raise: another's error, if that came first."""
        return self._connected.give_up(error) if self._connected else error

    def close(self) -> None:
        team, self._connected = self._connected, None
        if team:
            team.close()

    def survey_to_read(self, wanted: Callable[[Run], Iterable[int]]) -> Run:
        return self._noted(self.leaders.survey_to_read(self._also_uneven(wanted)))

    def survey_to_write(self, step: int, wanted: Callable[[Run], Iterable[int]]) -> Run:
        return self._noted(self.leaders.survey_to_write(step, self._also_uneven(wanted)))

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
