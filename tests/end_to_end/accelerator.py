"""The device that `make test-gpu` tests, and small jobs on it. Without one, they use the host."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import run_ranks
from tests.support import bits

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
NATIVE = dist.get_default_backend_for_device(DEVICE)

_DEADLINE = 120 if DEVICE.type == "cpu" else 75  # Time on a GPU is dear.


def run_job(ranks, function, *args, backend=NATIVE, frameworks=False):
    frameworks &= DEVICE.type == "cpu"  # Their imports may start CUDA, which no fork survives.
    options = {"backend": backend, "deadline": _DEADLINE, "frameworks": frameworks}
    return run_ranks(ranks, _job, function, *args, **options)


def _job(rank, function, *args):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Matrix products then repeat bit for bit.
    return function(rank, *args)


def needs(*packages):
    """Skips a test without these packages. Only its ranks take the time to import them."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def own_device():
    """With this rank's index."""
    if DEVICE.type == "cpu":
        return DEVICE
    return torch.device(DEVICE.type, torch.accelerator.current_device_index())


def small_model(seed):
    """Its dropout draws on the device's generator, and its last layer shards unevenly."""
    torch.manual_seed(seed)
    layers = nn.Linear(512, 1024), nn.Dropout(0.1), nn.LayerNorm(1024), nn.Linear(1024, 513)
    return nn.Sequential(*layers).to(DEVICE)


def small_llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=2001,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def train(model, optimizer, backward=torch.Tensor.backward):
    """One step of `small_model` on a random batch."""
    backward(model(torch.randn(4, 512, device=DEVICE)).float().square().mean())
    optimizer.step()
    optimizer.zero_grad()


def weights_of(model):
    """The bits of this rank's part."""
    return bits(list(model.parameters()))
