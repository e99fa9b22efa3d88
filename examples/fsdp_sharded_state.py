"""FSDP's `SHARDED_STATE_DICT` with DCP's older functions.

Only the writer, the reader and the planners are dcp_ext's. The rest is as it is with stock DCP.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import typer
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

from dcp_ext import CheckpointReader, CheckpointWriter, LocalityLoadPlanner, LocalitySavePlanner
from examples.common import SAVE_EVERY, batch, fit, job, newest, say
from examples.fsdp_full_state import build


def save(model: FSDP, optimizer: torch.optim.Adam, folder: Path) -> None:
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        state = {"model": model.state_dict(), "optim": FSDP.optim_state_dict(model, optimizer)}
    writer = CheckpointWriter(folder, compression="zstd")
    dcp.save_state_dict(state, writer, planner=LocalitySavePlanner())


def resume(model: FSDP, optimizer: torch.optim.Adam, folder: Path) -> None:
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        state = {"model": model.state_dict()}
        dcp.load_state_dict(state, CheckpointReader(folder), planner=LocalityLoadPlanner())
        model.load_state_dict(state["model"])
        # A fresh Adam has no state to load into, so this builds it from the checkpoint's metadata.
        saved: Any = load_sharded_optimizer_state_dict(
            state["model"], "optim", CheckpointReader(folder), LocalityLoadPlanner()
        )
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved["optim"]))


def train(model: FSDP, optimizer: torch.optim.Adam, root: Path, steps: int) -> None:
    if last := newest(root, "step-*/.metadata"):  # which appears when a save commits
        resume(model, optimizer, root / f"step-{last}")
    for step in range(last + 1, steps + 1):
        say(f"step {step}: loss {fit(model, optimizer, batch(step, dist.get_rank()))}")
        if step % SAVE_EVERY == 0:
            save(model, optimizer, root / f"step-{step}")


def main(root: Path, steps: int = 20) -> None:
    with job():
        train(*build(), root, steps)


if __name__ == "__main__":
    typer.run(main)
