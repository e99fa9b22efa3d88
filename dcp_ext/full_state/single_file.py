"""Whole tensors at one path: a file, whose suffix chooses its format, or a model directory."""

import functools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import torch

from dcp_ext.distributed.point_to_point import TensorChannel
from dcp_ext.engine.safetensors_catalog import entry_of, read_safetensors
from dcp_ext.errors import CheckpointExistsError, CheckpointNotFoundError, some_of, warn
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.fs.locations import Locations, PathLike, shown, split_name
from dcp_ext.full_state import safetensors_files, torch_file
from dcp_ext.full_state.export import Export
from dcp_ext.full_state.export_plan import Distributed, Part
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.tree import Tree, flattened
from dcp_ext.tensors.views import DTYPE_NAMES

DEFAULT_SHARD_SIZE = 5 * 10**9

_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|distcp|tmp)$"
    r"|\.index\.json$|^\.|^adapter_config\.json$",
    re.IGNORECASE,
)
_ADAPTER = "adapter_config.json"
_TEMPLATES = "additional_chat_templates"  # the one folder that a tokenizer has


def kind_of(path: PathLike) -> Literal["safetensors", "pt"] | None:
    name = split_name(path)[1]
    if names.is_safetensors(name):
        return "safetensors"
    return "pt" if name.lower().endswith((".pt", ".pth", ".bin")) else None


class SingleFile:
    """It need not exist yet. A safetensors file may be an index and its shards."""

    def __init__(
        self, path: PathLike, locations: Locations, *, is_directory: bool | None = None
    ) -> None:
        self.url, self._path, self._locations = os.fspath(shown(path)), path, locations
        self.is_directory = kind_of(path) is None if is_directory is None else is_directory
        self.kind = "safetensors" if self.is_directory else kind_of(path) or "safetensors"
        parent, name = (path, names.MODEL) if self.is_directory else split_name(path)
        self.name = name.removesuffix(names.INDEX_SUFFIX)
        self.directory = locations.open(parent, path)

    @classmethod
    def named(cls, path: PathLike, options: Mapping[str, Any]) -> "SingleFile | None":
        """If `path` has a file's suffix and is no directory."""
        file = cls(path, Locations(options, None, None)) if kind_of(path) else None
        return None if not file or file.directory.has_directory(file.name) else file

    @classmethod
    def existing(cls, path: PathLike, options: Mapping[str, Any]) -> "SingleFile | None":
        """As `named`, or else if `path` is a model directory."""
        if file := cls.named(path, options):
            return file
        file = cls(path, Locations(options, None, None), is_directory=True)
        is_checkpoint = file.directory.size(names.METADATA) is not None
        return (
            None if is_checkpoint or not names.is_model_directory(file.directory.names()) else file
        )

    def sizes(self) -> dict[str, int]:
        """The files that it consists of now: none, if it does not exist."""
        is_torch = self.kind == "pt"
        files = [self.name] if is_torch else safetensors_files.files_of(self.directory, self.name)
        return {name: size for name in files if (size := self.directory.size(name)) is not None}

    def identities(self, catalog: Catalog) -> dict[str, object]:
        found: dict[str, object] = {}
        files = [*{entry_of(self.directory, self.name), *catalog.raw_files}]
        self.directory.for_each(
            files, lambda name: found.update({name: self.directory.identity(name)})
        )
        return found

    def catalog(self) -> Catalog:
        """Of safetensors."""
        if self.is_directory and not names.is_model_directory(present := self.directory.names()):
            if any(map(names.is_dcps, present)):
                why = "it has a checkpoint's files. Load those with dcp.load or Checkpointer"
            elif weights := sorted(filter(kind_of, present)):
                why = f"it has no {names.MODEL} and no index of it, only {some_of(weights)}"
            else:
                why = (
                    f"it has no {names.MODEL}" if present else "the path is empty or does not exist"
                )
            raise CheckpointNotFoundError(f"There is no model in {self.url!r}: {why}.")
        return read_safetensors(self.directory, self.name)

    def read(self, *, trust_pickle: bool = False, check: bool = True) -> Tree:
        """The state, with a `LazyTensor` for each dense tensor. `check` reads a zip's CRCs."""
        if self.kind == "pt":
            return torch_file.read(self.directory, self.name, trust=trust_pickle, check=check)
        catalog = self.catalog()
        return safetensors_files.tensors_of(catalog, ItemReader(catalog, [self.directory]))

    def write(
        self, tree: Tree, max_shard_size: int, beside: Mapping[str, bytes] | None = None
    ) -> None:
        """From `LazyTensor`s, in one process. A reader, or a crash, finds the old or the new."""
        if self.kind == "pt":
            torch_file.write(self.directory, self.name, tree)
            return
        safetensors_files.check_can_hold(flat := flattened(tree))
        distinct = list(dict.fromkeys(flat.values()))
        held = {
            each: Distributed(
                each.dtype,
                each.shape,
                (Part.of_shard(Box.whole(each.shape), (0, n)),) * bool(each.size),
            )
            for n, each in enumerate(distinct)
        }
        read = functools.lru_cache(1)(lambda number: distinct[number].read())
        export = Export(TensorChannel(None), self.directory, read, reads_lazily=True)
        tensors = {key: held[each] for key, each in flat.items()}
        replacement = self.begin(tensors, max_shard_size, beside or {})
        with replacement.writing():
            export.write(replacement.files, replacement.write_other_files)
        replacement.commit()

    def begin(
        self, tensors: Mapping[str, Distributed], max_shard_size: int, beside: Mapping[str, bytes]
    ) -> safetensors_files.Replacement:
        """Plans the safetensors, and the files that go `beside` them."""
        present = self.directory.names() if self.is_directory else []
        if own := sorted(filter(names.is_dcps, present)):
            raise CheckpointExistsError(
                f"{self.url!r} has a checkpoint's files, such as {own[0]!r}, so it cannot be a "
                "model directory too. Save to a folder in it, or elsewhere."
            )
        if _ADAPTER in present:
            warn(f"{self.url!r} has an {_ADAPTER}, so transformers will load that adapter too.")
        return safetensors_files.Replacement(
            self.directory, self.name, tensors, max_shard_size, beside
        )

    def generation_config(self) -> bytes | None:
        with suppress(MissingFileError):
            return self.directory.read("generation_config.json") if self.is_directory else None
        return None

    def assets_of(self, source: PathLike, dtype: torch.dtype | None) -> dict[str, bytes]:
        return self.assets_in(self._locations.open(source, self._path), dtype)

    @staticmethod
    def assets_in(directory: Directory, dtype: torch.dtype | None) -> dict[str, bytes]:
        """The files of a model directory but its weights. Its config is given `dtype`."""
        if not (present := directory.names()):
            raise CheckpointNotFoundError(f"assets_from: there are no files in {directory.url!r}.")
        files = directory.file_names()
        if _TEMPLATES in present:
            files += (f"{_TEMPLATES}/{name}" for name in directory.child(_TEMPLATES).file_names())
        wanted = (name for name in files if not (_WEIGHTS.search(name) or names.is_dcps(name)))
        assets = {name: directory.read(name) for name in wanted}
        if dtype and "config.json" in assets:
            config = json.loads(
                assets["config.json"], object_hook=lambda of: _with_dtype(of, dtype)
            )
            assets["config.json"] = json.dumps(config, indent=2).encode() + b"\n"
        return assets


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, DTYPE_NAMES[dtype])
