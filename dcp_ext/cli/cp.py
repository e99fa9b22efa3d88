"""`dcp-ext cp`."""

import functools
from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.parameters import damage_as_finding
from dcp_ext.cli.terminal import say, styled
from dcp_ext.tools.text import human_size


@terminal.command
def cp(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SRC...", help="A run or a step, or its nodes' directories."),
    ],
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The run that is to get the steps.")
    ],
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Copy a run or a step between any stores, verified. Run it again to go on."""
    from dcp_ext.tools import runs

    options = terminal.parse_storage_options(storage_option)
    with damage_as_finding():
        result = runs.copy(
            sources, destination, options, functools.partial(terminal.progress, "Copying")
        )
    if as_json:
        terminal.print_json(result)
    for each in () if as_json else result.steps:
        outcome = styled(each.status, "bold red" if each.problem else "")
        details = f". {each.problem}" if each.problem else f": {each.path}" if each.path else ""
        size = f" ({human_size(each.copied_bytes)})" if each.copied_bytes else ""
        say("" if each.step is None else f"step {each.step} ", outcome, details, size)
    if any(each.problem for each in result.steps):
        raise typer.Exit(terminal.FOUND)
