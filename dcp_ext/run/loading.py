"""The loading of a step that has been found: into a user's state, or as every rank saved it."""

import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.checkpoint import LoadPlan
from torch.utils.data import DataLoader, IterableDataset, Sampler

from dcp_ext.audit.operation import Operation, RunCall
from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import as_our_errors
from dcp_ext.engine.discovery import find_metadata
from dcp_ext.engine.endpoint import new_operation
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import (
    CheckpointNotFoundError,
    StateMismatchError,
    some_of,
    warn,
)
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations
from dcp_ext.load.patching import HeldSave, Patching, keys_to_load_whole
from dcp_ext.load.planned_load import LoadSource, PlannedLoad, pending_metadata
from dcp_ext.load.rank_load import LoadOptions
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.plans import LocalityLoadPlan
from dcp_ext.planning.renaming import renamed
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.run.job import Job
from dcp_ext.state import rng, state_tree
from dcp_ext.state.model import refuse_meta
from dcp_ext.state.targets import EveryRank, Preview, StatefulTargets, TrainStateTargets, open_paths
from dcp_ext.state.train_state import TrainState, without_dtype
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, value_at


@dataclass
class Followed:
    """What a follower remembers of its state from one step to the next."""

    held: HeldSave = field(default_factory=HeldSave)
    # Where the state had no form before its first step. Later ones do not have that step's either.
    open_paths: list[KeyPath] | None = None


class Folders(NamedTuple):
    """The paths of a step's folder, and of its copy in the mirror."""

    path: str
    fallback: str | None = None

    def open(self, locations: Locations) -> tuple[Directory, Directory | None]:
        fallback = locations.open(self.fallback, self.path) if self.fallback else None
        return locations.open(self.path, self.path), fallback


class Sizes(NamedTuple):
    """Summed over the ranks."""

    raw: int
    stored: int
    base_step: int | None = None


@dataclass(frozen=True)
class OpenStep:
    job: Job
    number: int
    world_size: int  # of the job that saved it
    find_folders: Callable[[], Folders]  # on this rank
    started: float  # the call that loads it
    base_step: int | None

    def load_and_apply(
        self,
        target: dict[Any, Any],
        planner: Callable[[], LocalityLoadPlanner],
        *,
        check: Callable[[], None] = lambda: None,
        apply: Callable[[], None] = lambda: None,
        held: HeldSave | None = None,
    ) -> Sizes:
        """The audit log gets all of the call as one load, and any load that mends a patch.

        No rank changes a tensor before `check` has passed on all, or applies before all have read.
        """
        group, patching = self.job.group, Patching(held) if held else None
        load = _Load(self, planner, RunCall(self.number, self.started), patching)

        def checked_plan() -> LoadPlan:
            check()
            return load.plan(target)

        def finish() -> None:
            if patching:
                patching.finish(load.budget)
            apply()

        try:
            with state_tree.containers_kept_on_failure(target):
                sizes = load.read_together(group.scatter(checked_plan, load.route))
            if patching and (
                keys := group.gather(lambda: patching.apply(load.budget), keys_to_load_whole)
            ):
                patching.load_again(keys)
                again = _Load(self, planner, None, patching)
                more = again.read_together(group.scatter(lambda: again.plan(target), again.route))
                sizes = list(map(operator.add, sizes, more))
            group.run(finish)
        except BaseException as error:
            if load.operation:
                load.operation.fail(error)
            raise
        assert load.operation
        load.operation.end_phase("apply")
        load.operation.finish("loaded")
        return Sizes(sizes[0], sizes[1], self.base_step)


