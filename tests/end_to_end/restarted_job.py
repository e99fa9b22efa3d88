"""A torchrun job for `test_restarts.py`. In each of its first ten attempts, a rank is killed."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from dcp_ext import Checkpointer
from dcp_ext.distributed import gloo, store
from dcp_ext.save.rank_save import Save
from tests.runs import own_state
from tests.support import bits

root, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # Or the default group would read dead addresses itself.
dist.init_process_group("gloo")
rank = dist.get_rank()
attempts_seen = dist.group.WORLD.get_group_store().add(f"attempts of {rank}", 1)

with Checkpointer(root / "run", keep_last=1) as checkpoints:
    step = checkpoints.restore(state := own_state(rank, 0)) or 0
    assert bits(state) == bits(own_state(rank, step))
    with open(root / f"rank-{rank}", "a") as log:
        print(attempts_seen, step, file=log)
    checkpoints.save(step + 1, own_state(rank, step + 1))

# While the ranks agree on a nonce, while they connect, and while they write.
owner, name = [(store.StoreChannel, "count"), (gloo.Connection, "open"), (Save, "write")][
    attempt % 3
]
if attempt < 10 and rank == attempt % 2:
    setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
with Checkpointer(root / "run", keep_last=1) as checkpoints:
    checkpoints.save(step + 2, own_state(rank, step + 2), background=True)
