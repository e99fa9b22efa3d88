"""A run from outside its job: `cp`, `prune`, and the step that `convert` takes."""

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal

import msgspec

from dcp_ext.audit.operation import progress_bar
from dcp_ext.engine.discovery import committed_save_id, find_base, save_id_in
from dcp_ext.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import PathLike, split_name
from dcp_ext.run import run_files
from dcp_ext.run.copying import StepCopy, StoredSave, copy_file
from dcp_ext.run.exports import copy_exports
from dcp_ext.run.pruning import WholeRun
from dcp_ext.run.retention import Retention, last_finite_step
from dcp_ext.run.run_files import RECORD, Policy, StepRecord
from dcp_ext.run.scan import Run
from dcp_ext.tensors.buffers import MiB
from dcp_ext.tools.checkpoint import Checkpoint, check_record, is_run, open_directories
from dcp_ext.tools.contents import single_file_among
from dcp_ext.tools.text import Progress
from dcp_ext.tools.verification import verify

_CHUNK_SIZE = 4 * MiB
_NO_PROGRESS: Progress = functools.partial(progress_bar, "", shown=False)


class Copied(msgspec.Struct):
    """What `cp` did with one step or checkpoint."""

    step: int | None
    path: str | None
    status: Literal["copied", "already there", "expired", "damaged"]
    copied_bytes: int = 0
    problem: str | None = None


class Copying(msgspec.Struct, kw_only=True):
    """The result of `cp`, and its JSON."""

    version: int = 1
    steps: list[Copied]


class Pruning(msgspec.Struct, kw_only=True):
    """The result of `prune`, and its JSON."""

    version: int = 1
    dry_run: bool
    policy: Policy
    kept: list[int]
    removed: list[int]
    unfinished_removed: list[int]
    set_aside_removed: list[int]
    problems: list[str] = []


def open_step(
    sources: Sequence[PathLike], which: str | None, options: Mapping[str, Any]
) -> Checkpoint | None:
    """Opens the "latest" step of a run, its "best", or one by number. None if it is no run."""
    roots = [] if single_file_among(sources, options) else open_directories(sources, options)
    if not is_run(roots):
        if which is not None:
            raise ValueError("A choice of step is for a run, and this path has no steps of one.")
        return None
    whole = WholeRun(roots)
    whole.run.check_readable()
    steps, retention = whole.run.steps(), Retention.recorded(whole.run)
    if which == "best":
        if not (best := retention.best_steps(whole.run) if retention.best_by else []):
            raise ValueError("No step is the best: the run has no numbers under a best_by= key.")
        step = best[0]
    elif which in (None, "latest"):
        step = max(whole.finished_steps(), default=0)
    elif which and which.isdecimal():
        step = int(which)
    else:
        raise ValueError(f"A step is latest, best or a number, not {which!r}.")
    if not (record := whole.run.committed(step)):
        damaged = whole.finished_steps().get(step)
        problem = f" {damaged.problem}".removesuffix(".") + "." if damaged else ""
        raise CheckpointNotFoundError(
            f"{roots[0].url!r} has no sound step {step}.{problem} Its steps are {steps}."
        )
    if record.non_finite and which in (None, "latest"):
        raise CheckpointError(
            f"The latest step, {step}, has NaN or infinity in {some_of(record.non_finite)}. Name "
            f"the step that you want. The run has {steps}."
        )
    checkpoint = Checkpoint(folders := whole.folders_of(step))
    holder = next(each for each in folders if RECORD in each.names())
    check_record(holder, checkpoint.catalog.manifest)
    return checkpoint


def copy(
    sources: Sequence[str], destination: str, options: Mapping[str, Any], progress: Progress
) -> Copying:
    """Copies a run, a step or another checkpoint, each with the bases that it needs."""
    directories = open_directories(sources, options)
    [target] = open_directories([destination], options)
    if target.url_of("").startswith(tuple(each.url_of("") for each in directories)):
        raise ValueError(f"{target.url!r} is the source, or lies in it.")
    parent, name = split_name(destination.rstrip("/"))
    if is_run(directories):
        _check_can_be_run(target)
        return Copying(steps=_copy_run(WholeRun(directories), target, progress))
    holding = [each for each in directories if RECORD in each.names()]
    if not holding:
        bases = _bases_to_copy(directories, target)
        by_name = {split_name(each[0].url)[1]: each for each in bases}
        if name in by_name:
            raise ValueError(f"A base of this delta would go to {target.url!r} too. Rename DST.")
        steps = [_copy_checkpoint(of, target.sibling(at), progress) for at, of in by_name.items()]
        return Copying(steps=[*steps, _copy_checkpoint(directories, target, progress)])
    record = run_files.read(holding[0], RECORD, StepRecord)
    if (named := run_files.step_of(name)) is not None:
        if named != record.step:
            raise ValueError(f"This is step {record.step}, so it cannot be copied to {name!r}.")
        [target] = open_directories([parent], options)
    _check_can_be_run(target)
    return Copying(steps=_copy_chain(directories, record, Run(), target, progress))


