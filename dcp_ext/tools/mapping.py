"""`open_checkpoint`: a checkpoint or a file as a mapping, whose values are read on demand."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from dcp_ext.fs.locations import PathLike
from dcp_ext.full_state.single_file import SingleFile
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.tree import LazyTensor, SliceableTensor
from dcp_ext.tools.contents import contents_of, open_source


def open_checkpoint(
    path: PathLike | Sequence[PathLike],
    *,
    storage_options: Mapping[str, Any] | None = None,
    trust_pickle: bool = False,
) -> "OpenCheckpoint":
    """A read-only mapping from dotted key to value. It needs no ranks, and holds no file open.

    Args:
        path: A checkpoint, a list of its nodes' directories, a model directory, or a
            `.safetensors` or `.pt` file. Each may be an fsspec URL.
        storage_options: Passed to fsspec.
        trust_pickle: Unpickle values without restriction, which may run their code.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    return OpenCheckpoint(paths, storage_options or {}, trust_pickle)


class OpenCheckpoint(Mapping[str, Any]):
    """A checkpoint as a mapping. Each look-up reads and verifies a whole value, on the CPU."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # A mapping's would read everything.

    def __init__(self, paths: list[PathLike], options: Mapping[str, Any], trusts: bool) -> None:
        source = open_source(paths, options)
        self._values = contents_of(source, trust_pickle=trusts, check=False).values
        self._check: Callable[[], object] = lambda: None
        if isinstance(source, SingleFile) and source.kind == "pt":
            self._check = functools.cache(lambda: bool(source.read(trust_pickle=trusts)))

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._values[key], LazyTensor):
            return self.lazy(key)[...]
        self._check()
        return value.read()

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def is_tensor(self, key: str) -> bool:
        """Whether the value is a dense tensor, and so has a `lazy` form."""
        return isinstance(self._values[key], LazyTensor)

    def lazy(self, key: str) -> "StoredTensor":
        if not isinstance(value := self._values[key], LazyTensor):
            raise TypeError(f"{key!r} is not a dense tensor.")

        def read(box: Box) -> torch.Tensor:
            if isinstance(value, SliceableTensor):
                return value.read_box(box)
            self._check()
            return box.of(value.read()).clone()  # It lies in a mapped file.

        return StoredTensor(value.dtype, torch.Size(value.shape), read)


class StoredTensor:
    """A tensor's `shape` and `dtype`. An index of integers, slices and `...` reads that part."""

    def __init__(
        self, dtype: torch.dtype, shape: torch.Size, read: Callable[[Box], torch.Tensor]
    ) -> None:
        self.dtype, self.shape, self._read = dtype, shape, read

    def __repr__(self) -> str:
        return f"StoredTensor(shape={list(self.shape)}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> torch.Tensor:
        indices = list(index) if isinstance(index, tuple) else [index]
        if not all(each is ... or type(each) is slice or _is_integer(each) for each in indices):
            raise TypeError("A stored tensor takes integers, slices and `...` as its index.")
        torch.empty(self.shape, device="meta")[index]  # raises what a tensor would
        at = indices.index(...) if ... in indices else len(indices)
        given = [each for each in indices if each is not ...]
        given[at:at] = [slice(None)] * (len(self.shape) - len(given))
        picked = [range(size)[each] for size, each in zip(self.shape, given, strict=True)]
        runs = [each if isinstance(each, range) else range(each, each + 1) for each in picked]
        box = Box(
            tuple(run.start if run else 0 for run in runs),
            tuple(run[-1] + 1 - run.start if run else 0 for run in runs),
        )
        steps = (slice(None, None, each.step) if isinstance(each, range) else 0 for each in picked)
        return self._read(box)[tuple(steps)].contiguous()


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
