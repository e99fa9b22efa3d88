"""What `from_pretrained` would make of a model's files. The library is asked for its rules."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.full_state import quantization
from dcp_ext.full_state.saved_tensors import ConvertedTensor, SavedTensor, sources_of
from dcp_ext.state.pretrained import Pretrained, naming_the_rule, release_of, rules_module
from dcp_ext.tensors.pieces import Traced
from dcp_ext.tensors.tree import TensorStub

_OLDEST_TRANSFORMERS = (5, 1)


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

    def check_quantization(self, url: str, method: str | None, *, is_model: bool) -> None:
        """Refuses files and a model that are not quantized alike, unless FP8 can be undone."""
        quantizer = getattr(self.model, "hf_quantizer", None)
        own = quantizer and quantization.method_of(quantizer.quantization_config.to_dict())
        if own and own != method and is_model:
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
