"""What `CheckpointReader` tells `LocalityLoadPlanner`. The two share only the metadata."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

_ATTRIBUTE = "_dcp_ext_reader"


@dataclass(frozen=True)
class ReaderLink:
    """The defaults stand for another reader."""

    checkpoint: str | None = None
    rank: int | None = None
    checks_casts: bool = False
    file_problems: Callable[[], list[str]] = list  # asked only if the state does not fit

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # Metadata that is sent or stored leaves its link behind.


def link_reader(metadata: Metadata, link: ReaderLink) -> None:
    setattr(metadata, _ATTRIBUTE, link)


def reader_of(metadata: Metadata) -> ReaderLink:
    link = getattr(metadata, _ATTRIBUTE, None)
    return link if isinstance(link, ReaderLink) else ReaderLink()
