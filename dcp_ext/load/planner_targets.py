"""Turns what a load planner resolves into plain sinks."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import IO

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from dcp_ext.compat.overrides import Overrides
from dcp_ext.errors import CheckpointError, CorruptCheckpointError, StateMismatchError, located
from dcp_ext.format.blocks import StoredItem
from dcp_ext.load.sinks import Destination, ItemSink, Target, may_be_damage
from dcp_ext.planning.contexts import LoadContext
from dcp_ext.planning.load_planner import PLAN_HOOKS, LocalityLoadPlanner
from dcp_ext.planning.read_items import check_coverage
from dcp_ext.planning.sources import AnyValue
from dcp_ext.tensors.boxes import Box
from dcp_ext.tensors.views import Layout


class PlannerTargets:
    """Makes the sinks for any load planner. `untransform` is stock's `transform_load_stream`."""

    def __init__(
        self,
        planner: LoadPlanner,
        untransform: Callable[[ReadItem, Sequence[str], IO[bytes]], IO[bytes]],
    ) -> None:
        self.planner, self._untransform = planner, untransform
        ours = planner if isinstance(planner, LocalityLoadPlanner) else None
        hooks = Overrides(planner, DefaultLoadPlanner) if ours is None else ours.hook_overrides
        # Such a planner may rely on stock's rhythm: resolve one tensor, commit that one.
        self.commits_tensors = hooks.any_of("commit_tensor")
        self.checks_casts = ours is not None and not ours.allow_lossy_cast
        self._trust_pickle = ours is not None and ours.trust_pickle
        self._unpickles_itself = ours is None or hooks.any_of("load_bytes")
        self._may_leave_holes = ours is None or hooks.any_of(*PLAN_HOOKS)

    def check_plan(self, items: Sequence[ReadItem], context: LoadContext) -> None:
        if self._may_leave_holes and isinstance(self.planner, DefaultLoadPlanner):
            check_coverage(getattr(self.planner, "state_dict", {}), items, context)

    def sink_for(self, item: StoredItem, url: str, reads: Sequence[ReadItem]) -> ItemSink:
        targets = [_Resolved(read, self) for read in reads if read.type is LoadItemType.TENSOR]
        if item.layout and len(targets) == len(reads):
            return ItemSink.of(item, url, Destination(targets))
        as_bytes = [read for read in reads if read.type is not LoadItemType.TENSOR]
        load_bytes = functools.partial(self._load_bytes, item, url)
        if item.layout and all(isinstance(read, AnyValue) for read in as_bytes):
            new = (_New(read, item.layout, load_bytes) for read in as_bytes)
            return ItemSink.of(item, url, Destination([*targets, *new]))
        take_bytes = functools.partial(load_bytes, as_bytes) if as_bytes else None
        untransform = functools.partial(self._untransform, reads[0])
        wanted = Destination(targets, take_bytes, untransform, self._trust_pickle)
        return ItemSink.of(item, url, wanted)

    def _load_bytes(
        self, item: StoredItem, url: str, reads: Sequence[ReadItem], content: bytes
    ) -> None:
        try:
            for read in reads:
                self.planner.load_bytes(read, io.BytesIO(content))
        except (CheckpointError, MemoryError) as error:
            located(error, file=url, key=item.key)
            raise
        except Exception as error:
            if self._unpickles_itself:
                raise
            kind = CorruptCheckpointError if may_be_damage(item, error) else CheckpointError
            failure = kind(f"The value of {item.key!r} in {url!r} cannot be unpickled: {error!r}.")
            raise located(failure, file=url, key=item.key) from error


class _Resolved(Target):
    def __init__(self, read: ReadItem, owner: PlannerTargets) -> None:
        self._read, self._planner = read, owner.planner
        box = Box(tuple(read.storage_offsets), tuple(read.lengths))
        given = None if owner.commits_tensors else self._resolve()
        super().__init__(read.dest_index.fqn, box, given, checks_casts=owner.checks_casts)

    def commit(self) -> None:
        if self._given is None:
            self._given = self._resolve()
        super().commit()
        self._planner.commit_tensor(self._read, self._given)

    def _resolve(self) -> torch.Tensor:
        read = self._read
        tensor = self._planner.resolve_tensor(read)
        if tensor.shape != read.lengths:
            raise StateMismatchError(
                f"The target for {read.dest_index.fqn!r} has shape {list(tensor.shape)}, "
                f"but the planner asked for {list(read.lengths)}."
            )
        return tensor.detach() if tensor.requires_grad else tensor


class _New(Target):
    """A tensor of the stored form, which the planner gets as bytes, as from stock's reader."""

    def __init__(
        self, read: ReadItem, layout: Layout, load: Callable[[list[ReadItem], bytes], None]
    ) -> None:
        self._load = functools.partial(load, [read])
        tensor = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
        super().__init__(read.dest_index.fqn, Box.whole(layout.shape), tensor)

    def commit(self) -> None:
        torch.save(self.tensor, stream := io.BytesIO())
        self._load(stream.getvalue())
