"""Works out where each of a file's values goes on this rank, and changes nothing yet."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from dcp_ext.compat.internals import global_shape
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.full_state import quantization
from dcp_ext.full_state.saved_tensors import ConvertedTensor, SavedTensor, sources_of
from dcp_ext.full_state.statefuls import StateDicts, is_notes, is_stateful, load_state_dict
from dcp_ext.planning.containers import refill
from dcp_ext.planning.renaming import Rename, renamed, saved_keys_by_name, suggest_rename
from dcp_ext.state.optimizer import is_optimizer_state
from dcp_ext.state.restorable import refuse_unrestorable
from dcp_ext.state.stages import parameters_in, settings_of
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.casts import describe_cast, is_possible
from dcp_ext.tensors.pieces import TensorPiece, reoriented
from dcp_ext.tensors.shards import (
    Shard,
    declared_like,
    dense_shards,
    find_ties,
    identity_of,
    is_shardable,
)
from dcp_ext.tensors.tree import (
    KeyPath,
    TensorStub,
    Tree,
    children,
    dotted,
    holds,
    is_tensor,
    mapped,
    members_if,
    rebuilt,
    walk,
)

# What torch's optimizers keep for each element, by which a wrong pairing shows.
_MOMENTS = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}

ABSENT = object()


class KeyedShard(NamedTuple):
    """A target, with the key that it has in the state."""

    key: str
    shard: Shard


class Matching:
    """Pairs a state with a saved tree. Its results are the `targets` and the `steps`."""

    def __init__(
        self,
        state: Any,
        saved: Tree,
        rename: Rename | None,
        codes: Mapping[int, quantization.Codes],
        *,
        skips_other_sizes: bool,
        checks_casts: bool,
    ) -> None:
        self.has_found_any = False
        self.of_other_size: dict[str, list[SavedTensor]] = {}  # what was skipped for that, by key
        self._codes, self._skips_other_sizes = codes, skips_other_sizes
        self._checks_casts = checks_casts
        self._dequantized: set[object] = set()
        self.stubs: dict[str, TensorStub] = {}  # of the unmatched tensors
        # By the saved tensor's number.
        self.targets: dict[int, list[KeyedShard]] = defaultdict(list)
        self.steps: list[Callable[[], object]] = []  # to run once the tensors have arrived
        self._state_dicts = StateDicts(state)
        self._saved = SavedKeys(saved, rename)
        self._bound: list[str] = []
        self._filled: list[Shard] = []
        self._new_tensors: dict[int, torch.Tensor] = {}
        self._unmatched: dict[str, list[Shard] | None] = {}
        if is_stateful(state):
            self._fill(state, saved, ())
        elif state:
            self._fill_container(state, saved, ())
        else:
            self.steps.append(functools.partial(state.update, self._whole(saved, ())))

    def missing_keys(self) -> list[str]:
        """Returns the keys that got no value. A tensor that is tied to a loaded one has one."""
        loaded = {identity_of(shard.tensor) for shard in self._filled}
        return [
            key
            for key, shards in self._unmatched.items()
            if shards is None or any(identity_of(shard.tensor) not in loaded for shard in shards)
        ]

    def bind_missing(self, key: str, saved: SavedTensor) -> None:
        """Has a missing key filled from `saved` after all."""
        self.targets[saved.number] += (KeyedShard(key, each) for each in self._unmatched[key] or ())

    def tied_targets(self) -> dict[tuple[int, int], tuple[str, str]]:
        """Returns the pairs of saved tensors that are bound for one memory, with its two keys."""
        tensors = {
            (number, at, key): shard.tensor
            for number, shards in self.targets.items()
            for at, (key, shard) in enumerate(shards)
        }
        return {
            (first, number): (first_key, key)
            for (number, _, key), (first, _, first_key) in find_ties(tensors).items()
            if first != number
        }

    def advice(self) -> str:
        """Returns a sentence that says which keys the file has instead of the missing ones."""
        return self._saved.advice([*self._unmatched, *self._bound])

    def _fill(self, target: Any, saved: Any, path: KeyPath) -> Any:
        """Returns what takes `target`'s place, which is itself if it is loaded in place."""
        if is_stateful(target):
            state_dict = self._state_dicts.of(target)
            if isinstance(target, Optimizer) and is_optimizer_state(saved):
                filled = self._fill_optimizer(state_dict, saved, path, target.param_groups)
            elif _share_no_key(state_dict, saved):  # It would be handed another object's state.
                filled = self._fill_container(state_dict, saved, path)
            else:
                filled = self._fill(state_dict, saved, path)
            self.steps.append(functools.partial(load_state_dict, target, filled))
            return target
        if self._state_dicts.unrestorable and saved is not ABSENT:
            refuse_unrestorable(self._state_dicts.unrestorable, {dotted(path)})
        if is_shardable(target):
            return self._bind(target, saved, path)
        if path[-1:] == ("scheduler",) and isinstance(target, Mapping) and type(saved) is tuple:
            target = (target,)  # as a TrainState's is in a file that was a checkpoint
        if holds(target, _is_filled_in_place) or is_optimizer_state(target):
            return self._fill_container(target, saved, path)
        if saved is not ABSENT:
            whole = self._whole(saved, path)
            if type(target) is dict and isinstance(whole, Mapping):
                self.steps.append(functools.partial(refill, target, whole))
                return target
            return whole
        if isinstance(target, Mapping):
            return self._fill_container(target, saved, path)  # Its keys may be there, dotted.
        self._unmatched[dotted(path)] = None
        return target

    def _fill_container(self, target: Any, saved: Any, path: KeyPath) -> Any:
        if is_optimizer_state(target) and is_optimizer_state(saved):
            return self._fill_optimizer(target, saved, path, [])
        are_lists = isinstance(target, list | tuple) and isinstance(saved, list | tuple)
        if are_lists and len(target) != len(saved):
            raise StateMismatchError(
                f"{dotted(path)!r} has {len(target)} elements, but {len(saved)} were saved."
            )
        saved_children, filled = dict(children(saved)), {}
        for key, child in children(target):
            inner = (*path, key)
            found = self._saved.find(inner, saved_children)
            is_optional = found is ABSENT and is_notes(key, child)
            filled[key] = child if is_optional else self._fill(child, found, inner)
            if filled[key] is not child and not isinstance(target, tuple):
                self.steps.append(functools.partial(operator.setitem, target, key, filled[key]))
        return rebuilt(target, filled) if isinstance(target, tuple) else target

    def _fill_optimizer(self, target: Any, saved: Any, path: KeyPath, live: list[Any]) -> Any:
        """Fills an optimizer's state dict. `live` has its groups, for state that it lacks."""
        pairs = pair_parameters(dotted(path), target, saved)
        by_id = dict(zip(parameters_in(target["param_groups"]), parameters_in(live), strict=False))
        state: dict[Any, dict[str, Any]] = {}
        for each, saved_as in pairs.items():
            found = saved["state"].get(saved_as, saved["state"].get(str(saved_as)))
            if found is None:
                continue
            present, state[each] = target["state"].get(each, {}), {}
            for name, value in found.items():
                inner = (*path, "state", each, name)
                tensor = present.get(name)
                if isinstance(value, SavedTensor) and not is_shardable(tensor) and each in by_id:
                    tensor = _new_state(by_id[each], name, value)
                if isinstance(value, SavedTensor) and is_shardable(tensor):
                    state[each][name] = self._bind(tensor, value, inner)
                else:
                    state[each][name] = self._whole(value, inner)
        of_parameters = set(map(str, parameters_in(saved["param_groups"])))
        for key, value in saved["state"].items():
            if str(key) not in of_parameters:  # Some optimizers keep state of no parameter there.
                state[key] = self._whole(value, (*path, "state", key))
        groups = [
            {**own, **self._whole(settings_of(stored), (*path, "param_groups"))}
            for own, stored in zip(target["param_groups"], saved["param_groups"], strict=True)
        ]
        filled = {"state": state, "param_groups": groups}
        for key in [key for key in target if key not in filled]:
            filled[key] = self._fill(target[key], saved.get(key, ABSENT), (*path, key))
        self.steps.append(functools.partial(target.update, filled))
        return target

    def _bind(self, target: Any, saved: Any, path: KeyPath) -> Any:
        """Checks that `saved` fits a tensor, and makes this rank's shards of it targets."""
        key = dotted(path)
        shards, shape = dense_shards(key, target), tuple(global_shape(target))
        is_stub = isinstance(saved, SavedTensor | ConvertedTensor)
        if is_stub and self._skips_other_sizes and shape != saved.shape:
            self.of_other_size[key] = sources_of(saved)
            saved = ABSENT
        if saved is ABSENT:
            self._unmatched[key], self.stubs[key] = shards, TensorStub(target.dtype, shape)
        elif not is_stub:
            raise StateMismatchError(
                f"{key!r} is a dense tensor, but it was saved as a {type(saved).__name__}."
            )
        elif shape != saved.shape:
            raise StateMismatchError(
                f"Size mismatch for {key!r}: it was saved as {list(saved.shape)}, but the state "
                f"has {list(shape)}. To load the rest, pass ignore_mismatched_sizes=True."
            )
        elif not is_possible(saved.dtype, target.dtype):
            cast = describe_cast(saved.dtype, target.dtype)
            raise StateMismatchError(f"{key!r} needs a cast from {cast}, which torch cannot do.")
        else:
            self._bound.append(key)
            self.has_found_any = True
            if isinstance(saved, SavedTensor):
                self._receive(key, saved, shards, target.dtype)
            for source, piece in saved.pieces if isinstance(saved, ConvertedTensor) else ():
                parts = (_as_saved(shard, piece.reversed()) for shard in shards)
                self._receive(key, source, [part for part in parts if part], target.dtype)
            self._filled += shards
        return target

    def _receive(
        self, key: str, saved: SavedTensor, shards: list[Shard], dtype: torch.dtype
    ) -> None:
        """Sends boxes of `saved` to `shards`, with their scales if it has to be dequantized."""
        self.targets[saved.number] += (KeyedShard(key, shard) for shard in shards)
        codes = self._codes.get(saved.number)
        if codes is None or dtype == saved.dtype or not dtype.is_floating_point:
            return
        if codes.scales is None or dtype.itemsize == 1:
            raise quantization.refusal(repr(saved.key), codes.method)
        scales, block = codes.scales, codes.block_of(saved)
        receivers = self.targets[scales.number]
        for shard in shards:
            if not shard.box.volume or identity_of(shard.tensor) in self._dequantized:
                continue
            self._dequantized.add(identity_of(shard.tensor))
            box = quantization.scales_for(shard.box, block)
            box = box if len(scales.shape) == len(block) else Box.whole(scales.shape)
            own = TensorStub(scales.dtype, box.sizes).empty()
            receivers.append(KeyedShard(scales.key, Shard(box, own)))
            step = functools.partial(quantization.dequantize, checks_casts=self._checks_casts)
            self.steps.append(functools.partial(step, key, shard, own, block))

    def _whole(self, saved: Any, path: KeyPath) -> Any:
        """Returns the saved value, with new tensors as its targets. Tied ones stay tied."""

        def new_tensor(at: KeyPath, each: SavedTensor) -> torch.Tensor:
            if each.number not in self._new_tensors:
                self._new_tensors[each.number] = self._bind(each.empty(), each, at)
            return self._new_tensors[each.number]

        self.has_found_any = True
        return mapped(saved, new_tensor, _is_saved, path)


