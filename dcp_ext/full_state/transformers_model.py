"""What transformers knows of a model: how its files lay out its weights, its ties and its configs.

transformers is optional. If the user has such a model, they have imported it.
"""

import copy
import functools
import json
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import plain_names
from dcp_ext.tensors.pieces import Traced
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import DTYPE_NAMES


class TransformersModel:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._class: Any = next(c for c in type(model).__mro__ if not issubclass(c, FSDPModule))
        # From each key that the config ties to the one that files keep.
        self.ties: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", None) or {})

    @classmethod
    def of(cls, state: object) -> "TransformersModel | None":
        """If `state` is one, perhaps in wrappers such as DDP's."""
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling and isinstance(state, nn.Module):
            for path, module in state.named_modules():
                if isinstance(module, modeling.PreTrainedModel):
                    return (
                        None
                        if "." in plain_names(state)(f"{path}.key".lstrip("."))
                        else cls(module)
                    )
        return None

    def is_unsaved(self, key: str) -> bool:
        return key in (self._model._keys_to_ignore_on_save or ())

    def is_ignored_on_load(self, key: str) -> bool:
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        return any(re.search(pattern, key) for pattern in (*patterns, r"rotary_emb\.inv_freq"))

    def keeps_float32(self, key: str) -> bool:
        names = getattr(self._model, "_keep_in_fp32_modules_strict", None) or ()
        return any(re.search(name.replace("*", ".*"), key) for name in names)

    def configs(self, dtype: torch.dtype | None, *, is_tied: bool) -> dict[str, bytes]:
        config = copy.deepcopy(self._model.config)
        config.architectures = [self._class.__name__]
        for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
            each.dtype = DTYPE_NAMES[dtype] if dtype else None
            if not is_tied and hasattr(each, "tie_word_embeddings"):
                each.tie_word_embeddings = False
        files = {"config.json": config}
        if self._model.can_generate():
            files["generation_config.json"] = self._model.generation_config
        return {name: each.to_json_string(use_diff=True).encode() for name, each in files.items()}

    def adopt_generation_config(self, saved: bytes | None) -> None:
        """As `from_pretrained` does, unless the user has changed the model's."""
        own = self._model.generation_config if self._model.can_generate() else None
        if (
            saved
            and own
            and own.to_diff_dict() == own.from_model_config(self._model.config).to_diff_dict()
        ):
            self._model.generation_config = own.from_dict(json.loads(saved))

    def to_files(self, tensors: Mapping[str, TensorStub]) -> dict[str, Traced]:
        """The tensors that `save_pretrained` would write, as pieces of the model's."""
        traced = {key: Traced.of(key, each.dtype, each.shape) for key, each in tensors.items()}
        if not (rules := _rules_module()):
            return traced
        advice = "Save to a path that ends in .safetensors, which keeps the model's own keys."
        with _naming_the_rule(advice):
            reverted: dict[str, Traced] = rules.revert_weight_conversion(self._bare, traced)
        return reverted

    def from_files(
        self, tensors: Mapping[str, TensorStub], own_keys: Collection[str], *, is_directory: bool
    ) -> dict[str, Traced]:
        """Those of the model's tensors that the files hold under other keys or in another layout.

        A key that the model has needs no rule, unless the rule keeps the name. That one holds for a
        model directory, as in `from_pretrained`.
        """
        if not (rules := _rules_module()):
            return {}
        from transformers.conversion_mapping import get_model_conversion_mapping

        model, found, groups = self._bare, {}, dict[str, Any]()
        wanted = dict.fromkeys([*model.state_dict(), *own_keys], True)
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, rules.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, rules.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for key in sorted(tensors, key=rules.dot_natural_key):
            name, pattern = rules.rename_source_key(
                key, renamings, converters, model.base_model_prefix, wanted
            )
            keeps_name = is_directory and pattern is not None and name == key
            if name in wanted and (keeps_name or not (key in wanted or name in tensors)):
                traced = Traced.of(key, tensors[key].dtype, tensors[key].shape)
                if pattern is None:
                    found[name] = traced
                    continue
                if name not in groups:
                    groups[name] = copy.deepcopy(by_pattern[pattern])
                groups[name].add_tensor(name, key, pattern, traced)
        for name, converter in groups.items():
            with _naming_the_rule("Load it with from_pretrained, and save_full that to a file."):
                converted = converter.convert(name, model=model, config=model.config)
            found |= {
                key: each[0] if type(each) is list else each for key, each in converted.items()
            }
        return found

    @functools.cached_property
    def _bare(self) -> Any:
        """The whole model without values. The rules go by class names and paths, which wrappers
        change, and a pipeline's stage lacks layers."""
        with suppress(Exception), torch.device("meta"):  # A subclass may take other arguments.
            bare = self._class(copy.deepcopy(self._model.config))
            bare._weight_conversions = getattr(self._model, "_weight_conversions", None)
            return bare
        return self._model


def _rules_module() -> Any:
    """None before transformers 5, whose files had their models' layouts."""
    return sys.modules.get("transformers.core_model_loading")


@contextmanager
def _naming_the_rule(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        rule = next((at for at in frames if "layer_name" in at and "op" in at), None)
        if rule is None:
            raise
        sources = some_of(rule["self"].source_patterns)
        raise StateMismatchError(
            f"transformers gets {rule['layer_name']!r} from {sources} by its rule "
            f"{type(rule['op']).__name__}, which cannot be done by cutting, joining and "
            f"transposing these tensors ({error}). {advice}"
        ) from error
