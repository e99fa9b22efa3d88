"""From the paths and URLs that users give to `Directory` objects."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fsspec.registry import known_implementations

from dcp_ext.errors import StorageError
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.fs.remote.directory import RemoteDirectory
from dcp_ext.fs.remote.retries import Tally
from dcp_ext.fs.secrets import redact_url

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]*://")
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "ssh": "sftp"}
_COLLAPSED_URL = re.compile(r"(\w+):/")


def normalise(path: PathLike) -> Path | str:
    """An absolute `Path`, which a later `chdir` cannot move, or a URL."""
    text = os.fspath(path)
    text = text.removeprefix("file://").removeprefix("local://")
    if _URL.match(text):
        return text
    collapsed = _COLLAPSED_URL.match(text)
    if collapsed and collapsed[1] in known_implementations:
        raise ValueError(
            f"The path looks like a {collapsed[1]}:// URL that has lost a slash, as URLs do in "
            "pathlib.Path. Pass it as a string."
        )
    absolute = Path(os.path.expanduser(text)).absolute()
    # `new/../old` would not exist when it is checked, and be `old` once `new` has been created.
    for head in (absolute, *absolute.parents):
        if head.name == "..":
            return Path(os.path.realpath(head), absolute.relative_to(head))
    return absolute


def split_query(url: str) -> tuple[str, str]:
    """Splits off an HTTP URL's query. Elsewhere a question mark is part of a name."""
    address, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return address, mark + query


def split_name(path: PathLike) -> tuple[Path | str, str]:
    """The directory that `path` is in, and its name there."""
    path = normalise(path)
    if isinstance(path, Path):
        return path.parent, path.name
    address, query = split_query(path)
    service, _, rest = address.partition("://")
    parent, slash, name = rest.rpartition("/")
    return f"{service}://{parent or slash}{query}", name


def are_siblings(first: PathLike, second: PathLike) -> bool:
    """Whether they are two names in one directory."""
    parents, names = zip(*(split_name(folder_path(each)) for each in (first, second)), strict=True)
    real = {os.path.realpath(each) if isinstance(each, Path) else each for each in parents}
    return len(real) == 1 and names[0] != names[1]


def folder_path(path: PathLike) -> Path | str:
    """As `normalise`, without the slash that may end a URL."""
    path = normalise(path)
    return path if isinstance(path, Path) else path.rstrip("/")


def is_http(path: Path | str) -> bool:
    return isinstance(path, str) and path.lower().startswith(("http://", "https://"))


def shown(path: PathLike) -> Path | str:
    """`path` as it may appear in logs and metadata."""
    path = normalise(path)
    return path if isinstance(path, Path) else redact_url(path)


class Locations:
    """Opens a writer's or a reader's directories.

    `storage_options` are for one service: that of the first URL among the checkpoint, its second
    tier and the audit log.
    """

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None,
        second_tier: PathLike | None,
        audit: PathLike | None,
    ) -> None:
        if second_tier == "":  # as from os.environ.get("MIRROR", "")
            raise ValueError(
                "A mirror or a fallback cannot be an empty string. For none, pass None."
            )
        self.options = dict(storage_options or {})
        self.second_tier = None if second_tier is None else normalise(second_tier)
        self.audit = None if audit is None else normalise(audit)
        self.retries = Tally()

    def open(
        self, path: PathLike, checkpoint: PathLike, *, durable: bool = True, counted: bool = True
    ) -> Directory:
        """Opens `path`, which belongs to `checkpoint`. If `counted`, its retries are reported."""
        path = normalise(path)
        if isinstance(path, Path):
            return LocalDirectory(path, durable=durable)
        candidates = (normalise(checkpoint), self.second_tier, path)
        first = next(each for each in candidates if isinstance(each, str))
        options = self.options if _service_of(path) == _service_of(first) else {}
        return RemoteDirectory(path, options, self.retries if counted else None)

    def write_log(self, checkpoint: PathLike, name: str, content: bytes, *, loading: bool) -> None:
        """Writes one file of the audit log. A load refuses a log inside its checkpoint."""
        assert self.audit is not None
        log = self.open(self.audit, checkpoint, durable=False, counted=False)
        for tier in filter(None, (normalise(checkpoint), self.second_tier)) if loading else ():
            if f"{log.url}/".startswith(f"{str(shown(tier)).rstrip('/')}/"):
                raise StorageError(
                    f"{log.url!r} is inside the checkpoint, which a load never changes"
                )
        log.prepare()
        log.replace(name, content)


def _service_of(url: str) -> str:
    protocol = url.partition("://")[0]
    return _ALIASES.get(protocol, protocol)
