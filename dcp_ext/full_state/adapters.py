"""PEFT's adapters: their keys in the model and in a file, and what new ones start with."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from dcp_ext.compat.internals import without_weights
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import modules_by_prefix, plain_names
from dcp_ext.state.pretrained import Pretrained, is_a
from dcp_ext.tensors.tree import TensorStub
from dcp_ext.version import release_of

_TUNER = "peft.tuners.tuners_utils", "BaseTunerLayer"
_WRAPPER = "peft.utils.other", "AuxiliaryTrainingWrapper"
_LORA = "peft.tuners.lora.layer", "LoraLayer"
_USE_THEIRS = "Use PEFT's own save_pretrained and from_pretrained, on a whole model."
# These neither read nor change the base model's weights, as PiSSA and others do.
_PLAIN_INITS = (True, False, "gaussian")
# Settings that show in the keys and shapes, or that do not change what a loaded adapter computes.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "modules_to_save"),
    *("target_modules", "target_parameters", "task_type", "lora_dropout", "runtime_config"),
}


class BaseKey(NamedTuple):
    """A tensor's key in the model without adapters."""

    key: str
    is_copy: bool  # which `modules_to_save` trains in the original's place


def base_keys(model: nn.Module, base: nn.Module, keys: Collection[str]) -> dict[str, BaseKey]:
    """Returns what `base` called each of `model`'s keys before PEFT. Adapters' keys are absent."""
    modules = list(modules_by_prefix(model))
    prefix = next(at for at, module in modules if module is base)
    tuners = {at for at, module in modules if is_a(module, _TUNER)}
    wrappers = {at for at, module in modules if is_a(module, _WRAPPER)}
    found = {}
    for key in (key for key in keys if key.startswith(prefix)):
        at, kept, is_copy = prefix, [], False
        parts = iter(key.removeprefix(prefix).split("."))
        for part in parts:
            if at in tuners and part != "base_layer":
                break
            if at in wrappers and part == "modules_to_save":
                part, is_copy = f"{part}.{next(parts)}", True  # with the adapter's name
            elif at not in tuners and at not in wrappers:
                kept.append(part)
            at += f"{part}."
        else:
            found[key] = BaseKey(".".join(kept), is_copy)
    return found


def keys_in_files(
    pretrained: Pretrained, keys: Collection[str], *, is_saving: bool
) -> dict[str, str]:
    """Returns the key that an adapter's file has for each tensor that PEFT would put there.

    On saving, those may include embeddings, such as resized ones.
    """
    from peft import get_peft_model_state_dict

    model, config = pretrained.model, pretrained.adapter_config
    name = next(name for name, each in model.peft_config.items() if each is config)
    plain, compiled = plain_names(model), _compiled_paths(model)
    stand_ins, by_id = {}, {}
    for key in keys:
        path, _, attribute = key.rpartition(".")
        if path not in compiled and name in key.split("."):
            raise StateMismatchError(
                f"{key!r} is in a layer that rank 0 lacks, so PEFT cannot name it. {_USE_THEIRS}"
            )
        stand_in = stand_ins[key] = torch.empty(0, device="meta")
        stand_ins[f"{compiled.get(path, path)}.{attribute}".lstrip(".")] = stand_in
        by_id[id(stand_in)] = key
    refusal = f"PEFT computes what it stores of this {type(config).__name__}"
    try:
        chosen = get_peft_model_state_dict(
            model, stand_ins, name, save_embedding_layers="auto" if is_saving else False
        )
    except (RuntimeError, NotImplementedError, IndexError) as error:  # It has asked for values.
        raise StateMismatchError(f"{refusal} ({error}). {_USE_THEIRS}") from error
    if computed := [key for key, each in chosen.items() if id(each) not in by_id]:
        raise StateMismatchError(f"{refusal}: {some_of(computed)}. {_USE_THEIRS}")
    return {by_id[id(each)]: plain(key) for key, each in chosen.items()}


