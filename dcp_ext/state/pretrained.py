"""Recognises and describes models of transformers, PEFT and diffusers, by their private names.

These libraries are optional. If the user has such a model, they have imported its library.
"""

import copy
import dataclasses
import functools
import json
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from dcp_ext.compat.internals import unsaved_buffers, without_weights
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import modules_by_prefix
from dcp_ext.tensors.tree import TensorStub

Library: TypeAlias = Literal["transformers", "peft", "diffusers"]
_P = TypeVar("_P", bound="Pretrained")

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_BASE_CLASSES: dict[Library, tuple[str, str]] = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "peft": ("peft.peft_model", "PeftModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}


def is_a(value: object, kind: tuple[str, str]) -> bool:
    """As `isinstance`, for a class given by its module and name. It imports nothing."""
    return isinstance(value, getattr(sys.modules.get(kind[0]), kind[1], ()))


def library_of(module: object) -> Library | None:
    return next((library for library, kind in _BASE_CLASSES.items() if is_a(module, kind)), None)


class Pretrained:
    """A model that has `from_pretrained` and `save_pretrained`."""

    def __init__(self, model: Any) -> None:
        self.model, self.library = model, library_of(model)
        classes = type(model).__mro__
        self.model_class: Any = next(c for c in classes if not issubclass(c, FSDPModule))
        self.class_name: str = self.model_class.__name__
        # From each key that the config ties to the one that files keep.
        self.ties: dict[str, str] = dict(vars(model).get("all_tied_weights_keys") or {})

    @classmethod
    def of(cls: type[_P], state: object) -> _P | None:
        """Returns the model that `state` is, perhaps inside wrappers such as DDP's."""
        if isinstance(state, nn.Module):
            for prefix, module in modules_by_prefix(state):
                if library_of(module):
                    return None if prefix else cls(module)
        return None

    @classmethod
    def dtypes_in(cls, state: nn.Module, dtype: torch.dtype, prefix: str) -> dict[str, torch.dtype]:
        """Returns the `dtypes` of each outermost model in `state`, or base of adapters."""
        found, dtypes = tuple[str, ...](), dict[str, torch.dtype]()
        for at, module in modules_by_prefix(state):
            if library_of(module) in ("transformers", "diffusers") and not at.startswith(found):
                found += (at,)
                dtypes |= {prefix + at + key: to for key, to in cls(module).dtypes(dtype).items()}
        return dtypes

    @property
    def base(self) -> "Pretrained":
        """The model that a `PeftModel` adapts, or else this one."""
        return Pretrained(self.model.get_base_model()) if self.library == "peft" else self

    @property
    def adapter_config(self) -> Any:
        """The active adapter's config, of a `PeftModel` or after `add_adapter`. Otherwise None."""
        if self.library == "peft":
            return self.model.active_peft_config
        if self.library == "transformers" and getattr(self.model, "_hf_peft_config_loaded", False):
            return self.model.peft_config[self.model.active_adapters()[0]]
        return None

    @functools.cached_property
    def bare(self) -> Any:
        """A whole transformers model without values, for applying transformers' rules.

        They go by class names and paths, which wrappers change. A pipeline's stage lacks layers.
        """
        return self.built_on_meta(None) or self.model

    def built_on_meta(self, dtype: torch.dtype | None) -> Any:
        """Builds the model again from its config. None if its class takes other arguments."""
        # Some constructors draw numbers even on the meta device.
        with suppress(Exception), torch.random.fork_rng([]), torch.device("meta"):
            config = copy.deepcopy(self.model.config)
            bare = (
                self.model_class._from_config(config, dtype=dtype)
                if dtype
                else self.model_class(config)
            )
            bare._weight_conversions = getattr(self.model, "_weight_conversions", None)
            return bare
        return None

    def dtypes(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Returns what `from_pretrained(dtype=)` gives each key."""
        if self.library == "diffusers":
            kept = set(self.model._keep_in_fp32_modules or ())
            return {
                key: torch.float32 if kept.intersection(key.split(".")) else dtype
                for key in self.model.state_dict()
            }
        if self.library != "transformers":
            return {}
        model = self.built_on_meta(dtype) or self.model
        state = {} if model is self.model else model.state_dict()
        dtypes = {key: each.dtype for key, each in state.items()}
        for pattern, kept_as in model._get_dtype_plan(dtype).items():
            matches = re.compile(pattern.replace("*", ".*")).search
            dtypes |= dict.fromkeys(
                filter(matches, state or dict(model.named_parameters())), kept_as
            )
        stubs = {key: TensorStub(dtypes[key], each.shape) for key, each in state.items()}
        return self._dtypes_in_files(stubs) | dtypes

    def _dtypes_in_files(self, stubs: Mapping[str, TensorStub]) -> dict[str, torch.dtype]:
        """For a subclass that knows under which keys files have the model's tensors."""
        return {}

    def has_default_generation_config(self) -> bool:
        """Whether it has one, which neither the user nor a file has set."""
        if self.library != "transformers" or not self.model.can_generate():
            return False
        own = self.model.generation_config
        return bool(own.to_diff_dict() == own.from_model_config(self.model.config).to_diff_dict())

    def adopt_generation_config(self, saved: str | bytes | None) -> None:
        """Takes a saved one, as `from_pretrained` does, unless the user has changed the model's."""
        if saved and self.has_default_generation_config():
            self.model.generation_config = self.model.generation_config.from_dict(json.loads(saved))


def initialised_buffer(key: str, lineage: list[nn.Module]) -> torch.Tensor | None:
    """Returns a buffer as transformers' `_init_weights` computes it on a stand-in, if it can."""
    owner: Any = next((each for each in reversed(lineage) if hasattr(each, "_init_weights")), None)
    if owner is None or any(each.is_meta for _, each in unsaved_buffers(lineage[-1])):
        return None
    with suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
        owner._init_weights(twin := without_weights(lineage[-1]))
        return twin.get_buffer(key)
    return None


def constructed_buffers(model: Any) -> dict[str, torch.Tensor]:
    """Returns a diffusers model's buffers as its `__init__` computes them, without any weights."""
    with suppress(Exception), torch.random.fork_rng([]):
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            return dict(Pretrained(model).model_class.from_config(model.config).named_buffers())
    return {}


def has_grown(module: nn.Module) -> bool:
    """Whether a dynamic rotary embedding has changed its buffer after a longer sequence."""
    longest = getattr(module, "max_seq_len_cached", 0)
    return bool(longest > getattr(module, "original_max_seq_len", longest))


def rules_module() -> Any:
    """Returns transformers' module of conversion rules. None before version 5, which had none."""
    return sys.modules.get("transformers.core_model_loading")


@contextmanager
def naming_the_rule(advice: str) -> Iterator[None]:
    """Turns a failure inside a conversion rule into an error that names the rule and the key."""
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


class Description(msgspec.Struct, omit_defaults=True):
    """What a step records of its model, so that it can be exported. The configs are JSON texts."""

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
        if outer is None or (model := outer.base).library != "transformers":
            return None
        with suppress(TypeError, ValueError):
            classes = [each.__name__ for each in model.model_class.__mro__]
            config = model.model.config.to_json_string()
            described = Description(classes[: classes.index("PreTrainedModel")], config)
            if model.model.can_generate():
                to_json = model.model.generation_config.to_json_string
                described.generation_config = to_json(keys_to_pop=["compile_config"])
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
        """Builds the model from its config's JSON, without any kernel that this names."""
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, CONFIG)).write_text(self.config, encoding="utf-8")
            stored, used = (model_class.config_class.from_json_file(file) for _ in range(2))
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = model_class._from_config(used, **plain)
        # The rules build the model again from this one. Neither field is written to a file.
        stored._attn_implementation = stored._experts_implementation = "eager"
        model.config = stored  # Building has changed the other.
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
