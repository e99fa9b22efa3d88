"""What an export puts into a model directory beside the weights: configs, and a tokenizer.

*Assets* are a model directory's files other than its weights.
"""

import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from dcp_ext.errors import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    some_of,
)
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.full_state.export_plan import Distributed
from dcp_ext.full_state.from_pretrained import LoadRules
from dcp_ext.full_state.safetensors_files import Replacement
from dcp_ext.state.pretrained import ADAPTER_CONFIG, CONFIG, Description
from dcp_ext.tensors.buffers import checksum_of
from dcp_ext.tensors.views import DTYPE_NAMES

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|distcp|tmp)$"
    r"|\.index(\.\w+)?\.json$",
    re.IGNORECASE,
)
_PREPROCESSORS = {
    "tokenizer": re.compile(
        r"tokenizer|vocab|merges\.txt|special_tokens_map|added_tokens|chat_template|\.(model|spm)$"
    ),
    "processor": re.compile(r"^\w*processor_config\.json$"),
}
_OF_A_COMPONENT = re.compile(r"config\.json$|\.jinja$")
_MODULES = "modules.json"  # sentence-transformers' list of the folders that it needs
_LANGUAGE_MODEL = "language_model"  # a speech decoder's folder, which has no config


class ModelFiles(NamedTuple):
    """What a model brings to its directory."""

    name: str  # of the weights' file
    tensors: dict[str, Distributed]
    configs: dict[str, bytes]
    defaults: frozenset[str] = frozenset()  # the configs that give way to an asset of their name


class _Module(msgspec.Struct):
    """An entry of sentence-transformers' list."""

    path: str


def plan_directory(
    directory: Directory, files: ModelFiles, assets: Mapping[str, bytes], max_shard_size: int
) -> Replacement:
    """Plans the export, or refuses it if the directory would not open as the exported model."""
    present, is_adapter = directory.names(), files.name == ADAPTER_WEIGHTS
    if own := sorted(filter(names.is_dcps, present)):
        raise CheckpointExistsError(
            f"{directory.url!r} has a checkpoint's files, such as {own[0]!r}, so it cannot be a "
            "model directory too. Save to a folder in it, or elsewhere."
        )
    if (rival := CONFIG if is_adapter else ADAPTER_CONFIG) in present:
        raise CheckpointExistsError(
            f"{directory.url!r} has a file {rival!r}, so from_pretrained would combine the export "
            f"with the {'model' if is_adapter else 'adapter'} that is there. Save elsewhere, or "
            "remove that file."
        )
    configs = {k: v for k, v in files.configs.items() if not (k in files.defaults and k in assets)}
    beside: dict[str, bytes | None] = {**assets, **configs}
    if is_adapter:
        beside.pop(CONFIG, None)
        max_shard_size = sys.maxsize  # PEFT reads only one file.
    elif CONFIG in beside and (unmerged := [k for k in files.tensors if ".base_layer." in k]):
        raise StateMismatchError(
            f"{some_of(unmerged)} lie under adapters, where from_pretrained would not find them. "
            "Export the PeftModel to get the adapter, or call merge_and_unload() first."
        )
    if not files.configs and (CONFIG in assets or CONFIG in present):
        _check_config_fits(assets.get(CONFIG) or directory.read(CONFIG), files.tensors)
    for kind in _PREPROCESSORS:
        beside = _with_the_right(kind, directory, beside)
    return Replacement(directory, files.name, files.tensors, max_shard_size, beside)


def _check_config_fits(config: bytes, keys: Collection[str]) -> None:
    """Refuses tensors that came without a model, if their directory would open without them."""
    if b'"_diffusers_version"' in config:
        raise StateMismatchError(
            f"The {CONFIG} is of diffusers, whose models only save_full exports. Pass it the model "
            "itself, after restoring the step."
        )
    try:
        described = Description.of_files({CONFIG: config})
        model = described.on_meta() if described else None
        fits = model is None or LoadRules(model).finds_any(keys)
    except Exception:  # Without transformers, or without that class in it, nobody can tell.
        return
    if not fits:
        raise StateMismatchError(
            f"The {CONFIG} is of a {type(model).__name__}, which has no place for any of "
            f"{some_of(keys)}, so it would open with random weights. Export the transformers model "
            "itself, and not a dict or a wrapper that holds it. Or export without that config."
        )


