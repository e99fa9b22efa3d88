"""A trainer that publishes bf16 weights as deltas, and a follower that keeps its own up to date.

Start each as a job of its own, with any number of ranks: one as it is, and one with `--follow`.
"""

from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dcp_ext import Checkpointer, TrainState
from examples.common import SAVE_EVERY, batch, device, fit, job, network, say


def train(root: Path, steps: int) -> None:
    model, mesh = network(), init_device_mesh(device().type, (dist.get_world_size(),))
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    state = {"net": TrainState(model, optimizer)}
    policy = {"model": TrainState(model, dtype=torch.bfloat16)}
    # fp32 weights and Adam's moments change in every bit, so they get a run of full steps.
    with (
        Checkpointer(root / "training", keep_last=2) as checkpoints,
        Checkpointer(root / "policy", keep_last=3, max_deltas=25) as published,
    ):
        last = checkpoints.restore(state) or 0
        if published.steps():
            published.restore({}, last, rng=False)  # sets aside what came after that step
        else:
            published.save(last, policy)
        published.pin(last)  # A restart goes back to it.
        for step in range(last + 1, steps + 1):
            loss = fit(model, optimizer, batch(step, dist.get_rank()))
            published.save(step, policy, background=True)
            say(f"step {step}: loss {loss}")
            if step % SAVE_EVERY == 0:
                published.wait()
                published.pin(step)
                checkpoints.save(step, state)
                published.unpin(step - SAVE_EVERY)


def serve(root: Path, timeout: float) -> None:
    model = network().to(device(), torch.bfloat16)
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    for block in (model[0], model[1]):
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    with Checkpointer(root / "policy") as published, torch.no_grad():
        # An engine would go on serving while an update is fetched, and pause only to apply it.
        for update in published.updates({"model": TrainState(model)}, timeout=timeout):
            update.apply()
            assert published.report
            output = model(batch(0, 0).bfloat16()).float().mean()
            say(
                f"step {update.step}: output {output:.6f}, {len(update.changed)} tensors changed, "
                f"from {published.report.stored_bytes} bytes"
            )


def main(root: Path, steps: int = 20, follow: bool = False, timeout: float = 60) -> None:
    with job():
        if follow:
            serve(root, timeout)
        else:
            train(root, steps)


if __name__ == "__main__":
    typer.run(main)