def _as_saved(shard: Shard, piece: TensorPiece) -> Shard | None:
    """Returns what of `shard` lies in the source of `piece`, as a shard of its other side."""
    if (part := piece.from_within(shard.box)) is None:
        return None
    values = part.source.relative_to(shard.box).of(shard.tensor)
    return Shard(part.box, reoriented(values, part.dims))


def _is_saved(value: object) -> bool:
    return isinstance(value, SavedTensor)


def _is_filled_in_place(value: object) -> bool:
    return is_shardable(value) or is_stateful(value)


def _share_no_key(target: Any, saved: Any) -> bool:
    are_dicts = isinstance(target, Mapping) and isinstance(saved, Mapping)
    return are_dicts and bool(target) and target.keys().isdisjoint(saved)


def _new_state(parameter: torch.Tensor, name: str, saved: SavedTensor) -> torch.Tensor | None:
    """Returns a tensor sharded like the parameter, for state with a value for each element."""
    if name in _MOMENTS or (name != "step" and saved.shape == global_shape(parameter)):
        state = torch.zeros_like(parameter, dtype=saved.dtype, requires_grad=False)
        return declared_like(state, parameter)
    return None


class SavedKeys:
    """Finds a saved value by its path or its dotted key, after `rename`."""

    def __init__(self, tree: Tree, rename: Rename | None) -> None:
        walked = walk(tree, members_if(_is_branch))
        nodes = {dotted(path): value for path, value, _ in walked if path}
        self._leaves = [key for key, value in nodes.items() if not _is_branch(value)]
        self._is_renamed = bool(rename)
        self._by_key = {
            renamed(f"{key}.", rename)[:-1] if isinstance(rename, Mapping) else key: value
            for key, value in nodes.items()
            if _is_branch(value)
        }
        for name, key in saved_keys_by_name(self._leaves, rename).items():
            self._by_key[name] = nodes[key]

    def find(self, path: KeyPath, siblings: Mapping[Any, Any]) -> Any:
        """Returns the value for `path`, given the saved members of its parent, or `ABSENT`."""
        if path[-1] in siblings and not self._is_renamed:
            return siblings[path[-1]]  # Two paths may have the same dotted key.
        return self._by_key.get(dotted(path), ABSENT)

    def advice(self, wanted: Collection[str]) -> str:
        if rename := suggest_rename(wanted, self._leaves):
            return f"It has them under other names: pass rename={rename}."
        return f"It has {some_of(self._leaves) or 'no keys'}."


