"""A training loop that draws on everything a resume must bring back."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor

from dcp_ext import TrainState
from tests import layouts

LAYOUTS = [*layouts.LAYOUTS, "fsdp1-flat", "fsdp1-hybrid", "fsdp1-unsharded", "plain"]


def plain_model(seed, width=12):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(1003, width), layouts.Block(width), layouts.Block(width))


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([layouts.Block])
    group = None if "device_mesh" in options else layouts.cpu_group()
    return FullyShardedDataParallel(
        model, group, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options
    )


def model_of(layout, seed):
    if layout == "ddp":
        # Otherwise DDP sums gradients in another order in its first step, and so after a resume.
        return nn.parallel.DistributedDataParallel(
            plain_model(seed), process_group=layouts.cpu_group(), find_unused_parameters=True
        )
    if layout in layouts.LAYOUTS:
        return layouts.parallel_model(layout, 12, seed)
    model = plain_model(seed)
    if layout == "fsdp1-flat":
        return fsdp1(model)
    if layout == "fsdp1-hybrid":
        mesh = layouts.cpu_mesh(2, dist.get_world_size() // 2)
        strategy = ShardingStrategy.HYBRID_SHARD
        return fsdp1(model, device_mesh=mesh, sharding_strategy=strategy, use_orig_params=True)
    if layout == "fsdp1-unsharded":
        return fsdp1(model, sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=True)
    return model


class Loader:
    """Its position differs between ranks."""

    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def batch(self):
        self.position += random.randrange(5) + np.random.randint(5)
        return (torch.randint(900, (3, 4)) + self.position) % 1003


class Training:
    def __init__(self, layout, seed, model=None, **options):
        self.model = model or model_of(layout, seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4], 0.5)
        self.net = TrainState(self.model, self.optimizer, self.scheduler, **options)
        # The ranks of a tensor-parallel model must get one batch.
        seed = 100 * seed + (0 if "tp" in layout or not dist.is_initialized() else dist.get_rank())
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(seed)
        self.state = {"net": self.net, "data": Loader(seed)}

    def step(self):
        output = nn.functional.dropout(self.model(self.state["data"].batch()), 0.2)
        loss = output.square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item().hex()


def whole(value):
    """With ordinary tensors in place of sharded ones."""
    if isinstance(value, dict):
        return {key: whole(value[key]) for key in sorted(value)}
    if isinstance(value, DTensor):
        return value.full_tensor()
    if not isinstance(value, ShardedTensor):
        return value.clone() if isinstance(value, torch.Tensor) else value
    everyone = [None] * dist.get_world_size()
    own = [(shard.metadata.shard_offsets, shard.tensor.clone()) for shard in value.local_shards()]
    dist.all_gather_object(everyone, own, layouts.cpu_group())
    result = torch.full(value.size(), torch.nan, dtype=value.dtype)
    for offsets, part in (shard for of_rank in everyone for shard in of_rank):
        result[tuple(slice(at, at + n) for at, n in zip(offsets, part.shape, strict=True))] = part
    return result
