"""The commands for a run: `ls`, `cp` and `prune`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.terminal import say, styled
from dcp_ext.tools.text import human_size, moment

if TYPE_CHECKING:
    from dcp_ext.tools.listing import ListedStep, Listing
    from dcp_ext.tools.runs import Copying, Pruning

_MARKS = ("best", "pinned", "refused", "base_only", "not_finite", "last_finite")
_STYLES = {"committed": "green", "unfinished": "yellow", "damaged": "bold red"}


def ls(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The directory or URL of the steps.")],
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """List a run's steps: size, time, world size, committed or unfinished."""
    from dcp_ext.tools.listing import list_steps

    listing = list_steps(run, terminal.parse_storage_options(storage_option))
    damaged = [step for step in listing.steps if step.status == "damaged"]
    terminal.report(listing, _print_listing, as_json, found=damaged)


def _print_listing(listing: "Listing") -> None:
    if not listing.steps:
        say(f"There are no checkpoints in {listing.path}.")
        return
    headers = ["step", "name", "status", "size", "ranks", "saved (UTC)", "format"]
    if any(step.info for step in listing.steps):
        headers.append("info")
    rows = (_step_cells(step)[: len(headers)] for step in listing.steps)
    terminal.print_table(headers, rows, right={"step", "size", "ranks"})
    for step in listing.steps:
        if step.problem:
            say(styled(f"{step.name}: ", "bold"), step.problem)


def _step_cells(step: "ListedStep") -> list[object]:
    marks = [mark.replace("_", " ") for mark in _MARKS if getattr(step, mark)]
    return [
        "" if step.step is None else step.step,
        step.name,
        styled(", ".join([step.status, *marks]), _STYLES.get(step.status, "dim")),
        "" if step.stored_bytes is None else human_size(step.stored_bytes),
        step.world_size or "",
        moment(step.created) if step.created else "",
        f"delta of {step.base}" if step.base else step.format or "",
        json.dumps(step.info, ensure_ascii=False) if step.info else "",
    ]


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
    from dcp_ext.tools.runs import copy

    options = terminal.parse_storage_options(storage_option)
    result = copy(sources, destination, options, terminal.progress("Copying"))
    terminal.report(result, _print_copies, as_json, found=any(s.problem for s in result.steps))


def _print_copies(result: "Copying") -> None:
    for each in result.steps:
        outcome = styled(each.status, "bold red" if each.problem else "")
        details = f". {each.problem}" if each.problem else f": {each.path}" if each.path else ""
        size = f" ({human_size(each.copied_bytes)})" if each.copied_bytes else ""
        say("" if each.step is None else f"step {each.step} ", outcome, details, size)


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

    counts = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
    rules = {**counts, "best_by": best_by, "best_mode": best_mode}
    changes = {name: rule for name, rule in rules.items() if rule is not None}
    roots = open_directories(runs, terminal.parse_storage_options(storage_option))
    progress = terminal.progress("Verifying")
    result = prune_run(roots, changes, dry_run=dry_run, set_aside=set_aside, progress=progress)
    terminal.report(result, _print_pruning, as_json)
    for problem in result.problems:
        terminal.complain("error", "red", problem)
    if result.problems:
        raise typer.Exit(terminal.COULD_NOT_RUN)


def _print_pruning(result: "Pruning") -> None:
    policy = vars(result.policy) | ({} if result.policy.best_by else {"best_mode": None})
    rules = [f"{name}={rule}" for name, rule in policy.items() if rule]
    say("Rules: ", ", ".join(rules) or "keep all")
    verb = "Would remove" if result.dry_run else "Removed"
    say(f"{verb}: {_listed(result.removed)}")
    if result.unfinished_removed:
        say(f"{verb}, as unfinished: {_listed(result.unfinished_removed)}")
    if result.set_aside_removed:
        say(f"{verb}, as set aside: {_listed(result.set_aside_removed)}")
    say(f"Kept: {_listed(result.kept)}")


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps)) or "none"
