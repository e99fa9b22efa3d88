"""Retention in one process, which sees all directories: for a late mirror, and for `prune`."""

from collections.abc import Sequence

from dcp_ext.fs.directory import Directory
from dcp_ext.run.job import unfinished
from dcp_ext.run.retention import Retention
from dcp_ext.run.scan import Scan, merged
from dcp_ext.run.step_folder import Doomed, Sweep


class WholeRun:
    """Every folder is examined, so only steps that have committed in these directories count."""

    def __init__(self, roots: Sequence[Directory]) -> None:
        self.scans = [Scan(root) for root in roots]
        for scan in self.scans:
            scan.examine(scan.steps.values())
        self.run = merged(scan.run() for scan in self.scans)

    def folders_of(self, step: int) -> list[Directory]:
        """One in each directory that has the step, committed or not."""
        record, folders = self.run.committed(step), []
        for scan in self.scans:
            own = scan.judged(self.run.rollbacks)
            if record and (name := own.name_of(record, in_mirror=False)) in scan.present:
                folders.append(scan.root.child(name))
        return folders

    def has_changed(self, step: int) -> bool:
        """Whether a job has removed the step or saved it again. Then it is not damaged."""
        scans = [Scan(scan.root) for scan in self.scans]
        for scan in scans:
            scan.examine([step])
        now, before = (
            [f for f in run.folders if f.step == step]
            for run in (merged(scan.run() for scan in scans), self.run)
        )
        return now != before or any(folder.is_being_removed for folder in now)

    def doomed(self, retention: Retention) -> Doomed:
        if not (newest := self.run.latest()):
            return Doomed(set(), set(), 0)
        superseded = {step for step in unfinished(self.run) if step < newest.step}
        return Doomed(
            retention.expired(self.run, newest.step, newest.info), superseded, newest.step
        )

    def remove(self, doomed: Doomed) -> dict[int, str]:
        """Returns the steps that were spared, each with the failure that kept it, if any."""
        sweep = Sweep(doomed)
        for scan in self.scans if doomed.steps else ():
            sweep.mark_in(
                scan, self.run.rollbacks, self.run.name_to_save_as(doomed.newest, in_mirror=False)
            )
        sweep.withdraw()
        sweep.clear()
        return sweep.spared
