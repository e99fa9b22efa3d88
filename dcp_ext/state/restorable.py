"""Finds the parts of a model whose state dict would not bring its weights back.

Other libraries are recognised by the attributes that they leave, so none of them is imported.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

from dcp_ext.compat.internals import has_own_loader, has_own_saver, is_whole_tensor
from dcp_ext.errors import StateMismatchError, some_of
from dcp_ext.state.parameters import plain_names
from dcp_ext.tensors.shards import dense_parts
from dcp_ext.tensors.tree import dotted, leaves
from dcp_ext.tensors.views import is_dense

_PARTITIONED = (
    "DeepSpeed's ZeRO-3 has partitioned the values, and left empty stand-ins. Use the engine's "
    "own checkpoints, or save within deepspeed.zero.GatheredParameters."
)
_OFFLOADED = (
    "accelerate has offloaded the values, and left stand-ins on the meta device. Build the model "
    "without offloading, or leave out a frozen base with TrainState(trainable_only=True)."
)
_FOUR_BITS = (
    "the values are quantized to 4 bits by bitsandbytes, whose load_state_dict does not take the "
    "scales back. Leave out the frozen base with TrainState(trainable_only=True), or dequantize it."
)
_ONE_WAY = (
    "a state dict hook or override has made the values, and nothing turns them back into the "
    "model's. Give the module a load_state_dict pre-hook or a _load_from_state_dict that does. "
    "To only export them, pass model.state_dict()."
)


def unrestorable(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, str]:
    """Returns the plain names that a load would not restore, each with the reason.

    `state_dict` is the model's own. If it is empty, only stand-ins are found.
    """
    found = [*_one_way_keys(model, state_dict), *_stand_ins(model)]
    if not found:
        return {}
    plain = plain_names(model)
    return {plain(key): reason for key, reason in found}


def refuse_unrestorable(reasons: Mapping[str, str], stored: Container[str] | None = None) -> None:
    """Raises if any name that `unrestorable` has found is `stored`. By default, all are."""
    names = [name for name in reasons if stored is None or name in stored]
    if names:
        reason = reasons[names[-1]]  # Stand-ins come last, and have the more exact reasons.
        alike = [name for name in names if reasons[name] == reason]
        raise StateMismatchError(f"Cannot save or restore the model's {some_of(alike)}: {reason}")


def refuse_stand_ins_in(state_dict: Any, members: Iterable[object]) -> None:
    """Raises if the state dict of a user's object has stand-ins of a model among its `members`."""
    for model in members:
        if isinstance(model, nn.Module) and (reasons := unrestorable(model, {})):
            refuse_unrestorable(reasons, _names_in(state_dict, model))


def prepare_for_load(model: nn.Module, state_dict: Any) -> None:
    """Makes what other libraries keep beside the parameters follow a load of `state_dict`."""
    gathered = [key for key, parameter in model.named_parameters() if hasattr(parameter, "ds_id")]
    if gathered and not _names_in(state_dict, model).isdisjoint(map(plain_names(model), gathered)):
        raise StateMismatchError(
            "The model has gathered copies of the parameters of DeepSpeed's ZeRO-3, which would "
            "drop the loaded values. Restore the model before DeepSpeed partitions it."
        )
    for module in model.modules():
        cache: Any = vars(module).get("state")
        weight: Any = getattr(module, "weight", None) if hasattr(cache, "SCB") else None
        if not hasattr(weight, "SCB"):  # It is not bitsandbytes' 8-bit layer.
            continue
        if cache.has_fp16_weights:
            cache.CB = None  # the old weights, quantized
        elif weight.SCB is None:
            weight.SCB = cache.SCB  # Its first forward pass moved them from where it loads them.


def mode_for_load(state_dict: Any) -> AbstractContextManager[object]:
    """A model that was built in inference mode, as an engine's is, can change only in that mode."""
    tensors = (part for _, each in leaves(state_dict) for part in dense_parts(each))
    return torch.inference_mode() if any(each.is_inference() for each in tensors) else nullcontext()


