"""A torchrun job for `test_killed.py`. Each rank logs what it holds after each step."""

import hashlib
import os
import sys
import warnings

import torch.distributed as dist

from dcp_ext import Checkpointer, CheckpointWarning
from tests.layouts import parallel_model
from tests.support import local_parts
from tests.training import Training

root, log_directory, steps = sys.argv[1:]
warnings.simplefilter("error", CheckpointWarning)  # such as falling back from a damaged step
dist.init_process_group("gloo")
training = Training("fsdp2", 0, parallel_model("fsdp2", width=256, seed=0))


def log(event, step):
    digest = hashlib.sha1()
    for parameter in training.model.parameters():
        moments = training.optimizer.state.get(parameter, {})
        for tensor in (parameter, *(moments[key] for key in sorted(moments))):
            digest.update(local_parts(tensor)[0].detach().clone().numpy())
    with open(f"{log_directory}/{dist.get_rank()}", "a") as file:
        file.write(f"{event} {step} {digest.hexdigest()} {os.getpid()}\n")


with Checkpointer(root, keep_last=1, compression="zstd") as checkpoints:
    last = checkpoints.restore(training.state) or 0
    log("restored", last)
    for step in range(last + 1, int(steps) + 1):
        training.step()
        checkpoints.save(step, training.state, background=True)
        log("saving", step)
dist.barrier()
dist.destroy_process_group()
