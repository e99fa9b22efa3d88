"""Gives the targets of a load the form that was saved, which a fresh object cannot foresee."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dcp_ext.compat.internals import global_shape, is_whole_tensor
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.planning.containers import is_state_of_optimizer, selects
from dcp_ext.planning.saved_tree import Adapter, Form, Saved, SavedTrees, same_form
from dcp_ext.state.model import ModelState, is_extra_state
from dcp_ext.state.notes import NOTES
from dcp_ext.state.optimizer import Optimizers, is_optimizer_state
from dcp_ext.state.stages import RESPLIT, STAGES
from dcp_ext.tensors.shards import is_parameter
from dcp_ext.tensors.tree import KeyPath, children, holds, value_at, versions_of
from dcp_ext.tensors.views import identity

Replacements = Iterator[tuple[KeyPath, Any]]


class TrainStateTargets(Adapter):
    """`needed` are the names of the model's values that a checkpoint must have."""

    def __init__(self, model: ModelState, needed: Set[str], optimizers: Optimizers | None) -> None:
        self._model, self._needed, self.optimizers = model, needed, optimizers
        self.unwanted = () if optimizers else ("optimizer", "scheduler")

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        stages = self.stages(trees, path)
        if not stages or not isinstance(container.get("model"), dict):
            return
        yield from self._model_targets(container["model"], stages)
        has_optimizer = self.optimizers and is_optimizer_state(container.get("optimizer"))
        if has_optimizer and not all(stage.get("optimizer", "param_groups") for stage in stages):
            return  # The load names what is missing.
        borrow = _is_split(stages)
        first, *others = (self._stage_target(container, each, stages, borrow) for each in stages)
        if "optimizer" in first:
            first["optimizer"]["state"] |= self._states(container["optimizer"]["state"], stages)
        yield from (((key,), value) for key, value in first.items())
        yield (STAGES,), others
        if others or not _names_in(stages[0]).keys() <= self._model.names:
            yield (RESPLIT,), True

    def stages(self, trees: SavedTrees, path: KeyPath) -> list[Saved]:
        """What the ranks saved that had this one's layers, its own first. None under `rename`."""
        stages: list[Saved] = []
        unseen, first = set(self._model.names), None
        for stage in trees.holders(path):
            first = first or stage
            if not unseen.isdisjoint(names := _names_in(stage)):
                stages.append(stage)
                unseen.difference_update(names)
            if not unseen:
                break
        stages = stages or list(filter(None, [first]))
        return [] if any(stage.is_renamed for stage in stages) else stages

    def _model_targets(self, live: Mapping[str, Any], stages: Sequence[Saved]) -> Replacements:
        saved = {name: each for stage in stages[::-1] for name, each in _names_in(stage).items()}
        if len(self._needed) == len(self._model.names):
            for name, like in live.items():
                if name in saved and (is_extra_state(name) or not torch.is_tensor(like)):
                    yield ("model", name), saved[name].target(like)
            return
        # Under `trainable_only`, the checkpoint says which of the frozen layers were once trained.
        if all(name in saved for name in live if name in self._needed):
            kept = self._model.stored(saved.keys() - live.keys()) | dict(live)
            targets = {
                name: saved[name].target(like, same_form if is_extra_state(name) else _must_fit)
                for name, like in kept.items()
                if name in saved
            }
            yield ("model",), targets

    def _stage_target(
        self, live: Mapping[str, Any], stage: Saved, stages: Sequence[Saved], borrow: bool
    ) -> dict[str, Any]:
        """All but the model and the parameters' state. Only the first stage gets live tensors."""
        keys = [key for key in ("scheduler", NOTES) if key in live]
        target = {
            key: saved.target(borrow=borrow or key == NOTES)
            for key in keys
            if (saved := stage.get(key))
        }
        optimizer = stage.get("optimizer")
        if not (self.optimizers and optimizer and is_optimizer_state(live.get("optimizer"))):
            return target
        like = live["optimizer"] if stage is stages[0] else {}
        choose = functools.partial(self._choose, None, False)
        target["optimizer"] = {
            key: saved.target(like.get(key), choose, borrow=borrow)
            for key, saved in optimizer.members(like)
            if key != "state"
        }
        names = {*self.optimizers.handles, *_names_in(stage)}
        target["optimizer"]["state"] = {
            key: saved.target(like.get("state", {}).get(key), choose, borrow=borrow)
            for key, saved in _states_in(stage, like.get("state"))
            if key not in names
        }
        return target

    def _states(self, live: Mapping[str, Any], stages: Sequence[Saved]) -> dict[str, Any]:
        assert self.optimizers
        handles, targets, dropped = self.optimizers.handles, {}, []
        for stage in stages:
            for name, saved in _states_in(stage, live):
                if name in handles and name not in targets:
                    parameter = stage.get("model", name)
                    form = parameter and parameter.form()
                    is_cast = bool(form and form.dtype != handles[name].dtype)
                    choose = functools.partial(self._choose, name, is_cast)
                    targets[name] = saved.target(live.get(name), choose)
                elif name not in handles and name in self._model.names:
                    dropped.append(name)
        if dropped:
            raise StateMismatchError(
                f"There are saved entries of optimizer state for {some_of(dropped)}, which are in "
                "no optimizer now. Give the optimizer the parameters that it had."
            )
        return targets

    def _choose(
        self, name: str | None, is_cast: bool, form: Form, like: Any
    ) -> torch.Tensor | torch.device | None:
        """State follows its parameter into another dtype, and otherwise has the saved one."""
        assert self.optimizers
        handles = self.optimizers.handles
        parameter = next(iter(handles.values()), None) if name is None else handles[name]
        if torch.is_tensor(like) and global_shape(like) == form.shape:
            memory = identity(like)
            is_own = memory is None or parameter is None or memory != identity(parameter)
            if is_own and (is_cast or like.dtype == form.dtype):
                return like
        if (sharded := self.optimizers.new_state(name, form)) is not None:
            return sharded
        if torch.is_tensor(like):
            is_fixed = not is_whole_tensor(like) and global_shape(like) == form.shape
            return like if is_fixed else _device_of(like)
        return _device_of(parameter) if form.shape and parameter is not None else None


