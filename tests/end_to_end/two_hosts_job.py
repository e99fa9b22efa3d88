"""A torchrun job for `test_two_hosts.py`. Every host calls its disk `disk`."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from tests.layouts import trained_state
from tests.support import bits, load, save

action, mirror = sys.argv[1:]
dist.init_process_group("gloo")
state = trained_state("hsdp", width=256, depth=1)
if action == "save":
    save(state, "disk/step-1", mirror=mirror, compression="zstd")
target = trained_state("hsdp", width=256, depth=1, seed=1)
report = load(target, "disk/step-1", fallback=mirror)
assert bits(target) == bits(state)
Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(vars(report)))
dist.barrier()
dist.destroy_process_group()
