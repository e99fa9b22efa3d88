"""What `save_pretrained` would write for a model. The library is asked for its rules."""

import copy
import re
from collections.abc import Mapping

import torch

from dcp_ext.state.pretrained import Pretrained, naming_the_rule, rules_module
from dcp_ext.tensors.pieces import Traced
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.tensors.views import DTYPE_NAMES


class SaveRules(Pretrained):
    def is_unsaved(self, key: str) -> bool:
        return key in (self.model._keys_to_ignore_on_save or ())

    def keeps_float32(self, key: str) -> bool:
        names = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        return any(re.search(name.replace("*", ".*"), key) for name in names)

    def configs(self, dtype: torch.dtype | None, *, is_tied: bool) -> dict[str, bytes]:
        config = copy.deepcopy(self.model.config)
        config.architectures = [self.model_class.__name__]
        for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
            each.dtype = DTYPE_NAMES[dtype] if dtype else None
            if not is_tied and hasattr(each, "tie_word_embeddings"):
                each.tie_word_embeddings = False
        files = {"config.json": config}
        if self.model.can_generate():
            files["generation_config.json"] = self.model.generation_config
        return {name: each.to_json_string(use_diff=True).encode() for name, each in files.items()}

    def to_files(self, tensors: Mapping[str, TensorStub]) -> dict[str, Traced]:
        """The tensors that `save_pretrained` would write, as pieces of the model's."""
        traced = {key: Traced.of(key, each.dtype, each.shape) for key, each in tensors.items()}
        if not (rules := rules_module()):
            return traced
        advice = "Save to a path that ends in .safetensors, which keeps the model's own keys."
        with naming_the_rule(advice):
            reverted: dict[str, Traced] = rules.revert_weight_conversion(self.bare, traced)
        return reverted
