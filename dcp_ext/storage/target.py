"""Where one read item's values go."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from dcp_ext.errors import CorruptCheckpointError, StateMismatchError
from dcp_ext.format.archive import Layout
from dcp_ext.format.boxes import Box
from dcp_ext.format.casts import describe_cast, may_lose
from dcp_ext.format.tensors import Window, is_dense
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.stand_ins import check_cast
from dcp_ext.planning.subclassing import overrides
from dcp_ext.storage.worker import caller_event


class Target:
    """Workers write into `tensor`. That is the planner's own, or else a temporary one on the host
    that is copied over in one piece at the end."""

    def __init__(self, read: ReadItem, planner: LoadPlanner) -> None:
        self.read = read
        self.box = Box(tuple(read.storage_offsets), tuple(read.lengths))
        self._planner = planner
        # A planner with a commit step may rely on stock's rhythm: resolve one, commit that one.
        ours = planner if isinstance(planner, LocalityLoadPlanner) else None
        base = LocalityLoadPlanner if ours else DefaultLoadPlanner
        commits = overrides(planner, base, "commit_tensor")
        self._checks_casts = ours is not None and not ours.allow_lossy_cast
        self.cast: str | None = None
        self._resolved = None if commits else self._resolve()
        is_writable = self._resolved is not None and is_dense(self._resolved)
        self.tensor = self._resolved if is_writable else None
        self.ready = None if self.tensor is None else caller_event(self.tensor)
        self._temporary: torch.Tensor | None = None

    def window(self, layout: Layout) -> Window:
        self._check_within(layout.shape)
        if self.tensor is None:
            self.tensor = torch.empty(self.box.sizes, dtype=layout.dtype, device="cpu")
            self._temporary = self.tensor
        return Window(self.tensor, self.box, layout, self._note_cast(layout.dtype, self.tensor))

    def take_from(self, stored: torch.Tensor) -> None:
        """For a tensor that could only be loaded whole."""
        self._check_within(stored.shape)
        self._temporary = stored if self.box.sizes == stored.shape else self.box.of(stored)

    def commit(self) -> None:
        tensor = self._resolve() if self._resolved is None else self._resolved
        if self._temporary is not None:
            if check := self._note_cast(self._temporary.dtype, tensor):
                check(self._temporary)
            tensor.copy_(self._temporary)
        elif not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)  # autograd saw no write
        self._planner.commit_tensor(self.read, tensor)

    def _note_cast(
        self, stored: torch.dtype, target: torch.Tensor
    ) -> Callable[[torch.Tensor], None] | None:
        """The check that the stored values need, if any."""
        if stored == target.dtype:
            return None
        self.cast = describe_cast(stored, target.dtype)
        if self._checks_casts and may_lose(stored, target.dtype):
            return functools.partial(check_cast, self.read.dest_index.fqn, target.dtype)
        return None

    def _resolve(self) -> torch.Tensor:
        tensor = self._planner.resolve_tensor(self.read)
        if tensor.shape != self.read.lengths:
            raise StateMismatchError(
                f"The target for {self.read.dest_index.fqn!r} has shape {list(tensor.shape)}, "
                f"but the planner asked for {list(self.read.lengths)}."
            )
        return tensor.detach() if tensor.requires_grad else tensor

    def _check_within(self, shape: Sequence[int]) -> None:
        if self.box.sizes != shape and not self.box.lies_within(shape):
            raise CorruptCheckpointError(f"its shape, {list(shape)}, is not the metadata's")
