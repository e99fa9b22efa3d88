"""Passes checkpoints and a run between torches: `python -m tests.campaigns.torches PYTHON...`.

Each PYTHON is the interpreter of an environment with this package's dependencies. In turn, each
loads what the one before has saved, trains on and saves. Then they go back in reverse order.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from dcp_ext import Checkpointer, CheckpointReader, CheckpointWriter, TrainState


def fresh_state():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return TrainState(model, optimizer, scheduler)


def tensors_of(net):
    """With one that is not contiguous, whose strides some torches record."""
    moments = [each["exp_avg"] for each in net.optimizer.state.values()]
    tensors = [*net.model.state_dict().values(), *moments, net.model[0].weight.detach().T]
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def check_plain_checkpoints(folder, expected):
    readers = [CheckpointReader(folder / name) for name in ("ours", "stock")]
    for reader in (*readers, dcp.FileSystemReader(folder / "ours")):
        loaded = {key: torch.zeros_like(each) for key, each in expected.items()}
        dcp.load(loaded, storage_reader=reader)
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def take_turn(root):
    net = fresh_state()
    with Checkpointer(root / "run", max_deltas=2, compression="zstd") as checkpoints:
        if step := checkpoints.restore({"net": net}) or 0:
            expected = torch.load(root / "expected.pt")
            assert step == expected["step"] == net.scheduler.last_epoch
            torch.testing.assert_close(tensors_of(net), expected["tensors"], rtol=0, atol=0)
            assert torch.equal(torch.get_rng_state(), expected["rng"])
            check_plain_checkpoints(root / str(step), expected["tensors"])
        net.model(torch.randn(8, 64)).square().mul(torch.randn(64)).sum().backward()
        net.optimizer.step()
        net.scheduler.step()
        checkpoints.save(step := step + 1, {"net": net})
    tensors = tensors_of(net)
    torch.save(
        {"step": step, "tensors": tensors, "rng": torch.get_rng_state()}, root / "expected.pt"
    )
    dcp.save(tensors, storage_writer=CheckpointWriter(root / str(step) / "ours"))
    dcp.save(tensors, checkpoint_id=root / str(step) / "stock")
    print(f"torch {torch.__version__} saved step {step}, base {checkpoints.report.base_step}")


def run(root, pythons):
    for python in (*pythons, *pythons[-2::-1]):
        command = [python, "-W", "ignore", "-m", "tests.campaigns.torches", "--turn", root]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__" and sys.argv[1] == "--turn":
    take_turn(Path(sys.argv[2]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run(directory, sys.argv[1:])