def prefix_in_files(pretrained: Pretrained) -> str:
    """Returns what files add to those keys. They have a PeftModel's, even after `add_adapter`."""
    return "" if pretrained.library == "peft" else "base_model.model."


def _compiled_paths(model: nn.Module) -> dict[str, str]:
    """Returns each module's path as PEFT looks for it, which keeps what `torch.compile` adds."""
    plain, paths = plain_names(model), {}
    for path, _ in model.named_modules(remove_duplicate=False):
        kept = [part for part in path.split(".") if part == "_orig_mod" or plain(part)]
        paths[plain(path)] = ".".join(kept)
    return paths


def check_not_merged(model: nn.Module) -> None:
    """Refuses a merged adapter, which its layer ignores, and later subtracts from the base."""
    if any(is_a(each, _TUNER) and each.merged for each in model.modules()):
        raise StateMismatchError("The model's adapter is merged. Call unmerge_adapter() first.")


def check_same_settings(url: str, own: Any, saved: Mapping[str, Any]) -> None:
    """Refuses an adapter whose weights would mean something else here, as with another alpha."""
    from peft import PeftConfig

    ours, theirs = _settings(own), _settings(PeftConfig.from_peft_type(**saved))
    for name in ours:
        if ours[name] != theirs.get(name):
            raise StateMismatchError(
                f"The adapter in {url!r} has {name}={theirs.get(name)!r}, and the model's has "
                f"{ours[name]!r}. Build the model with PeftConfig.from_pretrained of that path."
            )


def check_needs_no_upgrade(url: str, saved: Mapping[str, Any], keys: Collection[str]) -> None:
    """Refuses an older adapter of `nn.MultiheadAttention`, whose values PEFT doubles on loading."""
    installed = release_of(sys.modules["peft"].__version__)
    is_older = release_of(saved.get("peft_version") or "0.0") < (0, 22) <= installed
    if is_older and (changed := [key for key in keys if ".base_layer.out_proj.lora_B." in key]):
        raise StateMismatchError(
            f"The adapter in {url!r} is from before PEFT 0.22, which changed the meaning of "
            f"{some_of(changed)}. Load it with PeftModel.from_pretrained once, and save that."
        )


def fresh_adapters(model: Any, wanted: Mapping[str, TensorStub]) -> dict[str, torch.Tensor]:
    """Returns what `get_peft_model` would put into the wanted tensors, if they are plain LoRA's."""
    plain, fresh = plain_names(model), dict[str, torch.Tensor]()
    for path, layer in model.named_modules():
        for name, config in model.peft_config.items() if is_a(layer, _LORA) else ():
            if not _is_plain_lora(config) or name in layer.lora_variant:
                continue
            twin: Any = without_weights(layer)
            own = {}
            for key, _ in list(twin.named_parameters()):
                if name in key.split(".") and (stub := wanted.get(plain(f"{path}.{key}"))):
                    owner, _, attribute = key.rpartition(".")
                    if not owner.startswith("base_layer"):
                        own[plain(f"{path}.{key}")] = tensor = nn.Parameter(stub.empty())
                        setattr(twin.get_submodule(owner), attribute, tensor)
            if name in twin.lora_A:
                twin.lora_A[name].reset_parameters()
                twin.lora_B[name].reset_parameters()
            elif not config.init_lora_weights:  # An embedding's start is its constructor's alone.
                continue
            twin.reset_lora_parameters(name, config.init_lora_weights)
            fresh |= {key: tensor.detach() for key, tensor in own.items()}
    return fresh


def _is_plain_lora(config: Any) -> bool:
    is_tied = getattr(config, "ensure_weight_tying", False)
    return config.peft_type == "LORA" and config.init_lora_weights in _PLAIN_INITS and not is_tied


def _settings(config: Any) -> dict[str, Any]:
    settings = {k: v for k, v in dataclasses.asdict(config).items() if k not in _HARMLESS}
    if settings.get("init_lora_weights") in _PLAIN_INITS:
        settings["init_lora_weights"] = True
    return settings
