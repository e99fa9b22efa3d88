"""What all commands share: output in which users' text stays text, options, and exit codes."""

import functools
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dcp_ext.audit.operation import progress_bar
from dcp_ext.errors import CheckpointError, CorruptCheckpointError
from dcp_ext.fs.secrets import redact_urls
from dcp_ext.tools.text import Progress, printable

T = TypeVar("T")

FOUND = 1  # damage or a difference
COULD_NOT_RUN = 2

_UNLIMITED_WIDTH = 1 << 16

JsonFlag: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
StorageOptions: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="An fsspec option for URLs; repeatable. A VALUE that is valid JSON is read as JSON.",
        show_default=False,
    ),
]


def parse_storage_options(pairs: Iterable[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key and equals):  # The message leaves out `pair`, which may be a secret.
            raise ValueError("--storage-option takes KEY=VALUE, such as anon=true.")
        try:
            options[key] = json.loads(value)
        except ValueError:
            options[key] = value
    return options


class _Console(Console):
    """Rich's console, with our exit code for a closed pipe."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here means damage.


def _console(*, stderr: bool = False) -> Console:
    """Returns a console that reads no markup, and wraps nothing in a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNLIMITED_WIDTH
    return _Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def styled(text: object, style: str = "") -> Text:
    """Returns any value as text that is safe to print. A `Text` is taken to be safe already."""
    return text if isinstance(text, Text) else Text(printable(text), style)


def say(*parts: object, style: str = "", stderr: bool = False) -> None:
    """Prints one line, which is left to the terminal to wrap so that paths can be copied."""
    _console(stderr=stderr).print(Text.assemble(*map(styled, parts), style=style), soft_wrap=True)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> None:
    """Prints a table, whose columns in `right` align right. Long cells are folded, never cut."""
    columns = (
        Column(header, justify="right" if header in right else "left", overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(styled, row))
    _console().print(table)


def print_json(value: object) -> None:
    """Prints structs, dataclasses and builtins as ASCII. JSON has no NaN or infinity: null."""
    finite = json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2))


def progress(label: str) -> Progress:
    """Makes bars with that label, which must not hold users' text, if someone is watching."""
    return functools.partial(progress_bar, label, shown=sys.stderr.isatty())


def report(result: T, print_text: Callable[[T], None], as_json: bool, found: object = None) -> None:
    """Prints a command's result as text or as JSON. Exits with 1 if anything was `found`."""
    (print_json if as_json else print_text)(result)
    if found:
        raise typer.Exit(FOUND)


@contextmanager
def failing_briefly() -> Iterator[None]:
    """Wraps a command, so that each warning or failure is one line, and sets the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal takes any key.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", "yellow", message)
            try:
                yield
            finally:
                sys.stdout.flush()
    except (typer.Exit, typer.Abort, typer.BadParameter):
        raise
    except BrokenPipeError:  # as under `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(COULD_NOT_RUN) from None
    except CorruptCheckpointError as error:
        complain("damage", "red", error)
        raise typer.Exit(FOUND) from None
    except Exception as error:
        speaks_for_itself = isinstance(error, CheckpointError | OSError | ValueError)
        cause = str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
        complain("error", "red", cause)
        raise typer.Exit(COULD_NOT_RUN) from None


def complain(kind: str, colour: str, message: object) -> None:
    line = " ".join(redact_urls(str(message)).split("\n"))
    say(styled(f"{kind}: ", f"bold {colour}"), line, stderr=True)
