"""Recognises the models of transformers, PEFT and diffusers, and uses their private names.

These libraries are optional. If the user has such a model, they have imported its library.
"""

import copy
import functools
import json
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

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


def library_of(module: object) -> Library | None:
    for library, (path, name) in _BASE_CLASSES.items():
        if isinstance(module, getattr(sys.modules.get(path), name, ())):
            return library
    return None


def release_of(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a library's version."""
    return tuple(map(int, version.split(".")[:2]))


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
    def within(cls: type[_P], state: nn.Module) -> Iterator[tuple[str, _P]]:
        """Yields each outermost model in `state`, or base of adapters, with its keys' prefix."""
        found: tuple[str, ...] = ()
        for prefix, module in modules_by_prefix(state):
            if library_of(module) in ("transformers", "diffusers") and not prefix.startswith(found):
                found += (prefix,)
                yield prefix, cls(module)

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


def built_from_text(model_class: Any, config: str) -> Any:
    """Builds a transformers model from its config's JSON, without any kernel that this names."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, CONFIG)).write_text(config, encoding="utf-8")
        stored, used = (model_class.config_class.from_json_file(file) for _ in range(2))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = model_class._from_config(used, **plain)
    # The rules build the model again from this one. Neither field is written to a file.
    stored._attn_implementation = stored._experts_implementation = "eager"
    model.config = stored  # Building has changed the other.
    return model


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
