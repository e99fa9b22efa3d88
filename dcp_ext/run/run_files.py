"""The names and files that a run's directory has besides its checkpoints. See docs/format.md.

A run begins on its first timeline, and each rollback starts a new one from the restored step. A
timeline lists all rollbacks that led to it, so it also abandons saves that no rollback ever saw.
"""

import json
import math
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from dcp_ext.errors import CheckpointError, CorruptCheckpointError, UnsupportedFormatError
from dcp_ext.fs.directory import Directory, FileTooLargeError
from dcp_ext.tensors.buffers import MiB, checksum_of

Id = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

RUN_VERSION = 2
MAX_INFO_SIZE = 1 * MiB

RECORD = "checkpoint.json"
# Is in a folder from before its first file until its commit.
UNFINISHED = "checkpoint.unfinished"

_MAX_FILE_SIZE = 16 * MiB
_TIME_DIGITS = 16  # of a timeline's id
LIVE_FOLDER = re.compile(r"checkpoint-([0-9]+)(?:\.[0-9]+)?")
_ASIDE_FOLDER = re.compile(r"set-aside-([0-9]+)-[0-9a-f]+")
_PIN = re.compile(r"pin-([0-9]+)-([0-9a-f]{32})(?:-([0-9a-f]{32}))?")

is_aside_name = _ASIDE_FOLDER.fullmatch
is_removal_marker = re.compile(r"checkpoint\.removing-[0-9a-f]{32}").fullmatch
is_rollback_name = re.compile(r"rollback-[0-9a-f]{32}\.json").fullmatch
is_probe_name = re.compile(r"\.probe-[0-9a-f]{32}").fullmatch


class Fork(NamedTuple):
    """One rollback in a timeline's past."""

    id: Id  # of the timeline that begins here; a later one has a greater id
    step: int  # the one that training went back to


@dataclass(frozen=True)
class Timeline:
    """A run's id and its rollbacks. The default is that of a run begun in format version 1."""

    run_id: str = ""
    forks: tuple[Fork, ...] = ()  # the oldest first

    @classmethod
    def of_new_run(cls) -> "Timeline":
        return cls(uuid.uuid4().hex)

    @property
    def id(self) -> str:
        """Its latest fork's id, which is empty for the first timeline."""
        return self.forks[-1].id if self.forks else ""

    def forked_at(self, step: int) -> "Timeline":
        """Returns the timeline that a rollback to `step` starts.

        Its id begins with the time, which orders two rollbacks that knew nothing of each other. It
        is greater than this one's id even if the host's clock is behind.
        """
        now = max(int(time.time() * 1e6), int(self.id[:_TIME_DIGITS] or "0", 16) + 1)
        new_id = f"{now:0{_TIME_DIGITS}x}{uuid.uuid4().hex[_TIME_DIGITS:]}"
        return Timeline(self.run_id, (*self.forks, Fork(new_id, step)))

    def last_step_of(self, timeline_id: str) -> float:
        """Returns the highest step of that timeline which this one does not abandon."""
        if timeline_id >= self.id:
            return math.inf
        ancestors = ["", *(fork.id for fork in self.forks)]
        if timeline_id not in ancestors:
            return -1
        return min(fork.step for fork in self.forks[ancestors.index(timeline_id) :])


def tips(timelines: Iterable[Timeline]) -> list[Timeline]:
    """Returns the timelines without descendants, latest first. They abandon all that others do."""
    found, ancestors = [], set[str]()
    for timeline in sorted(timelines, key=lambda each: each.id, reverse=True):
        if timeline.id not in ancestors:
            found.append(timeline)
            ancestors.update(["", *(fork.id for fork in timeline.forks)])
    return found


@dataclass(frozen=True)
class Policy:
    """The arguments of `Checkpointer` that say which steps to keep."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    best_by: str | None = None
    best_mode: str = "min"


@dataclass(frozen=True)
class OmittedRule:
    """A `keep_every` or `keep_best` that a later job has left out. What it has kept stays."""

    rule: Policy
    last_step: int  # that was saved under it
    best_steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class StepRecord:
    """A step's `checkpoint.json`, which makes a folder ours. Every copy has the same `id`."""

    id: Id
    step: int
    created: float
    world_size: int
    info: Any
    # Those that retention kept by count, so that the next save need not look into each of them.
    earlier_steps: tuple[int, ...] = ()
    policy: Policy | None = None
    best_steps: tuple[tuple[int, float], ...] = ()  # likewise, each with its metric
    bases: tuple[int, ...] = ()  # the steps that it needs, if it is a delta; the nearest first
    chains: tuple[tuple[int, int], ...] = ()  # see `chains_with`
    timeline: Timeline = Timeline()
    root: str = ""  # where it was saved, which tells whose mirror a mirror is
    omitted_rules: tuple[OmittedRule, ...] = ()
    non_finite: tuple[str, ...] = ()  # some keys of the weights that hold NaN or infinity
    last_finite_step: int | None = None  # before this one, if this one is not finite

    @property
    def is_known_finite(self) -> bool:
        """Whether its weights were found finite. Version 1 had no such check, and no `root`."""
        return bool(self.root) and not self.non_finite

    @property
    def save(self) -> "SaveRef":
        return SaveRef(self.step, self.id, self.timeline.id)


