"""A `torch.save` file. Writing one takes the whole state in memory; reading maps the file."""

import functools
import io
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import IO, Any, cast

import torch

from dcp_ext.distributed.collective import FirstFailure
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UntrustedPickleError,
)
from dcp_ext.format.archive import LOCAL_SIGNATURE
from dcp_ext.format.values import load_value
from dcp_ext.fs.directory import Appender, Directory, temporary_name
from dcp_ext.tensors.buffers import BLOCK_SIZE, MiB, as_bytes, cut, empty_bytes
from dcp_ext.tensors.shards import identity_of
from dcp_ext.tensors.tree import KeyPath, LazyTensor, Tree, leaves, mapped
from dcp_ext.tensors.views import is_dense

_STEP = 32 * MiB  # A remote directory copies what one call reads or writes.


def read(directory: Directory, name: str, *, trust: bool, check: bool) -> Tree:
    """Returns the file's state, with a `LazyTensor` for each dense tensor."""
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
    """Yields the file's path, or that of a temporary copy if it is at a URL."""
    if (size := directory.size(name)) is None:
        raise CheckpointNotFoundError(f"There is no file at {directory.url_of(name)!r}.")
    with closing(directory.reader(name)) as reader:
        if directory.is_local:
            if size:  # Reading a byte shows a refusal, which must not pass for damage.
                reader.read_into(0, [empty_bytes(1)])
            yield directory.url_of(name)
            return
        with tempfile.NamedTemporaryFile(prefix="dcp_ext-") as copy:  # A mapping outlives it.
            for start in range(0, size, _STEP):
                reader.read_into(start, [part := empty_bytes(min(_STEP, size - start))])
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
    """Reads each `LazyTensor` in `tree` once, and writes a file that appears only whole."""

    @functools.cache
    def fetch(lazy: LazyTensor) -> torch.Tensor:
        tensor = lazy.read()
        # Of a view, torch.save would store all that it is a view of.
        return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()

    size = sum(value.size for _, value in leaves(tree) if isinstance(value, LazyTensor))
    directory.prepare()
    directory.check_can_publish(lambda: temporary_name(name))
    state = mapped(tree, lambda _, lazy: fetch(lazy), lambda each: isinstance(each, LazyTensor))
    sink = _TorchSaveStream(file := directory.publish(name, size))
    try:
        torch.save(state, cast(IO[bytes], sink))
        sink.failure.raise_if_any()
        file.close()
    except BaseException:
        file.discard()
        raise


class _TorchSaveStream(io.RawIOBase):
    """Appends to a file. It keeps a failure back, which torch would replace with a vaguer one."""

    def __init__(self, file: Appender) -> None:
        self._file, self.failure = file, FirstFailure()

    def write(self, data: Any) -> int:
        with self.failure.deferring():
            for part in () if self.failure.error else cut(as_bytes(data), _STEP):
                self._file.write([part])
        return len(data)
