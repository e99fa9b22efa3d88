"""What the examples have in common: the job, a small model, and made-up data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH = 32
SAVE_EVERY = 5


@contextmanager
def job() -> Iterator[None]:
    """Joins torchrun's ranks, on GPUs if there is one for each."""
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def device() -> torch.device:
    on_gpus = "nccl" in dist.get_backend()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpus else torch.device("cpu")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = self.down(self.up(self.norm(x)).relu())
        return x + update


def network(outputs: int = WIDTH) -> nn.Sequential:
    torch.manual_seed(outputs)  # Every rank must start from the same weights.
    return nn.Sequential(Block(), Block(), nn.Linear(WIDTH, outputs))


def batch(step: int, shard: int) -> Tensor:
    """Depends on nothing else, so there is no data loader whose position must be saved."""
    generator = torch.Generator().manual_seed(step * 10_000 + shard)
    return torch.randn(16, WIDTH, generator=generator).to(device())


def fit(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> float:
    return descend(optimizer, nn.functional.mse_loss(model(x), x.sin()))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def newest(root: Path, pattern: str) -> int:
    """The highest number that rank 0 finds in place of the `*` of `pattern`, or 0."""
    before, _, after = pattern.partition("*")
    names = (str(path.relative_to(root)) for path in root.glob(pattern))
    found = [max((int(name.removeprefix(before).removesuffix(after)) for name in names), default=0)]
    dist.broadcast_object_list(found, src=0)
    return found[0]
