"""A run as one process sees it from outside a job: for the commands, and for a late mirror."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from dcp_ext.engine.discovery import read_catalog, save_id_in
from dcp_ext.errors import CheckpointError
from dcp_ext.format.names import METADATA
from dcp_ext.fs.directory import Directory
from dcp_ext.run import run_files
from dcp_ext.run.retention import Retention
from dcp_ext.run.run_files import OmittedRule
from dcp_ext.run.scan import Folder, Scan, finished, merged, step_in_metadata, unfinished
from dcp_ext.run.step_folder import RemovalPlan, Sweep, remove_folders


class WholeRun:
    """A run with every folder examined, so that only steps which are in these directories count."""

    def __init__(self, roots: Sequence[Directory]) -> None:
        self.scans = [Scan(root) for root in roots]
        for scan in self.scans:
            scan.examine(scan.steps.values())
        self.run = merged(scan.run() for scan in self.scans)
        if len(roots) > 1:
            self._check_is_one_run()
        self.run.check_is_one(repr(roots[0].url))

    def folders_of(self, step: int) -> list[Directory]:
        """Returns a committed step's folder in each directory that has one, even if unfinished."""
        record, folders = self.run.committed(step), []
        for scan in self.scans:
            own = scan.judged(self.run.rollbacks)
            if record and (name := own.name_of(record, "root")) in scan.present:
                folders.append(scan.root.child(name))
        return folders

    def finished_steps(self) -> dict[int, Folder]:
        """Returns each committed or damaged step with one of its folders, the oldest first."""
        return dict(sorted({f.step: f for f in reversed(finished(self.run))}.items()))

    def has_changed(self, step: int) -> bool:
        """Whether a job has removed or replaced the step, which explains what looks like damage."""
        scans = [Scan(scan.root) for scan in self.scans]
        for scan in scans:
            scan.examine([step])
        now = [f for f in merged(scan.run() for scan in scans).folders if f.step == step]
        before = [f for f in self.run.folders if f.step == step]
        return now != before or any(folder.is_being_removed for folder in now)

    def strays(self) -> list[Folder]:
        """Returns the steps that were saved as ours, but whose record is gone or another step's."""
        return [
            folder
            for folder in self.run.having("unrecognised")
            if any(step_in_metadata(scan.root.child(folder.name)) for scan in self.scans)
        ]

    def plan_removal(
        self, retention: Retention, *, honours_omitted_rules: bool = False
    ) -> RemovalPlan:
        """Plans to remove the expired steps, and the unfinished ones below the newest."""
        if not (newest := self.run.latest()):
            return RemovalPlan(set(), set(), 0)
        omitted = self._rules_omitted_by(retention) if honours_omitted_rules else ()
        newest = replace(newest, omitted_rules=omitted)
        superseded = {step for step in unfinished(self.run) if step < newest.step}
        return RemovalPlan(retention.expired(self.run, newest), superseded, newest.step)

    def remove(self, plan: RemovalPlan) -> dict[int, str]:
        """Carries out `plan`. Returns the steps that were spared, each with the failure, if any."""
        sweep = Sweep(plan)
        for scan in self.scans if plan.steps else ():
            sweep.mark_in(scan, self.run.rollbacks, self.run.name_to_save_as(plan.newest, "root"))
        sweep.withdraw()
        return sweep.clear()

    def remove_set_aside(self, *, dry_run: bool) -> list[int]:
        """Removes and returns the set-aside steps, unless pinned or needed by a remaining delta."""
        found = [
            (folder, scan.root.child(folder.name))
            for scan in self.scans
            for folder in scan.judged(self.run.rollbacks).having("committed", "set aside")
        ]
        aside = {folder.step for folder, _ in found if folder.status == "set aside"}
        pinned = {pin.id for scan in self.scans for pin in scan.pins}
        needed: set[str] = set()
        by_step: dict[int, list[Directory]] = defaultdict(list)
        for folder, directory in sorted(found, key=lambda each: -each[0].step):
            may_go = folder.status == "set aside" and folder.id not in pinned
            if may_go and not (needed and save_id_in(directory) in needed):
                by_step[folder.step].append(directory)
            elif folder.record and aside.intersection(folder.record.bases):
                needed.update(base.save_id for base in read_catalog(directory, METADATA).bases)
        for directories in () if dry_run else by_step.values():
            remove_folders(directories)
        if sum(map(len, by_step.values())) == sum(f.status == "set aside" for f, _ in found):
            self._free_bases_of_set_aside(dry_run=dry_run)
        return sorted(by_step)

    def _free_bases_of_set_aside(self, *, dry_run: bool) -> None:
        """Lets retention remove the bases that only set-aside deltas have needed."""
        for scan in () if dry_run else self.scans:
            for rollback in scan.rollbacks:
                if rollback.bases:
                    scan.root.replace(rollback.name, run_files.encode(replace(rollback, bases=())))
        self.run = replace(
            self.run,
            folders=tuple(folder for folder in self.run.folders if folder.status != "set aside"),
            rollbacks=tuple(replace(rollback, bases=()) for rollback in self.run.rollbacks),
        )

    def _rules_omitted_by(self, retention: Retention) -> tuple[OmittedRule, ...]:
        """Gathers omitted rules from all records here, as the job may not have seen a mirror's."""
        records = self.run.records("committed")
        rules = [rule for each in records for rule in retention.omitted_rules(each, each.step)]
        latest = {each.rule: each for each in sorted(rules, key=lambda each: each.last_step)}
        return tuple(map(self._with_own_best, latest.values()))

    def _with_own_best(self, omitted: OmittedRule) -> OmittedRule:
        """Ranks the steps here again, since a late mirror has only some of the root's."""
        ranked = Retention(**asdict(omitted.rule)).best_steps(self.run)
        earlier = [step for step in ranked if step <= omitted.last_step]
        return replace(omitted, best_steps=tuple(earlier[: omitted.rule.keep_best or 0]))

    def _check_is_one_run(self) -> None:
        """Raises unless the directories share a save, and are no more than it was saved on."""
        found = {
            scan.root: folders
            for scan in self.scans
            if (folders := scan.judged(self.run.rollbacks).having("committed"))
        }
        ids = {root: {folder.id for folder in folders} for root, folders in found.items()}
        for root, (*_, last) in found.items():
            holders = saved_on = sum(last.id in each for each in ids.values())
            with suppress(CheckpointError):
                saved_on = read_catalog(root.child(last.name), METADATA).directories
            furthest = max(found, key=lambda each: found[each][-1].step)
            if holders > saved_on or ids[root].isdisjoint(ids[furthest]):
                raise ValueError(
                    f"{root.url!r} and the other directories are not the nodes of one run. Give "
                    "one run at a time."
                )
