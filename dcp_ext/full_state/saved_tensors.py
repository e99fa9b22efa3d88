"""What stands for a file's tensors while `load_full` is planned."""

from dataclasses import dataclass

import torch

from dcp_ext.tensors.fingerprints import fingerprint_tensors
from dcp_ext.tensors.pieces import TensorPiece
from dcp_ext.tensors.tree import KeyPath, LazyTensor, TensorStub, Tree, dotted, mapped


@dataclass(frozen=True, eq=False)
class SavedTensor(TensorStub):
    """A tensor of the file, as all ranks know it."""

    number: int
    key: str  # the first, if it has several


@dataclass(frozen=True, eq=False)
class ConvertedTensor(TensorStub):
    """A tensor of the model that the file holds in another layout."""

    pieces: list[tuple[SavedTensor, TensorPiece]]


def sources_of(stub: SavedTensor | ConvertedTensor) -> list[SavedTensor]:
    return [stub] if isinstance(stub, SavedTensor) else [source for source, _ in stub.pieces]


class SavedValues:
    """Lets rank 0 read the values of the saved tensors, which it also numbers."""

    def __init__(self) -> None:
        self.by_number: list[LazyTensor] = []

    def describe(self, tree: Tree) -> tuple[Tree, list[SavedTensor]]:
        """Returns `tree` with a `SavedTensor` for each `LazyTensor`, and a list of those."""
        known: dict[LazyTensor, SavedTensor] = {}

        def number(path: KeyPath, lazy: LazyTensor) -> SavedTensor:
            if lazy not in known:
                known[lazy] = SavedTensor(lazy.dtype, lazy.shape, len(self.by_number), dotted(path))
                self.by_number.append(lazy)
            return known[lazy]

        return mapped(tree, number, lambda each: isinstance(each, LazyTensor)), [*known.values()]

    def are_equal(
        self, first: SavedTensor | ConvertedTensor, second: SavedTensor | ConvertedTensor
    ) -> bool:
        """Whether two tensors of the files have the same values."""
        if first.shape != second.shape or _cuts(first) != _cuts(second):
            return False
        pairs = zip(sources_of(first), sources_of(second), strict=True)
        return all(one is other or self._have_same_values(one, other) for one, other in pairs)

    def _have_same_values(self, *tensors: SavedTensor) -> bool:
        """Compares fingerprints, so that it holds only one of the tensors at a time."""
        dtypes = {each.dtype for each in tensors}
        common = dtypes.pop() if len(dtypes) == 1 else torch.float64
        lazy = (self.by_number[each.number] for each in tensors)
        return len({fingerprint_tensors({0: each.read().to(common)})[0] for each in lazy}) == 1


def _cuts(stub: SavedTensor | ConvertedTensor) -> list[object]:
    return [piece[1:] for _, piece in stub.pieces] if isinstance(stub, ConvertedTensor) else []
