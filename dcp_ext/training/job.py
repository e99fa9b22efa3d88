"""What a job's saves and restores share: its ranks, and what they have seen of the run."""

from collections.abc import Collection
from dataclasses import replace

from dcp_ext.training.history import History
from dcp_ext.training.keepers import Keepers, Survey
from dcp_ext.training.options import Options
from dcp_ext.training.place import Place
from dcp_ext.training.run import Run
from dcp_ext.training.team import PrivateTeam


class Job:
    def __init__(self, place: Place, options: Options, history: History) -> None:
        self.place, self.options, self.history = place, options, history
        self.team = PrivateTeam()
        self.keepers = Keepers(self.team, place)
        self.on_other_nodes = Run()  # for a rank that looks at the run alone

    def survey_to_read(self) -> Run:
        return self._noted(self.keepers.survey_to_read())

    def survey_to_write(self) -> Run:
        return self._noted(self.keepers.survey_to_write())

    def forget(self, steps: Collection[int]) -> None:
        left = (folder for folder in self.on_other_nodes.folders if folder.step not in steps)
        self.on_other_nodes = replace(self.on_other_nodes, folders=tuple(left))

    def _noted(self, survey: Survey) -> Run:
        self.on_other_nodes = Run(survey.elsewhere, survey.run.rollbacks)
        return survey.run
