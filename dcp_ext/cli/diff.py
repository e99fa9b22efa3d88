"""`dcp-ext diff`."""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.parameters import Exclude, Include, StripPrefix, TrustPickle, damage_as_finding
from dcp_ext.cli.terminal import say
from dcp_ext.tools.text import counted

if TYPE_CHECKING:
    from dcp_ext.tools.comparison import Difference

_SIDE = "A checkpoint, a .safetensors or a .pt file."


@terminal.command
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, typer.Argument(metavar="B", help=_SIDE)],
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
    progress = functools.partial(terminal.progress, "Comparing")
    with damage_as_finding():
        first, second = (
            contents_of(open_source([path], options), trust_pickle=trust_pickle) for path in (a, b)
        )
        result = compare(first, second, selection, Tolerance(atol, rtol), progress)
    if as_json:
        terminal.print_json(result)
    elif result.equal:
        how = "within the tolerance" if atol or rtol else "bit for bit"
        say(f"Equal {how}: {counted(result.keys, 'key')}.", style="bold green")
    else:
        headers = ["key", "difference", "elements", "max abs", "relative"]
        terminal.print_table(headers, map(_row, result.differences), right=headers[2:])
        differing = len({difference.key for difference in result.differences})
        say(f"Different: {differing:,} of {counted(result.keys, 'key')}.", style="bold red")
    if not result.equal:
        raise typer.Exit(terminal.FOUND)


def _row(of: "Difference") -> list[object]:
    kind = {"only in a": "only in A", "only in b": "only in B"}.get(of.kind, of.kind)
    return [
        of.key if of.rank is None else f"{of.key} (rank {of.rank})",
        kind if of.a == of.b else f"{kind}: {of.a} against {of.b}",
        "" if of.differing is None else f"{of.differing:,} of {of.elements:,}",
        *("" if figure is None else f"{figure:.3g}" for figure in (of.max_abs, of.relative)),
    ]
