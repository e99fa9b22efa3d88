"""`dcp-ext ls`."""

import json
from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.terminal import say, styled
from dcp_ext.tools.text import human_size, moment

_MARKS = [
    (mark, mark.replace("_", " "))
    for mark in ("best", "pinned", "refused", "base_only", "not_finite", "last_finite")
]
_STYLES = {"committed": "green", "unfinished": "yellow", "damaged": "bold red"}


@terminal.command
def ls(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The directory or URL of the steps.")],
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """List a run's steps: size, time, world size, committed or unfinished."""
    from dcp_ext.tools.checkpoint import open_directories
    from dcp_ext.tools.listing import list_steps

    [root] = open_directories([run], terminal.parse_storage_options(storage_option))
    listing = list_steps(root)
    if as_json:
        terminal.print_json(listing)
    elif not listing.steps:
        say(f"There are no checkpoints in {listing.path}.")
    else:
        headers = ["step", "name", "status", "size", "ranks", "saved (UTC)", "format", "info"]
        rows = [
            [
                "" if step.step is None else step.step,
                step.name,
                styled(
                    ", ".join(
                        [step.status, *(text for mark, text in _MARKS if getattr(step, mark))]
                    ),
                    _STYLES.get(step.status, "dim"),
                ),
                "" if step.stored_bytes is None else human_size(step.stored_bytes),
                step.world_size or "",
                moment(step.created) if step.created else "",
                f"delta of {step.base}" if step.base else step.format or "",
                json.dumps(step.info, ensure_ascii=False) if step.info else "",
            ]
            for step in listing.steps
        ]
        shown = len(headers) - (not any(row[-1] for row in rows))
        right = {"step", "size", "ranks"}
        terminal.print_table(headers[:shown], (row[:shown] for row in rows), right=right)
        for step in listing.steps:
            if step.problem:
                say(styled(f"{step.name}: ", "bold"), step.problem)
    if any(step.status == "damaged" for step in listing.steps):
        raise typer.Exit(terminal.FOUND)
