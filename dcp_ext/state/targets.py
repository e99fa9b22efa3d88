"""Gives the targets of a load the form that was saved, which a fresh object cannot foresee."""

import functools
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from dcp_ext.compat.internals import global_shape, is_whole_tensor
from dcp_ext.errors import StateMismatchError, some_of, warn
from dcp_ext.planning.containers import is_state_of_optimizer, new_tensor, selects
from dcp_ext.planning.replicas import may_be_sliced
from dcp_ext.planning.saved_tree import Adapter, Choose, Form, Saved, SavedTrees, Wanted, same_form
from dcp_ext.state.model import ModelState
from dcp_ext.state.notes import NOTES
from dcp_ext.state.optimizer import Optimizers, is_optimizer_state
from dcp_ext.state.restorable import is_extra_state, refuse_unrestorable
from dcp_ext.state.stages import RESPLIT, STAGES, parameters_in
from dcp_ext.state.state_tree import held_by
from dcp_ext.tensors.shards import is_parameter
from dcp_ext.tensors.tree import KeyPath, children, holds, leaves, members_if, value_at, versions_of
from dcp_ext.tensors.views import identity

Replacements = Iterator[tuple[KeyPath, Any]]


class TrainStateTargets(Adapter):
    """Adapts a `TrainState`'s targets. `needed` names the model's values that must be saved."""

    def __init__(self, model: ModelState, needed: Set[str], optimizers: Optimizers | None) -> None:
        self._model, self._needed, self.optimizers = model, needed, optimizers
        self.unwanted = () if optimizers else ("optimizer", "scheduler")

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        stages = self.stages(trees, path)
        if not stages or not isinstance(container.get("model"), dict):
            return
        yield from self._model_targets(container["model"], stages)
        has_optimizer = self.optimizers and is_optimizer_state(container.get("optimizer"))
        if has_optimizer and not _has_optimizer(stages[0]):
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
        """Returns the stages that had this rank's layers, its own first. None under `rename`."""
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
        if self.optimizers:  # A frozen stage may have had none.
            stages.sort(key=_has_optimizer, reverse=True)
        return [] if any(stage.is_renamed for stage in stages) else stages

    def _model_targets(self, live: Mapping[str, Any], stages: Sequence[Saved]) -> Replacements:
        """Yields targets for extra state, and under `trainable_only` for all that was saved."""
        saved = {name: each for stage in stages[::-1] for name, each in _names_in(stage).items()}
        _refuse_quantized(live, saved)
        if len(self._needed) == len(self._model.names):
            for name, like in live.items():
                if name in saved and (is_extra_state(name) or not torch.is_tensor(like)):
                    yield ("model", name), _unsharded(saved[name], like)
            return
        # Under `trainable_only`, the checkpoint says which of the frozen layers were once trained.
        if all(name in saved for name in live if name in self._needed):
            if frozen := saved.keys() - live.keys():
                refuse_unrestorable(self._model.unrestorable(), frozen)
            kept = self._model.stored(frozen) | dict(live)
            targets = {
                name: saved[name].target(like, same_form if is_extra_state(name) else _must_fit)
                for name, like in kept.items()
                if name in saved
            }
            yield ("model",), targets

    def _stage_target(
        self, live: Mapping[str, Any], stage: Saved, stages: Sequence[Saved], borrow: bool
    ) -> dict[str, Any]:
        """Makes a stage's targets for settings and notes. Only the first gets live tensors."""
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
            for key, saved in _members(optimizer.get("state"), like.get("state"))
            if key not in names
        }
        return target

    def _states(self, live: Mapping[str, Any], stages: Sequence[Saved]) -> dict[str, Any]:
        """Makes targets for each parameter's optimizer state. Raises if some would be dropped."""
        assert self.optimizers
        handles, ties, targets = self.optimizers.handles, self.optimizers.names.ties, {}
        states = ((stage, stage.get("optimizer", "state")) for stage in stages[::-1])
        found = {name: (stage, saved) for stage, of in states for name, saved in _members(of, live)}
        if lacking := handles.keys() - found.keys():
            found |= {name: found[first] for name, first in _tied(lacking, found, stages)}
        for name in handles:
            if source := found.get(name):
                stage, saved = source
                parameter = stage.get("model", name)
                form = parameter and parameter.form()
                is_cast = bool(form and form.dtype != handles[name].dtype)
                choose = functools.partial(self._choose, name, is_cast)
                targets[name] = saved.target(live.get(name), choose)
        spare = [name for name in found if name in self._model.names and name not in handles]
        # Stages that were apart each had a copy of a tied parameter, and of its state.
        self.repeats = [key for name in spare for key in found[name][1].keys]
        dropped = [name for name in spare if ties.get(name) not in targets]
        if dropped:
            raise StateMismatchError(
                f"There are saved entries of optimizer state for {some_of(dropped)}, which are in "
                "no optimizer now. Give the optimizer the parameters that it had."
            )
        return targets

    def _choose(
        self, name: str | None, is_cast: bool, form: Form, like: Any
    ) -> torch.Tensor | torch.device | None:
        """Chooses where state is loaded. It has the saved dtype, unless its parameter is cast."""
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


