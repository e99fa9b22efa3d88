"""The commands for one checkpoint: `inspect`, `verify`, `diff`, `plan` and `convert`."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.terminal import say, styled
from dcp_ext.errors import some_of, warn
from dcp_ext.tools.text import counted, human_size, moment

if TYPE_CHECKING:
    from dcp_ext.tools.comparison import Diff, KeyDifference
    from dcp_ext.tools.description import Inspection, KeyDescription
    from dcp_ext.tools.load_plan import LoadPlan
    from dcp_ext.tools.verification import Verification

_MOST_FILES_NAMED = 3
_SOURCE_HELP = "A checkpoint, a .safetensors or a .pt file."
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)

Include: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Only the keys that match, or lie below one; repeatable."),
]
Exclude: TypeAlias = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Leave these keys out; repeatable.")
]
StripPrefix: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX", help="Remove this from the keys that have it; repeatable."),
]
TrustPickle: TypeAlias = Annotated[
    bool, typer.Option("--trust-pickle", help="Unpickle any class, which may run its code.")
]


def inspect(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help=_SOURCE_HELP)],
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

    source = open_source([checkpoint], terminal.parse_storage_options(storage_option))
    result = describe(source, globs or (), trust_pickle=trust_pickle)
    terminal.report(result, functools.partial(_print_inspection, depth=depth), as_json)


def _print_inspection(result: "Inspection", depth: int | None) -> None:
    _print_heading(result)
    say()
    members = [(key.key.split("."), key) for key in result.keys]
    headers = ["key", "dtype", "shape", "sharding", "raw", "stored"]
    terminal.print_table(headers, _tree_rows(members, 0, depth), right={"raw", "stored"})
    say()
    _print_files(result)


def _print_heading(of: "Inspection") -> None:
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
    """Yields the key tree's rows from `level` down. Each member has the rest of its key's parts."""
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
        dims = [str(dim) for dim, ways in enumerate(key.grid or ()) if ways > 1]
        along = f" on dim{'s' * (len(dims) > 1)} {', '.join(dims)}" if dims else ""
        sharding.append(f"{key.shards} shards{along}")
    if key.copies > 1:
        sharding.append(f"{key.copies} ranks' own" if key.per_rank else f"{key.copies} copies")
    return [
        key.dtype or "object",
        "" if key.shape is None else key.shape,
        f"tied to {key.tied_to}" if key.tied_to else ", ".join(sharding),
        *("" if size is None else human_size(size) for size in (key.raw_bytes, key.stored_bytes)),
    ]


def _print_files(of: "Inspection") -> None:
    by_writer = defaultdict(list)
    for file in of.files:
        by_writer[file.file if file.rank is None else file.rank].append(file)
    rows = []
    for files in by_writer.values():
        listed = some_of([file.file for file in files], _MOST_FILES_NAMED, str)
        size = human_size(sum(file.stored_bytes for file in files))
        rows.append(["" if files[0].rank is None else files[0].rank, listed, size])
    terminal.print_table(["rank", "files", "size"], rows, right={"rank", "size"})


def verify(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="CKPT", help="A checkpoint or a run, or its nodes' directories."),
    ],
    finite: Annotated[
        bool, typer.Option("--finite", help="Also name the tensors that hold NaN or infinity.")
    ] = False,
    trust_pickle: TrustPickle = False,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Check every byte, and list all damage with the keys that it affects."""
    from dcp_ext.tools.verification import verify_paths

    options = terminal.parse_storage_options(storage_option)
    progress = terminal.progress("Verifying")
    result = verify_paths(paths, options, progress, finite=finite, trust_pickle=trust_pickle)
    terminal.report(result, _print_verification, as_json, not result.sound or result.non_finite)


