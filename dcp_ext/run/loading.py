"""The loading of a step that has been found: into a user's state, or as every rank saved it."""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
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
from dcp_ext.load.patching import HeldSave, Memory, Outcome, Patching, keys_to_load_whole
from dcp_ext.load.planned_load import LoadSource, PlannedLoad, pending_metadata
from dcp_ext.load.rank_load import LoadOptions
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.plans import LocalityLoadPlan
from dcp_ext.planning.renaming import renamed
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.run.job import Job
from dcp_ext.state import rng, state_tree
from dcp_ext.state.model import refuse_meta
from dcp_ext.state.targets import (
    EveryRank,
    Preview,
    SavedModels,
    StatefulTargets,
    TrainStateTargets,
    open_paths,
)
from dcp_ext.state.train_state import TrainState, without_dtype
from dcp_ext.tensors.shards import dense_parts, find_ties, identity_of
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, value_at
from dcp_ext.tensors.views import address_range

_Changes: TypeAlias = tuple[set[str], dict[str, str]]  # the keys that change, and the ties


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


class StepLoad:
    """The load of a step into `target`, in two halves. `fetch` changes nothing, `apply` the rest.

    No rank changes a tensor before `check` has passed on all, or calls `finish` before all have
    read. The audit log gets it all as one load, and any load that mends a patch as another.
    """

    def __init__(
        self,
        step: OpenStep,
        target: dict[Any, Any],
        planner: Callable[[], LocalityLoadPlanner],
        *,
        check: Callable[[], None] = lambda: None,
        finish: Callable[[], None] = lambda: None,
        held: HeldSave | None = None,
    ) -> None:
        self.target = target
        self.changed: set[str] = set()  # for a follower: the keys of the tensors that it changes
        self._step, self._group, self._check, self._finish = step, step.job.group, check, finish
        self._patching = Patching(held) if held else None
        self._load = _Load(step, planner, RunCall(step.number, step.started), self._patching)
        self._unread: LoadPlan | None = None
        self._ties: dict[str, str] = {}
        self._fetched_for: Memory = {}
        self._sizes = Sizes(0, 0, step.base_step)

    def run(self) -> Sizes:
        self.fetch(0)
        return self.apply()

    def fetch(self, limit: int) -> Sizes:
        """Plans the load. A follower reads a delta too, or a step for targets of `limit` bytes."""
        load, patching = self._load, self._patching

        def plan() -> tuple[LoadPlan, bool]:
            self._check()
            return load.plan(self.target), load.can_hold(limit)

        def route(offers: list[tuple[LoadPlan, bool]]) -> list[tuple[LoadPlan, bool]]:
            can_hold = all(can for _, can in offers)
            if patching:
                patching.only_fetches = can_hold
            return [(each, can_hold) for each in load.route([offer for offer, _ in offers])]

        def prepare() -> _Changes:
            assert patching
            if limit:  # Otherwise the caller applies it at once.
                patching.decode_ahead(load.budget, limit)
            tensors = load.tensors
            return set(tensors) if self._unread else patching.changed_keys(), find_ties(tensors)

        with self._logging_failure():
            self._unread, can_hold = self._group.scatter(plan, route)
            if patching and can_hold:
                patching.only_fetches, self._fetched_for = True, load.memory_by_key()
                self._read()
            if patching:
                changed, self._ties = self._group.gather(prepare, _all_changes)
                self._note_changed(changed)
        return self._sizes

    def apply(self) -> Sizes:
        load, patching = self._load, self._patching

        def finish() -> None:
            if patching:
                patching.finish(load.budget)
            self._finish()

        with self._logging_failure():
            self._read()
            if patching:
                self._patch(patching)
            self._group.run(finish)
        assert load.operation
        load.operation.end_phase("apply")
        load.operation.finish("loaded")
        return self._sizes

    def drop(self) -> None:
        """Takes the place of `apply`."""
        assert self._load.operation
        self._load.operation.finish("abandoned", error="The step was fetched, but not applied.")

    def _read(self) -> None:
        plan, self._unread = self._unread, None
        if plan:
            with state_tree.containers_kept_on_failure(self.target):
                self._add(self._load.read_together(plan))

    def _patch(self, patching: Patching) -> None:
        """Applies what was fetched, and loads whole the tensors that could not take it."""
        group, first = self._group, self._load

        def patch() -> Outcome:
            return patching.apply(first.budget, self._fetched_for, first.memory_by_key())

        if keys := group.gather(patch, keys_to_load_whole):
            self._note_changed(keys)
            patching.load_again(keys)
            again = _Load(self._step, first.new_planner, None, patching)
            plan = group.scatter(lambda: again.plan(self.target), again.route)
            self._add(again.read_together(plan))

    def _note_changed(self, keys: set[str]) -> None:
        """Adds the keys that are tied to these, since only one of each tensor's is read."""
        firsts = {self._ties.get(key, key) for key in keys}
        self.changed |= firsts | {key for key, first in self._ties.items() if first in firsts}

    def _add(self, sizes: list[int]) -> None:
        raw, stored, base_step = self._sizes
        self._sizes = Sizes(raw + sizes[0], stored + sizes[1], base_step)

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._load.operation:
                self._load.operation.fail(error)
            raise


