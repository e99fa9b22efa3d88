"""A tensor-parallel model, saved after each epoch in ColossalAI's files.

`epoch_N_model.pth` holds {"epoch", "model"} and `epoch_N_optim.pth` holds {"epoch", "optim"}.
"""

from pathlib import Path

import torch.distributed as dist
import typer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import AdamW
from torch.optim.lr_scheduler import StepLR

from dcp_ext import CheckpointNotFoundError, load_full, save_full
from examples.common import batch, device, fit, job, network, newest, say

BATCHES = 3


def build() -> tuple[nn.Module, AdamW, StepLR]:
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    model = parallelize_module(network().to(device()), mesh, plan)
    optimizer = AdamW(model.parameters(), lr=1e-3, foreach=False)  # Not all are DTensors.
    return model, optimizer, StepLR(optimizer, step_size=3, gamma=0.5)


def save(model: nn.Module, optimizer: AdamW, scheduler: StepLR, root: Path, epoch: int) -> None:
    save_full(root / f"epoch_{epoch}_model.pth", {"epoch": epoch, "model": model})
    save_full(root / f"epoch_{epoch}_scheduler.pth", {"epoch": epoch, "scheduler": scheduler})
    # Last, so it marks a whole checkpoint.
    save_full(root / f"epoch_{epoch}_optim.pth", {"epoch": epoch, "optim": optimizer})


def resume(model: nn.Module, optimizer: AdamW, scheduler: StepLR, root: Path, epoch: int) -> None:
    load_full(root / f"epoch_{epoch}_model.pth", {"model": model})
    load_full(root / f"epoch_{epoch}_optim.pth", {"optim": optimizer})
    try:
        load_full(root / f"epoch_{epoch}_scheduler.pth", {"scheduler": scheduler})
    except CheckpointNotFoundError:  # A run from elsewhere may have only the other two files.
        scheduler.last_epoch = epoch


def train(model: nn.Module, optimizer: AdamW, scheduler: StepLR, root: Path, epochs: int) -> None:
    if last := newest(root, "epoch_*_optim.pth"):
        resume(model, optimizer, scheduler, root, last)
    for epoch in range(last + 1, epochs + 1):
        # Tensor-parallel ranks all work on the same batch.
        losses = [fit(model, optimizer, batch(number, 0)) for number in range(BATCHES)]
        say(f"epoch {epoch}: loss {sum(losses) / BATCHES}")
        scheduler.step()
        save(model, optimizer, scheduler, root, epoch)


def main(root: Path, epochs: int = 10) -> None:
    with job():
        train(*build(), root, epochs)


if __name__ == "__main__":
    typer.run(main)
