"""Runs `dcp-ext` in this process, and builds the checkpoints that its tests share."""

import json
import shutil
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from typer.testing import CliRunner

from dcp_ext import CheckpointWriter
from dcp_ext.cli.app import app
from tests.support import save, weights
from tests.warning_guard import pass_on

# What `convert` says of the samples.
PER_RANK = "'loader.buffer' were saved per rank"
NO_TENSORS = "dropped: 'optim.param_groups.0.params', 'loader.position'"


def run(*arguments, code=0):
    with warnings.catch_warnings():
        for category in (ResourceWarning, DeprecationWarning, PendingDeprecationWarning):
            warnings.simplefilter("ignore", category)  # as outside of pytest
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    for line in result.stderr.splitlines():
        if line.startswith("warning: "):  # A command prints its warnings itself.
            pass_on(line.removeprefix("warning: "), "dcp-ext")
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


def cannot_run(*arguments):
    """The one line that says why."""
    result = run(*arguments, code=2)
    [line] = result.stderr.splitlines()
    assert not result.stdout
    return line


def whole_state(rank=0):
    tied = weights(8, 8, seed=4)
    return {
        "model": {
            "rows": weights(700, 1024, seed=1),
            "columns": weights(30, 8, dtype=torch.bfloat16, seed=2),
            "one row": weights(1, 5, seed=3),
            "embed": tied,
            "head": tied,
        },
        "optim": {"state": {0: {"step": torch.tensor(7.0)}}, "param_groups": [{"params": [0]}]},
        "loader": {"position": 10 * rank, "buffer": torch.arange(3 + rank)},
        "nothing": {},
    }


def sharded_state(rank):
    state, mesh = whole_state(rank), init_device_mesh("cpu", (2,))
    for key, dim in (("rows", 0), ("columns", 1), ("one row", 0)):
        state["model"][key] = distribute_tensor(state["model"][key], mesh, [Shard(dim)])
    return state


def save_samples(rank, folder):
    """One state in each form that two ranks can give it."""
    state = sharded_state(rank)
    save(state, folder / "plain")
    save(state, folder / "zstd", compression="zstd")
    save(state, folder / f"node{rank}")
    state["loader"] = whole_state()["loader"]  # Stock keeps one rank's.
    dcp.save(state, checkpoint_id=folder / "stock")
    writer = CheckpointWriter(folder / f"lone{rank}")
    dcp.save(state, storage_writer=writer, use_collectives=False)


def copy_of(checkpoint, folder):
    return shutil.copytree(checkpoint, folder / checkpoint.name)
