"""The loading of a step that has been found: into a user's state, or as every rank saved it."""

import itertools
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from dcp_ext.audit.operation import RunCall
from dcp_ext.compat.internals import has_cpu_backend, load_plain_state
from dcp_ext.distributed.collective import unwrapped
from dcp_ext.engine.resources import Budget
from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.format.tree_spec import RNG_KEY_PREFIX
from dcp_ext.load.patching import HeldSave, Patching, keys_to_load_whole
from dcp_ext.load.reader import CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.renaming import renamed
from dcp_ext.planning.saved_tree import Adapter
from dcp_ext.run.job import Job
from dcp_ext.state import rng, state_tree
from dcp_ext.state.model import refuse_meta
from dcp_ext.state.targets import EveryRank, Preview, StatefulTargets, TrainStateTargets
from dcp_ext.state.train_state import TrainState
from dcp_ext.tensors.tree import KeyPath, dotted, leaves, members_if, value_at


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

    def load(self, target: dict[Any, Any], planner: LocalityLoadPlanner, **options: Any) -> None:
        """`options` are the reader's."""
        self._fill(target, planner, self._open(**options))

    def load_and_apply(
        self,
        target: dict[Any, Any],
        planner: Callable[[], LocalityLoadPlanner],
        *steps: Callable[[], object],
        held: HeldSave | None = None,
    ) -> Sizes:
        """The audit log gets all of the call as one load, and any load that mends a patch."""
        team, readers = self.job.team, [self._open()]
        reader, patching = readers[0], Patching(held) if held else None
        reader._run_call, reader._patching = RunCall(self.number, self.started), patching
        try:
            self._fill(target, planner(), reader)
            if patching:
                options = reader._options
                budget = Budget.of(options.memory_limit, options.thread_count, 1, remote=False)
                if keys := team.gather(lambda: patching.apply(budget), keys_to_load_whole):
                    patching.load_again(keys)
                    readers.append(self._open())
                    readers[1]._patching = patching
                    self._fill(target, planner(), readers[1])
                steps = (lambda: patching.finish(budget), *steps)
            for step in steps:
                team.run(step)
        except BaseException as error:
            if reader._operation:
                reader._operation.fail(error)
            raise
        reader._current().end_phase("apply")
        reader._current().finish("loaded")
        own = [(each.raw_bytes, each.needed_bytes) for r in readers if (each := r.report)]
        raw, stored = team.gather(
            lambda: own, lambda all_: tuple(map(sum, zip(*itertools.chain(*all_), strict=True)))
        )
        return Sizes(raw, stored, self.base_step)

    def _open(self, **options: Any) -> CheckpointReader:
        team = self.job.team
        if team.given is not None and has_cpu_backend(team.given):
            options["process_group"] = self.job.options.given.get("process_group") or team.given
        reader = team.run(lambda: self.reader(**options))
        reader._options = replace(reader._options, unconnected=team.unconnected)
        return reader

    def _fill(
        self, target: dict[Any, Any], planner: LocalityLoadPlanner, reader: CheckpointReader
    ) -> None:
        team = self.job.team
        with state_tree.containers_kept_on_failure(target), unwrapped(team.rank):
            load_plain_state(
                target, reader, team.group, no_dist=team.group is None, planner=planner
            )


def restore_state(
    state: MutableMapping[str, Any], step: OpenStep, *, with_rng: bool, held: HeldSave | None = None
) -> Sizes:
    """`held` is a follower's, whose `state` may well have no place for some saved keys."""
    team, statefuls = step.job.team, list(state_tree.statefuls(state))
    target = team.run(lambda: _target_of(state, statefuls, only_part=held is not None))
    _check_optimizers(target, step)
    rng_key = rng.key_of(team.rank) if with_rng and team.rank < step.world_size else None
    if rng_key:
        target[rng_key] = None
    sizes = step.load_and_apply(
        target,
        lambda: _planner(step.job),
        lambda: state_tree.put_back(state, target),
        # Last, because a data loader draws random numbers when it is restored.
        lambda: rng.restore(target[rng_key]) if rng_key else None,
        held=held,
    )
    if with_rng and team.size > step.world_size:
        warn(
            f"Step {step.number} has RNG state for {step.world_size} of these {team.size} ranks. "
            "The others keep the state that they had."
        )
    loaders = [dotted(path) for path, each in statefuls if _is_loader(each)]
    if loaders and team.size != step.world_size:
        warn(
            f"The position of {some_of(loaders)} was saved on {step.world_size} ranks, so on these "
            f"{team.size} it may skip or repeat samples. To work out a new one, leave it out of "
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
    state: Mapping[str, Any], statefuls: list[tuple[KeyPath, Any]], only_part: bool
) -> dict[Any, Any]:
    target = state_tree.expanded(state)
    for path, each in statefuls:
        if isinstance(each, TrainState):
            refuse_meta(value_at(target, path).get("model", {}))
        elif isinstance(each, nn.Module):
            refuse_meta(value_at(target, path))
    adapter = StatefulTargets(statefuls)
    adapter.reads_only_part = only_part
    return adapter.on(target)


def _check_optimizers(target: dict[Any, Any], step: OpenStep) -> None:
    """Whether their groups fit shows only in values, which are read before any tensor is."""
    members = members_if(lambda each: each is target or (type(each) is dict))
    adapters = ((path, Adapter.of(each)) for path, each in leaves(target, members))
    preview = Preview(
        [(path, of) for path, of in adapters if isinstance(of, TrainStateTargets) and of.optimizers]
    )
    job = step.job
    if job.team.gather(lambda: bool(preview.states), any):
        # The load itself reads these again, and is the one to be logged.
        step.load(settings := preview.on({}), _planner(job), audit=None, progress=False)
        job.team.run(lambda: preview.check(settings))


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
