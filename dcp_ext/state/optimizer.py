"""An optimizer's state by parameter name, in the form of torch's `get_optimizer_state_dict`.

State that does not exist yet gets placeholders, so that a load has somewhere to go. Torch finds out
what they look like by stepping the optimizer, which changes it. Here a second one steps a dummy.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from dcp_ext.compat.internals import ShardedTensor, layout_key, set_element
from dcp_ext.errors import StateMismatchError, logger, some_of
from dcp_ext.state.parameters import FlatSlice, flatten, local_like, plain_names, unflatten
from dcp_ext.tensors.tree import leaves

# What a checkpoint has at each path: a tensor's shape and dtype, or None for any other value.
SavedForms: TypeAlias = Mapping[tuple[Any, ...], tuple[torch.Size, torch.dtype] | None]


class OptimizerState:
    def __init__(self, optimizer: Optimizer, model: nn.Module, slices: Sequence[FlatSlice]) -> None:
        self._optimizer = optimizer
        self._slices: dict[torch.Tensor, list[FlatSlice]] = defaultdict(list)
        for each in slices:
            self._slices[each.handle].append(each)
        plain = plain_names(model)
        self._names: dict[torch.Tensor, list[str]] = {
            parameter: [plain(key)] for key, parameter in model.named_parameters()
        }
        self._names |= {key: [each.name for each in of] for key, of in self._slices.items()}
        modules = dict.fromkeys(plain(path) for path, _ in model.named_modules())
        self._module_order = {path: position for position, path in enumerate(modules)}
        handles = [each for group in optimizer.param_groups for each in group["params"]]
        if strays := sum(each not in self._names for each in handles):
            raise ValueError(
                f"{strays} of the optimizer's {len(handles)} parameters are not the model's. "
                "Create the optimizer after wrapping or sharding the model. If it trains several "
                "modules, give TrainState a torch.nn.ModuleDict of them."
            )

    def stored(self) -> tuple[dict[str, Any], list[str]]:
        """The state dict, and the names of the parameters whose state in it is a placeholder."""
        packed, placeholders = (
            self._optimizer.state_dict(),
            PlaceholderOptimizerState(self._optimizer),
        )
        others = dict(packed["state"])
        states, lazy, held = {}, [], []
        for index, handle, group in self._handles(packed):
            slices = self._slices.get(handle, [])
            like = local_like(slices) if slices else handle
            state = dict(others.pop(index, {}))
            is_lazy = not state
            if is_lazy and handle.requires_grad and like.numel():
                state = placeholders.of(like, group)
            held += [(each, state, is_lazy) for each in slices]
            if state and not slices:
                states[self._names[handle][0]] = state
                lazy += self._names[handle] * is_lazy
        flat_states, flat_lazy = unflatten(held)
        groups = [
            {**settings, "params": self._names_in(group)}
            for settings, group in zip(packed["param_groups"], self._groups, strict=True)
        ]
        # Some optimizers keep state that belongs to no parameter.
        return {"state": states | flat_states | others, "param_groups": groups}, lazy + flat_lazy

    def fit(self, target: dict[str, Any], saved: SavedForms) -> None:
        """Gives `target` just the state that a checkpoint has, whatever the placeholders were."""
        guessed, target["state"] = target["state"], {}
        handles = {
            name: handle
            for group in self._groups
            for handle in group["params"]
            for name in self._names[handle]
        }
        for path, form in saved.items():
            if path[0] == "state" and len(path) > 2 and path[1] in handles:
                state = guessed.get(path[1], {})
                guess = state.get(path[2]) if len(path) == 3 else None
                if form and not isinstance(guess, torch.Tensor):
                    guess = self._empty(path[1], handles[path[1]], *form)
                set_element(target, path, guess if form else None)
            elif path[0] == "state" and path[1] in guessed:
                target["state"][path[1]] = guessed[path[1]]
            elif path[0] == "param_groups" and len(path) == 3 and path[1] < len(self._groups):
                empty = torch.zeros(form[0], dtype=form[1]) if form else None
                target["param_groups"][path[1]].setdefault(path[2], empty)

    def load(self, values: Mapping[str, Any], lazy: Collection[str]) -> None:
        self._check_groups(values["param_groups"])
        # A placeholder that has got values was filled from a file that does not list them.
        states = {k: v for k, v in values["state"].items() if k not in lazy or not is_blank(v)}
        packed: dict[str, Any] = {"state": {}, "param_groups": []}
        for settings, own in zip(
            values["param_groups"], self._optimizer.state_dict()["param_groups"], strict=True
        ):
            positions = {key: own[key] for key in ("params", "param_names") if key in own}
            packed["param_groups"].append({**settings, **positions})
        for index, handle, _ in self._handles(packed):
            found = {name: states.pop(name) for name in self._names[handle] if name in states}
            if slices := self._slices.get(handle):
                state = flatten(slices, found)
            else:
                state = next(iter(found.values()), {})
            if state:
                packed["state"][index] = state
        if indices := [key for key in states if isinstance(key, int)]:
            raise StateMismatchError(
                f"The optimizer's state is keyed by position ({some_of(indices)}), not by name. "
                "Load a file of that form with load_full."
            )
        self._optimizer.load_state_dict({**packed, "state": packed["state"] | states})
        self._undo_casts(packed)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def _handles(self, packed: Mapping[str, Any]) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
        """Each parameter's key in the optimizer's own state dict, the parameter and its group."""
        for settings, group in zip(packed["param_groups"], self._groups, strict=True):
            for index, handle in zip(settings["params"], group["params"], strict=True):
                yield index, handle, group

    def _names_in(self, group: Mapping[str, Any]) -> list[str]:
        names = [name for handle in group["params"] for name in self._names[handle]]
        if len(names) > len(group["params"]):
            # As in the unwrapped model, for files that know parameters only by their position.
            names.sort(key=lambda name: self._module_order[name.rpartition(".")[0]])
        return names

    def _empty(self, name: str, handle: Any, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        sliced = [each for each in self._slices.get(handle, []) if each.name == name]
        if sliced and shape == sliced[0].shape:
            return sliced[0].whole(torch.zeros_like(sliced[0].local, dtype=dtype))
        if shape and shape == handle.shape and not sliced:
            return torch.zeros_like(handle, dtype=dtype)
        return torch.zeros(shape, dtype=dtype)

    def _check_groups(self, saved: Sequence[Mapping[str, Any]]) -> None:
        if len(saved) != len(self._groups):
            raise StateMismatchError(
                f"The optimizer has {len(self._groups)} parameter groups, and {len(saved)} were "
                "saved."
            )
        homes = {name: n for n, group in enumerate(self._groups) for name in self._names_in(group)}
        moved = [
            name
            for number, group in enumerate(saved)
            for name in group["params"]
            if homes.get(name, number) != number
        ]
        if moved:
            raise StateMismatchError(
                f"{some_of(moved)} were saved in other parameter groups than the optimizer has "
                "them in, so they would get other parameters' settings."
            )

    def _undo_casts(self, packed: Mapping[str, Any]) -> None:
        """Torch casts state to its parameter's dtype, which rounds fp32 moments of bf16 weights."""
        for index, handle, _ in self._handles(packed):
            live = self._optimizer.state.get(handle, {})
            for key, value in packed["state"].get(index, {}).items():
                cast = live.get(key)
                is_pair = isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor)
                if is_pair and key != "step" and cast.dtype != value.dtype:
                    live[key] = value.to(cast.device)


class PlaceholderOptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        # Accelerate's and Lightning's wrappers keep the real one in an attribute.
        while inner := [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]:
            optimizer = inner[0]
        self._optimizer = optimizer
        self._seen: dict[Hashable, dict[str, Any]] = {}

    def of(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """What a step would give `parameter`, but all zeros. Empty if that is not known."""
        kind = (
            id(group),
            parameter.shape,
            parameter.dtype,
            parameter.device,
            layout_key(parameter),
        )
        if kind not in self._seen:
            self._seen[kind] = self._after_a_step(parameter, group)
            for tensor in _tensors_in(self._seen[kind]):
                tensor.zero_()
            return self._seen[kind]
        return {key: _cloned(value) for key, value in self._seen[kind].items()}

    def _after_a_step(self, parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        kind, device = type(self._optimizer), parameter.device
        dummy = torch.zeros_like(parameter).requires_grad_()
        dummy.grad = torch.zeros_like(parameter)
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        accepted = inspect.signature(kind).parameters
        defaults = {k: v for k, v in self._optimizer.defaults.items() if k in accepted}
        devices = [] if device.type == "cpu" else [device]
        try:
            # Stochastic rounding draws random numbers.
            with torch.random.fork_rng(devices, device_type=device.type):
                groups = [{**copy.deepcopy(settings), "params": [dummy]}]
                second = kind(groups, **copy.deepcopy(defaults))
                second.step()
        except Exception as error:
            logger.debug("Cannot tell what state %s would create: %r", kind.__name__, error)
            return {}
        return dict(second.state[dummy])


def _tensors_in(state: Any) -> list[torch.Tensor]:
    return [value for _, value in leaves(state) if isinstance(value, torch.Tensor)]


def is_blank(state: Mapping[str, Any]) -> bool:
    """Whether nothing but zeros was loaded into a placeholder."""
    # Scalars first: a step count settles it with no need to look further.
    return not any(map(_has_values, sorted(_tensors_in(state), key=lambda each: len(each.size()))))


def _has_values(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return any(shard.tensor.any() for shard in tensor.local_shards())
    if isinstance(tensor, DTensor):
        return bool(tensor.abs().sum().full_tensor())  # type: ignore[attr-defined]
    return bool(tensor.any())


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
