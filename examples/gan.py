"""A generator and a discriminator in one `checkpoint-{step}`, with an export as in FastVideo.

`--start-from` takes a `checkpoint-{step}` folder in one of FastVideo's own layouts.
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import softplus

from dcp_ext import (
    Checkpointer,
    CheckpointReader,
    LocalityLoadPlanner,
    TrainState,
    load_full,
    save_full,
)
from examples.common import SAVE_EVERY, WIDTH, batch, descend, device, job, network, say

WEIGHTS = "diffusion_pytorch_model.safetensors"


def build() -> tuple[TrainState, TrainState]:
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    nets = []
    for model in (network(), network(outputs=1)):
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=mesh)
        nets.append(TrainState(model, torch.optim.AdamW(model.parameters(), lr=1e-3)))
    torch.manual_seed(dist.get_rank())  # Each rank draws its own noise, and gets its RNG back.
    return nets[0], nets[1]


def compete(generator: TrainState, discriminator: TrainState, step: int) -> tuple[float, float]:
    assert generator.optimizer
    assert discriminator.optimizer
    real, judge = batch(step, dist.get_rank()).tanh(), discriminator.model
    fake = generator.model(torch.randn_like(real))
    fooled = descend(generator.optimizer, softplus(-judge(fake)).mean())
    on_real, on_fake = judge(torch.cat([real, fake.detach()])).chunk(2)
    return fooled, descend(discriminator.optimizer, (softplus(-on_real) + softplus(on_fake)).mean())


def export(generator: TrainState, folder: Path) -> None:
    save_full(folder / WEIGHTS, generator.model)
    if dist.get_rank() == 0:
        (folder / "config.json").write_text(json.dumps({"width": WIDTH}))


def load_fastvideo(generator: TrainState, discriminator: TrainState, folder: Path) -> int:
    """Returns the folder's step."""
    state = generator.state_dict()
    if (folder / "model_weights_state").exists():
        for name, part in (
            ("model_weights_state", "model"),
            ("model_optimizer_state", "optimizer"),
        ):
            reader = CheckpointReader(folder / name)
            dcp.load({part: state[part]}, storage_reader=reader, planner=LocalityLoadPlanner())
        load_full(folder / "discriminator_fsdp_state/discriminator_state.pt", discriminator)
    else:  # This layout has no discriminator.
        load_full(folder / WEIGHTS, state["model"])
        load_full(folder / "optimizer.pt", state["optimizer"])
    generator.load_state_dict(state)
    return int(folder.name.removeprefix("checkpoint-"))


def train(
    generator: TrainState,
    discriminator: TrainState,
    root: Path,
    steps: int,
    start_from: Path | None = None,
) -> None:
    state = {"generator": generator, "discriminator": discriminator}
    with Checkpointer(root, keep_last=2, compression="zstd") as checkpoints:
        last = checkpoints.restore(state)
        if last is None and start_from:
            last = load_fastvideo(generator, discriminator, start_from)
        for step in range((last or 0) + 1, steps + 1):
            say(f"step {step}: loss {compete(generator, discriminator, step)}")
            if step % SAVE_EVERY == 0:
                checkpoints.save(step, state)
                export(generator, Path(checkpoints.path(step), "hf_weights"))


def main(root: Path, steps: int = 20, start_from: Path | None = None) -> None:
    with job():
        train(*build(), root, steps, start_from)


if __name__ == "__main__":
    typer.run(main)
