"""Puts the commands together into `dcp-ext`."""

from typing import Annotated

import typer

from dcp_ext.cli.audit import audit
from dcp_ext.cli.checkpoints import convert, diff, inspect, plan, verify
from dcp_ext.cli.doctor import doctor
from dcp_ext.cli.runs import cp, ls, prune
from dcp_ext.cli.terminal import failing_briefly
from dcp_ext.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (ls, inspect, verify, diff, convert, cp, prune, plan, audit, doctor):
    app.command()(failing_briefly()(command))


def _print_version(is_given: bool) -> None:
    if is_given:
        print(__version__)
        raise typer.Exit


@app.callback(
    epilog="Exits with 0 if all is fine, 1 on damage, a difference or a failed check, and 2 if it "
    "cannot run."
)
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Look into PyTorch distributed checkpoints, without ranks or a GPU."""


def main() -> None:
    app(prog_name="dcp-ext")
