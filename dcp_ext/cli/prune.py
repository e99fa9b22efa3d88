"""`dcp-ext prune`."""

import functools
from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.parameters import damage_as_finding
from dcp_ext.cli.terminal import say, styled


@terminal.command
def prune(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A run, or all its nodes' directories.")
    ],
    keep_last: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep the N newest steps.")
    ] = None,
    keep_every: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep the multiples of N.")
    ] = None,
    keep_best: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep the N best steps.")
    ] = None,
    best_by: Annotated[
        str | None, typer.Option(metavar="KEY", help="The key of info that ranks them.")
    ] = None,
    best_mode: Annotated[
        str | None, typer.Option(metavar="min|max", help="Which end is best.")
    ] = None,
    set_aside: Annotated[
        bool, typer.Option("--set-aside", help="Also remove what rollbacks have set aside.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Remove old steps. A rule that you do not give is that of the job which saved last."""
    from dcp_ext.tools.checkpoint import open_directories
    from dcp_ext.tools.runs import prune as prune_run

    rules = {
        "keep_last": keep_last,
        "keep_every": keep_every,
        "keep_best": keep_best,
        "best_by": best_by,
        "best_mode": best_mode,
    }
    roots = open_directories(runs, terminal.parse_storage_options(storage_option))
    with damage_as_finding():
        result = prune_run(
            roots,
            {name: rule for name, rule in rules.items() if rule is not None},
            dry_run=dry_run,
            set_aside=set_aside,
            progress=functools.partial(terminal.progress, "Verifying"),
        )
    if as_json:
        terminal.print_json(result)
    else:
        policy = vars(result.policy) | ({} if result.policy.best_by else {"best_mode": None})
        say(
            "Rules: ",
            ", ".join(f"{name}={rule}" for name, rule in policy.items() if rule) or "keep all",
        )
        verb = "Would remove" if dry_run else "Removed"
        say(f"{verb}: {_listed(result.removed)}")
        if result.unfinished_removed:
            say(f"{verb}, as unfinished: {_listed(result.unfinished_removed)}")
        if result.set_aside_removed:
            say(f"{verb}, as set aside: {_listed(result.set_aside_removed)}")
        say(f"Kept: {_listed(result.kept)}")
    for problem in result.problems:
        say(styled("error: ", "bold red"), problem, stderr=True)
    if result.problems:
        raise typer.Exit(terminal.COULD_NOT_RUN)


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps)) or "none"
