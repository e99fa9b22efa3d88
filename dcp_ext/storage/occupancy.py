"""Whether a directory holds another save, which a new one must not disturb or may not replace."""

from collections.abc import Collection

from dcp_ext.errors import CheckpointExistsError
from dcp_ext.format import names
from dcp_ext.format.manifest import manifest_of
from dcp_ext.planning.job import job_size
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.discovery import read_metadata_file


def is_occupied(directory: Directory, *, overwrite: bool) -> bool:
    """For every rank to ask, so it lists only a directory that has no committed save."""
    is_committed = directory.size(names.METADATA) is not None
    return _judge(directory, [names.METADATA] if is_committed else directory.names(), overwrite)


def enter(directory: Directory, save_id: str, *, overwrite: bool) -> bool:
    """Leaves the save's marker, and returns whether the directory is occupied."""
    # Marked before listing, so that of two saves at once, at least one sees the other.
    marker = names.marker(save_id)
    directory.mark(marker)
    try:
        return _judge(directory, {*directory.names()} - {marker}, overwrite)
    except CheckpointExistsError:
        directory.remove(marker)
        raise


def enter_alone(directory: Directory, rank: int) -> bool:
    """As `enter`, under use_collectives=False. Every rank must refuse, or none, on its own."""
    earlier = (names.METADATA, names.rank_metadata(rank))
    if any(directory.size(name) is not None for name in earlier) or _is_other_jobs(directory):
        raise CheckpointExistsError(
            f"{directory.url!r} already holds a checkpoint. With use_collectives=False there is "
            "no single commit point, so it cannot be replaced safely. Save to a new path."
        )
    return directory.size(names.data_file(rank, 0)) is not None


def _is_other_jobs(directory: Directory) -> bool:
    first = names.rank_metadata(0)
    if directory.size(first) is None:
        return False
    # Rank 0 of this very save may have been quick. If so, it recorded this job's size.
    manifest = manifest_of(read_metadata_file(directory, first))
    return manifest is None or manifest.world_size != job_size()


def _judge(directory: Directory, present: Collection[str], overwrite: bool) -> bool:
    committed = any(map(names.is_metadata, present))
    if committed and not overwrite:
        raise CheckpointExistsError(
            f"Checkpoint already exists at {directory.url!r}, and overwrite=False."
        )
    return committed or any(map(names.is_written_before_commit, present))
