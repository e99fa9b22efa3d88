"""The steps that `load_full` adds for a model of transformers, PEFT or diffusers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from dcp_ext.compat.internals import layout_key
from dcp_ext.errors import StateMismatchError
from dcp_ext.full_state import adapters
from dcp_ext.full_state.from_pretrained import LoadRules, Translation
from dcp_ext.full_state.quantization import method_of
from dcp_ext.full_state.single_file import Configs
from dcp_ext.state.description import base_of
from dcp_ext.state.model import ModelState
from dcp_ext.state.parameters import flat_slices, plain_names
from dcp_ext.state.pretrained import Pretrained
from dcp_ext.state.unsaved import initialise_buffers
from dcp_ext.tensors.tree import TensorStub

# They keep the parameters that the model had when they wrapped it.
_HOLDERS = (FSDPModule, FullyShardedDataParallel, nn.parallel.DistributedDataParallel)


class ModelLoad:
    """One rank's steps. Rank 0 also translates the files, and initialises what they lack.

    The files know the model without its adapters, whose keys are the *base keys*.
    """

    _configs: Configs
    _ties: dict[str, str]
    _lost_ties: list[tuple[nn.Module, str, nn.Module, str]]

    def __init__(self, state: nn.Module, pretrained: Pretrained) -> None:
        self._state, self._pretrained, model = state, pretrained, pretrained.model
        self._rules = LoadRules(base_of(pretrained).model)
        self._keys = list(ModelState([state]).names)
        self._base_keys = adapters.base_keys(model, self._rules.model, self._keys)
        self._in_adapter_file: dict[str, str] = {}

    @classmethod
    def of(cls, state: Any) -> "ModelLoad | None":
        pretrained = Pretrained.of(state)
        return cls(state, pretrained) if pretrained else None

    def translate(
        self,
        url: str,
        saved: Mapping[str, Any],
        configs: Configs,
        are_equal: Callable[[Any, Any], bool],
    ) -> Translation:
        """Returns the files' tensors under the base keys, or an adapter's as they are."""
        if configs.is_model or configs.adapter is not None:
            adapters.check_not_merged(self._state)
        if configs.adapter is None:
            method = method_of(configs.quantization)
            self._rules.check_quantization(url, method, is_model=configs.is_model)
            own_keys = [each.key for each in self._base_keys.values()]
            return self._rules.translate(saved, own_keys, are_equal, is_model=configs.is_model)
        if not self._pretrained.adapter_config:
            raise StateMismatchError(
                f"{url!r} holds an adapter, and the model has none. Wrap the model with "
                "get_peft_model, load its base, and then load the adapter."
            )
        adapters.check_same_settings(url, self._pretrained.adapter_config, configs.adapter)
        adapters.check_needs_no_upgrade(url, configs.adapter, saved)
        prefix = adapters.prefix_in_files(self._pretrained)
        return Translation({key.removeprefix(prefix): saved[key] for key in saved}, {}, set())

    def for_own_keys(
        self, tree: Mapping[str, Any], ties: dict[str, str], configs: Configs
    ) -> dict[str, Any]:
        """Returns a translation's tensors under this rank's keys, and takes note of the rest."""
        self._configs, self._ties = configs, ties
        sources = {key: each.key for key, each in self._base_keys.items() if key not in tree}
        if configs.adapter is not None:
            sources = self._in_adapter_file = adapters.keys_in_files(
                self._pretrained, self._keys, is_saving=False
            )
        found = {key: tree[source] for key, source in sources.items() if source in tree}
        return {**tree, **found}

    def check_ties(self) -> None:
        """Finds the ties that the model has lost, and refuses those that cannot be mended."""
        own = {each.key: key for key, each in self._base_keys.items() if not each.is_copy}
        ties = {
            own[key]: own[kept] for key, kept in self._ties.items() if {key, kept} <= own.keys()
        }
        self._lost_ties = list(_lost_ties(self._state, ties)) if ties else []

    def expects(self, key: str) -> bool:
        """Whether these files are meant to fill `key`. An adapter's leave the base as it is."""
        return self._configs.adapter is None or key in self._in_adapter_file

    def optional(self, keys: Collection[str]) -> set[str]:
        """Returns those that no directory has: new adapters, and what the model computes."""
        if not self._configs.is_model:
            return set()
        base = {key: self._base_keys[key].key for key in keys if key in self._base_keys}
        computed = self._rules.may_be_missing(base.values())
        return {key for key in keys if key not in base or base[key] in computed}

    def origin_of(self, key: str) -> str:
        """Returns the key whose initial value `key` gets. Tied weights and copies share one."""
        base = self._base_keys[key].key if key in self._base_keys else key
        return self._ties.get(base, base)

    def fresh(self, wanted: Mapping[str, TensorStub]) -> dict[str, torch.Tensor]:
        """Returns the initial values of those origins that have any."""
        model, fresh = self._pretrained.model, self._rules.fresh(wanted)
        if getattr(model, "peft_config", None):
            fresh |= adapters.fresh_adapters(model, wanted)
        return fresh

    def complete(self) -> None:
        """Gives the model what a directory implies but does not hold as tensors."""
        if self._configs.is_model:
            initialise_buffers(self._state)
            self._rules.adopt_generation_config(self._configs.generation)
            self._rules.forget_quantization()

    def tie(self) -> None:
        """Mends the lost ties, and makes the model forget those that the files contradict."""
        for module, name, owner, own_name in self._lost_ties:
            setattr(module, name, getattr(owner, own_name))
        if self._configs.is_model:
            for key in self._rules.ties.keys() - self._ties.keys():
                del self._rules.model.all_tied_weights_keys[key]


def _lost_ties(
    model: nn.Module, ties: Mapping[str, str]
) -> Iterator[tuple[nn.Module, str, nn.Module, str]]:
    """Yields the module and name of both ends of each tie that has parted, as by `to_empty`."""
    plain, modules = plain_names(model), dict(model.named_modules(remove_duplicate=False))
    held = tuple(f"{at}.".lstrip(".") for at, m in modules.items() if isinstance(m, _HOLDERS))
    flat = {name: each for each in flat_slices(model) for name in each.names}
    places = {
        plain(key := f"{path}.{name}".lstrip(".")): (module, name, key.startswith(held))
        for path, module in modules.items()
        for name in (*module._parameters, *module._buffers)
    }
    for key, kept in ties.items():
        if key in flat and kept in flat:
            if flat[key] is not flat[kept]:
                _refuse_if_trained(key, kept, flat[key].handle, flat[kept].handle)
        elif key in places and kept in places:
            (module, name, is_held), (owner, own_name, is_kept_held) = places[key], places[kept]
            first, second = getattr(module, name), getattr(owner, own_name)
            if first is second:
                continue
            if is_held or is_kept_held or _form(first) != _form(second):
                _refuse_if_trained(key, kept, first, second)
            else:
                yield module, name, owner, own_name


def _form(tensor: nn.Parameter) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, layout_key(tensor)


def _refuse_if_trained(key: str, kept: str, *tensors: nn.Parameter) -> None:
    """Refuses a tie that cannot be mended. Frozen copies stay equal, so they may pass."""
    if any(each.requires_grad for each in tensors):
        raise StateMismatchError(
            f"The config ties {key!r} to {kept!r}, but here they are separate, and training would "
            "move them apart. They cannot be tied now, because they are wrapped or differ in "
            "form. Call model.tie_weights() after to_empty() and tensor parallelism, and before "
            "DDP or FSDP, which must get both in one unit. To keep them separate, call "
            "requires_grad_(False) on both before the load."
        )
