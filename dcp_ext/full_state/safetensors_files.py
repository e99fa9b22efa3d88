"""One safetensors file, or Hugging Face's index and shards: their names, and their commit."""

import functools
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dcp_ext.engine.discovery import entry_of, read_index
from dcp_ext.errors import CorruptCheckpointError, StorageError, logger, some_of
from dcp_ext.format.names import INDEX_SUFFIX, is_index
from dcp_ext.format.safetensors_header import block_count, can_hold, encode_header
from dcp_ext.fs.directory import Directory, temporary_name
from dcp_ext.full_state.export_plan import Distributed


def files_of(directory: Directory, name: str) -> list[str]:
    """Returns the files that `name` now consists of: itself, or an index and its shards."""
    entry = entry_of(directory, name)
    return [entry, *_indexed_shards(directory, name)] if is_index(entry) else [name]


def check_can_hold(tensors: Mapping[str, Any]) -> None:
    if unfit := [key for key, value in tensors.items() if not can_hold(key, value)]:
        raise ValueError(
            f"A safetensors file holds only dense tensors of common dtypes, and {some_of(unfit)} "
            "are something else. Leave them out, or save to a .pt file."
        )


@dataclass(frozen=True)
class PlannedFile:
    """One safetensors file of an export."""

    tensors: dict[str, Distributed]  # in the order of the data
    ties: dict[str, str]
    is_one_of_several: bool

    @property
    def data_size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @functools.cached_property
    def header_size(self) -> int:
        return len(self.header())

    def header(self, checksums: list[int] | None = None, digest: int = 0) -> bytes:
        """Encodes it. Its size is the same without the checksums."""
        blank = [0] * sum(block_count(tensor.size) for tensor in self.tensors.values())
        save_id = f"{digest:016x}" if self.is_one_of_several else None
        return encode_header(self.tensors, self.ties, checksums or blank, save_id)


class Replacement:
    """The files that are to replace `name`. Until `commit`, a reader finds the old ones.

    The commit is the appearance of the one new file; or that of the new index; or, if there was a
    single file, its removal. `beside` has the directory's other files, with None to remove one.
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
        stem = re.escape(name.rpartition(".")[0])
        is_shard = re.compile(rf"{stem}-\d+-of-\d+(-[0-9a-f]+)?\.safetensors").fullmatch
        self._replaced = list(filter(is_shard, _indexed_shards(directory, name)))
        names = self._new_names(len(shards)) if len(shards) > 1 else [name]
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

    def _new_names(self, count: int) -> list[str]:
        """Names the shards. The old index must find its own until the new one replaces it."""
        stem, taken = self._name.rpartition(".")[0], {*self._replaced, *self._directory.names()}
        stems = [f"{stem}-{number:05}-of-{count:05}" for number in range(1, count + 1)]
        is_taken = any(f"{each}.safetensors" in taken for each in stems)
        tag = f"-{secrets.token_hex(4)}" if is_taken else ""
        return [f"{each}{tag}.safetensors" for each in stems]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Removes the new shards if the body fails."""
        try:
            yield
        except BaseException:
            with suppress(StorageError):
                for file in self.files.keys() - {self._name}:
                    self._directory.remove(file)
            raise

    def write_other_files(self) -> None:
        """Writes configs and assets. It comes late, since they may not fit the old weights."""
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
        """Makes readers find the new files, and removes the old ones."""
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
    """Fills shards in order, each up to `limit` bytes. A larger tensor gets one of its own."""
    shards: list[dict[str, Distributed]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if shards[-1] and size + tensor.size > limit:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.size
    return shards
