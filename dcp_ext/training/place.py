"""Where a run is: its root, its mirror, and the paths of the folders in them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dcp_ext.errors import CheckpointNotFoundError
from dcp_ext.format import names
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.locations import Locations, PathLike, is_http, normalise, shown, split_query
from dcp_ext.training.run import Folder, Scan


class RunLocation:
    def __init__(self, root: PathLike, options: Mapping[str, Any]) -> None:
        self.root = normalise(root)
        self._locations = Locations(options.get("storage_options"), options.get("mirror"), None)
        self.mirror = self._locations.second_tier
        self._durable = options.get("sync_files", True)
        if self.mirror and str(self.mirror).rstrip("/") == str(self.root).rstrip("/"):
            raise ValueError(f"The mirror must be another place than the root, {self.url!r}.")

    @property
    def url(self) -> str:
        """The root, without any secrets."""
        return str(shown(self.root))

    def is_local(self, *, in_mirror: bool = False) -> bool:
        return isinstance(self._tier(in_mirror), Path)

    def open(self, *, in_mirror: bool = False) -> Directory:
        return self._locations.open(self._tier(in_mirror), self.root, durable=self._durable)

    def path_of(self, name: str, *, in_mirror: bool = False) -> str:
        address, query = split_query(str(self._tier(in_mirror)))
        return f"{address.rstrip('/')}/{name}{query}"

    def scan(self, *, in_mirror: bool = False, known: Mapping[str, Folder] = {}) -> Scan:
        directory = self.open(in_mirror=in_mirror)
        scan = Scan(directory, in_mirror=in_mirror, known=known)
        if not scan.steps and directory.size(names.METADATA) is not None:
            raise CheckpointNotFoundError(
                f"{directory.url!r} is one checkpoint. Give Checkpointer the run's directory, "
                "which holds the checkpoint-N folders."
            )
        if not scan.steps and is_http(self._tier(in_mirror)):
            raise CheckpointNotFoundError(
                f"{directory.url!r} has no index page that lists steps, and HTTP is read-only."
            )
        return scan

    def _tier(self, in_mirror: bool) -> Path | str:
        return self.mirror if in_mirror and self.mirror else self.root
