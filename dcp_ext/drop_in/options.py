"""One set of keyword arguments, for whichever of the four classes take them."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import SerializationFormat

from dcp_ext.compat.internals import ExtensionRegistry, StreamTransformExtension, stream_transforms
from dcp_ext.errors import some_of
from dcp_ext.format.transform import with_block_transform
from dcp_ext.fs.locations import Locations, PathLike
from dcp_ext.load.rank_load import LoadOptions
from dcp_ext.load.reader import CheckpointReader
from dcp_ext.planning.load_planner import LocalityLoadPlanner
from dcp_ext.planning.renaming import Rename
from dcp_ext.planning.replicas import Replicas
from dcp_ext.planning.routing import Locality
from dcp_ext.planning.save_planner import LocalitySavePlanner
from dcp_ext.save.rank_files import SaveOptions
from dcp_ext.save.writer import CheckpointWriter

_CLASSES = (CheckpointWriter, CheckpointReader, LocalitySavePlanner, LocalityLoadPlanner)

_Made = TypeVar("_Made")


class CommonOptions(TypedDict, total=False):
    """The arguments of the four classes that both `Checkpointer` and `install` pass on."""

    # Of the writer and the reader
    storage_options: Mapping[str, Any] | None
    audit: PathLike | None
    thread_count: int | None
    memory_limit: int | None
    progress: bool
    # Of the writer
    compression: Literal["zstd"] | None
    peer_copies: int
    direct_io: bool
    single_file_per_rank: bool
    sync_files: bool
    per_thread_copy_ahead: int
    cache_staged_state_dict: bool
    serialization_format: SerializationFormat
    _extensions: Sequence[StreamTransformExtension] | None
    # Of the reader
    locality: Locality
    process_group: dist.ProcessGroup | None
    timeout: float
    _extension_registry: ExtensionRegistry | None
    # Of the planners
    replicas: Replicas
    dedup_replicated_tensors: bool | None
    dedup_save_to_lowest_rank: bool
    enable_plan_caching: bool
    flatten_sharded_tensors: bool
    allow_partial_load: bool
    allow_lossy_cast: bool
    trust_pickle: bool
    rename: Rename | None


class CheckpointerOptions(CommonOptions, total=False):
    mirror: PathLike | None


class InstallOptions(CommonOptions, total=False):
    base: PathLike | None
    overwrite: bool
    flatten_state_dict: bool


class Options:
    """Checks a front end's options, and makes the four classes with them.

    `refused` has the options that `owner` cannot pass on, each with the reason.
    """

    def __init__(
        self, owner: str, given: Mapping[str, Any], refused: Mapping[str, str], path: Any
    ) -> None:
        for name in refused.keys() & given.keys():
            raise TypeError(f"{owner} does not take {name}=: {refused[name]}.")
        known = {name for kind in _CLASSES for name in _parameters(kind)} - {"path", *refused}
        if unknown := sorted(given.keys() - known):
            raise TypeError(
                f"{owner} got the unknown options {some_of(unknown)}. It passes on "
                f"{', '.join(sorted(name for name in known if not name.startswith('_')))}."
            )
        self.given = dict(given)
        # A bad value should show now, and not hours later at the first save.
        for kind in _CLASSES:
            self.make(kind, **{"path": path} if "path" in _parameters(kind) else {})

    def make(self, kind: type[_Made], **arguments: Any) -> _Made:
        """`arguments` win over the options."""
        accepted = _parameters(kind)
        return kind(**{k: v for k, v in self.given.items() if k in accepted} | arguments)

    def for_save(self, **more: Any) -> SaveOptions:
        """The options of a save that no `CheckpointWriter` drives."""
        extensions = self.given.get("_extensions")
        transform = stream_transforms(extensions, None)[0] if extensions else None
        return self.make(SaveOptions, transform=transform, **more)

    def for_load(self, **more: Any) -> LoadOptions:
        """The options of a load that no `CheckpointReader` drives."""
        registry = with_block_transform(self.given.get("_extension_registry"))
        return self.make(LoadOptions, untransform=stream_transforms(None, registry)[1], **more)

    def locations(self, second_tier: PathLike | None, *, is_audited: bool = True) -> Locations:
        audit = self.given.get("audit") if is_audited else None
        return Locations(self.given.get("storage_options"), second_tier, audit)


def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters
