"""What holds for every command."""

import getpass
import json
import subprocess
import sys
import weakref

import pytest
import torch

from dcp_ext.engine import resources
from dcp_ext.tensors.buffers import MiB
from tests.cli.support import cannot_run, run, run_json
from tests.support import data_files, flip_bit, sample_state, save

HOSTILE = "[bold red]x[/]\x1b[2J\x1b]0;title\x07\u202e:smile:\n"
SPELLED_OUT = r"[bold red]x[/]\x1b[2J\x1b]0;title\x07\u202e:smile:\n"


def commands(path, other):
    return [
        *([name, path] for name in ("ls", "inspect", "verify", "plan")),
        ["diff", path, path],
        ["convert", path, other],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["", "ls", "inspect", "verify", "diff", "convert", "plan"])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "dcp_ext", *command.split(), "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported
    assert "--storage-option" in result.stdout or not command


def test_a_wrong_path_is_one_line_and_exit_code_2(tmp_path):
    (tmp_path / "file").write_text("text")
    for name in ("absent", "absent.pt", "absent.safetensors", "file"):
        for command in commands(tmp_path / name, tmp_path / "out"):
            assert name in cannot_run(*command)
    assert not (tmp_path / "out").exists()


def test_a_run_given_for_a_checkpoint_names_its_steps(samples):
    assert "'zstd'" in cannot_run("inspect", samples)


def test_keys_paths_and_user_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: HOSTILE)
    path = tmp_path / "run" / HOSTILE.replace("/", "")
    save({HOSTILE: torch.ones(500), f"{HOSTILE}2": HOSTILE}, path)
    save({HOSTILE: torch.zeros(500), f"{HOSTILE}2": ""}, tmp_path / "other")
    monkeypatch.setenv("FORCE_COLOR", "1")
    inspected = run("inspect", path).output
    assert inspected.count(SPELLED_OUT) == 3  # two keys and the user
    described = run_json("inspect", path)
    assert (described["user"], described["keys"][0]["key"]) == (HOSTILE, HOSTILE)
    outputs = [
        inspected,
        run("ls", path.parent).output,
        run("diff", path, tmp_path / "other", code=1).output,
        run("convert", path, tmp_path / "a.safetensors").output,
        run("inspect", path / "absent", code=2).output,
    ]
    flip_bit(data_files(path)[0], 1000)
    outputs += [run("verify", path, code=1).output, run("diff", path, path, code=1).output]
    for output in outputs:
        assert r"\x1b[2J" in output
        assert not any(raw in output for raw in ("\x1b[2J", "\x1b]", "\x07", "\u202e"))


@pytest.mark.slow
def test_every_command_works_on_s3_with_storage_options(services):
    place = services.place("s3")
    options = [f"--storage-option={key}={json.dumps(v)}" for key, v in place.options.items()]
    url = f"{place.url}/run/step-5"
    save(sample_state(), url, storage_options=place.options)
    for command in commands(url, f"{place.url}/run/step-6"):
        run(*command, *options)
    for name in ("model.safetensors", "model.pt"):
        chosen = ["--include=model", *options]
        sizes = ["--max-shard-size=1MB"] * name.endswith("tensors")
        run("convert", url, f"{place.url}/run/{name}", *chosen, *sizes)
        run("diff", url, f"{place.url}/run/{name}", *chosen)
        assert "exists" in cannot_run("convert", url, f"{place.url}/run/{name}", *chosen)
    listed = run_json("ls", f"{place.url}/run", *options)["steps"]
    assert [(each["step"], each["status"]) for each in listed] == [
        (5, "committed"),
        (6, "committed"),
    ]


def test_a_command_holds_one_tensor_of_each_source_at_a_time(tmp_path, monkeypatch):
    a, b, c = tmp_path / "a", tmp_path / "b", tmp_path / "c.safetensors"
    save({str(number): torch.full((5, 2**20), 1.0 * number) for number in range(5)}, a)
    empty, alive, counts = torch.empty, weakref.WeakSet(), [0]

    def counted(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        if tensor.nbytes == 20 * MiB:
            alive.add(tensor.untyped_storage())
            counts.append(len(alive))
        return tensor

    def most_at_once(*command):
        del counts[1:]
        run(*command)
        return max(counts)

    monkeypatch.setattr(torch, "empty", counted)
    monkeypatch.setattr(resources, "DEFAULT_MEMORY_LIMIT", 32 * MiB)  # Smaller tensors may queue.
    monkeypatch.setattr(resources, "_LARGEST_TASK", MiB)
    assert most_at_once("verify", a) == 0
    assert most_at_once("convert", a, b, "--compress") == 1
    assert most_at_once("convert", b, c) == 1
    assert most_at_once("diff", a, c) == 2