def _print_verification(result: "Verification") -> None:
    for step, is_sound in (result.steps or {}).items():
        verdict = styled("sound", "green") if is_sound else styled("damaged", "bold red")
        say(f"step {step}: ", verdict)
    for damage in result.damage:
        at = "" if damage.offset is None else f" at byte {damage.offset}"
        say(styled(f"{damage.file}{at}: ", "bold"), damage.problem)
        if damage.keys:
            say(f"  affects {some_of(damage.keys)}")
    for each in result.non_finite or ():
        of_step = "" if each.step is None else f"step {each.step}, "
        counts = f"{each.nan} NaN, {each.infinite} infinite"
        say(styled(f"{of_step}{each.key!r}: ", "bold"), counts)
    for note in result.notes:
        say(note, style="dim")
    checked = f"Checked {human_size(result.checked_bytes)} in {counted(result.files, 'file')}."
    if result.sound:
        say(styled("Sound. ", "bold green"), checked)
    else:
        keys = {key for damage in result.damage for key in damage.keys}
        affected = f", affecting {counted(len(keys), 'key')}" if keys else ""
        places = counted(len(result.damage), "place")
        say(styled(f"Damaged in {places}{affected}. ", "bold red"), checked)
    if result.non_finite:
        say(styled(f"Not finite: {counted(len(result.non_finite), 'tensor')}.", "bold red"))


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_SOURCE_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help=_SOURCE_HELP)],
    include: Include = None,
    exclude: Exclude = None,
    strip_prefix: StripPrefix = None,
    atol: Annotated[float, typer.Option(min=0, help="Accept this absolute difference.")] = 0,
    rtol: Annotated[float, typer.Option(min=0, help="Accept this share of B's value too.")] = 0,
    trust_pickle: TrustPickle = False,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Show which keys differ and by how much, whatever their sharding or format."""
    from dcp_ext.tools.comparison import Tolerance, compare
    from dcp_ext.tools.contents import contents_of, open_source
    from dcp_ext.tools.keys import Selection

    options = terminal.parse_storage_options(storage_option)
    selection = Selection(include or (), exclude or (), strip_prefix or ())
    first, second = (
        contents_of(open_source([path], options), trust_pickle=trust_pickle) for path in (a, b)
    )
    progress = terminal.progress("Comparing")
    result = compare(first, second, selection, Tolerance(atol, rtol), progress)
    how = "within the tolerance" if atol or rtol else "bit for bit"
    terminal.report(result, functools.partial(_print_diff, how=how), as_json, result.differences)


def _print_diff(result: "Diff", how: str) -> None:
    if result.equal:
        say(f"Equal {how}: {counted(result.keys, 'key')}.", style="bold green")
        return
    headers = ["key", "difference", "elements", "max abs", "relative"]
    terminal.print_table(headers, map(_difference_cells, result.differences), right=headers[2:])
    differing = len({difference.key for difference in result.differences})
    say(f"Different: {differing:,} of {counted(result.keys, 'key')}.", style="bold red")


def _difference_cells(of: "KeyDifference") -> list[object]:
    kind = {"only in a": "only in A", "only in b": "only in B"}.get(of.kind, of.kind)
    return [
        of.key if of.rank is None else f"{of.key} (rank {of.rank})",
        kind if of.a == of.b else f"{kind}: {of.a} against {of.b}",
        "" if of.differing is None else f"{of.differing:,} of {of.elements:,}",
        *("" if figure is None else f"{figure:.3g}" for figure in (of.max_abs, of.relative)),
    ]


def plan(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help="Only its metadata is read.")],
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="Print only this rank's files, one to a line.")
    ] = None,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Show which files and bytes each rank needs on the saved topology."""
    from dcp_ext.tools.checkpoint import Checkpoint, open_directories
    from dcp_ext.tools.load_plan import plan_load

    directories = open_directories([checkpoint], terminal.parse_storage_options(storage_option))
    result = plan_load(Checkpoint(directories), rank)
    terminal.report(result, _print_plan if rank is None else _print_needed_files, as_json)


def _print_needed_files(result: "LoadPlan") -> None:
    for name in (*result.metadata, *(need.file for need in result.ranks[0].files)):
        say(name)


def _print_plan(result: "LoadPlan") -> None:
    rows = []
    for each in result.ranks:
        files = ", ".join(need.file for need in each.files)
        rows.append([each.rank, human_size(each.read_bytes), human_size(each.peer_bytes), files])
    headers = ["rank", "from storage", "from peers (about)", "files"]
    terminal.print_table(headers, rows, right=headers[:3])
    total = human_size(sum(each.read_bytes for each in result.ranks))
    ranks = counted(result.world_size, "rank")
    say(f"{total} from storage for {ranks}. Each also needs {some_of(result.metadata)}.")


