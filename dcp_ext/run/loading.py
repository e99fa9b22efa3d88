"""The loading of a step that has been found: into a user's state, or as every rank saved it."""

import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.checkpoint import LoadPlan
from torch.utils.data import DataLoader, IterableDataset, Sampler

from dcp_ext.audit.operation import RunCall
from dcp_ext.compat.internals import has_cpu_backend
from dcp_ext.distributed.collective import as_ours
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import CheckpointError, StateMismatchError, some_of, warn
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.load.patching import HeldSave, Patching, keys_to_load_whole
from dcp_ext.load.reader import CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.renaming import renamed
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.run.job import Job
from dcp_ext.state import rng, state_tree
from dcp_ext.state.model import refuse_meta
from dcp_ext.state.targets import EveryRank, Preview, StatefulTargets, TrainStateTargets, open_paths
from dcp_ext.state.train_state import TrainState
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, value_at


@dataclass
class Followed:
    """What a follower remembers of its state from one step to the next."""

    held: HeldSave = field(default_factory=HeldSave)
    # Where the state had no form before its first step. Later ones do not have that step's either.
    open_paths: list[KeyPath] | None = None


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
    reader: Callable[..., CheckpointReader]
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
            if load.reader and load.reader._operation:
                load.reader._operation.fail(error)
            raise
        assert load.reader
        load.reader._current().end_phase("apply")
        load.reader._current().finish("loaded")
        return Sizes(sizes[0], sizes[1], self.base_step)


@dataclass
class _Load:
    """The steps of `dcp.load` on one rank, apart, so that other work can share their rounds."""

    step: OpenStep
    new_planner: Callable[[], LocalityLoadPlanner]
    call: RunCall | None = None
    patching: Patching | None = None
    is_preview: bool = False
    reader: CheckpointReader | None = None

    @property
    def budget(self) -> Budget:
        assert self.reader
        options = self.reader._options
        return Budget.of(options.memory_limit, options.thread_count, 1, remote=False)

    def plan(self, target: dict[Any, Any]) -> LoadPlan:
        rank = self.step.job.group.rank
        reader, planner = self.reader, self._planner = self._open(), self.new_planner()
        with _as_our_errors():
            metadata = reader._metadata_to_plan_with()
            planner.set_up_planner(target, metadata, rank == 0)
            reader.set_up_storage_reader(metadata, rank == 0, rank=rank, use_collectives=True)
            return reader.prepare_local_plan(planner.create_local_plan())

    def route(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        assert self.reader
        with _as_our_errors():
            return self.reader.prepare_global_plan(self._planner.create_global_plan(plans))

    def read(self, plan: LoadPlan) -> tuple[int, int]:
        """Returns this rank's raw and stored bytes."""
        assert self.reader
        with _as_our_errors():
            self.reader.read_data(self._planner.finish_plan(plan), self._planner)
        report = self.reader.report
        return (report.raw_bytes, report.needed_bytes) if report else (0, 0)

    def read_together(self, plan: LoadPlan) -> list[int]:
        return self.step.job.group.all_reduce(lambda: self.read(plan), 2)

    def _open(self) -> CheckpointReader:
        job, group = self.step.job, self.step.job.group
        # The load itself reads a preview's values again, and is the one to be logged.
        options: dict[str, Any] = {"audit": None, "progress": False} if self.is_preview else {}
        if group.given is not None and has_cpu_backend(group.given):
            options["process_group"] = job.options.given.get("process_group") or group.given
        reader = self.step.reader(**options)
        reader._run_call, reader._patching = self.call, self.patching
        reader._options = replace(
            reader._options, unconnected=group.unconnected, changes_state=not self.is_preview
        )
        return reader


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise as_ours(error) from error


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
    target = state_tree.expanded(state)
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
