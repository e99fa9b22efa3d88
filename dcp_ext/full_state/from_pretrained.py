"""What `from_pretrained` would make of a model's files. The library is asked for its rules."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

from dcp_ext.state.pretrained import Pretrained, naming_the_rule, rules_module
from dcp_ext.tensors.pieces import Traced
from dcp_ext.tensors.tree import TensorStub


class LoadRules(Pretrained):
    def is_ignored_on_load(self, key: str) -> bool:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return any(re.search(pattern, key) for pattern in (*patterns, r"rotary_emb\.inv_freq"))

    def from_files(
        self, tensors: Mapping[str, TensorStub], own_keys: Collection[str], *, is_directory: bool
    ) -> dict[str, Traced]:
        """Those of the model's tensors that the files hold under other keys or in another layout.

        A key that the model has needs no rule, unless the rule keeps the name. That one holds for a
        model directory, as in `from_pretrained`.
        """
        if not (rules := rules_module()):
            return {}
        from transformers.conversion_mapping import get_model_conversion_mapping

        model, found, groups = self.bare, {}, dict[str, Any]()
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
            with naming_the_rule("Load it with from_pretrained, and save_full that to a file."):
                converted = converter.convert(name, model=model, config=model.config)
            found |= {
                key: each[0] if type(each) is list else each for key, each in converted.items()
            }
        return found