def _all_changes(by_rank: list[_Changes]) -> _Changes:
    ties = {key: first for _, own in by_rank for key, first in own.items()}
    return set[str]().union(*(keys for keys, _ in by_rank)), ties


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

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The planned targets that are tensors, by key."""
        return {
            key: each for key, each in self._planner.state_dict.items() if torch.is_tensor(each)
        }

    def memory_by_key(self) -> Memory:
        """Where the planned tensors lie now."""
        return {key: _addresses(each) for key, each in self.tensors.items()}

    def can_hold(self, limit: int) -> bool:
        """Whether this rank follows, and has room for what it has planned to read."""
        if not self.patching:
            return False
        if self.patching.held.is_base_of(self._load.context.catalog):
            return True
        parts = (part for tensor in self.tensors.values() for part in dense_parts(tensor))
        return sum({identity_of(part): part.nbytes for part in parts}.values()) < limit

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


def restore_state(state: MutableMapping[str, Any], step: OpenStep, *, with_rng: bool) -> Sizes:
    group, statefuls = step.job.group, list(state_tree.statefuls(state))
    target, check = _prepare(lambda: StatefulTargets(statefuls).on(_target_of(state)), step)
    rng_key = rng.key_of(group.rank) if with_rng and group.rank < step.world_size else None
    if rng_key:
        target[rng_key] = None

    def finish() -> None:
        state_tree.put_back(state, target)
        if rng_key:  # Last, because a data loader draws random numbers when it is restored.
            rng.restore(target[rng_key])

    sizes = StepLoad(step, target, lambda: _planner(step.job), check=check, finish=finish).run()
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
    planner = functools.partial(step.job.options.make, LocalityLoadPlanner, rename=None)
    sizes = StepLoad(step, target, planner).run()
    if not target:
        raise StateMismatchError(f"No rank saved {dotted(paths[0])!r} in step {step.number}.")
    by_rank.update(sorted(target.items()))
    return sizes


class Followed:
    """A follower's state, which may lack some saved keys, and what it is known to hold.

    Without a `state`, the follower has a copy of each saved model on the host.
    """

    def __init__(self, state: MutableMapping[str, Any] | None) -> None:
        self._state, self._held, self._own_copy = state, HeldSave(), SavedModels()
        # Where the state had no form before its first step. Later steps' forms may differ there.
        self._open_paths: list[KeyPath] | None = None

    def load_of(self, step: OpenStep) -> StepLoad:
        target, check = _prepare(self._target, step)
        planner = functools.partial(_planner, step.job)
        state = self._state or {}
        planned = _plain_tensors(state, self._open_paths or [])

        def finish() -> None:
            _refuse_replaced(planned, _plain_tensors(state, []))
            state_tree.put_back(state, target)

        return StepLoad(step, target, planner, check=check, finish=finish, held=self._held)

    def _target(self) -> dict[Any, Any]:
        if self._state is None:
            return self._own_copy.on({})
        target = _target_of(self._state)
        adapter = StatefulTargets(list(state_tree.statefuls(self._state)))
        adapter.reads_only_part = True
        if self._open_paths is None:
            self._open_paths = open_paths(target)
        else:
            adapter.refills = [at for at in self._open_paths if _is_filled(target, at)]
        return adapter.on(target)


def _plain_tensors(state: Mapping[str, Any], without: list[KeyPath]) -> dict[KeyPath, torch.Tensor]:
    """Returns those that are in no `Stateful`, and under none of the paths `without`."""
    return {
        path: each
        for path, each in leaves(state)
        if torch.is_tensor(each) and not any(path[: len(at)] == at for at in without)
    }


def _refuse_replaced(
    planned: Mapping[KeyPath, torch.Tensor], now: Mapping[KeyPath, torch.Tensor]
) -> None:
    """The step has gone into the tensors that the state had when it was fetched."""
    others = (path for path, each in planned.items() if now.get(path, each) is not each)
    if keys := [dotted(at) for at in others if _addresses(now[at]) != _addresses(planned[at])]:
        raise StateMismatchError(
            f"The state has other tensors for {some_of(keys)} than when this update was fetched, "
            "and they did not get its values. Replace tensors only before you ask for an update."
        )


def _addresses(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [address_range(part) for part in dense_parts(tensor)]


def _target_of(state: Mapping[str, Any]) -> dict[Any, Any]:
    target = state_tree.expanded(state, without_dtype)
    for path, each in state_tree.statefuls(state):
        if isinstance(each, TrainState):
            refuse_meta(value_at(target, path).get("model", {}))
        elif isinstance(each, nn.Module):
            refuse_meta(value_at(target, path))
    return target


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
