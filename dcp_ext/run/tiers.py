"""The places that keep a run: its root and, if it has one, its mirror."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dcp_ext.errors import CheckpointError, CheckpointNotFoundError, StorageError
from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.locations import Locations, PathLike, is_http, normalise, shown, split_query
from dcp_ext.run.run_files import StepRecord
from dcp_ext.run.scan import NEWEST_EXAMINED, Folder, Scan, TierName


class Tier:
    """Opens and lists one of those places. Its path may hold secrets, so ranks exchange `name`."""

    def __init__(self, name: TierName, path: Path | str, opener: Callable[..., Directory]) -> None:
        self.name, self.path = name, path
        self.url = str(shown(path))
        self.is_local = isinstance(path, Path)
        self.open = functools.partial(opener, path)

    def path_of(self, folder: str) -> str:
        address, query = split_query(str(self.path))
        return f"{address.rstrip('/')}/{folder}{query}"

    def scan(self, known: Mapping[str, Folder] = {}) -> Scan:
        """Lists the place. Raises if it is one checkpoint, or an HTTP address without an index."""
        directory = self.open()
        scan = Scan(directory, tier=self.name, known=known)
        if not scan.steps and directory.size(names.METADATA) is not None:
            raise CheckpointNotFoundError(
                f"{directory.url!r} is one checkpoint. Give Checkpointer the run's directory, "
                "which holds the checkpoint-N folders."
            )
        if not scan.steps and is_http(self.path):
            raise CheckpointNotFoundError(
                f"{directory.url!r} has no index page that lists steps, and HTTP is read-only."
            )
        return scan


class Tiers:
    """The root and the mirror that a `Checkpointer` was given."""

    def __init__(
        self, root: PathLike, options: Mapping[str, Any], *, is_mirror_late: bool = False
    ) -> None:
        self.is_mirror_late = is_mirror_late  # so saves leave it to `LateMirror`
        if root == "":  # as from os.environ.get("ROOT", "")
            raise ValueError("root cannot be an empty string. For the working directory, pass '.'.")
        root = normalise(root)
        locations = Locations(options.get("storage_options"), options.get("mirror"), None)
        mirror, durable = locations.second_tier, options.get("sync_files", True)
        opener = functools.partial(locations.open, checkpoint=root, durable=durable)
        self.root = Tier("root", root, opener)
        self.mirror = Tier("mirror", mirror, opener) if mirror else None
        if mirror and str(mirror).rstrip("/") == str(root).rstrip("/"):
            raise ValueError(f"The mirror must be another place than the root, {self.root.url!r}.")

    def __getitem__(self, name: TierName) -> Tier:
        tier = self.root if name == "root" else self.mirror
        assert tier
        return tier

    def check_mirror_is_own(self, newest: StepRecord) -> str | None:
        """Tells whether an empty root has lost its steps, or is a new run with another's mirror.

        Raises if the mirror's `newest` step was saved in another root that still serves its run. If
        that root is gone, as a job's scratch directory is, it returns a notice.
        """
        own = {tier.url.rstrip("/") for tier in (self.root, self["mirror"])}
        if not newest.root or newest.root.rstrip("/") in own:
            return None
        whose = f"The mirror {self['mirror'].url!r} has the steps of the run in {newest.root!r}"
        # A URL is not opened, since only a file has named it. Nor does one vanish with a job.
        if "://" in newest.root or _holds_run(Path(newest.root), newest.timeline.run_id):
            raise CheckpointError(
                f"{whose}, and {self.root.url!r} has none. Give a new run a new mirror. To go on "
                "with that run, use its root, or copy its steps into this one with `dcp-ext cp`."
            )
        return f"{whose}, which is not to be found here."


def _holds_run(path: Path, run_id: str) -> bool:
    with suppress(StorageError):
        scan = Scan(LocalDirectory(path, durable=False))
        scan.examine(scan.newest(NEWEST_EXAMINED))
        return any(f.record and f.record.timeline.run_id == run_id for f in scan.folders())
    return False