def _is_branch(value: Any) -> bool:
    return isinstance(value, Mapping) or (holds(value) and not is_tensor(value))


def pair_parameters(
    key: str, target: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[Any, Any]:
    """Returns the saved name or index of each of the target's parameters."""
    sizes, saved_sizes = ([len(g["params"]) for g in s["param_groups"]] for s in (target, saved))
    subject = f"the optimizer at {key!r}" if key else "the optimizer"
    if sizes != saved_sizes:
        raise StateMismatchError(
            f"The groups of {subject} have {sizes} parameters, and the saved ones {saved_sizes}."
        )
    pairs = {}
    for group, saved_group in zip(target["param_groups"], saved["param_groups"], strict=True):
        names, saved_names = _by_name(group), _by_name(saved_group)
        if names and names.keys() == saved_names.keys():
            pairs.update({each: saved_names[name] for name, each in names.items()})
        elif names and saved_names and not _differ_by_prefix(list(names), list(saved_names)):
            raise StateMismatchError(
                f"The saved group of {subject} has other parameters: it lacks "
                f"{some_of([name for name in names if name not in saved_names])}."
            )
        else:
            pairs.update(zip(group["params"], saved_group["params"], strict=True))
    return pairs


def _by_name(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a group's parameters by name, or nothing if it does not name them."""
    parameters = group["params"]
    is_keyed_by_name = all(isinstance(each, str) for each in parameters)
    names = parameters if is_keyed_by_name else group.get("param_names", ())
    return dict(zip(names, parameters, strict=False))


def _differ_by_prefix(names: list[str], others: list[str]) -> bool:
    """Whether the names differ only by a prefix, such as a wrapper's `module.`."""
    return all(
        f".{name}".endswith(f".{other}") or f".{other}".endswith(f".{name}")
        for name, other in zip(names, others, strict=False)
    )
