"""`verify`: is every byte sound?"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

import msgspec

from dcp_ext.audit.text import counted
from dcp_ext.errors import CorruptCheckpointError, UnfinishedCheckpointError, some_of
from dcp_ext.format import names
from dcp_ext.format.manifest import Manifest
from dcp_ext.format.metadata import MAX_METADATA_SIZE, decode_metadata
from dcp_ext.inspection.checkpoint import Checkpoint
from dcp_ext.inspection.file_checks import Damage, FileCheck
from dcp_ext.inspection.piece_reader import budget_for
from dcp_ext.inspection.step_checks import record_problem
from dcp_ext.single_file.files import SingleFile
from dcp_ext.storage.directory import Directory
from dcp_ext.storage.pipeline import Pipeline
from dcp_ext.training.run_files import RECORD

# Given a total of bytes, opens a bar, and yields the function that moves it on.
Progress: TypeAlias = Callable[[int], AbstractContextManager[Callable[[int], None]]]


class Verification(msgspec.Struct, kw_only=True):
    version: int = 1
    paths: list[str]
    sound: bool = True
    files: int = 0
    checked_bytes: int = 0
    damage: list[Damage] = []
    notes: list[str] = []

    def add(self, damage: Damage) -> None:
        self.sound = False
        self.damage.append(damage)


def verify_file(file: SingleFile, *, trust_pickle: bool) -> Verification:
    sizes = file.sizes()
    result = Verification(paths=[file.url], files=len(sizes))
    try:
        file.read(trust_pickle=trust_pickle)
    except CorruptCheckpointError as error:
        result.add(Damage(file.url, str(error)))
    if file.kind == "pt":
        result.checked_bytes = sum(sizes.values()) * result.sound
        result.notes.append("A .pt file is checked by the CRCs of its records, where it has any.")
    else:
        result.notes.append("Safetensors have no checksums: only headers and sizes were checked.")
    return result


def verify(directories: Sequence[Directory], progress: Progress) -> Verification:
    """Checks each file in every directory that has it."""
    result = Verification(paths=[directory.url for directory in directories])
    present = {directory: set(directory.names()) for directory in directories}
    for directory, its_names in present.items():
        for name in sorted(its_names):
            if names.is_metadata(name):
                _check_metadata(directory, name, result)
            if names.is_metadata(name) or name == RECORD:
                result.files += 1
                result.checked_bytes += directory.size(name) or 0
    try:
        checkpoint = Checkpoint(directories)
    except (CorruptCheckpointError, UnfinishedCheckpointError) as error:
        if result.sound:
            result.add(Damage(directories[0].url_of(names.METADATA), str(error)))
        result.notes.append("Without sound metadata, the data files cannot be checked.")
        _check_records(directories, None, result)
        return result
    _check_records(directories, checkpoint.manifest, result)
    _check_files(checkpoint, result, progress)
    for rank in checkpoint.uncommitted_ranks():
        result.add(Damage(directories[0].url_of(names.rank_metadata(rank)), "it is missing"))
    if holes := [key for key in checkpoint.keys if not checkpoint.is_complete(key)]:
        result.add(Damage(result.paths[0], "some ranks' shards were never saved", holes))
    strays = filter(names.is_written_before_commit, set().union(*present.values()))
    if unused := sorted({*strays} - checkpoint.by_file.keys()):
        result.notes.append(f"Not part of this save, and not checked: {some_of(unused)}.")
    if not checkpoint.manifest:
        result.notes.append(
            "Stock's checkpoints have CRCs of the values only. They cannot show damage to the "
            "metadata, or a file of the same form from another rank or save."
        )
    return result


def _check_metadata(directory: Directory, name: str, result: Verification) -> None:
    """A load reads only the part of the metadata that it needs."""
    try:
        decode_metadata(directory.read(name, MAX_METADATA_SIZE))
    except CorruptCheckpointError as error:
        result.add(Damage(directory.url_of(name), str(error)))


def _check_records(
    directories: Sequence[Directory], manifest: Manifest | None, result: Verification
) -> None:
    for directory in directories:
        if problem := record_problem(directory, manifest):
            result.add(Damage(directory.url_of(RECORD), problem))


def _check_files(checkpoint: Checkpoint, result: Verification, progress: Progress) -> None:
    found = []
    for name, pieces in checkpoint.by_file.items():
        sizes = {directory: directory.size(name) for directory in checkpoint.directories}
        found += [(each, name, size) for each, size in sizes.items() if size is not None]
        if all(size is None for size in sizes.values()):
            keys = sorted({piece.key for piece in pieces})
            result.add(Damage(checkpoint.directories[0].url_of(name), "it is missing", keys))
    saved_in = checkpoint.manifest.directories if checkpoint.manifest else 1
    if len({name for _, name, _ in found}) < len(checkpoint.by_file) and saved_in > 1:
        result.notes.append(f"It was saved in {saved_in} nodes' directories. Give all of them.")
    checks = []
    with (
        progress(sum(size for _, _, size in found)) as advance,
        Pipeline(budget_for(checkpoint.directories)) as pipeline,
    ):
        for directory, name, size in found:
            checks.append(FileCheck(directory, name, checkpoint.by_file[name], advance))
            checks[-1].submit(size, checkpoint.records.get(name), pipeline)
    result.files += len(checks)
    for check in checks:
        result.checked_bytes += check.checked_bytes
        for damage in sorted(check.damage, key=lambda each: each.offset or 0):
            result.add(damage)
    if unchecked := sorted({key for check in checks for key in check.unchecked_keys}):
        count = counted(len(unchecked), "key")
        result.notes.append(f"No CRC was saved for {count}: {some_of(unchecked)}.")