def _refuse_quantized(live: Mapping[str, Any], saved: Mapping[Any, Saved]) -> None:
    """Raises if a quantized weight would be cast into a float layer, and its scales ignored."""
    layers = {str(name).rpartition(".")[0] for name in saved.keys() - live.keys()}
    for name, like in live.items() if layers else ():
        if str(name).rpartition(".")[0] in layers and is_parameter(like) and name in saved:
            form = saved[name].form()
            if form and form.dtype.itemsize == 1 < like.dtype.itemsize:
                raise StateMismatchError(
                    f"{name!r} was saved quantized, as {form.dtype}, with values beside it that "
                    "this model lacks. Quantize the model in the same way before you restore it."
                )


def _device_of(tensor: torch.Tensor) -> torch.device | None:
    return tensor.device if is_whole_tensor(tensor) or hasattr(tensor, "device_mesh") else None


def _must_fit(_: Form, like: Any) -> Any:
    return like if torch.is_tensor(like) else None


def _has_optimizer(stage: Saved) -> bool:
    return stage.get("optimizer", "param_groups") is not None


def _unsharded(saved: Saved, like: Any, choose: Choose = same_form) -> Any:
    """Returns `saved.target`, and warns if that takes whole what was saved in shards."""
    target, keys = saved.target(like, choose), []
    for _, wanted in leaves(target) if saved.trees.has_peers else ():
        entry, new = saved.trees.catalog.tensor_entry(wanted.key), wanted.value
        if entry and len(entry.chunks) > 1 and is_whole_tensor(new):
            keys += [] if may_be_sliced(new.nbytes) else [wanted.key]
    if keys:
        warn(
            f"Tensors such as {some_of(keys)} were saved in shards, but each rank gets them whole. "
            "For shards, let the object create its tensors before you restore it."
        )
    return target


def _names_in(stage: Saved) -> dict[Any, Saved]:
    model = stage.get("model")
    return model.parts if model else {}


def _tied(
    names: Set[str], with_state: Container[str], stages: Sequence[Saved]
) -> Iterator[tuple[str, str]]:
    """Pairs each of `names` with the tied name under which its optimizer state was saved."""
    for stage in stages:
        saved, addresses = _names_in(stage), stage.trees.addresses
        firsts = {addresses(each.key): name for name, each in saved.items() if name in with_state}
        for name in names & saved.keys():
            if first := firsts.get(addresses(saved[name].key)):
                yield name, first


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
            if stages := list(filter(_has_optimizer, stages)):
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
    """Lets the unsharded tensors of the `Stateful`s at these paths have their saved size.

    An optimizer also gets targets for the state that it lacks. The values at `refills` take the
    saved form whatever they hold.
    """

    statefuls: Sequence[tuple[KeyPath, Any]]
    refills: Collection[KeyPath] = ()
    _fixed: set[Hashable] = field(default_factory=set)  # the memory of modules

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        replaced = dict(self._of_statefuls(container, trees))
        yield from replaced.items()
        for at in self.refills:
            is_replaced = any(at[:end] in replaced for end in range(len(at) + 1))
            if not is_replaced and (saved := trees.at(at)) and not saved.is_renamed:
                yield at, saved.target(value_at(container, at))

    def _of_statefuls(self, container: Mapping[Any, Any], trees: SavedTrees) -> Replacements:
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
            if isinstance(stateful, Optimizer) and is_optimizer_state(target):
                yield from _lacking_state(stateful, target, saved, at)

    def _extra_state(self, target: Any, saved: Saved, path: KeyPath) -> Replacements:
        if isinstance(target, Mapping):
            _refuse_quantized(target, saved.parts)
        for name, like in children(target):
            if is_extra_state(name) and (member := saved.get(name)) and not member.is_renamed:
                yield (*path, name), _unsharded(member, like)

    def _resized(self, target: Any, saved: Saved, path: KeyPath) -> Replacements:
        if Adapter.of(target) or path in self.refills:
            return
        if versions_of(target) is not None:
            yield from self._extra_state(target, saved, path)
        elif self._takes_saved_form(target, saved):
            yield path, _unsharded(saved, target, _keep_precision)
        elif isinstance(target, Mapping | list):
            for key, member in children(target):
                if (inner := saved.get(key)) and not is_state_of_optimizer(target, key):
                    yield from self._resized(member, inner, (*path, key))

    def _takes_saved_form(self, target: Any, saved: Saved) -> bool:
        """Whether `target` is to be replaced. Containers with no tensor are the planner's."""
        if isinstance(target, Mapping) and (selects(target) or saved.lacks_part_of(target)):
            return False
        if isinstance(target, list) and saved.is_list and len(target) == len(saved.parts):
            return False
        if saved.is_renamed or holds(target, self._is_fixed):
            return False
        if torch.is_tensor(target):
            fits = (form := saved.form()) and _keep_precision(form, target) is target
            return not (fits and saved.trees.may_fill(target, saved.key))
        return holds(target) or saved.has_tensor

    def _is_fixed(self, value: Any) -> bool:
        if not torch.is_tensor(value):
            return bool(Adapter.of(value)) or versions_of(value) is not None
        return not is_whole_tensor(value) or is_parameter(value) or identity(value) in self._fixed


