"""A transformers or PEFT model's class and configs, as data from which a step can be exported."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import torch
from torch import nn

from dcp_ext.errors import StateMismatchError
from dcp_ext.state.pretrained import CONFIG, GENERATION_CONFIG, Pretrained, built_from_text


class Description(msgspec.Struct, omit_defaults=True):
    """What a step records of its model. The configs are JSON texts."""

    classes: list[str]  # the model's, and then its base classes
    config: str
    generation_config: str | None = None
    adapter_config: str | None = None
    is_peft_model: bool = False  # Otherwise any adapter came by `add_adapter`.
    adapter_names: list[str] = []

    @staticmethod
    def of(parts: Sequence[nn.Module]) -> "Description | None":
        """Describes a transformers model. None for others, and if a config is not JSON."""
        outer = Pretrained.of(parts[0])
        if outer is None or (model := base_of(outer)).library != "transformers":
            return None
        with suppress(TypeError, ValueError):
            classes = [each.__name__ for each in model.model_class.__mro__]
            config = model.model.config.to_json_string()
            described = Description(classes[: classes.index("PreTrainedModel")], config)
            if model.model.can_generate():
                generation = model.model.generation_config
                described.generation_config = generation.to_json_string(
                    keys_to_pop=["compile_config"]
                )
            if adapter := outer.adapter_config:
                # Sets have another order on each rank.
                described.adapter_config = json.dumps(adapter.to_dict(), default=sorted)
                described.is_peft_model = outer.library == "peft"
                described.adapter_names = list(outer.model.peft_config)
            return described
        return None

    @staticmethod
    def of_files(files: Mapping[str, bytes]) -> "Description | None":
        """Describes a model by its directory's configs. None if they name no class."""
        if not (classes := json.loads(files[CONFIG]).get("architectures")):
            return None
        generation = files.get(GENERATION_CONFIG, b"").decode() or None
        return Description(classes, files[CONFIG].decode(), generation)

    def on_meta(self) -> Any:
        """Builds the model without values. None if no class of transformers itself fits.

        Nothing that the configs name is imported: no remote code, no kernel, and no Megatron.
        """
        import transformers

        kind = json.loads(self.config).get("model_type")
        for name in self.classes:
            found: Any = getattr(transformers, name, None)
            is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
            if is_model and getattr(found.config_class, "model_type", None) == kind:
                with torch.device("meta"):
                    return self._with_adapter(self._built(found))
        return None

    def _built(self, model_class: Any) -> Any:
        model = built_from_text(model_class, self.config)
        if self.generation_config and model.can_generate():
            generation = json.loads(self.generation_config)
            model.generation_config = model.generation_config.from_dict(generation)
        return model

    def _with_adapter(self, model: Any) -> Any:
        """Adds the described adapter's layers to `model`, if it had one."""
        if self.adapter_config is None:
            return model
        from peft import PeftConfig, get_peft_model

        if len(self.adapter_names) > 1:
            raise StateMismatchError(
                f"The model has the adapters {self.adapter_names}, and a directory gets only one. "
                "Restore the step, and call the model's save_pretrained."
            )
        stored = PeftConfig.from_peft_type(**json.loads(self.adapter_config))
        # Only the layers matter, so those options go that would import code or compute values.
        harmless = {"megatron_config": None, "init_lora_weights": True}
        config = dataclasses.replace(stored)
        vars(config).update({key: harmless[key] for key in harmless.keys() & vars(config)})
        [name], model.name_or_path = self.adapter_names, stored.base_model_name_or_path
        if self.is_peft_model:
            model = get_peft_model(model, config, name)
        else:
            model.add_adapter(config, name)
        model.peft_config[name] = stored
        return model


def base_of(model: Pretrained) -> Pretrained:
    """Returns the model that a `PeftModel` adapts, or else `model` itself."""
    return Pretrained(model.model.get_base_model()) if model.library == "peft" else model
