"""Resumes every optimizer of four libraries, and compares with `torch.save` and an unbroken run."""

import inspect
import io
import random
import sys
import tempfile
import warnings
from collections import Counter, defaultdict

import numpy as np
import torch
from torch import nn

from dcp_ext import Checkpointer, TrainState, UntrustedPickleError
from tests.support import bits

STEPS, STOP = 9, 4


def all_optimizers():
    """By name, a function from a model to its optimizer."""
    import pytorch_optimizer
    import schedulefree
    import torchao.optim

    found = {}
    for library in (torch.optim, torchao.optim, schedulefree, pytorch_optimizer):
        for name, kind in inspect.getmembers(library, inspect.isclass):
            is_scheduler = issubclass(kind, torch.optim.lr_scheduler.LRScheduler)
            if hasattr(kind, "step") and hasattr(kind, "load_state_dict") and not is_scheduler:
                found[f"{library.__name__}.{name}"] = lambda model, kind=kind: create(kind, model)
    return found


def create(kind, model):
    """With default settings, and whatever the class cannot do without."""
    parameters = inspect.signature(kind).parameters
    weights = list(model.parameters())
    needed = {
        "model": model,
        "params": weights,
        "base_optimizer": torch.optim.AdamW,
        "optimizer": torch.optim.AdamW(weights),
        "base": torch.optim.SGD(weights, 0.1),
        "num_iterations": 100,
        "num_data": 100,
        "lr": 0.01,
    }
    if "Muon" in kind.__name__ or kind.__name__ in ("AdaGO", "SpectralSphere"):
        groups = [{"params": [each], "use_muon": each.dim() == 2} for each in weights]
        only_matrices = kind.__module__.startswith("torch.") or kind.__name__ == "SpectralSphere"
        needed["params"] = weights[::2] if only_matrices else groups
    required = (name for name, each in parameters.items() if each.default is each.empty)
    return kind(**{name: needed[name] for name in required if name in needed})


class Job:
    def __init__(self, make, seed):
        for seeding in (random.seed, np.random.seed, torch.manual_seed):
            seeding(seed)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
        self.optimizer = make(self.model)

    def train(self, steps):
        name = type(self.optimizer).__name__
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        for step in steps:
            x = torch.randn(16, 64, generator=torch.Generator().manual_seed(step))

            def closure(x=x):
                self.model.zero_grad()
                with torch.enable_grad():
                    loss = (self.model(x) - x[:, :8].sin()).square().mean()
                    loss.backward(create_graph="Hessian" in name or name == "SophiaH")
                return loss

            closure()
            for each in self.model.parameters() if name == "SparseAdam" else ():
                each.grad = each.grad.to_sparse()
            needs_closure = any(part in name for part in ("LBFGS", "SAM", "Closure", "AliG"))
            self.optimizer.step(*[closure] * needs_closure)
        self.model.zero_grad()
        return bits(self.model.state_dict())


def by_torch(saved, fresh):
    stream, generators = io.BytesIO(), (random.getstate(), np.random.get_state())
    torch.save([saved.model.state_dict(), saved.optimizer.state_dict()], stream)
    generator = torch.get_rng_state()
    target = fresh()
    model, optimizer = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    target.model.load_state_dict(model)
    target.optimizer.load_state_dict(optimizer)
    random.setstate(generators[0])
    np.random.set_state(generators[1])
    torch.set_rng_state(generator)
    return target


def by_checkpointer(saved, fresh):
    with tempfile.TemporaryDirectory() as root:
        with Checkpointer(root) as checkpoints, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The values of .* hold classes")
            checkpoints.save(1, {"net": TrainState(saved.model, saved.optimizer)}, background=True)
            checkpoints.wait()
        for trust_pickle in (False, True):
            target = fresh()
            with Checkpointer(root, trust_pickle=trust_pickle) as checkpoints:
                try:
                    checkpoints.restore({"net": TrainState(target.model, target.optimizer)})
                except UntrustedPickleError:
                    continue
            return target
    raise AssertionError("it was refused even when trusted")


def resumes(make, carry, stop):
    unbroken, saved = Job(make, 0).train(range(STEPS)), Job(make, 0)
    saved.train(range(stop))
    return carry(saved, lambda: Job(make, 1)).train(range(stop, STEPS)) == unbroken


def outcome(make, carry, stop):
    try:
        return resumes(make, carry, stop)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"


def main(wanted):
    counts, failed = defaultdict(Counter), []
    for name, make in all_optimizers().items():
        if wanted and name.rpartition(".")[2] not in wanted:
            continue
        count = counts[name.rpartition(".")[0]]
        count["classes"] += 1
        if (reference := outcome(make, by_torch, STOP)) is not True:
            print("not under torch.save:", name, reference, flush=True)
            continue
        count["resume under torch.save"] += 1
        stops = [0, STOP] if outcome(make, by_torch, 0) is True else [STOP]
        ours = {stop: outcome(make, by_checkpointer, stop) for stop in stops}
        if all(each is True for each in ours.values()):
            count["here too"] += 1
        else:
            failed.append(name)
            print("FAILED", name, ours, flush=True)
    for library, count in counts.items():
        print(f"{library}:", ", ".join(f"{number} {what}" for what, number in count.items()))
    return bool(failed)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    with torch.compiler.set_stance("force_eager"):
        sys.exit(main(sys.argv[1:]))
