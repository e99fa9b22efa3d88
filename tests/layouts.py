"""A small model under each parallel layout, trained for one step."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

LAYOUTS = ["fsdp1", "fsdp2", "hsdp", "ddp", "tp", "fsdp2+tp"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def cpu_mesh(*shape):
    """With groups of its own if the default one has no backend for the CPU."""
    names = ("dp", "tp")[-len(shape) :]
    own = {} if dist.get_backend() == "gloo" else dict.fromkeys(names, "gloo")
    return init_device_mesh("cpu", shape, mesh_dim_names=names, backend_override=own)


@functools.cache
def cpu_group():
    """Of all ranks."""
    return None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def parallel_model(layout, width, seed, depth=2):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1003, width), *(Block(width) for _ in range(depth)))
    world = dist.get_world_size()
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model, process_group=cpu_group())
    if layout == "fsdp1":
        return FullyShardedDataParallel(
            model, cpu_group(), device_id=torch.device("cpu"), use_orig_params=True
        )
    shape = (world,) if layout in ("fsdp2", "tp") else (2, world // 2)
    mesh = cpu_mesh(*shape)
    if "tp" in layout:
        for block in model[1:]:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], plan)
    if layout != "tp":
        for module in (*model[1:], model):
            fully_shard(module, mesh=mesh["dp"] if layout == "fsdp2+tp" else mesh)
    return model


def trained(layout, width=32, seed=0, optimizer=torch.optim.AdamW, depth=2):
    model = parallel_model(layout, width, seed, depth)
    optim = optimizer(model.parameters(), lr=0.01 * (seed + 1), foreach=False)
    for _ in range(seed + 1):
        model(torch.arange(12).view(3, 4) + seed).square().mean().backward()
        optim.step()
        optim.zero_grad()
    return model, optim


def state_of(model, optim):
    parts = get_state_dict(model, optim)
    return dict(zip(("model", "optim"), parts, strict=True))


def trained_state(layout, **options):
    return state_of(*trained(layout, **options))


class CountingSGD(torch.optim.SGD):
    """Keeps a scalar `step` for each parameter."""

    def step(self):
        super().step()
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["step"] = state.get("step", torch.tensor(0.0)) + 1
