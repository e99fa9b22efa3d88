"""`dcp-ext inspect`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.parameters import TrustPickle, damage_as_finding
from dcp_ext.cli.terminal import say, styled
from dcp_ext.tools.text import counted, human_size, moment

if TYPE_CHECKING:
    from dcp_ext.tools.description import Description, KeyDescription

_MOST_FILES_NAMED = 3


@terminal.command
def inspect(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CKPT", help="A checkpoint, a .safetensors or a .pt file.")
    ],
    globs: Annotated[
        list[str] | None,
        typer.Argument(metavar="GLOB", help="Only the keys that match, or lie below one."),
    ] = None,
    depth: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show only N levels of the key tree.")
    ] = None,
    trust_pickle: TrustPickle = False,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Show the keys with their shapes, sharding and sizes, the files, and who saved them."""
    from dcp_ext.tools.contents import open_source
    from dcp_ext.tools.description import describe

    with damage_as_finding():
        source = open_source([checkpoint], terminal.parse_storage_options(storage_option))
        description = describe(source, globs or (), trust_pickle=trust_pickle)
    if as_json:
        terminal.print_json(description)
        return
    _print_heading(description)
    say()
    members = [(key.key.split("."), key) for key in description.keys]
    headers = ["key", "dtype", "shape", "sharding", "raw", "stored"]
    terminal.print_table(headers, _tree_rows(members, 0, depth), right={"raw", "stored"})
    say()
    _print_files(description)


def _print_heading(of: "Description") -> None:
    say(of.path, style="bold")
    say("format: ", ", through ".join([of.format, *of.transforms]))
    saved = [
        f"{moment(of.created)} UTC" if of.created else None,
        f"by {of.user} on {of.host}" if of.user is not None else None,
        counted(of.world_size, "rank") if of.world_size else None,
        f"into {of.directories} nodes' directories" if (of.directories or 1) > 1 else None,
    ]
    say("saved:  ", ", ".join(filter(None, saved)) or "at an unknown time")
    if of.bases:
        say("base:   ", f"{of.bases[0]}; this is delta {len(of.bases)} after {of.bases[-1]}")
    sizes = f"{human_size(of.raw_bytes)} of tensors, {human_size(of.stored_bytes)} stored"
    say("holds:  ", f"{counted(len(of.keys), 'key')}, {sizes}")


def _tree_rows(
    members: list[tuple[list[str], "KeyDescription"]], level: int, depth: int | None
) -> Iterator[list[object]]:
    from dcp_ext.tools.description import raw_bytes, stored_bytes

    groups = defaultdict(list)
    for parts, key in members:
        groups[parts[0], len(parts) > 1].append((parts[1:], key))
    for (name, _), group in groups.items():
        # A chain of levels with one member each takes one row.
        while all(rest and rest[0] == group[0][0][0] for rest, _ in group):
            if len(group) > 1 and any(len(rest) == 1 for rest, _ in group):
                break
            name, group = f"{name}.{group[0][0][0]}", [(rest[1:], key) for rest, key in group]
        label, keys = "  " * level + name, [key for _, key in group]
        if len(keys) == 1:
            yield [label, *_key_cells(keys[0])]
            continue
        raw, stored = raw_bytes(keys), stored_bytes(keys)
        totals = ["", counted(len(keys), "key"), "", human_size(raw), human_size(stored)]
        yield [styled(label, "bold"), *(styled(cell, "dim") for cell in totals)]
        if level + 1 != depth:
            yield from _tree_rows(group, level + 1, depth)


def _key_cells(key: "KeyDescription") -> list[object]:
    sharding = []
    if key.shards > 1:
        is_grid = sum(ways > 1 for ways in key.grid or ()) == 1
        dims = [str(dim) for dim, ways in enumerate(key.grid or ()) if ways > 1]
        along = f" on dim{'' if is_grid else 's'} {', '.join(dims)}" if dims else ""
        sharding.append(f"{key.shards} shards{along}")
    if key.copies > 1:
        sharding.append(f"{key.copies} ranks' own" if key.per_rank else f"{key.copies} copies")
    return [
        key.dtype or "object",
        "" if key.shape is None else key.shape,
        f"tied to {key.tied_to}" if key.tied_to else ", ".join(sharding),
        *("" if size is None else human_size(size) for size in (key.raw_bytes, key.stored_bytes)),
    ]


def _print_files(of: "Description") -> None:
    by_writer = defaultdict(list)
    for file in of.files:
        by_writer[file.file if file.rank is None else file.rank].append(file)
    rows = []
    for files in by_writer.values():
        listed = ", ".join(file.file for file in files[:_MOST_FILES_NAMED])
        if len(files) > _MOST_FILES_NAMED:
            listed += f" and {len(files) - _MOST_FILES_NAMED} more"
        size = human_size(sum(file.stored_bytes for file in files))
        rows.append(["" if files[0].rank is None else files[0].rank, listed, size])
    terminal.print_table(["rank", "files", "size"], rows, right={"rank", "size"})
