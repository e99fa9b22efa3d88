"""FSDP, with the model and the optimizer each in one file that `torch.load` opens.

Rank 0 writes and reads the files. No other rank needs to see them.
"""

from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from dcp_ext import TrainState, load_full, save_full
from examples.common import SAVE_EVERY, Block, batch, device, fit, job, network, newest, say


def build() -> tuple[FSDP, torch.optim.Adam]:
    model = FSDP(network(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=device())
    return model, torch.optim.Adam(model.parameters(), lr=1e-3)


def save(net: TrainState, folder: Path) -> None:
    state = net.state_dict()
    save_full(folder / "model.pt", state["model"])
    save_full(folder / "optimizer.pt", state["optimizer"])  # last, so it marks a whole checkpoint


def resume(net: TrainState, folder: Path) -> None:
    state = net.state_dict()
    load_full(folder / "model.pt", state["model"])
    load_full(folder / "optimizer.pt", state["optimizer"])
    net.load_state_dict(state)


def train(model: FSDP, optimizer: torch.optim.Adam, root: Path, steps: int) -> None:
    net = TrainState(model, optimizer)
    if last := newest(root, "step-*/optimizer.pt"):
        resume(net, root / f"step-{last}")
    for step in range(last + 1, steps + 1):
        say(f"step {step}: loss {fit(model, optimizer, batch(step, dist.get_rank()))}")
        if step % SAVE_EVERY == 0:
            save(net, root / f"step-{step}")


def main(root: Path, steps: int = 20) -> None:
    with job():
        train(*build(), root, steps)


if __name__ == "__main__":
    typer.run(main)
