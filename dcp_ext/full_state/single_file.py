"""One file of either format, which its suffix chooses."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from dcp_ext.errors import StorageError
from dcp_ext.fs.locations import Locations, PathLike, normalise, shown, split_query
from dcp_ext.full_state import safetensors_files, torch_file
from dcp_ext.tensors.tree import Tree

DEFAULT_SHARD_SIZE = 5 * 10**9

_KINDS: dict[str, Literal["safetensors", "pt"]] = {
    ".safetensors": "safetensors",
    f".safetensors{safetensors_files.INDEX_SUFFIX}": "safetensors",
    ".pt": "pt",
    ".pth": "pt",
    ".bin": "pt",
}


def _split(path: PathLike) -> tuple[Path | str, str]:
    path = normalise(path)
    if isinstance(path, Path):
        return path.parent, path.name
    address, query = split_query(path)
    service, _, rest = address.partition("://")
    parent, slash, name = rest.rpartition("/")
    return f"{service}://{parent or slash}{query}", name


def kind_of(path: PathLike) -> Literal["safetensors", "pt"] | None:
    name = _split(path)[1].lower()
    return next((kind for suffix, kind in _KINDS.items() if name.endswith(suffix)), None)


class SingleFile:
    """A file that need not exist yet. A safetensors file may be an index and its shards."""

    def __init__(self, path: PathLike, storage_options: Mapping[str, Any] | None) -> None:
        self.url = os.fspath(shown(path))
        if (kind := kind_of(path)) is None:
            raise ValueError(
                f"{self.url!r} must end in .safetensors, .pt, .pth or .bin: the suffix chooses "
                "the format."
            )
        self.kind = kind
        parent, name = _split(path)
        self.name = name.removesuffix(safetensors_files.INDEX_SUFFIX)
        self.directory = Locations(storage_options, None, None).open(parent, parent)

    def is_directory(self) -> bool:
        """Some frameworks give a checkpoint's directory a file's suffix."""
        with suppress(StorageError):
            return bool({*self.directory.child(self.name).names()} - {self.name})
        return False

    def sizes(self) -> dict[str, int]:
        """The files that it consists of now: none, if it does not exist."""
        is_torch = self.kind == "pt"
        names = [self.name] if is_torch else safetensors_files.files_of(self.directory, self.name)
        return {name: size for name in names if (size := self.directory.size(name)) is not None}

    def read(self, *, trust_pickle: bool = False, check: bool = True) -> Tree:
        """The state, with a `LazyTensor` for each dense tensor. `check` reads a zip's CRCs."""
        if self.kind == "pt":
            return torch_file.read(self.directory, self.name, trust=trust_pickle, check=check)
        return safetensors_files.read(self.directory, self.name)

    def write(self, tree: Tree, max_shard_size: int = DEFAULT_SHARD_SIZE) -> None:
        """Reads each `LazyTensor` once. A reader, or a crash, finds the old state or the new."""
        if self.kind == "pt":
            torch_file.write(self.directory, self.name, tree)
        else:
            safetensors_files.write(self.directory, self.name, tree, max_shard_size)
