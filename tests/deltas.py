"""States of which a few elements change from step to step, and chains of them."""

import functools

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_ext import Checkpointer
from tests.support import bits, save, weights


def drifting(step, *shape, dtype=torch.bfloat16, seed=0):
    """Each element moves to a neighbouring value every 40 steps."""
    values = weights(*shape, dtype=dtype, seed=seed)
    phases, directions = _drift(shape, seed)
    words = values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]).numpy()
    rounds, rest = divmod(step, 40)
    words += (directions * (np.int16(rounds) + (phases >= 40 - rest))).astype(words.dtype)
    return values


@functools.lru_cache(8)
def _drift(shape, seed):
    """For each element, when in the 40 steps it moves, and which way."""
    generator = torch.Generator().manual_seed(seed)
    phases = torch.randint(40, shape, generator=generator).to(torch.int8).numpy()
    return phases, (phases & 1) * 2 - 1


def policy(step, dim=None, rows=1100):
    """With `dim`, it is sharded over the job's ranks. Its largest tensor has three blocks."""
    model = {
        "large": drifting(step, rows, 1000),
        "cube": drifting(step, 6, 10, 14, dtype=torch.float32, seed=1),
        "frozen": weights(100, 64, dtype=torch.bfloat16, seed=2),
    }
    if dim is not None:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        placement = Replicate() if dim == "replicated" else Shard(dim)
        model = {
            key: distribute_tensor(value, mesh, [placement], src_data_rank=None).clone()
            for key, value in model.items()
        }
    return {"model": model, "count": torch.tensor(step), "meta": {"step": step}}


def save_chain(root, count, dim=None, **options):
    """`root/0` is full, and each later one a delta of the one before."""
    return [
        save(policy(n, dim), f"{root}/{n}", base=f"{root}/{n - 1}" if n else None, **options)
        for n in range(count)
    ]


def publish(root, steps, dim=None, **options):
    """Each step's base."""
    bases = []
    with Checkpointer(root, **{"max_deltas": 3} | options) as checkpoints:
        checkpoints.restore(policy(0, dim))
        for step in steps:
            checkpoints.save(step, policy(step, dim))
            bases.append(checkpoints.report.base_step)
    return bases


def restored(root, step=None, dim=None, **options):
    """The step that a new job gets, once its values are checked."""
    state = policy(999, dim)
    with Checkpointer(root, **options) as checkpoints:
        step = checkpoints.restore(state, step, rng=False)
    assert bits(state) == bits(policy(step, dim))
    return step
