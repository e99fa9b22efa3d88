"""The command `convert`, which writes a checkpoint or a model in another format."""

import re
from enum import Enum
from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.terminal import Exclude, Include, StripPrefix, TrustPickle, say
from dcp_ext.errors import some_of, warn
from dcp_ext.tools.text import counted, human_size

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


class _Format(str, Enum):
    """The choices of `--format`."""

    hf = "hf"


class _Float(str, Enum):
    """The choices of `--dtype`."""

    bfloat16, float16, float32, float64 = "bfloat16", "float16", "float32", "float64"


@terminal.command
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
        result, kind = (
            converter.to_checkpoint(destination, options, compress=compress),
            "checkpoint",
        )
    elif target.kind == "pt":
        result, kind = converter.to_torch_file(target), "pt file"
    else:
        result = converter.to_safetensors(target, shard_size, assets_from)
        kind = "model directory" if to_format else "safetensors file"
    if dropped := result.dropped_keys:
        is_tree = result.format == "pt"
        cause = "The ranks' containers differ" if is_tree else "Safetensors hold only tensors"
        warn(f"{cause}, so these were dropped: {some_of(dropped)}.")
    if per_rank := result.lowest_rank_only:
        warn(f"{some_of(per_rank)} were saved per rank. All but the lowest rank's were dropped.")
    if as_json:
        terminal.print_json(result)
    else:
        size = human_size(result.stored_bytes)
        say(f"Wrote {counted(result.keys, 'key')}, {size}, to the {kind} {result.path}")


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