class _Format(str, Enum):
    """The choices of `--format`."""

    hf = "hf"


class _Float(str, Enum):
    """The choices of `--dtype`."""

    bfloat16, float16, float32, float64 = "bfloat16", "float16", "float32", "float64"


def convert(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC", help="A file, a checkpoint, a run, or its nodes' directories."
        ),
    ],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="A .safetensors or .pt file, or else a checkpoint.")
    ],
    compress: Annotated[
        bool, typer.Option("--compress", help="Compress the checkpoint, which stock cannot read.")
    ] = False,
    to_format: Annotated[
        _Format | None, typer.Option("--format", help="Make DST a Hugging Face model directory.")
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="WHICH", help="Of a run: latest (the default), best, or a number."),
    ] = None,
    assets_from: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A model directory to copy the tokenizer and such from."),
    ] = None,
    dtype: Annotated[_Float | None, typer.Option(help="Cast floats to this.")] = None,
    include: Include = None,
    exclude: Exclude = None,
    strip_prefix: StripPrefix = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Replace this prefix of the keys; repeatable."),
    ] = None,
    max_shard_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Split safetensors past this size; by default 5GB."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace DST if it exists.")
    ] = False,
    trust_pickle: TrustPickle = False,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Convert between compressed and stock checkpoints, models, safetensors and .pt files."""
    from dcp_ext.full_state.single_file import DEFAULT_SHARD_SIZE, SingleFile, kind_of
    from dcp_ext.tensors.views import DTYPES
    from dcp_ext.tools.contents import open_source
    from dcp_ext.tools.conversion import Converter, open_destination
    from dcp_ext.tools.keys import Selection
    from dcp_ext.tools.runs import open_step

    if to_format and kind_of(destination):
        raise ValueError("--format hf writes a directory, and DST has a file's suffix.")
    if compress and (to_format or kind_of(destination)):
        raise ValueError("--compress is for checkpoints, and DST is a single file or a model.")
    if max_shard_size and not (to_format or kind_of(destination) == "safetensors"):
        raise ValueError("--max-shard-size is for --format hf, or a DST that ends in .safetensors.")
    if assets_from is not None and not (to_format and assets_from):
        raise ValueError("--assets-from names a model directory, and is for --format hf.")
    shard_size = _parse_size(max_shard_size) if max_shard_size else DEFAULT_SHARD_SIZE
    options = terminal.parse_storage_options(storage_option)
    selection = Selection(
        include or (), exclude or (), strip_prefix or (), [*map(_parse_rename, rename or ())]
    )
    source = open_step(sources, step, options) or open_source(sources, options)
    target = open_destination(
        destination, source, options, as_model=bool(to_format), overwrite=overwrite
    )
    cast, progress = DTYPES[dtype.value] if dtype else None, terminal.progress("Converting")
    converter = Converter(source, selection, progress, dtype=cast, trust_pickle=trust_pickle)
    if not isinstance(target, SingleFile):
        result = converter.to_checkpoint(destination, options, compress=compress)
    elif target.kind == "pt":
        result = converter.to_torch_file(target)
    else:
        result = converter.to_safetensors(target, shard_size, assets_from)
    if dropped := result.dropped_keys:
        is_tree = result.format == "pt"
        cause = "The ranks' containers differ" if is_tree else "Safetensors hold only tensors"
        warn(f"{cause}, so these were dropped: {some_of(dropped)}.")
    if per_rank := result.lowest_rank_only:
        warn(f"{some_of(per_rank)} were saved per rank. All but the lowest rank's were dropped.")
    kind = "checkpoint" if result.format == "dcp_ext" else f"{result.format} file"
    where = f"to the {'model directory' if to_format else kind} {result.path}"
    text = f"Wrote {counted(result.keys, 'key')}, {human_size(result.stored_bytes)}, {where}"
    terminal.report(result, lambda _: say(text), as_json)


def _parse_rename(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise ValueError(f"--rename takes OLD=NEW, such as net.backbone=model, not {text!r}.")
    return old, new


def _parse_size(text: str) -> int:
    if match := _SIZE.fullmatch(text.strip()):
        power = " kmgt".index((match[2] or " ").lower())
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise ValueError(f"--max-shard-size takes a size such as 500MB or 2GiB, not {text!r}.")