@dataclass
class _Load:
    """Drives a planner and a `PlannedLoad` step by step, so that other work can share rounds."""

    step: OpenStep
    new_planner: Callable[[], LocalityLoadPlanner]
    call: RunCall | None = None
    patching: Patching | None = None
    is_preview: bool = False  # The load itself reads these values again, and is the one logged.
    operation: Operation | None = None  # from `plan` on

    @property
    def budget(self) -> Budget:
        options = self._options()
        return Budget.of(options.memory_limit, options.thread_count, 1, remote=False)

    @as_our_errors()
    def plan(self, target: dict[Any, Any]) -> LoadPlan:
        self._load, self._planner = self._open(), self.new_planner()
        metadata, is_coordinator = self._load.context.catalog.metadata, not self.step.job.group.rank
        self._planner.set_up_planner(target, metadata, is_coordinator)
        plan = self._planner.create_local_plan()
        return self._load.offer(plan, keeps_reads=isinstance(plan, LocalityLoadPlan))

    @as_our_errors()
    def route(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return self._load.route(self._planner.create_global_plan(plans))

    @as_our_errors()
    def read(self, plan: LoadPlan) -> tuple[int, int]:
        """Returns this rank's raw and stored bytes."""
        self._load.read(self._planner.finish_plan(plan), self._planner)
        self._load.operation.finish("loaded", final=not self.call)
        report = self._load.operation.load_report()
        return (report.raw_bytes, report.needed_bytes) if report else (0, 0)

    def read_together(self, plan: LoadPlan) -> list[int]:
        return self.step.job.group.all_reduce(lambda: self.read(plan), 2)

    def _open(self) -> PlannedLoad:
        job, group, folders = self.step.job, self.step.job.group, self.step.find_folders()
        locations = job.options.locations(folders.fallback, is_audited=not self.is_preview)
        self.operation = new_operation(
            self, "load", folders.path, locations, group.rank, run_call=self.call
        )
        source = _find(*folders.open(locations), has_peers=group.size > 1)
        self.operation.end_phase("metadata")
        options = self._options()
        return PlannedLoad(source, options, group, group.rank, self.operation, self.patching)

    def _options(self) -> LoadOptions:
        group = self.step.job.group
        options = self.step.job.options.for_load(unconnected=group.unconnected)
        if group.given is not None and has_cpu_backend(group.given) and not options.process_group:
            options = replace(options, process_group=group.given)
        return replace(options, progress=False, changes_state=False) if self.is_preview else options


def _find(directory: Directory, fallback: Directory | None, *, has_peers: bool) -> LoadSource:
    """A rank on a node with an empty disk plans later, with another rank's metadata."""
    try:
        found = find_metadata(directory, fallback)
    except CheckpointNotFoundError as error:
        if not (directory.is_local and has_peers):
            raise
        return LoadSource(directory, fallback, error, Catalog(pending_metadata(error)))
    return LoadSource(directory, fallback, found, found.catalog)


def restore_state(
    state: MutableMapping[str, Any],
    step: OpenStep,
    *,
    with_rng: bool,
    followed: Followed | None = None,
) -> Sizes:
    """A follower's `state` may well have no place for some saved keys."""
    group, statefuls = step.job.group, list(state_tree.statefuls(state))
    target, check = _prepare(lambda: _target_of(state, statefuls, followed), step)
    rng_key = rng.key_of(group.rank) if with_rng and group.rank < step.world_size else None
    if rng_key:
        target[rng_key] = None

    def apply() -> None:
        state_tree.put_back(state, target)
        if rng_key:  # Last, because a data loader draws random numbers when it is restored.
            rng.restore(target[rng_key])

    sizes = step.load_and_apply(
        target,
        lambda: _planner(step.job),
        check=check,
        apply=apply,
        held=followed.held if followed else None,
    )
    if with_rng and group.size > step.world_size:
        warn(
            f"Step {step.number} has RNG state for {step.world_size} of these {group.size} ranks. "
            "The others keep the state that they had."
        )
    loaders = [dotted(path) for path, each in statefuls if _is_loader(each)]
    if loaders and group.size != step.world_size:
        warn(
            f"The position of {some_of(loaders)} was saved on {step.world_size} ranks, so on these "
            f"{group.size} it may skip or repeat samples. To work out a new one, leave it out of "
            "the state, and read every rank's with Checkpointer.states_by_rank."
        )
    return sizes


def load_by_rank(paths: list[KeyPath], by_rank: dict[int, Any], step: OpenStep) -> Sizes:
    """Of `paths`, the first that any rank saved counts."""
    target = EveryRank(paths).on({})
    sizes = step.load_and_apply(
        target, lambda: step.job.options.make(LocalityLoadPlanner, rename=None)
    )
    if not target:
        raise StateMismatchError(f"No rank saved {dotted(paths[0])!r} in step {step.number}.")
    by_rank.update(sorted(target.items()))
    return sizes


def _target_of(
    state: Mapping[str, Any], statefuls: list[tuple[KeyPath, Any]], followed: Followed | None
) -> dict[Any, Any]:
    target = state_tree.expanded(state, without_dtype)
    for path, each in statefuls:
        if isinstance(each, TrainState):
            refuse_meta(value_at(target, path).get("model", {}))
        elif isinstance(each, nn.Module):
            refuse_meta(value_at(target, path))
    adapter = StatefulTargets(statefuls)
    if followed:
        adapter.reads_only_part = True
        if followed.open_paths is None:
            followed.open_paths = open_paths(target)
        else:
            adapter.refills = [at for at in followed.open_paths if _is_filled(target, at)]
    return adapter.on(target)


def _is_filled(tree: Any, path: KeyPath) -> bool:
    """Whether a step has given it a form. The planner knows what to do with one that has none."""
    for key in path:
        if not (isinstance(tree, Mapping) and key in tree):
            return False
        tree = tree[key]
    return bool(tree) if isinstance(tree, Mapping | list) else tree is not None


def _prepare(
    new_target: Callable[[], dict[Any, Any]], step: OpenStep
) -> tuple[dict[Any, Any], Callable[[], None]]:
    """The target, and the check of its optimizers' groups. Whether those fit shows only in values,
    so a preview reads these before any tensor is touched."""
    group, load = step.job.group, _Load(step, lambda: _planner(step.job), is_preview=True)
    target: dict[Any, Any] = {}
    preview, settings = Preview([]), dict[Any, Any]()

    def plan_if_needed() -> LoadPlan | None:
        nonlocal target, preview, settings
        target = new_target()
        members = members_if(lambda each: each is target or (type(each) is dict))
        adapters = ((path, Adapter.of(each)) for path, each in leaves(target, members))
        preview = Preview(
            [(at, of) for at, of in adapters if isinstance(of, TrainStateTargets) and of.optimizers]
        )
        settings = preview.on({})
        return load.plan(settings) if preview.states else None

    def route(plans: list[Any]) -> Sequence[LoadPlan | bool]:
        return load.route(plans) if all(plans) else [any(plans)] * len(plans)

    plan = group.scatter(plan_if_needed, route)
    if plan is True:  # Ranks without any may hold the files.
        plan = group.scatter(lambda: load.plan(settings), load.route)

    def check() -> None:
        if isinstance(plan, LoadPlan):
            load.read(plan)
            preview.check(settings)

    return target, check


def _planner(job: Job) -> LocalityLoadPlanner:
    if not (rename := job.options.given.get("rename")):
        return job.options.make(LocalityLoadPlanner)
    return job.options.make(
        LocalityLoadPlanner,
        rename=lambda key: key if key.startswith(RNG_KEY_PREFIX) else renamed(key, rename),
    )


def _is_loader(stateful: object) -> bool:
    kinds = DataLoader, Sampler, IterableDataset
    return any(isinstance(each, kinds) for each in (stateful, *state_tree.held_by(stateful)))
