"""Runs the manual's own code and commands, and follows its links.

A page's `python` and `sh` blocks run in order, in one empty directory. Its Python blocks share
their names, and run on two ranks if one of them calls `init_process_group`. A Python block whose
first line is `# name.py` is saved under that name instead. A comment may precede a block:

    <!-- skip: why it cannot run here -->
    <!-- warns: part of the CheckpointWarning that it must give -->
"""

import multiprocessing
import os
import re
import runpy
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from benchmarks.servers import reserve_port
from dcp_ext import CheckpointWarning
from tests.ranks import fork, redirect
from tests.torchrun import run_agent

PROJECT = Path(__file__).parents[2]
PAGES = ["README.md", "examples/README.md"]
PAGES += sorted(f"docs/{page.name}" for page in (PROJECT / "docs").glob("*.md"))
FOR_DEVELOPERS = {"docs/architecture.md", "docs/benchmarks.md"}
DEADLINE = 120

BLOCK = re.compile(r"^(?:<!-- (skip|warns): ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
FRAMEWORK = re.compile(r"(from|import) (transformers|peft|lightning)")
WARNING = re.compile(r"(?:CheckpointWarning|^warning): (.*)", re.M)


def runnable_blocks(page):
    return [
        (language, code, remark)
        for mark, remark, language, code in BLOCK.findall((PROJECT / page).read_text())
        if language in ("python", "sh") and mark != "skip"
    ]


def file_name(code):
    return (found := re.match(r"# (\w+\.py)\n", code)) and found[1]


def enter(folder, environment):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    os.environ.update(environment)
    warnings.simplefilter("always", CheckpointWarning)
    redirect(stdout="stdout.log", stderr="stderr.log")


def serve_rank(folder, environment, pipe):
    enter(folder, environment)
    torch.set_num_threads(1)  # Not before torchrun forks, which torch's thread pool cannot stand.
    while True:
        exec(pipe.recv(), vars(sys.modules["__main__"]))  # where pickle looks for its classes
        pipe.send("done")


def run_command(folder, environment, line):
    """The real programs, but forked, which saves each of them the import of torch."""
    enter(folder, environment)
    program, *arguments = sys.argv = shlex.split(line, comments=True)
    if program == "dcp-ext":
        runpy.run_module("dcp_ext", run_name="__main__")
    elif program == "torchrun":
        run_agent("--local-addr=127.0.0.1", *arguments)
    else:
        subprocess.run(["bash", "-ec", line], check=True)


class Session:
    """The directory and the processes of one page."""

    def __init__(self, folder, environment, frameworks):
        self.folder, self.environment, self.frameworks = folder, environment, frameworks
        self.stdout, self.stderr = folder / "stdout.log", folder / "stderr.log"
        self.processes, self.ranks = [], []

    def start(self, function, argument, **variables):
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        process = fork(function, self.folder, environment, argument, frameworks=self.frameworks)
        self.processes.append(process)
        return process

    def start_ranks(self, count):
        port = reserve_port()
        for rank in range(count):
            ours, theirs = multiprocessing.Pipe()
            self.start(serve_rank, theirs, RANK=rank, WORLD_SIZE=count, MASTER_PORT=port)
            theirs.close()
            self.ranks.append(ours)

    def run(self, language, code):
        """The warnings that the block gives, in any of its processes."""
        self.stdout.write_text("")
        self.stderr.write_text("")
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                process = self.start(run_command, line)
                process.join(DEADLINE)
                assert process.exitcode == 0, f"{line}\n{self.output()}"
        elif name := file_name(code):
            (self.folder / name).write_text(code)
        else:
            for rank in self.ranks:
                rank.send(code)
            for rank in self.ranks:
                assert has_finished(rank), f"{code}\n{self.output()}"
        return WARNING.findall(self.stderr.read_text())

    def output(self):
        return self.stdout.read_text() + self.stderr.read_text()


def has_finished(rank):
    try:
        return rank.poll(DEADLINE) and rank.recv()
    except EOFError:
        return False


@pytest.fixture(scope="module")
def environment(services):
    """Sends every `s3://` URL to a server on loopback."""
    options = services.place("s3").options
    return {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT"), options["endpoint_url"]),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "S3_KEY"), options["key"]),
        **dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "S3_SECRET"), options["secret"]),
        "AWS_ENDPOINT_URL_S3": options["endpoint_url"],
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


@pytest.fixture
def session(tmp_path, environment, page):
    frameworks = any(FRAMEWORK.search(code) for _, code, _ in runnable_blocks(page))
    session = Session(tmp_path, environment, frameworks)
    yield session
    for process in session.processes:
        process.terminate()  # On this signal torchrun stops its ranks. A recipe may catch it.
        process.join(0.5)
        process.kill()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in FOR_DEVELOPERS and runnable_blocks(page)]
)
def test_a_page_runs_and_gives_only_the_warnings_that_it_announces(page, session):
    blocks = runnable_blocks(page)
    inline = "".join(code for _, code, _ in blocks if not file_name(code))
    session.start_ranks(2 if "init_process_group" in inline else 1)
    for language, code, announced in blocks:
        given = session.run(language, code)
        assert bool(given) == bool(announced), f"{code}\n{given}"
        assert all(announced in warning for warning in given), f"{code}\n{given}"


def prose(path):
    return BLOCK.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_resolves(page):
    source, broken = PROJECT / page, []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(source)):
        name, _, anchor = link.partition("#")
        target = source.parent / name if name else source
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
