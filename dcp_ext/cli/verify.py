"""`dcp-ext verify`."""

import functools
from typing import Annotated

import typer

from dcp_ext.cli import terminal
from dcp_ext.cli.parameters import TrustPickle
from dcp_ext.cli.terminal import say, styled
from dcp_ext.errors import some_of
from dcp_ext.tools.text import counted, human_size


@terminal.command
def verify(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="CKPT", help="A checkpoint or a run, or its nodes' directories."),
    ],
    finite: Annotated[
        bool, typer.Option("--finite", help="Also name the tensors that hold NaN or infinity.")
    ] = False,
    trust_pickle: TrustPickle = False,
    as_json: terminal.JsonFlag = False,
    storage_option: terminal.StorageOptions = None,
) -> None:
    """Check every byte, and list all damage with the keys that it affects."""
    from dcp_ext.full_state.single_file import SingleFile
    from dcp_ext.tools import verification
    from dcp_ext.tools.checkpoint import is_run, open_directories
    from dcp_ext.tools.contents import open_source, single_file_among
    from dcp_ext.tools.non_finite import non_finite_in, non_finite_in_run

    options = terminal.parse_storage_options(storage_option)
    progress = functools.partial(terminal.progress, "Verifying")
    is_file = any(SingleFile.named(path, options) for path in paths)
    if not is_file and is_run(roots := open_directories(paths, options)):
        result = verification.verify_run(roots, progress)
    elif file := single_file_among(paths, options):
        result = verification.verify_file(file, progress, trust_pickle=trust_pickle)
    else:
        result = verification.verify(open_directories(paths, options), progress)
    if finite and result.steps is not None:
        sound_steps = [step for step, is_sound in result.steps.items() if is_sound]
        result.non_finite = non_finite_in_run(roots, sound_steps)
    elif finite and result.sound:
        result.non_finite = non_finite_in(open_source(paths, options), trust_pickle=trust_pickle)
    if as_json:
        terminal.print_json(result)
    else:
        for step, is_sound in (result.steps or {}).items():
            say(
                f"step {step}: ",
                styled("sound", "green") if is_sound else styled("damaged", "bold red"),
            )
        for damage in result.damage:
            at = "" if damage.offset is None else f" at byte {damage.offset}"
            say(styled(f"{damage.file}{at}: ", "bold"), damage.problem)
            if damage.keys:
                say(f"  affects {some_of(damage.keys)}")
        for each in result.non_finite or ():
            of_step = "" if each.step is None else f"step {each.step}, "
            counts = f"{each.nan} NaN, {each.infinite} infinite"
            say(styled(f"{of_step}{each.key!r}: ", "bold"), counts)
        for note in result.notes:
            say(note, style="dim")
        checked = f"Checked {human_size(result.checked_bytes)} in {counted(result.files, 'file')}."
        if result.sound:
            say(styled("Sound. ", "bold green"), checked)
        else:
            keys = {key for damage in result.damage for key in damage.keys}
            affected = f", affecting {counted(len(keys), 'key')}" if keys else ""
            places = counted(len(result.damage), "place")
            say(styled(f"Damaged in {places}{affected}. ", "bold red"), checked)
        if result.non_finite:
            say(styled(f"Not finite: {counted(len(result.non_finite), 'tensor')}.", "bold red"))
    if not result.sound or result.non_finite:
        raise typer.Exit(terminal.FOUND)