def _with_the_right(
    kind: str, directory: Directory, beside: dict[str, bytes | None]
) -> dict[str, bytes | None]:
    """Keeps a tokenizer or processor that the user has saved for this model, as with added tokens.

    Its files override each other, so those of two are never mixed. None removes a file.
    """
    is_of_kind, note = _PREPROCESSORS[kind].search, f".{kind}_checksum"  # of the last export's
    copied = {name: each for name, each in sorted(beside.items()) if is_of_kind(name)}
    if not copied:
        return beside
    present = directory.file_names()
    own = [name for name in present if is_of_kind(name) and name != note]
    sums = [(name, checksum_of(each or b"")) for name, each in copied.items()]
    beside = beside | {note: (source := f"{checksum_of(repr(sums).encode()):016x}".encode())}
    if all(directory.read(name) == copied.get(name) for name in own):
        return beside
    if note in present and directory.read(note) != source:  # It is another model's.
        return dict.fromkeys(own) | beside
    if note not in present and any(map(_WEIGHTS.search, present)):
        raise CheckpointExistsError(
            f"{directory.url!r} has weights, and a {kind} that differs from the one among the "
            f"assets. To keep it, export without assets. To replace it, remove {some_of(own)}."
        )
    return {name: each for name, each in beside.items() if name not in copied}


def assets_in(directory: Directory, dtype: torch.dtype | None) -> dict[str, bytes]:
    """Reads a model directory's assets. Its config is given `dtype`."""
    if not directory.file_names():
        raise CheckpointNotFoundError(f"assets_from: there are no files in {directory.url!r}.")
    assets = {
        name: directory.read(name)
        for name in directory.file_names()
        if not (name[0] == "." or name == ADAPTER_CONFIG or names.is_dcps(name))
        and not _WEIGHTS.search(name)
    }
    try:
        modules = msgspec.json.decode(assets.get(_MODULES, b"[]"), type=list[_Module])
        if CONFIG in assets:
            assets[CONFIG] = adapted_config(assets[CONFIG], dtype)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise CorruptCheckpointError(f"A config in {directory.url!r} is bad: {error}.") from None
    needed = {_LANGUAGE_MODEL, *(module.path for module in modules)}
    for name in sorted({*directory.names()} - {*directory.file_names()}):
        folder = directory.child(name)
        if name in needed or (name[0] != "." and _is_component(folder.file_names())):
            assets.update(_files_below(folder, name))
    return assets


def adapted_config(text: bytes, dtype: torch.dtype | None) -> bytes:
    """Returns a `config.json` that fits the exported weights."""
    old = json.loads(text)
    # That key sends `from_pretrained` to another file.
    new = {key: old[key] for key in old if key != "transformers_weights"}
    new = _with_dtype(new, dtype) if dtype else new
    return text if new == old else json.dumps(new, indent=2).encode() + b"\n"


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Sets `dtype` in a model's config and its parts. A quantizer's means something else."""
    changed = dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, DTYPE_NAMES[dtype])
    parts = {k: v for k, v in config.items() if isinstance(v, dict) and "model_type" in v}
    return config | changed | {name: _with_dtype(part, dtype) for name, part in parts.items()}


def _is_component(files: list[str]) -> bool:
    """Whether a folder holds, say, a second tokenizer, and not logs or other weights."""
    is_other = any(_WEIGHTS.search(name) or names.is_dcps(name) for name in files)
    return not is_other and any(map(_OF_A_COMPONENT.search, files))


def _files_below(folder: Directory, path: str) -> Iterator[tuple[str, bytes]]:
    files = folder.file_names()
    for name in folder.names():
        if name[0] != "." and name in files:
            yield f"{path}/{name}", folder.read(name)
        elif name[0] != "." and not folder.child(name).is_link():
            yield from _files_below(folder.child(name), f"{path}/{name}")
