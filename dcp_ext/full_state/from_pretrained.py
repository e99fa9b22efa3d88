"""Gives a model what `from_pretrained` would, for `load_full`. Its library is asked the rules."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from dcp_ext.compat.internals import layout_key
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.full_state import adapters, quantization
from dcp_ext.full_state.saved_tensors import ConvertedTensor, SavedTensor, sources_of
from dcp_ext.full_state.single_file import Configs
from dcp_ext.state.model import ModelState
from dcp_ext.state.parameters import flat_slices, plain_names
from dcp_ext.state.pretrained import Pretrained, naming_the_rule, rules_module
from dcp_ext.state.restorable import live_tensors
from dcp_ext.state.unsaved import initialise_buffers
from dcp_ext.tensors.pieces import Traced
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.version import release_of

_OLDEST_TRANSFORMERS = (5, 1)
# They keep the parameters that the model had when they wrapped it.
_HOLDERS = (FSDPModule, FullyShardedDataParallel, nn.parallel.DistributedDataParallel)


class Translation(NamedTuple):
    """A model's files, under the model's keys."""

    tree: dict[str, Any]
    ties: dict[str, str]  # those of the config that the files do not contradict
    ignored: set[int]  # the saved tensors that nobody needs to load


class LoadRules(Pretrained):
    """Applies a library's rules for loading to a model without adapters. Others need none."""

    def translate(
        self,
        saved: Mapping[str, Any],
        own_keys: Collection[str],
        are_equal: Callable[[Any, Any], bool],
        *,
        is_model: bool,
    ) -> Translation:
        """Gives the files' tensors the model's keys and layouts, and settles which are tied.

        `is_model` says that they are a model directory's. Another file may have the model's own.
        """
        tree, strays = dict(saved), dict[str, str]()
        if self.library == "diffusers":
            self.model._fix_state_dict_keys_on_load(tree)
        elif self.library == "transformers":
            _check_transformers_version()
            tree, strays = self._converted(saved, own_keys, is_model=is_model)
        tensors = {k: v for k, v in tree.items() if isinstance(v, SavedTensor | ConvertedTensor)}
        names = {key: strays.get(key, key) for key in tensors}
        reported = self._worth_reporting(unexpected=names.values()).unexpected_keys
        ties, shared = self._settle_ties(tensors, are_equal, is_model=is_model)
        unneeded = [tensors[key] for key, name in names.items() if name not in reported]
        unneeded += (tensors[key] for key, it in shared.items() if tensors.get(key, it) is not it)
        ignored = {source.number for each in unneeded for source in sources_of(each)}
        return Translation(tree | shared, ties, ignored)

    def _settle_ties(
        self, tensors: Mapping[str, Any], are_equal: Callable[[Any, Any], bool], *, is_model: bool
    ) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the config's ties that hold, and the saved tensor that each tied key gets."""
        groups, ties, shared = defaultdict[str, list[str]](list), dict[str, str](), dict[str, Any]()
        for key, kept in self.ties.items():
            groups[kept].append(key)
        for kept, keys in groups.items():
            # The files may have any of them. One with values of its own is no longer tied.
            first = next((tensors[key] for key in (kept, *keys) if key in tensors), None)
            if first is None and not is_model:
                continue  # A file of some other weights leaves these as they are.
            tied = [key for key in keys if key not in tensors or are_equal(tensors[key], first)]
            ties |= dict.fromkeys(tied, kept)
            shared |= dict.fromkeys((kept, *tied), first) if first else {}
        return ties, shared

    def finds_any(self, keys: Collection[str]) -> bool:
        """Whether `from_pretrained` would take any tensor from files with these keys."""
        tree, _ = self._converted(dict.fromkeys(keys), (), is_model=True)
        return not tree.keys().isdisjoint(self.bare.state_dict())

    def may_be_missing(self, keys: Collection[str]) -> set[str]:
        """Returns those of the keys that files leave out on purpose."""
        return {*keys}.difference(self._worth_reporting(missing=keys).missing_keys)

    def check_quantization(self, url: str, configs: Configs) -> None:
        """Refuses files and a model that are not quantized alike, unless FP8 can be undone."""
        method = quantization.method_of(configs.quantization)
        quantizer = getattr(self.model, "hf_quantizer", None)
        own = quantizer and quantization.method_of(quantizer.quantization_config.to_dict())
        if own and own != method and configs.is_model:
            raise StateMismatchError(
                f"The model is quantized with {own}, and {url!r} is not. Only from_pretrained "
                "quantizes weights as it loads them."
            )
        if method and method not in (own, quantization.FP8):
            raise quantization.refusal(repr(url), method)

    def forget_quantization(self) -> None:
        """Takes it out of the config of a model that holds floats, so that an export opens."""
        if self.library == "transformers" and not getattr(self.model, "hf_quantizer", None):
            for config in (self.model.config, self.model.config.get_text_config(decoder=True)):
                vars(config).pop("quantization_config", None)

    def fresh(self, wanted: Mapping[str, TensorStub]) -> dict[str, torch.Tensor]:
        """Returns what `from_pretrained` would put into tensors that the files lack.

        Those that the model does not know how to initialise are left out.
        """
        model = self.built_on_meta(None) if wanted and self.library == "transformers" else None
        if model is None:
            return {}
        for each in (*model.modules(), *model.parameters(), *model.buffers()):
            each._is_hf_initialized = True
        keys = [key for key in model.state_dict() if key in wanted]
        for key in keys:
            *path, name = key.split(".")
            lineage = [model.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
            for module in lineage:  # Any of them may be the one that initialises it.
                module._is_hf_initialized = False
            blank = wanted[key].empty()
            blank.fill_(torch.nan if blank.is_floating_point() else 0)
            is_parameter = isinstance(getattr(lineage[-1], name), nn.Parameter)
            setattr(lineage[-1], name, nn.Parameter(blank, False) if is_parameter else blank)
        try:
            model.initialize_weights()
        except Exception as error:
            raise StateMismatchError(
                f"The files lack {some_of(keys)}, which {self.class_name} cannot initialise "
                f"without its other weights ({error!r}). Load it with from_pretrained once, and "
                "save that."
            ) from error
        tensors = {key: model.get_parameter_or_buffer(key).detach() for key in keys}
        return {key: each for key, each in tensors.items() if not each.isnan().any()}

    def _worth_reporting(
        self, missing: Collection[str] = (), unexpected: Collection[str] = ()
    ) -> SimpleNamespace:
        """Returns those of the keys that `from_pretrained` would warn of."""
        report = SimpleNamespace(missing_keys={*missing}, unexpected_keys={*unexpected})
        if self.library == "transformers" and (missing or unexpected):
            self.bare._adjust_missing_and_unexpected_keys(report)
        elif self.library == "diffusers":
            for pattern in self.model._keys_to_ignore_on_load_unexpected or ():
                report.unexpected_keys -= {key for key in unexpected if re.search(pattern, key)}
        return report

    def _converted(
        self, saved: Mapping[str, Any], own_keys: Collection[str], *, is_model: bool
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Applies transformers' renamings and conversions.

        A key that leads to none of the model's is kept. The second result has what it led to.
        """
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules, model, strays = rules_module(), self.bare, dict[str, str]()
        tree, groups = dict[str, Any](), dict[str, Any]()
        wanted = dict.fromkeys([*model.state_dict(), *own_keys], True)
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, rules.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, rules.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for key in sorted(saved, key=rules.dot_natural_key):
            name, pattern = rules.rename_source_key(
                key, renamings, converters, model.base_model_prefix, wanted
            )
            if key in wanted and not (is_model and name in wanted):
                name, pattern = key, None
            elif name not in wanted:
                strays[key], name, pattern = name, key, None
            if pattern is None or not isinstance(saved[key], SavedTensor):
                if name == key or name not in tree:
                    tree[name] = saved[key]
                continue
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            traced = Traced.of(key, saved[key].dtype, saved[key].shape)
            groups[name].add_tensor(name, key, pattern, traced)
        for name, converter in groups.items():
            with naming_the_rule("Load it with from_pretrained, and save_full that to a file."):
                converted = converter.convert(name, model=model, config=model.config)
            for key, value in converted.items():
                traced = value[0] if type(value) is list else value
                pieces = [(saved[piece.key], piece) for piece in traced.pieces]
                tree.setdefault(key, ConvertedTensor(traced.dtype, tuple(traced.shape), pieces))
        return tree, strays


def _check_transformers_version() -> None:
    version = sys.modules["transformers"].__version__
    if release_of(version) < _OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
        raise StateMismatchError(
            f"load_full asks transformers for its rules, which needs version {oldest} or later, "
            f"and this is {version}. Upgrade it, or pass model.state_dict(), which takes the "
            "files' keys as they are."
        )


class ModelLoad:
    """One rank's steps. Rank 0 also translates the files, and initialises what they lack.

    The files know the model without its adapters, whose keys are the *base keys*.
    """

    _configs: Configs
    _ties: dict[str, str]
    _lost_ties: list[tuple[nn.Module, str, nn.Module, str]]

    def __init__(self, state: nn.Module, pretrained: Pretrained) -> None:
        self._state, self._pretrained, model = state, pretrained, pretrained.model
        self._rules = LoadRules(pretrained.base.model)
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
            self._rules.check_quantization(url, configs)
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
        for name in live_tensors(module, recurse=False)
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
