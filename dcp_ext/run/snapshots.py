"""A `Checkpointer`'s snapshots: of what each rank will write, into memory that it keeps."""

import functools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from dcp_ext.distributed.collective import FirstFailure, RankGroup, as_our_errors
from dcp_ext.engine.resources import MemoryPool, memory_pools, shortage
from dcp_ext.errors import warn
from dcp_ext.pauses import autograd_paused
from dcp_ext.run.background import Background
from dcp_ext.save.base_copy import BaseCopy
from dcp_ext.save.overlapped import OverlappedCopies, can_overlap
from dcp_ext.save.process import WriterProcess
from dcp_ext.save.rank_files import RankItems, RankOutput
from dcp_ext.save.slab import Slab
from dcp_ext.save.staging import Copier, SlabNeeds, TensorCopy, copy_now
from dcp_ext.state.train_state import stepped_storages, storage_id
from dcp_ext.tensors.tree import KeyPath
from dcp_ext.threads import RECHECK, Flag


class Fence:
    """Holds every optimizer's step back until an overlapped snapshot has been copied."""

    def __init__(self, background: Background) -> None:
        self._background, self._pid = background, os.getpid()
        self._hook: RemovableHandle | None = None
        self._copied = Flag()
        self._copied.set()
        self._waiting_since: float | None = None

    def close(self) -> None:
        self._copied, self._waiting_since, self._pid = Flag(), None, os.getpid()
        if self._hook is None:
            wait = torch.compiler.disable(lambda *_: self.wait())
            self._hook = register_optimizer_step_pre_hook(wait)

    def wait(self) -> None:
        if not self._copied.is_set and os.getpid() == self._pid:  # A forked child has no copier.
            self._waiting_since = self._waiting_since or time.perf_counter()
            while self._background.is_running and not self._copied.wait(RECHECK):
                pass  # An interrupt may have kept the save from ever starting.

    def open(self) -> float:
        """Returns how long training has waited."""
        self._copied.set()
        since, self._waiting_since = self._waiting_since, None
        return time.perf_counter() - since if since else 0.0

    def remove(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None


@dataclass
class Snapshot:
    """One rank's copy of one step. If copying has failed, the write fails, on all ranks."""

    items: RankItems
    run_elsewhere: Callable[[Callable[[], RankOutput]], RankOutput] | None = None
    overlapped: OverlappedCopies = field(default_factory=lambda: OverlappedCopies([]))
    failure: FirstFailure = field(default_factory=FirstFailure)

    def complete(self, fence: Fence) -> float:
        """Copies the rest, on the save's thread. Returns how long training has waited for that."""
        with self.failure.deferring():
            self.overlapped.copy()
        waited = fence.open()
        with self.failure.deferring():
            self.failure.raise_if_any()
            self.overlapped.check()
        return waited

    def run_writer(self, write: Callable[[], RankOutput]) -> RankOutput:
        self.failure.raise_if_any()
        return self.run_elsewhere(write) if self.run_elsewhere else write()


class Snapshots:
    """Owns the slab, the fence, the background process and the copy of a delta's base."""

    def __init__(
        self,
        group: RankGroup,
        background: Background,
        *,
        keeps_memory: bool,
        in_process: bool,
        is_overlapped: bool,
        has_deltas: bool,
    ) -> None:
        self.fence = Fence(background)
        keeps_base = has_deltas and keeps_memory and not in_process
        self.base_copy = BaseCopy(shares_snapshots=not is_overlapped) if keeps_base else None
        self._group, self._background = group, background
        self._keeps_memory, self._in_process = keeps_memory, in_process
        self._is_overlapped = is_overlapped
        self._slab: Slab | None = None
        self._process: WriterProcess | None = None
        self._has_warned = False

    @autograd_paused
    def take(self, items: RankItems, state: Mapping[str, Any]) -> Snapshot | None:
        """Copies what this rank is to write. All ranks get None if any has no memory for that."""
        values: list[tuple[KeyPath, Any]] = []
        needs = SlabNeeds(0, None)

        @as_our_errors()
        def read() -> list[int]:
            nonlocal needs
            pairs = zip(items.items, items.reads, strict=True)
            values.extend(((item.index.fqn,), read()) for item, read in pairs)
            needs = SlabNeeds.of(values, keeps_ties=False)
            if self._slab and not needs.fit(self._slab, is_shared=self._is_shared):
                self._slab = None
            return [self._slab is None]

        if self._group.all_reduce(read, 1) != [0] and not self._allocate_together(needs):
            return None
        snapshot = Snapshot(items)
        with snapshot.failure.deferring():
            self._copy(values, state, snapshot)
        self._slab = self._slab if self._keeps_memory else None
        return snapshot

    def close(self) -> None:
        self.fence.remove()
        self._slab = None
        if self.base_copy:
            self.base_copy.items = {}
        if self._process:
            self._process.close()

    @property
    def _is_shared(self) -> bool:
        """A program without ranks uses a thread, since its script may not bear another import."""
        return self._in_process and self._group.members is not None

    def _allocate_together(self, needs: SlabNeeds) -> bool:
        """Gives each rank a slab, if the ranks that share a host or a cgroup all get theirs."""

        def request() -> tuple[int, list[MemoryPool]]:
            base = self.base_copy
            copies = 2 if base and not (base.shares_snapshots or base.items) else 1
            return 0 if self._slab else copies * needs.size, memory_pools(with_shared=is_shared)

        def allocate() -> None:
            self._slab = self._slab or Slab(
                needs.size, is_shared=is_shared, pinned_for=needs.device
            )

        is_shared = self._is_shared
        if problem := self._group.gather(request, shortage):
            if self._group.rank == 0 and not self._has_warned:
                warn(
                    f"Steps are saved in the foreground, as their snapshots do not fit: {problem}."
                )
        else:
            self._group.run(as_our_errors()(allocate))
        self._has_warned = bool(problem)
        return not problem

    def _copy(
        self, values: list[tuple[KeyPath, Any]], state: Mapping[str, Any], snapshot: Snapshot
    ) -> None:
        assert self._slab
        copier = Copier(memory := self._slab.lend(), keeps_ties=False)
        snapshot.items = snapshot.items.with_data([copier.leaf(*each) for each in values])
        if self._is_shared:
            if not (self._process and self._process.is_alive):
                self._process = WriterProcess(self._background.join)
            snapshot.run_elsewhere = functools.partial(self._process.run, self._slab)
        if self.base_copy:
            self.base_copy.before_snapshot(memory, copier.copies)
        stepped = stepped_storages(state) if self._is_overlapped else ()
        now, later = list[TensorCopy](), list[TensorCopy]()
        for copy in copier.copies:
            may_wait = stepped and storage_id(copy.source) in stepped and can_overlap(copy.source)
            (later if may_wait else now).append(copy)
        copy_now(now)
        if later:
            snapshot.overlapped = OverlappedCopies(later)
            self.fence.close()
