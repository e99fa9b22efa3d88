"""A mixture of experts, of which each rank holds its own as plain tensors.

Four attributes declare each tensor a slice of all ranks' experts. So the run resumes on any number
of ranks, and the optimizer's state goes with its experts.
"""

from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch import Tensor, nn

from dcp_ext import Checkpointer, TrainState
from examples.common import SAVE_EVERY, WIDTH, batch, descend, device, job, say

EXPERTS = 8


def own_slice(whole: Tensor, experts: range) -> nn.Parameter:
    parameter = nn.Parameter(whole[experts.start : experts.stop].clone().to(device()))
    vars(parameter).update(
        global_shape=tuple(whole.shape),
        global_offsets=((experts.start, 0, 0),),
        local_offsets=((0, 0, 0),),
        local_sizes=(tuple(parameter.shape),),
    )
    return parameter


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.own = range(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False, device=device())
        self.up = own_slice(torch.randn(EXPERTS, WIDTH, 4 * WIDTH) / WIDTH, self.own)
        self.down = own_slice(torch.randn(EXPERTS, 4 * WIDTH, WIDTH) / WIDTH, self.own)
        self.router.weight.register_hook(summed)  # Each rank sees only its own experts' share.

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        gates = scores * (scores >= scores.topk(2).values[:, -1:])
        outputs = (x @ self.up).relu() @ self.down
        own = torch.einsum("te,etw->tw", gates[:, self.own.start : self.own.stop], outputs)
        return summed(own.detach()) + (own - own.detach())


def summed(tensor: Tensor) -> Tensor:
    dist.all_reduce(total := tensor.clone())
    return total


def build() -> tuple[Mixture, torch.optim.AdamW]:
    torch.manual_seed(0)
    model = Mixture()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model: Mixture, optimizer: torch.optim.AdamW, root: Path, steps: int) -> None:
    state = {"net": TrainState(model, optimizer)}
    with Checkpointer(root, keep_last=2) as checkpoints:
        for step in range((checkpoints.restore(state) or 0) + 1, steps + 1):
            x = batch(step, 0)
            loss = descend(optimizer, nn.functional.mse_loss(model(x), x.sin()))
            say(f"step {step}: loss {loss}")
            if step % SAVE_EVERY == 0:
                checkpoints.save(step, state, background=True)


def main(root: Path, steps: int = 20) -> None:
    with job():
        train(*build(), root, steps)


if __name__ == "__main__":
    typer.run(main)
