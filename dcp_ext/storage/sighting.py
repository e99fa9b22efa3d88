"""Finds out which of a checkpoint's files a rank can see, without a storm of requests."""

import socket

from torch.distributed.checkpoint.metadata import Metadata

from dcp_ext.errors import CheckpointError
from dcp_ext.format import names
from dcp_ext.format.manifest import Manifest
from dcp_ext.format.metadata import files_named_by
from dcp_ext.planning.agreement import RankView
from dcp_ext.planning.job import job_size, this_node
from dcp_ext.planning.routes import saved_world_size
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.discovery import Found


def probe_files(
    directory: Directory,
    found: Found | CheckpointError,
    manifest: Manifest | None,
    rank: int | None,
    *,
    has_fallback: bool,
) -> RankView:
    """A rank looks up its own files, and lists the directory only if that is not enough."""
    files = None
    if not directory.is_local:
        files = frozenset[str]()
    elif isinstance(found, Found):
        files = _own_files_if_usual(directory, found, manifest, rank)
    return RankView(
        node=this_node(),
        files=frozenset(directory.names()) if files is None else files,
        listed=files is None,
        shared=not directory.is_local,
        has_fallback=has_fallback,
        host=socket.gethostname(),
        url=directory.url,
        save_id=found.save_id if isinstance(found, Found) else None,
        absence=None if isinstance(found, Found) else found,
        created=manifest.created if manifest else 0,
        is_spread=manifest is not None and manifest.directories > 1,
        uncoordinated_ranks=found.uncoordinated_ranks if isinstance(found, Found) else frozenset(),
        from_fallback=isinstance(found, Found) and found.from_fallback,
    )


def _own_files_if_usual(
    directory: Directory, found: Found, manifest: Manifest | None, rank: int | None
) -> frozenset[str] | None:
    """None unless this job is like the saving one, on one directory, and its files are here."""
    is_usual = saved_world_size(found.metadata, manifest) == job_size()
    if rank is None or not is_usual or (manifest and manifest.directories > 1):
        return None
    own = files_of_rank(found.metadata, manifest, rank)
    return own if own and all(directory.size(name) is not None for name in own) else None


def problems_with_own_files(
    directory: Directory, manifest: Manifest | None, rank: int
) -> list[str]:
    """What a look-up alone can tell, for a load that fails before it has opened any file."""
    if manifest is None or manifest.directories > 1:
        return []
    problems = []
    for file in manifest.files:
        if names.writer_of(file.name) == rank and (size := directory.size(file.name)) != file.size:
            state = "is missing" if size is None else f"has {size} bytes, not {file.size}"
            problems.append(f"{file.name!r} {state}")
    return problems


def files_of_rank(metadata: Metadata, manifest: Manifest | None, rank: int) -> frozenset[str]:
    files = {file.name for file in manifest.files} if manifest else files_named_by(metadata)
    return frozenset(name for name in files if names.writer_of(name) == rank)
