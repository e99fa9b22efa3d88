"""The README's example of the four classes runs from an installation outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_example_runs_once_installed(tmp_path, source):
    def run(*command, **options):
        return subprocess.run(
            command, check=True, text=True, stdout=subprocess.PIPE, **options
        ).stdout

    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(PROJECT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, clone)
        [requirement] = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            run("git", *arguments, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, requirement)

    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.DOTALL)
    [example] = (block for block in blocks if "dcp.save(" in block)
    code = f"{example}\nimport dcp_ext\nprint(dcp_ext.__path__[0])"
    output = run(
        sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert output.splitlines() == ["0 bytes came from other ranks' files", str(site / "dcp_ext")]
    assert (site / "dcp_ext" / "py.typed").exists()
