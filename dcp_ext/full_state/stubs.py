"""What stands for a file's tensors while a load is planned."""

from dataclasses import dataclass

from dcp_ext.tensors.pieces import TensorPiece
from dcp_ext.tensors.tree import TensorStub


@dataclass(frozen=True, eq=False)
class Saved(TensorStub):
    """A tensor of the file, as all ranks know it."""

    number: int
    key: str  # the first, if it has several


@dataclass(frozen=True, eq=False)
class Converted(TensorStub):
    """A tensor of the model that the file holds in another layout."""

    pieces: list[tuple[Saved, TensorPiece]]


def sources_of(stub: Saved | Converted) -> list[Saved]:
    return [stub] if isinstance(stub, Saved) else [source for source, _ in stub.pieces]
