"""Overlapped saves beside a loop that changes its weights at random moments, in every way.

Each save must restore exactly the state at its call, or fail and leave the earlier step.
"""

import argparse
import collections
import copy
import logging
import random
import tempfile
import time
from unittest import mock

import numpy as np
import schedulefree
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from dcp_ext import Checkpointer, CheckpointError, TrainState
from dcp_ext.save import overlapped
from tests.support import bits


class Loop:
    """A net with BatchNorm, two optimizers and a moving average, beside a schedule-free net."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.net = nn.Sequential(
            nn.Linear(64, 67), nn.BatchNorm1d(67), nn.ReLU(), nn.Linear(67, 64), nn.Linear(64, 64)
        )
        self.other, self.average = nn.Linear(64, 64), AveragedModel(self.net)
        self.free = schedulefree.AdamWScheduleFree(self.other.parameters(), lr=0.01)
        self.optimizers = [
            torch.optim.AdamW(self.net[:4].parameters(), fused=True),
            torch.optim.SGD(self.net[4].parameters(), lr=0.01, momentum=0.9),
        ]
        self.state = {
            "net": TrainState(self.net, self.optimizers),
            "other": TrainState(self.other, self.free),
            "average": self.average,
        }
        self.free.train()
        self.step()

    def values(self):
        return bits({key: copy.deepcopy(each.state_dict()) for key, each in self.state.items()})

    def backward(self):
        self.other(self.net(torch.randn(4, 64))).square().mean().backward()

    def step(self, *, in_reverse=False):
        self.backward()
        for optimizer in [self.free, *self.optimizers][:: -1 if in_reverse else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def usual_moves(self):
        """None of them changes a trained weight outside its optimizer."""
        return [
            self.backward,  # gradient accumulation, and BatchNorm's statistics
            self.net.zero_grad,  # a skipped step
            self.step,
            lambda: self.step(in_reverse=True),
            lambda: self.average.update_parameters(self.net),
        ]

    def stray_writes(self, rng):
        weight = rng.choice([self.net[0], self.net[3], self.net[4]]).weight.data
        moment = self.optimizers[0].state[self.net[0].weight]["exp_avg"]

        def swap_in_and_out():
            kept = weight.clone()
            weight.copy_(torch.randn_like(weight))
            time.sleep(rng.random() * 0.004)
            weight.copy_(kept)

        return [
            lambda: weight.mul_(0.99),
            weight.neg_,
            weight[-4:, 1::2].neg_,
            lambda: weight.copy_(weight.roll(2, 0)),
            lambda: weight.view(-1)[rng.randrange(weight.numel())].add_(1e-3),
            moment.zero_,
            swap_in_and_out,
        ]


def run(root, count, seed=0):
    """Returns how many saves committed and failed, by whether anything strayed."""
    rng, pace, outcomes = random.Random(seed), random.Random(seed), collections.Counter()
    loop, reader, committed = Loop(seed), Loop(seed + 1), None

    def slow_copy(target, source):
        """So that the loop's moves fall before, into and after the copying of a tensor."""
        for half in np.array_split(np.arange(target.size), 2):
            time.sleep(pace.random() * 0.0006)
            target[half] = source[half]

    with (
        mock.patch.object(overlapped.np, "copyto", slow_copy),
        Checkpointer(root, snapshot="overlapped", keep_last=1, sync_files=False) as checkpoints,
    ):
        for step in range(count):
            moves = rng.choices(loop.usual_moves(), k=rng.randrange(4))
            if strays := rng.random() < 0.6:
                moves.insert(rng.randint(0, len(moves)), rng.choice(loop.stray_writes(rng)))
            loop.free.eval()
            at_call = loop.values()
            checkpoints.save(step, loop.state, background=True)
            loop.free.train()
            for move in moves:
                time.sleep(rng.random() * 0.003)
                move()
            try:
                checkpoints.wait()
                committed = step, at_call
            except CheckpointError as error:
                assert strays, f"save {step} of seed {seed}: {error}"  # noqa: PT017
                assert "wait_for_snapshot" in str(error)  # noqa: PT017
            outcomes[
                "strayed" if strays else "usual",
                "saved" if committed and committed[0] == step else "failed",
            ] += 1
            restored = Checkpointer(root).restore(reader.state, rng=False)
            assert (restored, reader.values()) == committed or restored is committed is None
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saves", type=int, nargs="?", default=500)
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        print(dict(run(folder, parser.parse_args().saves)))