def _bases_to_copy(
    directories: Sequence[Directory], target: Directory, copied: Container[str] = ()
) -> list[list[Directory]]:
    """Returns the nodes' folders of each base that `target` lacks, the oldest first."""
    save = _save_in(directories)
    return [
        list(filter(None, (find_base(each, base) for each in directories)))
        or [save.find_base(base)]
        for base in save.bases_to_copy(target, copied)
    ]


def _copy_chain(
    folders: Sequence[Directory],
    record: StepRecord,
    origin: Run,
    root: Directory,
    progress: Progress,
    copied: Container[str] = (),
) -> list[Copied]:
    """Copies a step, after those of its bases that the run in `root` lacks."""
    steps = []
    bases = _bases_to_copy(folders, root.child(run_files.folder_name(record.step)), copied)
    for sources in (*bases, folders):
        is_base = sources is not folders
        own = run_files.read(sources[0], RECORD, StepRecord) if is_base else record
        save = _save_in(sources)
        check_record(save.folder, save.manifest)
        copy = StepCopy(root, own, save, origin, "base" if is_base else "copy")
        with copy.committing():
            size = 0 if copy.is_there else _copy_files(save, sources, copy.folder, progress)
            size += copy_exports(sources, copy.folder)
        url = copy.folder.url
        steps.append(Copied(own.step, url, "already there" if copy.is_there else "copied", size))
    return steps


def _check_can_be_run(root: Directory) -> None:
    if root.size(names.METADATA) is not None:
        raise CheckpointExistsError(f"{root.url!r} is one checkpoint, and cannot hold steps.")


def _copy_run(whole: WholeRun, root: Directory, progress: Progress) -> list[Copied]:
    """Copies all steps, oldest first, so that those which a record lists are there before it."""
    copied = [
        Copied(f.step, None, "damaged", problem=f"{f.name!r}: {f.problem}.") for f in whole.strays()
    ]
    whole.run.check_readable()
    save_ids: set[str] = set()  # so that a long chain is not checked for each of its steps
    for step, folder in whole.finished_steps().items():
        folders = whole.folders_of(step)
        try:
            if not (record := whole.run.committed(step)):
                raise CorruptCheckpointError(folder.problem)
            copied.append(_copy_chain(folders, record, whole.run, root, progress, save_ids)[-1])
            save_ids.update(filter(None, map(save_id_in, folders)))
        except (CorruptCheckpointError, FileNotFoundError) as error:
            if whole.has_changed(step):
                copied.append(Copied(step, None, "expired"))
            elif isinstance(error, CorruptCheckpointError):
                copied.append(Copied(step, None, "damaged", problem=str(error)))
            else:
                raise
    return copied


def _copy_checkpoint(
    directories: Sequence[Directory], target: Directory, progress: Progress
) -> Copied:
    """Copies a checkpoint that is no step of a run, or mends an earlier copy of it."""
    save = _save_in(directories)
    if committed_save_id(target) == save.id:
        if not save.lacks_files_in(target):
            return Copied(None, target.url, "already there")
        return Copied(None, target.url, "copied", _copy_files(save, directories, target, progress))
    if is_run([target]) or not save.claim(target, is_step=False):
        raise CheckpointExistsError(f"{target.url!r} holds another save. Choose another path.")
    size = _copy_files(save, directories, target, progress)
    save.commit(target)
    return Copied(None, target.url, "copied", size)