def is_extra_state(name: object) -> bool:
    return str(name).rpartition(".")[2] == "_extra_state"


def live_tensors(model: nn.Module, *, recurse: bool = True) -> dict[str, torch.Tensor]:
    """Returns its parameters and buffers, under every name that they have."""
    parameters = model.named_parameters(recurse=recurse, remove_duplicate=False)
    return dict(chain(parameters, model.named_buffers(recurse=recurse, remove_duplicate=False)))


def _names_in(state_dict: Any, model: nn.Module) -> set[str]:
    """Returns every ending of every key, since the model's may be under any prefix."""
    plain, names = plain_names(model), set[str]()
    for path, _ in leaves(state_dict):
        steps = dotted(path).split(".")
        names.update(plain(".".join(steps[start:])) for start in range(len(steps)))
    return names


def _stand_ins(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Yields the keys of tensors that do not hold their values, or not all of them."""
    offloading: list[str] = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if "_hf_hook" in vars(module):
            offloading.append(prefix)
        # FSDP replaces the weight by a plain one, and then only the module has the scales.
        if _has_four_bit_scales(module):
            yield f"{prefix}weight", _FOUR_BITS
    for key, parameter in model.named_parameters(remove_duplicate=False):
        marks = vars(parameter)
        if "ds_id" in marks and parameter.shape != marks.get("ds_shape"):
            yield key, _PARTITIONED
        elif _has_four_bit_scales(parameter):
            yield key, _FOUR_BITS
        elif offloading and parameter.is_meta and key.startswith(tuple(offloading)):
            yield key, _OFFLOADED


def _has_four_bit_scales(holder: object) -> bool:
    return hasattr(vars(holder).get("quant_state"), "absmax")


def _one_way_keys(model: nn.Module, state_dict: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the keys that a module has added or changed, though only torch's code loads them."""
    is_overridden = type(model).load_state_dict is not nn.Module.load_state_dict
    if is_overridden or not state_dict or not any(map(has_own_saver, model.modules())):
        return
    plain = plain_names(model)
    modules = model.named_modules(remove_duplicate=False)
    loaders = {plain(path) for path, module in modules if has_own_loader(module)}
    live = {plain(key): tensor for key, tensor in live_tensors(model).items()}
    added = {}
    for key, value in state_dict.items():
        name = plain(key)
        steps = name.split(".")
        owners = (".".join(steps[:end]) for end in range(len(steps)))
        if is_extra_state(name) or not loaders.isdisjoint(owners):
            continue
        if name in live:
            if not _has_values_of(value, live[name]):
                yield key, _ONE_WAY
        elif not isinstance(value, str | int):  # A label, such as a version, is compared on load.
            added[key] = value
    # The model's own memory is loaded in place, under whatever name.
    attributes = (each for module in model.modules() for each in vars(module).values())
    memory = _storages(chain(live.values(), attributes)) if added else set()
    for key, value in added.items():
        if not (isinstance(value, torch.Tensor) and _storages([value]) <= memory):
            yield key, _ONE_WAY


def _storages(values: Iterable[Any]) -> set[int]:
    parts = chain.from_iterable(map(dense_parts, values))
    return {part.untyped_storage().data_ptr() for part in parts if part.numel()}


def _has_values_of(value: Any, tensor: torch.Tensor) -> bool:
    """Whether `value` is `tensor` or a copy, which may have another device or precision."""
    if not isinstance(value, torch.Tensor):
        return False
    if not (is_dense(value) and is_whole_tensor(value) and is_dense(tensor)):
        # If a hook has gathered or unpacked it, the tensor's own class copies it back.
        is_converted = type(value) is not type(tensor)
        return is_converted or all(map(_has_values_of, dense_parts(value), dense_parts(tensor)))
    if value.is_meta or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return True  # These are refused for having no values.
    if value.shape != tensor.shape:
        return False
    if (value.data_ptr(), value.stride()) == (tensor.data_ptr(), tensor.stride()):
        return True
    expected = tensor.detach().to(value.device, value.dtype)
    return bool(((value == expected) | (value.isnan() & expected.isnan())).all())
