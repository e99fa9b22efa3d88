"""The names of a checkpoint's files, which are stock DCP's, and of a model directory's."""

import re
from collections.abc import Collection, Iterable

from dcp_ext.errors import CorruptCheckpointError

METADATA = ".metadata"
# Left by a save that numbered its files from 0 and was withdrawn. Some rank may still be writing.
WITHDRAWN = ".withdrawn"
MODEL = "model.safetensors"
INDEX_SUFFIX = ".index.json"

# The weights' files that transformers, diffusers and PEFT look for, in the order of preference.
WEIGHTS = (
    *(MODEL, "pytorch_model.bin"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)

_INDEX = re.compile(r"\.index(\.[\w-]+)?\.json$")  # perhaps of a variant, such as fp16
_OF_A_RUN = re.compile(r"checkpoint\.(json|unfinished|removing-.*)|rollback-[0-9a-f]{32}\.json")
_DATA_FILE = re.compile(r"__([0-9]+)_([0-9]+)\.distcp")
_RANK_METADATA = re.compile(r"__([0-9]+)\.metadata")
_TEMPORARY = re.compile(r"(__[0-9]+)?\.metadata\.[0-9a-f]{32}\.tmp")
_MARKER = re.compile(r"\.saving-[0-9a-f]{32}")
_NUMBER_BITS = 24  # of a save's own; the higher ones tell saves apart


def data_file(rank: int, number: int) -> str:
    return f"__{rank}_{number}.distcp"


def writer_of(name: str) -> int | None:
    """The rank that wrote the data file `name`; None if that is no data file's name."""
    match = _DATA_FILE.fullmatch(name)
    return int(match[1]) if match else None


def unique_first_number(save_id: str) -> int:
    """Where the numbers of a save's files start if another save's may start at 0."""
    return (1 << 36 | int(save_id[:9], 16)) << _NUMBER_BITS


def is_numbered_from(first: int, name: str) -> bool:
    """Whether `name` is a data file of the save whose numbers start at `first`."""
    match = _DATA_FILE.fullmatch(name)
    return match is not None and int(match[2]) >> _NUMBER_BITS == first >> _NUMBER_BITS


def rank_metadata(rank: int) -> str:
    """What a rank commits in place of `.metadata` under `use_collectives=False`."""
    return f"__{rank}.metadata"


def rank_of_metadata(name: str) -> int | None:
    match = _RANK_METADATA.fullmatch(name)
    return int(match[1]) if match else None


def marker(save_id: str) -> str:
    """An empty file that a save keeps in each directory until it has committed."""
    return f".saving-{save_id}"


def is_marker(name: str) -> bool:
    return _MARKER.fullmatch(name) is not None


def intent(save_id: str) -> str:
    """An empty file that says that a save may replace `.metadata` at any moment."""
    return f"{METADATA}.{save_id}.tmp"


def is_intent(name: str) -> bool:
    """Whether `name` is an intent, or metadata under its temporary name, which says the same."""
    return _TEMPORARY.fullmatch(name) is not None


def is_metadata(name: str) -> bool:
    return name == METADATA or rank_of_metadata(name) is not None


def is_written_before_commit(name: str) -> bool:
    return writer_of(name) is not None or is_marker(name) or is_intent(name) or name == WITHDRAWN


def is_dcps(name: str) -> bool:
    """Whether the file is a checkpoint's or a run's."""
    return is_metadata(name) or is_written_before_commit(name) or bool(_OF_A_RUN.fullmatch(name))


def is_model_directory(present: Collection[str]) -> bool:
    has_weights = MODEL in present or MODEL + INDEX_SUFFIX in present
    return has_weights and not any(map(is_dcps, present))


def is_safetensors(name: str) -> bool:
    return without_index(name.lower()).endswith(".safetensors")


def is_index(name: str) -> bool:
    return _INDEX.search(name) is not None


def without_index(name: str) -> str:
    """Returns the name of the file that an index stands for. Any other name stays as it is."""
    return _INDEX.sub("", name)


def stays_inside(name: object) -> bool:
    """Whether a path from metadata names something within the checkpoint's directory."""
    if not isinstance(name, str) or "\0" in name:
        return False
    return all(part not in ("", "..") for part in re.split(r"[/\\]", name))


def check_file_names(files: Iterable[object]) -> None:
    for name in files:
        if not stays_inside(name):
            raise CorruptCheckpointError(f"it points outside the checkpoint, to {name!r:.200}")
