"""One safetensors file, or Hugging Face's index and shards: their names, and their commit."""

import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from dcp_ext.engine.safetensors_catalog import entry_of, read_index
from dcp_ext.errors import CorruptCheckpointError, StorageError, logger, some_of
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.names import INDEX_SUFFIX, is_index
from dcp_ext.format.safetensors_header import can_hold
from dcp_ext.fs.directory import Directory, temporary_name
from dcp_ext.full_state.export import PlannedFile
from dcp_ext.full_state.export_plan import Distributed
from dcp_ext.load.item_reader import ItemReader
from dcp_ext.tensors.tree import SliceableTensor


def files_of(directory: Directory, name: str) -> list[str]:
    entry = entry_of(directory, name)
    return [entry, *_indexed_shards(directory, name)] if is_index(entry) else [name]


def tensors_of(catalog: Catalog, reader: ItemReader) -> dict[str, SliceableTensor]:
    """Tied keys have one object."""
    known: dict[object, SliceableTensor] = {}
    tensors = {}
    for key in catalog.keys:
        [item], entry = catalog.originals_of(key), catalog.tensor_entry(key)
        assert entry
        read = functools.partial(reader.assemble, key)
        lazy = SliceableTensor(entry.properties.dtype, tuple(entry.size), read, read)
        place = (item.location.relative_path, item.location.offset) if lazy.size else key
        tensors[key] = known.setdefault(place, lazy)
    return tensors


def check_can_hold(tensors: Mapping[str, Any]) -> None:
    if unfit := [key for key, value in tensors.items() if not can_hold(key, value)]:
        raise ValueError(
            f"A safetensors file holds only dense tensors of common dtypes, and {some_of(unfit)} "
            "are something else. Leave them out, or save to a .pt file."
        )


class Replacement:
    """The files that are to replace `name`. Until `commit`, a reader finds the old ones.

    The commit is the appearance of the one new file; or that of the new index; or, if there was a
    single file, its removal.
    """

    def __init__(
        self,
        directory: Directory,
        name: str,
        tensors: Mapping[str, Distributed],
        limit: int,
        beside: Mapping[str, bytes | None],
    ) -> None:
        if is_index(name):
            raise ValueError(f"{name!r} is the index of a variant, which can only be loaded.")
        self._directory, self._name, self._beside = directory, name, beside
        first_keys = {tensor: key for key, tensor in [*tensors.items()][::-1]}
        ties = {key: first_keys[each] for key, each in tensors.items() if first_keys[each] != key}
        shards = _partition({key: each for key, each in tensors.items() if key not in ties}, limit)
        directory.prepare()
        directory.check_can_publish(lambda: temporary_name(name))
        # An index may name any file. Only those named as shards are taken to be its own.
        stem = name.rpartition(".")[0]
        is_shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+(-[0-9a-f]+)?\.safetensors").fullmatch
        self._replaced = list(filter(is_shard, _indexed_shards(directory, name)))
        names = [name]
        if len(shards) > 1:
            stems = [f"{stem}-{n:05}-of-{len(shards):05}" for n in range(1, len(shards) + 1)]
            # The old index must find its own shards until the new one replaces it.
            taken = {*self._replaced, *directory.names()}
            is_taken = any(f"{each}.safetensors" in taken for each in stems)
            tag = f"-{secrets.token_hex(4)}" if is_taken else ""
            names = [f"{each}{tag}.safetensors" for each in stems]
        self.files = {
            file: PlannedFile(
                # Widest elements first, which keeps every tensor aligned without gaps.
                dict(sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize)),
                {key: kept for key, kept in ties.items() if kept in shard},
                len(shards) > 1,
            )
            for file, shard in zip(names, shards, strict=True)
        }
        self._weight_map = {key: file for file, of in zip(names, shards, strict=True) for key in of}

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(StorageError):
                for file in self.files.keys() - {self._name}:
                    self._directory.remove(file)
            raise

    def write_other_files(self) -> None:
        """As late as can be, since a new config may not fit the old weights. None removes one."""
        for name, content in self._beside.items():
            *folders, base = name.split("/")
            directory = self._directory
            for folder in folders:
                (directory := directory.child(folder)).prepare()
            if content is None:
                directory.remove(base)
            else:
                directory.replace(base, content)

    def commit(self) -> None:
        directory, index_name, obsolete = self._directory, self._name + INDEX_SUFFIX, self._replaced
        if self._name in self.files:
            obsolete = [index_name, *obsolete]
        else:
            total = sum(file.data_size for file in self.files.values())
            index = {"metadata": {"total_size": total}, "weight_map": self._weight_map}
            directory.replace(index_name, json.dumps(index, indent=2).encode())
            directory.remove(self._name)
        try:
            for old in obsolete:
                directory.remove(old)
        except StorageError as error:
            logger.warning("The file is written, but an old shard was left behind. %s", error)


def _indexed_shards(directory: Directory, name: str) -> list[str]:
    with suppress(CorruptCheckpointError):
        return sorted({*(read_index(directory, name) or {}).values()})
    return []


def _partition(tensors: dict[str, Distributed], limit: int) -> list[dict[str, Distributed]]:
    shards: list[dict[str, Distributed]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if shards[-1] and size + tensor.size > limit:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.size
    return shards
