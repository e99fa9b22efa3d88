import json
import subprocess
import sys
import warnings

import pytest
import typer
from typer.testing import CliRunner

from dcp_ext import CheckpointNotFoundError
from dcp_ext.cli import terminal
from dcp_ext.tools.text import human_size, human_time

HOSTILE = "[red]:smile:\x1b]0;title\x07\x9b2J\u202e\ud800\nnext"
SPELLED_OUT = r"[red]:smile:\x1b]0;title\x07\x9b2J\u202e\ud800\nnext"


def run(function, *arguments):
    app = typer.Typer()
    app.command()(terminal.failing_briefly()(function))
    return CliRunner().invoke(app, arguments)


def test_markup_and_escapes_stay_text():
    def show():
        terminal.say("模型 ", HOSTILE)
        terminal.print_table(["key"], [[HOSTILE + "x" * 300]])

    lines = run(show).stdout.splitlines()
    assert (lines[0], lines[-1]) == (f"模型 {SPELLED_OUT}", SPELLED_OUT + "x" * 300)


def test_json_is_ascii_and_standard():
    output = run(lambda: terminal.print_json({HOSTILE: [float("nan"), 1.5]})).stdout
    assert output.isascii()
    assert json.loads(output) == {HOSTILE: [None, 1.5]}


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (CheckpointNotFoundError("no\nsftp://a:b@c/d"), 2, "error: no sftp://a:***@c/d\n"),
        (KeyError("key"), 2, "error: KeyError: 'key'\n"),
        (typer.Exit(terminal.FOUND), 1, ""),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(error, code, line):
    def fail():
        raise error

    result = run(fail)
    assert (result.exit_code, result.stdout, result.stderr) == (code, "", line)


def test_a_warning_is_one_line():
    result = run(lambda: warnings.warn("mind\x1b", stacklevel=1))
    assert (result.exit_code, result.stderr) == (0, "warning: mind\\x1b\n")


def test_storage_options_are_text_or_json():
    def show(options: terminal.StorageOptions = None):
        terminal.print_json(terminal.parse_storage_options(options))

    pairs = ["anon=true", "token=a=b", 'config={"retries": 3}', 'password="007"']
    result = run(show, *(f"--storage-option={pair}" for pair in pairs))
    assert json.loads(result.stdout) == {
        "anon": True,
        "token": "a=b",
        "config": {"retries": 3},
        "password": "007",
    }
    result = run(show, "--storage-option", "hunter2")
    assert (result.exit_code, "hunter2" in result.output) == (2, False)


def test_a_closed_pipe_is_neither_a_traceback_nor_damage():
    code = """
import typer
from dcp_ext.cli.terminal import failing_briefly, say
typer.run(failing_briefly()(lambda: [say("x" * 1000) for _ in range(1000)]))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 2)


def test_figures_have_three_digits_and_a_unit():
    sizes = {0: "0 B", 999: "999 B", 999_600: "1 MB", 2_140_000_000: "2.14 GB"}
    times = {0: "0.0 ms", 0.0123: "12.3 ms", 0.9999: "1 s", 75.0: "75 s", 7200: "120 min"}
    assert {size: human_size(size) for size in sizes} == sizes
    assert {time: human_time(time) for time in times} == times
