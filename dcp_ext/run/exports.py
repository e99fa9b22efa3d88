"""The files that users put into a step's folder, such as an exported model.

They have no checksums of ours, and follow their step to a copy or to its next save.
"""

from collections.abc import Generator, Sequence
from contextlib import closing

from dcp_ext.format import names
from dcp_ext.fs.directory import Directory
from dcp_ext.fs.local import LocalDirectory
from dcp_ext.tensors.buffers import Bytes, MiB, checksum, empty_bytes

_CHUNK_SIZE = 4 * MiB


def copy_exports(sources: Sequence[Directory], target: Directory) -> int:
    """Brings `target`'s exports up to date with those of the nodes' folders. Returns the bytes."""
    return _copy_entries(sources, target, [name for each in sources for name in _exports(each)])


def hand_over_exports(root: Directory, old_name: str, new_name: str) -> None:
    """Moves the exports of a folder that is about to be removed to the one that replaces it."""
    old, new = root.child(old_name), root.child(new_name)
    exports = _exports(old)
    for name in sorted({*exports} - {*new.names()}) if exports else ():
        paths = f"{old_name}/{name}", f"{new_name}/{name}"
        if isinstance(root, LocalDirectory) and root.move_if_possible(*paths):
            new.sync()
        else:
            _copy_entries([old], new, [name])


def _exports(folder: Directory) -> list[str]:
    return [name for name in folder.names() if not (names.is_dcps(name) or name.endswith(".tmp"))]


def _copy_entries(sources: Sequence[Directory], target: Directory, entries: Sequence[str]) -> int:
    holders = {name: each for each in reversed(sources) if entries for name in each.file_names()}
    return sum(
        _copy_file(holders[name], target, name)
        if name in holders
        else _copy_folder([each.child(name) for each in sources], target.child(name))
        for name in sorted({*entries})
    )


def _copy_folder(sources: Sequence[Directory], target: Directory) -> int:
    entries = [name for each in sources for name in each.names()]
    copied = _copy_entries(sources, target, entries)
    # The weights of an earlier export, in other shards, would be loaded in place of the new ones.
    if copied and any(map(names.is_safetensors, entries)):
        for name in filter(names.is_safetensors, {*target.file_names()} - {*entries}):
            target.remove(name)
    return copied


def _copy_file(source: Directory, target: Directory, name: str) -> int:
    """Copies a file and returns its size, or 0 if `target` has the same bytes already."""
    if (size := source.size(name)) is None or _is_copied(source, target, name, size):
        return 0
    target.prepare()
    target.replace_from(name, size, _chunks(source, name, size))
    return size


def _is_copied(source: Directory, target: Directory, name: str, size: int) -> bool:
    """Compares contents, since new weights have the size of the old, and stores' clocks differ."""
    if target.size(name) != size:
        return False
    with (
        closing(_chunks(source, name, size)) as originals,
        closing(_chunks(target, name, size)) as copies,
    ):
        return all(checksum([a]) == checksum([b]) for a, b in zip(originals, copies, strict=True))


def _chunks(directory: Directory, name: str, size: int) -> Generator[Bytes, None, None]:
    with closing(directory.reader(name)) as reader:
        for start in range(0, size, _CHUNK_SIZE):
            reader.read_into(start, [chunk := empty_bytes(min(_CHUNK_SIZE, size - start))])
            yield chunk
