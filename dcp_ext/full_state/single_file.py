"""Whole tensors at one path: a file, whose suffix chooses its format, or a model directory."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from dcp_ext.engine.safetensors_catalog import entry_of, read_safetensors
from dcp_ext.errors import CheckpointNotFoundError, some_of
from dcp_ext.format import names
from dcp_ext.format.catalog import Catalog
from dcp_ext.fs.directory import Directory, MissingFileError
from dcp_ext.fs.locations import Locations, PathLike, shown, split_name
from dcp_ext.full_state import safetensors_files, torch_file
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.tensors.tree import Tree

DEFAULT_SHARD_SIZE = 5 * 10**9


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

    def generation_config(self) -> bytes | None:
        with suppress(MissingFileError):
            return self.directory.read("generation_config.json") if self.is_directory else None
        return None

    def other_directory(self, path: PathLike) -> Directory:
        """Opens `path` with the same storage options."""
        return self._locations.open(path, self._path)
