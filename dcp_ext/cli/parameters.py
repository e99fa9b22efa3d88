"""What several of the commands that open checkpoints share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, TypeAlias

import typer

from dcp_ext.cli.terminal import FOUND, say, styled
from dcp_ext.errors import CorruptCheckpointError

Include: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Only the keys that match, or lie below one; repeatable."),
]
Exclude: TypeAlias = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Leave these keys out; repeatable.")
]
StripPrefix: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="PREFIX", help="Remove this from the keys that have it; repeatable."),
]
TrustPickle: TypeAlias = Annotated[
    bool, typer.Option("--trust-pickle", help="Unpickle any class, which may run its code.")
]


@contextmanager
def damage_as_finding() -> Iterator[None]:
    try:
        yield
    except CorruptCheckpointError as error:
        say(styled("damage: ", "bold red"), error, stderr=True)
        raise typer.Exit(FOUND) from None