def _device_of(tensor: torch.Tensor) -> torch.device | None:
    return tensor.device if is_whole_tensor(tensor) or hasattr(tensor, "device_mesh") else None


def _must_fit(_: Form, like: Any) -> Any:
    return like if torch.is_tensor(like) else None


def _names_in(stage: Saved) -> dict[Any, Saved]:
    model = stage.get("model")
    return model.parts if model else {}


def _states_in(stage: Saved, like: Any) -> list[tuple[Any, Saved]]:
    states = stage.get("optimizer", "state")
    return states.members(like) if states else []


def _is_split(stages: Sequence[Saved]) -> bool:
    """Whether settings belong to a stage, and so must not just go to the rank that saved them."""
    groups = stages[0].get("optimizer", "param_groups")
    names = (group.get("params") for group in groups.parts.values()) if groups else ()
    is_own = len(stages) == 1 and stages[0].rank == stages[0].trees.rank
    return not is_own or any(each and each.is_per_rank for each in names)


@dataclass
class Preview(Adapter):
    """Loads just the settings of the `TrainState`s at these paths, each under its number."""

    states: Sequence[tuple[KeyPath, TrainStateTargets]]
    reads_only_part = True

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        for number, (at, targets) in enumerate(self.states):
            stages = targets.stages(trees, at)
            groups = [stage.get("optimizer", "param_groups") for stage in stages]
            if stages and all(groups):
                yield (number,), list(map(self._target, stages))

    @staticmethod
    def _target(stage: Saved) -> dict[str, Any]:
        groups, notes = stage.get("optimizer", "param_groups"), stage.get(NOTES)
        assert groups
        target = {"optimizer": {"param_groups": groups.target(borrow=True)}}
        return target | {NOTES: notes.target(borrow=True)} if notes else target

    def check(self, loaded: Mapping[Any, Any]) -> None:
        for number, stages in loaded.items():
            _, targets = self.states[number]
            assert targets.optimizers
            targets.optimizers.match(stages)


