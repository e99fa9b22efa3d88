"""Runs the examples on forked ranks, and reads their state with torch's own functions."""

import contextlib
import importlib
import io

from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor

from dcp_ext import TrainState
from tests.support import bits, our_warnings


def example(name):
    return importlib.import_module(f"examples.{name}")


def full(value):
    if isinstance(value, dict):
        return {key: full(each) for key, each in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def plain_state(model, optimizer):
    """Whole tensors, as code without dcp_ext saves them."""
    if isinstance(model, FSDP):
        moments = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)
        return {"model": model.state_dict(), "optimizer": moments}
    return {"model": full(model.state_dict()), "optimizer": full(optimizer.state_dict())}


def bits_of(built):
    """Of all that an example's `build` returned."""
    if isinstance(built[0], TrainState):
        return [bits(plain_state(net.model, net.optimizer)) for net in built]
    return [bits(plain_state(*built[:2])), *(each.state_dict() for each in built[2:])]


def run(name, root, steps, build_arguments=(), train_arguments=()):
    """What was built, and the lines printed. A float's `repr` tells any two values apart."""
    built = example(name).build(*build_arguments)
    with contextlib.redirect_stdout(io.StringIO()) as output, our_warnings() as warnings:
        example(name).train(*built, root, steps, *train_arguments)
    assert not warnings, warnings
    return built, output.getvalue().splitlines()


def whole_and_stopped(rank, name, root, *build_arguments):
    """The losses of 10 steps, and the state after 5 and 10. It leaves a run stopped after 5."""
    whole, losses = run(name, root / "whole", 10, build_arguments)
    stopped, _ = run(name, root / "stopped", 5, build_arguments)
    return losses, bits_of(stopped), bits_of(whole)


def resumed(rank, name, root, steps, build_arguments=(), train_arguments=()):
    built, losses = run(name, root, steps, build_arguments, train_arguments)
    return losses, bits_of(built)
