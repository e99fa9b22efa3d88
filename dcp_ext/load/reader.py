"""The storage reader: DCP's hooks, as a front end of the load in `planned_load.py`."""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.futures import Future

from dcp_ext.audit.records import LoadReport
from dcp_ext.compat.internals import ExtensionRegistry
from dcp_ext.compat.overrides import Overrides
from dcp_ext.compat.workarounds import DefersMetadataFailure, PendingMetadata, called_by_dcp_load
from dcp_ext.distributed.collective import whole_job
from dcp_ext.distributed.gloo import DEFAULT_TIMEOUT
from dcp_ext.distributed.job import has_store
from dcp_ext.engine.discovery import (
    READ_BY_SUBCLASS,
    Found,
    entry_of,
    find_metadata,
    find_safetensors,
)
from dcp_ext.engine.endpoint import Endpoint
from dcp_ext.engine.resources import check_limits
from dcp_ext.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    failures_reported,
    report_failure,
)
from dcp_ext.format.catalog import Catalog
from dcp_ext.format.index import LocationTable
from dcp_ext.format.manifest import has_manifest, headers_of, inherit_manifest
from dcp_ext.format.names import INDEX_SUFFIX, is_safetensors
from dcp_ext.format.transform import with_block_transform
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.locations import Locations, PathLike, split_name
from dcp_ext.load.dispatch import RankView
from dcp_ext.load.planned_load import LoadSource, PlannedLoad, pending_metadata
from dcp_ext.load.rank_load import LoadOptions
from dcp_ext.planning.plans import LocalityLoadPlan
from dcp_ext.planning.routing import Locality

_PLAN_HOOKS = ("prepare_local_plan", "prepare_global_plan", "read_data")
_ALL_HOOKS = ("read_metadata", "set_up_storage_reader", *_PLAN_HOOKS)
_LEFT_TO_COORDINATOR = CheckpointNotFoundError("The coordinator has found no model.")


