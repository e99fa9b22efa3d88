"""The storage writer: DCP's hooks, as a front end of the save in `rank_save.py`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from torch.distributed.checkpoint.filesystem import FileSystemWriter, SerializationFormat
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from dcp_ext.audit.records import SaveReport
from dcp_ext.compat.internals import StreamTransformExtension
from dcp_ext.compat.overrides import Overrides
from dcp_ext.compat.workarounds import (
    ConcurrentSaveGuard,
    attach,
    detach,
    note_scattered,
    take_scattered,
)
from dcp_ext.distributed.collective import whole_job
from dcp_ext.engine.endpoint import Endpoint
from dcp_ext.engine.resources import check_limits, fair_share
from dcp_ext.errors import CheckpointError, failures_reported
from dcp_ext.fs.locations import Locations, PathLike, are_siblings, normalise, shown
from dcp_ext.pauses import autograd_paused
from dcp_ext.planning.contexts import SaveContext
from dcp_ext.save.rank_files import RankItems, SaveAssignment, SaveOptions
from dcp_ext.save.rank_save import RankSaveInfo, Role, Save
from dcp_ext.save.staging import Stager
from dcp_ext.threads import is_background

_HOOKS = ("storage_meta", "prepare_local_plan", "prepare_global_plan", "write_data", "finish")


class CheckpointWriter(Endpoint, FileSystemWriter):
    """A `FileSystemWriter` for any path or URL that checksums every byte and commits atomically.

    Stock torch reads what it writes. Overwriting never harms the old checkpoint before the new
    one has committed.

    Args:
        path: A local directory or an fsspec URL.
        thread_count: By default this rank's share of the host's cores, or 16 for a URL.
        per_thread_copy_ahead: Has no effect; `memory_limit` bounds the copies from a device.
        compression: `"zstd"` for lossless, float-aware compression.
        storage_options: Passed to fsspec.
        audit: A directory or URL for this save's audit log, one file per rank.
        mirror: A second path or URL that gets a complete checkpoint, committed after `path`.
        base: A checkpoint in a folder beside `path`. Only the difference from it is stored.
        peer_copies: On node-local disks, how many other nodes also store each data file.
        direct_io: Write local files past the page cache.
        memory_limit: The most extra bytes that saving takes on this rank. By default it is
            256 MiB, or what the threads need.
        progress: Show a progress bar on rank 0. The others are `FileSystemWriter`'s.
    """

    def __init__(
        self,
        path: PathLike,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int | None = None,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[StreamTransformExtension] | None = None,
        serialization_format: SerializationFormat = SerializationFormat.TORCH_SAVE,
        *,
        compression: Literal["zstd"] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        audit: PathLike | None = None,
        mirror: PathLike | None = None,
        base: PathLike | None = None,
        peer_copies: int = 0,
        direct_io: bool = False,
        memory_limit: int | None = None,
        progress: bool = False,
    ) -> None:
        if compression not in (None, "zstd"):
            raise ValueError(f"compression must be None or 'zstd', not {compression!r}")
        if serialization_format != SerializationFormat.TORCH_SAVE:
            raise ValueError(
                "CheckpointWriter writes only SerializationFormat.TORCH_SAVE, the format that "
                "FileSystemReader reads. For safetensors, use HuggingFaceStorageWriter."
            )
        if type(peer_copies) is not int or peer_copies < 0:
            raise ValueError(f"peer_copies must be an integer from 0 up, not {peer_copies!r}")
        if base is not None and _extensions:
            raise ValueError("A delta cannot be written through _extensions.")
        check_limits(memory_limit, thread_count)
        super().__init__(
            "",
            single_file_per_rank,
            sync_files,
            thread_count or fair_share(1),
            per_thread_copy_ahead,
            cache_staged_state_dict,
            overwrite,
            _extensions,
        )
        self._default_thread_count = None if thread_count else self.thread_count
        self._locations = Locations(storage_options, mirror, audit)
        self._options = SaveOptions(
            compression=compression,
            memory_limit=memory_limit,
            progress=progress,
            peer_copies=peer_copies,
            direct_io=direct_io,
            base=None if base is None else normalise(base),
        )
        self._stager = Stager(keeps_buffers=cache_staged_state_dict)
        self._save: Save | None = None
        self._assignment: SaveAssignment | None = None
        self._context = SaveContext()
        self._handles_results = False
        self._guard = ConcurrentSaveGuard("writer")
        self._point_at(path)

    @property
    def report(self) -> SaveReport | None:
        """This rank's figures for the latest save in this process."""
        return self._operation.save_report() if self._operation else None

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return self._stager.snapshot(state_dict)

    def close(self) -> None:
        """Frees the memory that `cache_staged_state_dict` keeps."""
        self._stager.close()

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self._guard.wait()
        super().reset(checkpoint_id)

    def storage_meta(self) -> StorageMeta | None:
        self._guard.wait()  # DCP calls this before it sets up the planner.
        self._context = SaveContext()
        if storage_meta := super().storage_meta():
            attach(storage_meta, self._context)
        return storage_meta

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._guard.take()
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)
        overrides = Overrides(self, CheckpointWriter)
        self._handles_results = overrides.any_of("write_data", "finish")
        self._context.not_overridden = not overrides.any_of(*_HOOKS)
        operation = self._begin("save", self.rank)
        self._context.on_failure = operation.fail
        role = Role(self.rank or 0, is_coordinator, 0 if self.use_collectives else whole_job().size)
        self._save = Save(self.path, self._locations, self._save_options(), role, operation)
        self._context.on_unwritten = functools.partial(_give_up, self._save)
        self._assignment = None
        note_scattered(None)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        with self._current_save() as save:
            return dataclasses.replace(plan, storage_data=save.prepare())

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        unknown = RankSaveInfo("", False)  # for a cached plan, or a subclass's
        infos = [
            p.storage_data if isinstance(p.storage_data, RankSaveInfo) else unknown for p in plans
        ]
        with self._current_save() as save:
            assignments = save.assign_ranks(infos, self._context.locator)
        if len(assignments) == 1:
            note_scattered(assignments[0])  # It may never be pickled.
        return [
            dataclasses.replace(plan, storage_data=assignment)
            for plan, assignment in zip(plans, assignments, strict=True)
        ]

    @autograd_paused
    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        with self._current_save() as save:
            self._assignment = self._assignment or take_scattered(plan.storage_data, SaveAssignment)
            results = save.write(RankItems.of(plan, planner), self._assignment)
        self.save_id = save.operation.id
        written: Future[Any] = Future()
        written.set_result(list(results) if self._handles_results else results)
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_meta = self.storage_meta()
        if metadata.storage_meta:
            detach(metadata.storage_meta)
        with self._current_save() as save:
            save.commit(metadata, results)

    def __getstate__(self) -> dict[str, Any]:
        """A process-type async save pickles the writer; an earlier save's state stays behind."""
        return (
            vars(self)
            | dict.fromkeys(("_operation", "_save", "_assignment"))
            | {"_context": SaveContext()}
        )

    def _point_at(self, path: PathLike) -> None:
        if (base := self._options.base) is not None and not are_siblings(base, path):
            raise ValueError(
                f"The base, {str(shown(base))!r}, must be another folder beside "
                f"{str(shown(path))!r}, so that the two can be moved together."
            )
        super()._point_at(path)

    def _save_options(self) -> SaveOptions:
        """Adds stock's options, which are attributes that a caller may have changed."""
        is_default = self.thread_count == self._default_thread_count
        return dataclasses.replace(
            self._options,
            transform=self.transforms.transform_save_stream if self.transforms.extensions else None,
            single_file_per_rank=self.single_file_per_rank,
            sync_files=self.sync_files,
            overwrite=self.overwrite,
            thread_count=None if is_default else self.thread_count,
            in_background=is_background(),
            may_be_retried=self._handles_results,
        )

    @contextmanager
    def _current_save(self) -> Iterator[Save]:
        save = self._save
        assert save, "set_up_storage_writer comes first"
        with failures_reported():  # If it is another thread's, its audit log must not hear of this.
            self._guard.check()
        with failures_reported(save.operation.fail):
            yield save


def _give_up(save: Save, plan: SavePlan, error: BaseException) -> None:
    with suppress(CheckpointError):
        save.give_up(take_scattered(plan.storage_data, SaveAssignment), error)
