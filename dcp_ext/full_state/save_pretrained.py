"""What `save_pretrained` would write for a model. The library is asked for its rules."""

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.format import names
from dcp_ext.full_state.adapters import keys_in_files, prefix_in_files
from dcp_ext.full_state.export_plan import Distributed, assembled
from dcp_ext.full_state.model_directory import ADAPTER_WEIGHTS, ModelFiles
from dcp_ext.state.export_casts import cast_tensors, first_float_dtype
from dcp_ext.state.pretrained import GENERATION_CONFIG, Pretrained, naming_the_rule, rules_module
from dcp_ext.tensors.pieces import Traced
from dcp_ext.tensors.tree import TensorStub

_DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
_USE_THEIRS = "Gather the model on one rank, and call its save_pretrained."


class SaveRules(Pretrained):
    """Turns a model's tensors into the files of its directory, without reading their values."""

    def files(
        self,
        tensors: Mapping[str, Distributed],
        dtype: torch.dtype | None,
        are_equal: Callable[[str, str], bool],
    ) -> ModelFiles:
        """Returns the directory's files, given the model's tensors under its own keys.

        `are_equal` compares two that the config ties, which may have been parted.
        """
        if self.adapter_config:
            return self.adapter_files(tensors, self.adapter_keys(tensors), dtype)
        ties = {
            key: kept
            for key, kept in self.ties.items()
            if key in tensors and kept in tensors and are_equal(key, kept)
        }
        tensors = self._cast_and_untied(tensors, dtype)
        if self.library == "diffusers":
            return self._with_configs(_DIFFUSERS_WEIGHTS, tensors, self._save_diffusers_config)
        save_config = functools.partial(self._save_config, dtype, first_float_dtype(tensors))
        return self._with_configs(names.MODEL, self._converted(tensors, ties), save_config)

    def adapter_files(
        self, tensors: Mapping[str, Distributed], keys: Mapping[str, str], dtype: torch.dtype | None
    ) -> ModelFiles:
        """As `files`, for a model with an adapter. `keys` is the result of `adapter_keys`."""
        tensors = self._cast_and_untied(tensors, dtype)
        chosen = {in_file: tensors[key] for key, in_file in keys.items() if key in tensors}
        return self._with_configs(ADAPTER_WEIGHTS, chosen, self._save_adapter_config)

    def adapter_keys(self, keys: Collection[str]) -> dict[str, str]:
        """Returns the key in the adapter's file for each of the model's that PEFT stores."""
        is_peft_model = self.library == "peft"
        adapters = list(self.model.peft_config) if is_peft_model else self.model.active_adapters()
        if len(adapters) > 1 or (is_peft_model and adapters != ["default"]):
            raise StateMismatchError(
                f"A directory gets one adapter, which in a PeftModel must be named 'default'. This "
                f"model has {some_of(adapters)}. {_USE_THEIRS}"
            )
        in_files = keys_in_files(self, keys, is_saving=True)
        return {key: prefix_in_files(self) + name for key, name in in_files.items()}

    def exported_keys(self, state_dict: Mapping[str, Any]) -> set[str]:
        """Returns the model's keys that `files` may draw on. An adapter leaves out its base."""
        keys = [key for key, each in state_dict.items() if torch.is_tensor(each)]
        return set(self.adapter_keys(keys) if self.adapter_config else state_dict)

    def _dtypes_in_files(self, stubs: Mapping[str, TensorStub]) -> dict[str, torch.dtype]:
        with suppress(StateMismatchError):  # Then no file has them under other names.
            return {key: each.dtype for key, each in self._traced(stubs).items()}
        return {}

    def _cast_and_untied(
        self, tensors: Mapping[str, Distributed], dtype: torch.dtype | None
    ) -> dict[str, Distributed]:
        """Gives each key a stub of its own, since `from_pretrained` knows only a config's ties."""
        cast = cast_tensors(tensors, dtype, self.dtypes(dtype) if dtype else {})
        return {key: dataclasses.replace(each) for key, each in cast.items()}

    def _with_configs(
        self, name: str, tensors: dict[str, Distributed], save_config: Callable[[str], None]
    ) -> ModelFiles:
        """Has the library write its configs into a temporary folder, and reads them back."""
        with tempfile.TemporaryDirectory() as folder:
            save_config(folder)
            if self.library == "transformers" and self.model.can_generate():
                self.model.generation_config.save_pretrained(folder)
            configs = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        # A job that has resumed may never have read the base model's.
        defaults = {GENERATION_CONFIG} if self.has_default_generation_config() else set()
        return ModelFiles(name, tensors, configs, frozenset(defaults))

    def _converted(
        self, tensors: dict[str, Distributed], ties: Mapping[str, str]
    ) -> dict[str, Distributed]:
        """Returns the tensors of a transformers model under its files' keys and layouts."""
        self._check_quantization()
        unsaved = self.model._keys_to_ignore_on_save or ()
        tensors |= {key: tensors[kept] for key, kept in ties.items()}
        # Of tied keys, the file keeps the first.
        keys = sorted((key for key in tensors if key not in unsaved), key=ties.__contains__)
        order = {key: at for at, key in enumerate(keys)}
        in_files = self._traced({key: tensors[key] for key in keys}).items()
        known: dict[object, Distributed] = {}
        converted = {}
        for key, traced in sorted(in_files, key=lambda item: order[item[1].pieces[0].key]):
            same = tuple((tensors[piece.key], *piece[1:]) for piece in traced.pieces)
            converted[key] = known.setdefault(same, assembled(traced, tensors))
        return converted

    def _traced(self, tensors: Mapping[str, TensorStub]) -> dict[str, Traced]:
        """Returns the files' tensors as pieces of the model's."""
        traced = {key: Traced.of(key, each.dtype, each.shape) for key, each in tensors.items()}
        if not (rules := rules_module()):
            return traced
        advice = "Save to a path that ends in .safetensors, which keeps the model's own keys."
        with naming_the_rule(advice):
            reverted: dict[str, Traced] = rules.revert_weight_conversion(self.bare, traced)
        return reverted

    def _check_quantization(self) -> None:
        """Refuses a quantizer that repacks the tensors when it saves them."""
        if (quantizer := getattr(self.model, "hf_quantizer", None)) is None:
            return
        from transformers.quantizers import HfQuantizer

        packs = type(quantizer).get_state_dict_and_metadata
        if packs is not HfQuantizer.get_state_dict_and_metadata or not quantizer.is_serializable():
            raise StateMismatchError(
                f"{type(quantizer).__name__} does not store the model's tensors as they are. "
                f"{_USE_THEIRS}"
            )

    def _save_config(
        self, cast_to: torch.dtype | None, own_dtype: torch.dtype | None, folder: str
    ) -> None:
        from transformers.dynamic_module_utils import custom_object_save

        config = copy.deepcopy(self.model.config)
        config.architectures, config.dtype = [self.class_name], own_dtype
        for part in _parts_of(config) if cast_to else ():
            _set_dtype(part, cast_to)
        if self.model._auto_class is not None:  # Its code came with `trust_remote_code`.
            custom_object_save(self.bare, folder, config=config)
        config.save_pretrained(folder)

    def _save_diffusers_config(self, folder: str) -> None:
        unwrapped = object.__new__(self.model_class)  # The config names the class.
        vars(unwrapped)["_internal_dict"] = copy.deepcopy(self.model.config)
        unwrapped.save_config(folder)

    def _save_adapter_config(self, folder: str) -> None:
        config: Any = copy.deepcopy(self.adapter_config)
        origin = None
        if self.library == "peft":
            config.inference_mode = True
            if config.task_type is None:
                base = self.base.model_class
                origin = {"base_model_class": base.__name__, "parent_library": base.__module__}
        config.save_pretrained(folder, auto_mapping_dict=origin)


def _parts_of(config: Any) -> list[Any]:
    return [part for name in config.sub_configs if (part := getattr(config, name)) is not None]


def _set_dtype(config: Any, dtype: torch.dtype | None) -> None:
    """Sets it in `config`, and in those deeper configs from which a model is built."""
    config.dtype = dtype
    for part in _parts_of(config):
        if part.dtype:
            _set_dtype(part, dtype)
