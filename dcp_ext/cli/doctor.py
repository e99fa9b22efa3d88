"""The command `doctor`, which checks that checkpoints work on this cluster."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.terminal import say, styled
from dcp_ext.errors import CheckpointError, logger

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def doctor(
    path: Annotated[
        str, typer.Argument(metavar="PATH_OR_URL", help="Where the checkpoints are to go.")
    ],
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Check that checkpoints work here. On a cluster: torchrun ... -m dcp_ext doctor PATH."""
    import torch.distributed as dist

    from dcp_ext.tools.doctor.checks import Doctor
    from dcp_ext.tools.doctor.ranks import Ranks

    options, ranks, results = terminal.parse_storage_options(storage_option), Ranks(), {}
    with _examining():
        for name, result in Doctor(ranks, path, options).examine():
            results[name] = result
            if ranks.rank == 0 and not as_json:
                status = styled(f"{result.status:8}", _COLOURS[result.status])
                say(status, styled(f"{name:15}", "bold"), result.detail)
                if result.advice:
                    say(" " * 23, result.advice)
    is_healthy = all(result.status != "failed" for result in results.values())
    if ranks.rank == 0 and as_json:
        terminal.print_json(
            {"version": 1, "healthy": is_healthy, "ranks": ranks.size, "checks": results}
        )
        sys.stdout.flush()
    with suppress(CheckpointError):  # torchrun ends every rank as soon as one has failed.
        ranks.each(lambda: None)
    if not is_healthy:
        raise typer.Exit(terminal.FOUND)
    dist.destroy_process_group()


@contextmanager
def _examining() -> Iterator[None]:
    """Keeps errors out of the log, since the checks report them, and lets SIGTERM end tidily."""
    logger.addHandler(silence := logging.NullHandler())
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        logger.removeHandler(silence)
