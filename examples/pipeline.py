"""A pipeline with two stages on each rank. It resumes on 1, 2 or 4 ranks.

Each stage keeps the names that its layers have in the whole model, so that weights and optimizer
state follow them to any other split.
"""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B
from torch.optim.lr_scheduler import StepLR

from dcp_ext import Checkpointer, TrainState
from examples.common import SAVE_EVERY, Block, batch, device, job, say

LAYERS = 8
MICROBATCHES = 4


def own_stages() -> range:
    return range(dist.get_rank(), 2 * dist.get_world_size(), dist.get_world_size())


def build() -> tuple[list[nn.Sequential], list[torch.optim.AdamW], list[StepLR]]:
    torch.manual_seed(0)
    layers = [(f"layer{number}", Block()) for number in range(LAYERS)]
    depth = LAYERS // (2 * dist.get_world_size())
    parts = [
        nn.Sequential(OrderedDict(layers[stage * depth : (stage + 1) * depth])).to(device())
        for stage in own_stages()
    ]
    optimizers = [torch.optim.AdamW(part.parameters()) for part in parts]
    return parts, optimizers, [StepLR(optimizer, 3, 0.5) for optimizer in optimizers]


def train(
    parts: list[nn.Sequential],
    optimizers: list[torch.optim.AdamW],
    schedulers: list[StepLR],
    root: Path,
    steps: int,
) -> None:
    rank, last_rank = dist.get_rank(), dist.get_world_size() - 1
    stages = [
        PipelineStage(part, stage, 2 * dist.get_world_size(), device())
        for part, stage in zip(parts, own_stages(), strict=True)
    ]
    schedule = ScheduleInterleaved1F1B([*stages], MICROBATCHES, nn.functional.mse_loss)
    state = {"net": TrainState(parts, optimizers, schedulers)}
    with Checkpointer(root, keep_last=2) as checkpoints:
        for step in range((checkpoints.restore(state) or 0) + 1, steps + 1):
            x, losses = batch(step, 0), list[Tensor]()
            schedule.step(*[x] * (rank == 0), target=x.sin(), losses=losses)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            loss = [sum(each.item() for each in losses) / MICROBATCHES]
            dist.broadcast_object_list(loss, src=last_rank)
            say(f"step {step}: loss {loss[0]}")
            if step % SAVE_EVERY == 0:
                checkpoints.save(step, state, background=True)


def main(root: Path, steps: int = 20) -> None:
    with job():
        train(*build(), root, steps)


if __name__ == "__main__":
    typer.run(main)
