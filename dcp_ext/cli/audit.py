"""The command `audit`, which sums up audit logs. It runs without torch."""

from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.terminal import say, styled
from dcp_ext.fs.secrets import redact_url
from dcp_ext.tools.audit import findings as tables
from dcp_ext.tools.audit.summary import OperationSummary, Summary
from dcp_ext.tools.text import counted, human_size, human_time, moment

_LEVEL_STYLES = {"problem": "bold red", "warning": "yellow", "note": "green"}
_OUTCOME_STYLES = {"committed": "green", "loaded": "green", "failed": "bold red"}


def audit(
    logs: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG...", help="The directory given as audit=, or one file; a path or URL."
        ),
    ],
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a self-contained report.")
    ] = None,
    last: Annotated[
        int, typer.Option(metavar="N", min=0, help="Detail the last N saves and the last N loads.")
    ] = 3,
    operation: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Detail instead the one whose id starts so; repeatable."),
    ] = None,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Show who read what from whom and why, what was slow, and what failed."""
    # fsspec, numpy and Jinja2 would slow down every --help.
    from dcp_ext.tools.audit.history import summarise
    from dcp_ext.tools.audit.log_files import LOG_SUFFIX, LogFiles
    from dcp_ext.tools.audit.page import render_page

    if html and html.endswith(LOG_SUFFIX):
        raise ValueError(f"--html names the report to write, and {html!r} would be a log's name.")
    files = LogFiles(logs, terminal.parse_storage_options(storage_option))
    with terminal.progress("Reading")(files.size) as advance:
        summary = summarise(files.read(advance), last=last, chosen=operation or ())
    if html:
        files.write_beside(html, render_page(summary, list(map(redact_url, logs))).encode())
    terminal.report(summary, _print_summary, as_json)
    if html:
        say("Wrote ", redact_url(html), stderr=True)


def _print_summary(summary: Summary) -> None:
    figures = ["ranks", "bytes", "time"]
    headers = ["started (UTC)", "id", "operation", "checkpoint", "outcome", *figures, "stands out"]
    rows = (
        [
            moment(each.time),
            each.operation_id[:8],
            each.operation,
            each.checkpoint,
            styled(each.outcome, _OUTCOME_STYLES.get(each.outcome, "yellow")),
            each.world_size,
            human_size(each.written_bytes + each.fetched_bytes),
            human_time(each.seconds),
            tables.concerns(each),
        ]
        for each in summary.operations
    )
    terminal.print_table(headers, rows, right=figures)
    for operation in summary.operations:
        if operation.detail:
            _print_operation(operation, len(operation.detail.ranks))
    if summary.omissions:
        say()
    for omission in summary.omissions:
        say(styled("log: ", _LEVEL_STYLES["warning"]), omission)


def _print_operation(operation: OperationSummary, logged: int) -> None:
    say()
    title = f"{operation.operation} {operation.operation_id[:8]} of {operation.checkpoint}"
    say(title, style="bold")
    ranks = counted(operation.world_size, "rank")
    say(f"{operation.outcome}, {ranks}, by {operation.user} at {moment(operation.time)} UTC")
    say("; ".join(f"{name}: {figure}" for name, figure in tables.key_figures(operation).items()))
    for finding in operation.findings:
        say(styled(f"{finding.level}: ", _LEVEL_STYLES[finding.level]), finding.text)
    say()
    table = tables.rank_table(operation)
    terminal.print_table(table.headers, table.rows, right=table.figures)
    if hidden := logged - len(table.rows):
        say(f"--json has {counted(hidden, 'more rank')}.", style="dim")