class SaveRef(NamedTuple):
    """Names one save of a step. It is enough to tell whether a rollback has abandoned that."""

    step: int
    id: str
    timeline_id: str


@dataclass(frozen=True)
class Rollback:
    """Announces a timeline in a directory's listing, so that nobody need open old steps to find it.

    In format version 1 it had no timeline, and listed every save that it set aside.
    """

    id: Id  # the timeline's
    step: int  # the one that training went back to
    created: float
    set_aside: tuple[str, ...] = ()  # the ids of later saves whose timeline could not be read
    bases: tuple[int, ...] = ()  # the earlier steps that the abandoned deltas need
    timeline: Timeline = Timeline()

    @classmethod
    def starting(cls, timeline: Timeline, created: float) -> "Rollback":
        return cls(timeline.id, timeline.forks[-1].step, created, timeline=timeline)

    @property
    def name(self) -> str:
        return f"rollback-{self.id}.json"


_File = TypeVar("_File", StepRecord, Rollback)


def folder_name(step: int, generation: int = 0) -> str:
    """Names a step's folder. A later generation is for storage that cannot move a folder aside."""
    return f"checkpoint-{step}.{generation}" if generation else f"checkpoint-{step}"


def aside_name(step: int, save_id: str) -> str:
    return f"set-aside-{step}-{save_id[:12]}"


def removal_marker() -> str:
    """Names a new empty file that shows a folder is being removed. Each remover has its own."""
    return f"checkpoint.removing-{uuid.uuid4().hex}"


def has_removal_marker(present: Iterable[str]) -> bool:
    return any(map(is_removal_marker, present))


def probe_name() -> str:
    """Names a new empty file by which ranks find out whether they share a directory."""
    return f".probe-{uuid.uuid4().hex}"


def step_of(name: str) -> int | None:
    match = LIVE_FOLDER.fullmatch(name) or _ASIDE_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def pin_name(save: SaveRef) -> str:
    """Names a pin. It is an empty file, so a listing shows it, and no job overwrites another's."""
    return f"pin-{save.step}-{save.id}-{save.timeline_id}".removesuffix("-")


def pins_among(names: Iterable[str]) -> frozenset[SaveRef]:
    matches = filter(None, map(_PIN.fullmatch, names))
    return frozenset(SaveRef(int(match[1]), match[2], match[3] or "") for match in matches)


def encode(content: StepRecord | Rollback) -> bytes:
    fields = {"version": RUN_VERSION, **asdict(content)}
    encoded = json.dumps({**fields, "checksum": _checksum(fields)}).encode() + b"\n"
    if len(encoded) > _MAX_FILE_SIZE:
        raise CheckpointError(
            f"A file of the run would be over the limit of {_MAX_FILE_SIZE} bytes."
        )
    return encoded


def read(directory: Directory, name: str, kind: type[_File]) -> _File:
    """Reads a step's record or a rollback, and checks its checksum and its version."""
    url = directory.url_of(name)
    try:
        fields = json.loads(directory.read(name, _MAX_FILE_SIZE))
        # The checksum comes first, so that a damaged version does not pass for a newer one.
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("it fails its checksum")
        if fields["version"] not in range(1, RUN_VERSION + 1):
            raise UnsupportedFormatError(
                f"{url!r} has version {fields['version']!r}, and this release reads versions "
                f"up to {RUN_VERSION}. Upgrade dcp_ext."
            )
        return msgspec.convert(fields, kind)
    except (FileTooLargeError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise CorruptCheckpointError(f"{url!r} is damaged: {error!r}.") from None
    except ValueError as error:
        raise CorruptCheckpointError(f"{url!r} is damaged: {error}.") from None


def _checksum(fields: dict[str, Any]) -> str:
    return f"{checksum_of(json.dumps(fields).encode()):016x}"
