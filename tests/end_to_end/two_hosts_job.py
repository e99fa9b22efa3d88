"""A torchrun job for `test_two_hosts.py`. Every host calls its disk `disk`."""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist

from dcp_ext import Checkpointer
from tests.layouts import trained_state
from tests.support import bits, load, our_warnings, save

action, shared = sys.argv[1:]
dist.init_process_group("gloo")
state, target = (trained_state("hsdp", width=256, depth=1, seed=seed) for seed in (0, 1))
if action == "restore without gloo":
    with Checkpointer(shared) as checkpoints:
        checkpoints.save(1, state)
    del os.environ["GLOO_SOCKET_IFNAME"]  # Training's groups go on working, as NCCL's would.
    started = time.monotonic()
    with Checkpointer(shared, timeout=5) as checkpoints, our_warnings() as report:
        checkpoints.restore(target)
    assert time.monotonic() - started < 5 + 10
else:
    if action == "save":
        save(state, "disk/step-1", mirror=shared, compression="zstd")
    report = vars(load(target, "disk/step-1", fallback=shared))
assert bits(target) == bits(state)
Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