class CheckpointReader(DefersMetadataFailure, Endpoint, FileSystemReader):
    """A `FileSystemReader` for any path or URL that verifies what it reads and keeps reads local.

    It opens stock checkpoints and safetensors too. A piece that several ranks need is read once and
    passed on.

    Args:
        path: A local path or an fsspec URL, of a checkpoint, a safetensors file, its index, or a
            Hugging Face model's directory.
        locality: `"prefer"` passes data between ranks where that saves reading. `"require"`
            raises rather than open another rank's file. `"off"` never communicates.
        storage_options: Passed to fsspec.
        audit: A directory or URL for this load's audit log, one file per rank.
        fallback: A second copy of the checkpoint, for what no rank has or has only damaged.
        process_group: Pass data over this group, which has the load's ranks, and not over a
            private gloo group.
        timeout: Seconds to wait for the other ranks before an exchange is given up.
        thread_count: By default this rank's share of the host's cores, or 16 for a URL.
        memory_limit: The most extra bytes that loading takes on this rank. By default it is
            256 MiB, or what the threads need.
        progress: Show a progress bar on rank 0.
    """

    def __init__(
        self,
        path: PathLike,
        _extension_registry: ExtensionRegistry | None = None,
        *,
        locality: Locality = "prefer",
        storage_options: Mapping[str, Any] | None = None,
        audit: PathLike | None = None,
        fallback: PathLike | None = None,
        process_group: dist.ProcessGroup | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        thread_count: int | None = None,
        memory_limit: int | None = None,
        progress: bool = False,
    ) -> None:
        if locality not in get_args(Locality):
            raise ValueError(f"locality must be one of {get_args(Locality)}, not {locality!r}")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        check_limits(memory_limit, thread_count)
        super().__init__("", with_block_transform(_extension_registry))
        self._locations = Locations(storage_options, fallback, audit)
        self._options = LoadOptions(
            locality=locality,
            process_group=process_group,
            timeout=timeout,
            thread_count=thread_count,
            memory_limit=memory_limit,
            progress=progress,
        )
        self._found: Found | CheckpointError | None = None
        self._is_file = False  # a safetensors file or its index
        self._unread: str | None = None  # the safetensors whose headers this rank has not read
        self._overrides = Overrides(self, CheckpointReader)
        self._load: PlannedLoad | None = None
        self._metadata_time: tuple[float, float] | None = None
        self._point_at(path)

    @property
    def report(self) -> LoadReport | None:
        """This rank's figures for the latest load."""
        return self._operation.load_report() if self._operation else None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """The checkpoint's metadata. If each rank saved its own, all of theirs, merged."""
        started, self._found = time.perf_counter(), None
        self._overrides = Overrides(self, CheckpointReader)
        try:
            self._found = self._find()
        finally:
            self._metadata_time = (started, time.perf_counter())
        metadata = self._found.catalog.metadata
        if not isinstance(metadata, PendingMetadata):
            metadata.storage_meta = metadata.storage_meta or StorageMeta()
            metadata.storage_meta.load_id = self.load_id
        expects_dict = self._overrides.any_of("read_metadata") or not called_by_dcp_load()
        if isinstance(metadata.storage_data, LocationTable) and expects_dict:
            metadata.storage_data = metadata.storage_data.expanded()
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if is_coordinator and self._unread and isinstance(metadata, PendingMetadata):
            metadata.resolve()
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        self._overrides, catalog = Overrides(self, CheckpointReader), self._catalog_of(metadata)
        started, ended = self._metadata_time or (None, None)
        operation = self._begin("load", self.rank, started)
        operation.end_phase("metadata", ended)
        assert self._found
        found = _LEFT_TO_COORDINATOR if self._unread else self._found
        options = dataclasses.replace(
            self._options, untransform=self.transforms.transform_load_stream
        )
        source = LoadSource(*self._directories(), found, catalog)
        self._load = PlannedLoad(source, options, whole_job(), self.rank, operation)
        self._load.context.reader_checks = not self._overrides.any_of("read_data")
        if self._is_file:
            self._load.context.checkpoint = str(self.checkpoint_id)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        is_final = isinstance(plan, LocalityLoadPlan) and plan.may_keep_local
        keeps_reads = is_final and not self._overrides.any_of(*_PLAN_HOOKS)
        with self._current_load() as load:
            return load.offer(plan, keeps_reads=keeps_reads)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if not all(isinstance(plan.storage_data, RankView) for plan in plans):
            return plans  # A subclass has other uses for the field, so each rank reads alone.
        with self._current_load() as load:
            return load.route(plans)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with self._current_load() as load:
            load.read(plan, planner, self._adopt)
        load.operation.finish("loaded")
        loaded: Future[None] = Future()
        loaded.set_result(None)
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_operation", "_found", "_load", "_metadata_time"))

    def _directories(self) -> tuple[Directory, Directory | None]:
        fallback = self._locations.second_tier
        path = split_name(self.path)[0] if self._is_file else self.path
        directory = self._locations.open(path, self.path)
        return directory, None if fallback is None else self._locations.open(fallback, self.path)

    def _find(self) -> Found:
        parent, name = split_name(self.path)
        self._unread, self._is_file = None, False
        if is_safetensors(name):
            directory = self._locations.open(parent, self.path)
            if not directory.has_directory(name):
                self._is_file = True
                return self._open_model(directory, name.removesuffix(INDEX_SUFFIX))
        return find_metadata(*self._directories(), self._open_model)

    def _open_model(self, directory: Directory, name: str) -> Found:
        """Opens safetensors. In DCP's load only the coordinator reads the headers, if it can."""

        def read() -> Metadata:
            self._found, self._unread = find_safetensors(directory, name), None
            self.storage_data = self._found.catalog.metadata.storage_data
            return self._found.catalog.metadata

        can_share = whole_job().size > 1 and has_store() and self._options.locality != "off"
        if not (can_share and called_by_dcp_load()) or self._overrides.any_of(*_ALL_HOOKS):
            return find_safetensors(directory, name)
        self._unread = name
        return Found(Catalog(PendingMetadata(read)), "")

    def _adopt(self, catalog: Catalog) -> None:
        """Takes another rank's metadata. Its headers hold here only if the files are the same."""
        self.storage_data = catalog.metadata.storage_data
        if (name := self._unread) is None:
            return
        directory, headers = self._directories()[0], headers_of(catalog.metadata)
        identity = directory.identity(entry_of(directory, name))
        if headers and identity is not None and identity == headers.identity:
            return
        if not headers or find_safetensors(directory, name).save_id != headers.digest:
            raise CheckpointError(
                f"{directory.url!r} holds another model on this rank than on the coordinator."
            )

    def _catalog_of(self, metadata: Metadata) -> Catalog:
        """The catalog of `metadata`: that which was found, unless a subclass has made its own."""
        if isinstance(metadata, PendingMetadata):
            if isinstance(self._found, CheckpointError) and not self._may_defer(self._found):
                raise self._found
            return Catalog(metadata)
        if not isinstance(self._found, Found):
            self._found = Found(Catalog(metadata), READ_BY_SUBCLASS)
        if self._found.catalog.metadata is metadata:
            return self._found.catalog
        if not has_manifest(metadata):
            inherit_manifest(metadata, self._found.catalog.metadata)
        return Catalog(metadata)

    def _may_defer(self, error: CheckpointError) -> bool:
        is_local = not isinstance(self.path, str)
        return isinstance(error, CheckpointNotFoundError) and is_local and whole_job().size > 1

    def _pending_metadata(self, error: CheckpointError, started: float) -> PendingMetadata:
        self._found = error
        if self._may_defer(error):
            error = type(error)(
                f"{error} If other nodes hold the checkpoint on their own disks, load it with "
                "LocalityLoadPlanner, which waits for their metadata, or pass fallback=."
            )
        else:
            operation = self._begin("load", whole_job().rank, started)
            operation.end_phase("metadata")
            report_failure(error, operation.fail)
        return pending_metadata(error, self._note_failure)

    def _note_failure(self, error: BaseException) -> None:
        if self._operation:
            self._operation.fail(error)

    @contextmanager
    def _current_load(self) -> Iterator[PlannedLoad]:
        load = self._load
        assert load, "set_up_storage_reader comes first"
        if (metadata := load.context.catalog.metadata).storage_data is not self.storage_data:
            metadata.storage_data = self.storage_data  # A subclass has replaced it.
            load.context.catalog = Catalog(metadata)
        with failures_reported(load.operation.fail):
            yield load