def _lacking_state(
    optimizer: Optimizer, live: Mapping[str, Any], saved: Saved, path: KeyPath
) -> Replacements:
    """Yields targets for the saved state of each parameter that has not been stepped yet."""
    numbers, in_order = parameters_in(live["param_groups"]), parameters_in(optimizer.param_groups)
    parameters, stepped, lacking = dict(zip(numbers, in_order, strict=False)), {}, {}
    for number, member in _members(saved.get("state"), parameters):
        if (state := live["state"].get(number)) and not member.is_renamed:
            stepped[number] = member, state
        elif number in parameters and not member.is_renamed:
            choose = functools.partial(_like_parameter, member, parameters[number])
            lacking[number] = member.target(None, choose)
    if lacking:
        fitted = {key: member.target(state, _must_fit) for key, (member, state) in stepped.items()}
        yield (*path, "state"), fitted | lacking


def _members(saved: Saved | None, like: Any) -> list[tuple[Any, Saved]]:
    return saved.members(like) if saved else []


def _like_parameter(
    state: Saved, parameter: torch.Tensor, form: Form, _: Any
) -> torch.Tensor | None:
    """Makes a target that is sharded like `parameter`. None if the optimizer can place it."""
    if is_whole_tensor(parameter) or not form.shape:
        return None
    if isinstance(parameter, DTensor) and parameter.shape == form.shape:
        return torch.empty_like(parameter, dtype=form.dtype)
    raise StateMismatchError(
        f"The optimizer has no {state.key!r} yet, and its sharding cannot be foreseen. Let the "
        "optimizer take a step before you restore it, and save it in a TrainState from then on."
    )


def open_paths(target: Mapping[Any, Any]) -> list[KeyPath]:
    """Returns where `target` leaves the form to the checkpoint, as with None or an empty dict."""

    def is_named(value: Any) -> bool:
        return isinstance(value, Mapping) and selects(value) and not Adapter.of(value)

    return [
        (key, *path)
        for key, member in target.items()
        for path, value in leaves(member, members_if(is_named))
        if (value is None or (isinstance(value, Mapping | list) and not holds(value)))
        and not Adapter.of(value)
    ]


def _keep_precision(form: Form, like: Any) -> torch.Tensor | torch.device | None:
    """Keeps a float target's dtype, which the object has chosen. All else gets the saved form."""
    is_like = torch.is_tensor(like) and like.shape == form.shape and like.numel()
    is_cast = is_like and like.is_floating_point() and form.dtype.is_floating_point
    return like if is_cast else same_form(form, like)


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


class SavedModels(Adapter):
    """Loads each `TrainState`'s model and notes by their dotted keys, whole and on the host.

    The next load fills the same tensors, as far as they fit.
    """

    reads_only_part = True

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, Form], torch.Tensor] = {}  # by the first of their keys

    def adapt(self, container: Mapping[Any, Any], trees: SavedTrees, path: KeyPath) -> Replacements:
        notes = [key for key in trees.catalog.keys if key.rpartition(".")[2] == NOTES]
        if not notes:
            raise StateMismatchError(
                "The step has no TrainState, so nothing says which of its tensors are a model's. "
                "Save the model in a TrainState, or pass updates a state to fill."
            )
        yield from (((key,), Wanted(key, None)) for key in notes)
        prefixes = tuple(f"{key.removesuffix(NOTES)}model." for key in notes)
        earlier, self._tensors, firsts = self._tensors, {}, dict[Hashable, str]()
        for key in trees.catalog.keys:
            if key.startswith(prefixes) and (entry := trees.catalog.tensor_entry(key)):
                form = Form(tuple(entry.size), entry.properties.dtype)
                tied = firsts.setdefault(trees.addresses(key), key), form
                if tied not in earlier:
                    earlier[tied] = new_tensor(form, None)
                yield (key,), Wanted(key, self._tensors.setdefault(tied, earlier[tied]))