@dataclass
class StatefulTargets(Adapter):
    """Lets the unsharded tensors of the `Stateful`s at these paths have their saved size."""

    statefuls: Sequence[tuple[KeyPath, Any]]
    _fixed: set[Hashable] = field(default_factory=set)  # the memory of modules

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        for at, stateful in self.statefuls:
            target = value_at(container, at)
            if Adapter.of(target) or not (saved := next(trees.holders(at), None)):
                continue
            if isinstance(stateful, nn.Module):
                yield from self._extra_state(target, saved, at)
                continue
            modules = (each for each in held_by(stateful) if isinstance(each, nn.Module))
            tensors = (each for m in modules for each in (*m.parameters(), *m.buffers()))
            self._fixed = {identity(tensor) for tensor in tensors} - {None}
            yield from self._resized(target, saved, at)

    def _extra_state(self, target: Any, saved: Saved, path: KeyPath) -> Replacements:
        for name, like in children(target):
            if is_extra_state(name) and (member := saved.get(name)) and not member.is_renamed:
                yield (*path, name), member.target(like)

    def _resized(self, target: Any, saved: Saved, path: KeyPath) -> Replacements:
        if Adapter.of(target):
            return
        if versions_of(target) is not None:
            yield from self._extra_state(target, saved, path)
        elif self._takes_saved_form(target, saved):
            yield path, saved.target(target, _keep_dtype)
        elif isinstance(target, Mapping | list):
            for key, member in children(target):
                if (inner := saved.get(key)) and not is_state_of_optimizer(target, key):
                    yield from self._resized(member, inner, (*path, key))

    def _takes_saved_form(self, target: Any, saved: Saved) -> bool:
        """Containers without any tensor, then or now, are left to the planner."""
        if isinstance(target, Mapping) and (selects(target) or saved.lacks_part_of(target)):
            return False
        if isinstance(target, list) and saved.is_list and len(target) == len(saved.parts):
            return False
        if saved.is_renamed or holds(target, self._is_fixed):
            return False
        if torch.is_tensor(target):
            return (form := saved.form()) is None or form.shape != target.shape
        return holds(target) or any(map(saved.trees.catalog.tensor_entry, saved.keys))

    def _is_fixed(self, value: Any) -> bool:
        if not torch.is_tensor(value):
            return bool(Adapter.of(value)) or versions_of(value) is not None
        return not is_whole_tensor(value) or is_parameter(value) or identity(value) in self._fixed


def _keep_dtype(form: Form, like: Any) -> torch.Tensor | torch.device | None:
    return like if torch.is_tensor(like) and like.shape == form.shape else same_form(form, like)


def held_by(stateful: object) -> Iterator[Any]:
    """Its attributes, and the first members of those that are containers."""
    for value in getattr(stateful, "__dict__", {}).values():
        yield value
        yield from (each for _, (_, each) in zip(range(64), children(value), strict=False))


@dataclass
class EveryRank(Adapter):
    """Loads what each rank saved at the first of `paths` that any did, under the rank's number."""

    paths: Sequence[KeyPath]
    reads_only_part = True

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        path = next((each for each in self.paths if any(trees.holders(each))), self.paths[0])
        for rank in range(trees.catalog.world_size):
            if saved := trees.at(path, rank):
                if keys := saved.keys & trees.catalog.mesh_keys.keys():
                    raise StateMismatchError(
                        f"{some_of(sorted(keys))} were saved by mesh, so no rank has them whole."
                    )
                yield (rank,), saved.target(borrow=True)
