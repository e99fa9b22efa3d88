"""A `torch.save` file. Writing one takes the whole state in memory; reading maps the file."""

import functools
import io
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, cast

import torch

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, UntrustedPickleError
from dcp_ext.format.archive import LOCAL_SIGNATURE
from dcp_ext.format.values import load_value
from dcp_ext.fs.directory import Directory
from dcp_ext.full_state.file_io import STEP, published, read_into, size_of
from dcp_ext.tensors.buffers import BLOCK_SIZE, Bytes, as_bytes, empty_bytes
from dcp_ext.tensors.ties import identity_of
from dcp_ext.tensors.tree import KeyPath, LazyTensor, Tree, leaves, mapped
from dcp_ext.tensors.views import is_dense


def read(directory: Directory, name: str, *, trust: bool, check: bool) -> Tree:
    url = directory.url_of(name)
    with _on_local_disk(directory, name) as path:
        try:
            state = _load(path, trust=trust, check=check)
        except UntrustedPickleError as error:
            raise UntrustedPickleError(
                f"{url!r} was not loaded: {error}, which could run code. If you trust the file, "
                "pass trust_pickle=True (--trust-pickle on the command line), or allow the class "
                "with torch.serialization.add_safe_globals."
            ) from None
        except (CheckpointError, MemoryError, ImportError):
            raise
        except Exception as error:
            raise CorruptCheckpointError(
                f"{url!r} is damaged, or torch.save did not write it ({error!r})."
            ) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{url!r} holds a {type(state).__name__}, and not a dict.")
    seen: dict[object, LazyTensor] = {}

    def deferred(_: KeyPath, tensor: torch.Tensor) -> object:
        if not is_dense(tensor) or tensor.is_meta:
            return tensor
        lazy = LazyTensor(tensor.dtype, tuple(tensor.shape), tensor.detach)
        return seen.setdefault(identity_of(tensor), lazy)

    return cast(Tree, mapped(state, deferred))


@contextmanager
def _on_local_disk(directory: Directory, name: str) -> Iterator[str]:
    size = size_of(directory, name)
    if directory.is_local:
        read_into(directory, name, 0, empty_bytes(min(size, 1)))  # A refusal is not damage.
        yield directory.url_of(name)
        return
    with tempfile.NamedTemporaryFile(prefix="dcp_ext-") as copy:  # A mapping outlives the name.
        for start in range(0, size, STEP):
            read_into(directory, name, start, part := empty_bytes(min(STEP, size - start)))
            copy.write(part.data)
        copy.flush()
        yield copy.name


def _load(path: str, *, trust: bool, check: bool) -> Any:
    with open(path, "rb") as file:
        is_zip = file.read(len(LOCAL_SIGNATURE)) == LOCAL_SIGNATURE  # since torch 1.6
    if is_zip and check:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                with archive.open(record) as content:
                    while record.CRC and content.read(BLOCK_SIZE):  # torch.load checks none
                        pass
    load = functools.partial(torch.load, weights_only=False) if trust else load_value
    return load(path, map_location="cpu", mmap=is_zip)


def write(directory: Directory, name: str, tree: Tree) -> None:
    @functools.cache
    def fetch(lazy: LazyTensor) -> torch.Tensor:
        tensor = lazy.read()
        # Of a view, torch.save would store all that it is a view of.
        return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()

    size = sum(value.size for _, value in leaves(tree) if isinstance(value, LazyTensor))
    with published(directory, name, size) as append:
        state = mapped(tree, lambda _, lazy: fetch(lazy), lambda each: isinstance(each, LazyTensor))
        sink = _Sink(append)
        torch.save(state, cast(IO[bytes], sink))
        if sink.failure:
            raise sink.failure


class _Sink(io.RawIOBase):
    """Keeps a failure back, since torch would replace it with one about the archive's position."""

    def __init__(self, append: Callable[[Bytes], None]) -> None:
        self._append = append
        self.failure: Exception | None = None

    def write(self, data: Any) -> int:
        try:
            if not self.failure:
                self._append(as_bytes(data))
        except Exception as error:
            self.failure = error
        return len(data)