def _save_in(directories: Sequence[Directory]) -> StoredSave:
    """Opens the newest save in the nodes' directories, in one where it has committed."""
    manifest, failure = Checkpoint(directories).catalog.manifest, None
    for directory in directories:
        try:
            if (save := StoredSave(directory)).id == (manifest and manifest.save_id):
                return save
        except (CorruptCheckpointError, FileNotFoundError) as error:
            failure = failure or error
    raise failure or CheckpointNotFoundError(f"{directories[0].url!r} was replaced meanwhile.")


def _holders_of_files(
    save: StoredSave, directories: Sequence[Directory]
) -> dict[str, list[Directory]]:
    """Returns the directories that have each of the save's files. Raises if none has one."""
    present = {directory: {*directory.names()} for directory in directories}
    holders = {name: [each for each in directories if name in present[each]] for name in save.files}
    if missing := [name for name, found in holders.items() if not found]:
        lacks, nodes = f"{directories[0].url!r} lacks {some_of(missing)}", save.manifest.directories
        if nodes > len(directories):
            raise CheckpointError(f"{lacks}. Give all {nodes} nodes' directories.")
        raise CorruptCheckpointError(f"{lacks}.")
    return holders


def _copy_files(
    save: StoredSave, sources: Sequence[Directory], folder: Directory, progress: Progress
) -> int:
    holders, sizes = _holders_of_files(save, sources), []
    with progress(sum(file.size for file in save.files.values())) as advance:

        def copy_one(name: str) -> None:
            file = save.files[name]
            sizes.append(file.size * copy_file(file, holders[name], folder, _CHUNK_SIZE, advance))

        (sources[0] if folder.is_local else folder).for_each_file(list(save.files), copy_one)
    return sum(sizes)


def prune(
    roots: Sequence[Directory],
    changes: Mapping[str, Any],
    *,
    dry_run: bool,
    set_aside: bool = False,
    progress: Progress = _NO_PROGRESS,
) -> Pruning:
    """Applies the run's own policy, with `changes`. With `set_aside`, those steps go too."""
    whole = WholeRun(roots)
    whole.run.check_readable()
    if not (steps := whole.run.steps()):
        raise CheckpointNotFoundError(
            f"{roots[0].url!r} has no steps that Checkpointer has committed."
        )
    retention = dataclasses.replace(Retention.recorded(whole.run), **changes)
    if "best_by" in changes and not retention.best_steps(whole.run):
        raise ValueError(f"No step has a number under {retention.best_by!r} in its info.")
    # To clear away a rollback's steps is not to give up the milestones.
    plan_removal = functools.partial(
        whole.plan_removal, retention, honours_omitted_rules=set_aside and not changes
    )
    if plan_removal().steps or (set_aside and whole.run.having("set aside")):
        _check_all_is_seen(whole.folders_of(steps[-1]))
        if not dry_run and (newest := whole.run.latest()):
            _check_is_sound(whole, newest.step, "newest", progress)
            if (finite := last_finite_step(whole.run, newest)) is not None:
                _check_is_sound(whole, finite, "last finite", progress)
    set_aside_removed = whole.remove_set_aside(dry_run=dry_run) if set_aside else []
    plan = plan_removal()
    spared = {} if dry_run else whole.remove(plan)
    removed = sorted(plan.expired - spared.keys())
    return Pruning(
        dry_run=dry_run,
        policy=retention,
        kept=[step for step in steps if step not in removed],
        removed=removed,
        unfinished_removed=sorted(plan.unfinished - spared.keys()),
        set_aside_removed=set_aside_removed,
        problems=[*filter(None, spared.values())],
    )


def _check_is_sound(whole: WholeRun, step: int, role: str, progress: Progress) -> None:
    """Raises if `step` is damaged, since the steps about to go may be the only ones that load."""
    if not (damage := verify(whole.folders_of(step), progress).damage):
        return
    if whole.has_changed(step):
        raise CheckpointError(f"A job has replaced step {step} meanwhile. Run prune again.")
    raise CorruptCheckpointError(
        f"Nothing was removed, because the {role} step, {step}, is damaged. {damage[0].file}: "
        f"{damage[0].problem.rstrip('.')}. Mend it from a copy, or save a later step first."
    )


def _check_all_is_seen(folders: Sequence[Directory]) -> None:
    """Raises if some node's folder of a step is missing. One with every file stands alone."""
    save = _save_in(folders)
    _holders_of_files(save, folders)
    if 1 < len(folders) < save.manifest.directories:
        raise CheckpointError(
            f"The run is in {save.manifest.directories} nodes' directories. Give all of them."
        )
