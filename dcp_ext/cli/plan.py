"""`dcp-ext plan`."""

from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.parameters import damage_as_finding
from dcp_ext.cli.terminal import say
from dcp_ext.errors import some_of
from dcp_ext.tools.text import counted, human_size


@terminal.command
def plan(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help="Only its metadata is read.")],
    rank: Annotated[
        int | None, typer.Option(metavar="R", help="Print only this rank's files, one to a line.")
    ] = None,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Show which files and bytes each rank needs on the saved topology."""
    from dcp_ext.tools.checkpoint import Checkpoint, open_directories
    from dcp_ext.tools.load_plan import plan_load

    directories = open_directories([checkpoint], terminal.parse_storage_options(storage_option))
    with damage_as_finding():
        result = plan_load(Checkpoint(directories), rank)
    if as_json:
        terminal.print_json(result)
    elif rank is not None:
        for name in (*result.metadata, *(need.file for need in result.ranks[0].files)):
            say(name)
    else:
        headers = ["rank", "from storage", "from peers (about)", "files"]
        rows = (
            [
                each.rank,
                human_size(each.read_bytes),
                human_size(each.peer_bytes),
                ", ".join(need.file for need in each.files),
            ]
            for each in result.ranks
        )
        terminal.print_table(headers, rows, right=headers[:3])
        total = human_size(sum(each.read_bytes for each in result.ranks))
        ranks = counted(result.world_size, "rank")
        say(f"{total} from storage for {ranks}. Each also needs {some_of(result.metadata)}.")
