"""TrainState under DCP's own calls, with stock's planners and ours."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, fully_shard
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dcp_ext import Checkpointer, StateMismatchError, TrainState
from tests.ranks import run_ranks
from tests.support import bits, load, our_warnings, save, warns
from tests.training import Training, fsdp1, plain_model, whole

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, amsgrad=True),
    "fused": lambda parameters: torch.optim.Adam(parameters, lr=torch.tensor(0.01), fused=True),
    "nadam": torch.optim.NAdam,  # starts one value at 1
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "dampened": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, dampening=0.5),
    "adagrad": torch.optim.Adagrad,  # has state from the start
    "adafactor": torch.optim.Adafactor,  # whose state has other shapes
    "rprop": torch.optim.Rprop,
}


class Net(nn.Module):
    """With tied weights, running statistics, extra state, and a layer that joins in late."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.tied, self.late = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.norm(self.tied(self.first(x)))
        return self.late(x) if self.calls > 3 else x

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def train_state(kind, seed):
    model = Net(seed)
    optimizer = OPTIMIZERS[kind](model.parameters())
    schedulers = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 3])]
    return TrainState(model, optimizer, lr_scheduler.SequentialLR(optimizer, schedulers, [1]))


def train(state, steps):
    for _ in range(steps):
        state.model(torch.arange(12.0).view(3, 4).sin()).cos().sum().backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        if state.scheduler:
            state.scheduler.step()
    return state


def everything(state):
    optimizer = state.optimizer.state_dict()
    grads = [each.grad for each in state.model.parameters()]
    return bits({"model": state.model.state_dict(), "optimizer": optimizer, "grads": grads})


def by_stock(saved, target, path):
    dcp.save({"net": saved}, checkpoint_id=path)
    dcp.load({"net": target}, checkpoint_id=path)


def by_our_classes(saved, target, path):
    save({"net": saved}, path)
    load({"net": target}, path)


def by_checkpointer(saved, target, path):
    with Checkpointer(path) as checkpoints:
        checkpoints.save(1, {"deep": {"net": saved}}, background=True)
        checkpoints.restore({"deep": {"net": target}})


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("carry", [by_stock, by_our_classes, by_checkpointer])
def test_any_optimizer_resumes_exactly_and_saving_changes_nothing(tmp_path, kind, carry):
    for saved_after, target_after in ((0, 0), (2, 0), (2, 5)):
        saved = train(train_state(kind, 0), saved_after)
        target = train(train_state(kind, 1), target_after)
        before, generator = everything(saved), torch.get_rng_state()
        with our_warnings() as messages:
            carry(saved, target, tmp_path / f"{saved_after}-{target_after}")
        assert messages == []
        assert torch.equal(torch.get_rng_state(), generator)
        assert everything(saved) == everything(target) == before
        unbroken = train(train_state(kind, 0), 6)
        assert everything(train(target, 6 - saved_after)) == everything(unbroken)


def test_gradients_and_hooks_of_a_fresh_optimizer_are_left_alone():
    state, steps = train_state("adamw", 0), []
    state.optimizer.register_step_pre_hook(lambda *_: steps.append(1))
    state.model(torch.ones(3, 4)).sum().backward()
    before = everything(state)
    assert len(state.state_dict()["optimizer"]["state"]) == 7
    assert (everything(state), steps) == (before, [])


def test_state_filled_in_by_hand_is_not_taken_for_a_stand_in():
    saved, target = train(train_state("dampened", 0), 2), train_state("dampened", 1)
    filled, values = target.state_dict(), saved.state_dict()
    target.load_state_dict(filled | {key: values[key] for key in ("model", "optimizer")})
    assert everything(target) == everything(saved)


def lbfgs(seed, steps):
    model = Net(seed)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.eye(4)).cos().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    optimizer.zero_grad()
    return TrainState(model, optimizer)


def test_state_that_cannot_be_foreseen_is_restored_by_checkpointer_and_never_dropped(tmp_path):
    saved, target = lbfgs(0, 2), lbfgs(1, 0)
    by_checkpointer(saved, target, tmp_path / "run")
    for each in (saved, target):
        each.optimizer.state[each.model.first.weight] = dict(
            sorted(each.optimizer.state[each.model.first.weight].items())
        )
    assert everything(target) == everything(saved)
    with pytest.raises(StateMismatchError, match="saved entries of optimizer state"):
        by_stock(saved, lbfgs(1, 0), tmp_path / "stock")


@pytest.mark.parametrize("frozen_in", ["saved", "target"])
def test_checkpointer_restores_across_freezing_and_unfreezing(tmp_path, frozen_in):
    states = {"saved": train_state("adamw", 0), "target": train_state("adamw", 1)}
    states[frozen_in].model.norm.requires_grad_(False)
    train(states["saved"], 2)
    by_checkpointer(*states.values(), tmp_path)
    assert everything(states["target"]) == everything(states["saved"])


class FloatMoments(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros(parameter.shape))
            moment += 1 / 3


def test_fp32_moments_of_bf16_weights_are_not_rounded(tmp_path):
    models = [nn.Linear(2, 2).bfloat16() for _ in range(2)]
    saved, target = (TrainState(model, FloatMoments(model.parameters())) for model in models)
    saved.optimizer.step()
    by_stock(saved, target, tmp_path)
    assert everything(target) == everything(saved)


def test_parameters_in_other_groups_are_refused(tmp_path):
    def grouped(*names):
        model = Net(0)
        groups = [{"params": getattr(model, name).parameters()} for name in names]
        return TrainState(model, torch.optim.Adam(groups))

    with pytest.raises(StateMismatchError, match=r"'first\.weight'.* other parameter groups"):
        by_checkpointer(grouped("first", "late"), grouped("late", "first"), tmp_path)


def test_bad_arguments_are_named():
    model = Net(0)
    with pytest.raises(TypeError, match="Optimizer with param_groups or a list of them, not dict"):
        TrainState(model, {"adam": torch.optim.Adam(model.parameters())})
    with pytest.raises(ValueError, match="7 of the optimizer's 7 parameters are not the model's"):
        TrainState(model, torch.optim.Adam(Net(1).parameters())).state_dict()
    with pytest.raises(ValueError, match="no parameter requires a gradient"):
        TrainState(model.requires_grad_(False), trainable_only=True).state_dict()
    with pytest.raises(StateMismatchError, match=r"lacks 'weight', 'bias'"):
        TrainState(nn.Linear(1, 1)).load_state_dict({"model": {}})


def wrapped_names(rank, path):
    saved = train(train_state("adamw", 0), 2)
    model = Net(1)
    model.late = checkpoint_wrapper(model.late)
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
    target = TrainState(wrapped, OPTIMIZERS["adamw"](wrapped.parameters()))
    assert list(target.state_dict()["model"]) == list(saved.model.state_dict())
    with warns("not loaded: 'deep.net.scheduler'"):
        by_checkpointer(saved, target, path)
    assert bits(model.state_dict()) == bits(saved.model.state_dict())
    assert bits(target.optimizer.state_dict()["state"]) == everything(saved)["optimizer"]["state"]


def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    run_ranks(1, wrapped_names, tmp_path)


def trade_with_torch(rank, root):
    """Stock's planners, into a fresh optimizer; and the form of torch's own helpers."""
    for layout in ("fsdp1", "fsdp1-flat", "fsdp2", "tp"):
        saved, target = Training(layout, 0), Training(layout, 1)
        saved.step()
        by_stock(saved.net, target.net, root / layout)
        model, optimizer = get_state_dict(saved.model, saved.optimizer)
        ours = target.net.state_dict()
        assert bits(whole(ours["model"])) == bits(whole(model))
        assert bits(whole(ours["optimizer"]["state"])) == bits(whole(optimizer["state"]))
        names = [name for name, _ in plain_model(0).named_parameters()]
        assert ours["optimizer"]["param_groups"][0]["params"] == names


@pytest.mark.slow
def test_sharded_state_has_the_values_that_torch_reports(tmp_path):
    run_ranks(3, trade_with_torch, tmp_path)


def restore_after_evaluating(rank, root):
    def shard(kind, seed):
        model = plain_model(seed)
        model[2].norm.weight = model[2].norm.bias  # tied
        if kind == "fsdp2":
            return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return fsdp1(
            model,
            sharding_strategy=ShardingStrategy.SHARD_GRAD_OP,
            mixed_precision=MixedPrecision(torch.bfloat16),
            use_orig_params=kind == "fsdp1",
        )

    for kind in ("fsdp1", "fsdp1-flat", "fsdp2"):
        saved, target = (Training(kind, seed, shard(kind, seed)) for seed in (0, 1))
        saved.step()
        with torch.no_grad():
            expected, _ = (each.model(torch.arange(9)) for each in (saved, target))
        by_checkpointer(saved.net, target.net, root / kind)
        with torch.no_grad():
            assert torch.equal(target.model(torch.arange(9)), expected), kind


@pytest.mark.slow
def test_weights_that_a_forward_pass_left_gathered_are_not_used_again(tmp_path):
    run_ranks(2, restore_after_evaluating, tmp_path)


ADAPTERS = [f"{block}.up.{name}" for block in (1, 2) for name in ("a", "b")]


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(2, base.in_features))
        self.b = nn.Parameter(torch.randn(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T


def lora(layout, seed, change=0.0):
    model = plain_model(0).requires_grad_(False)
    model[0].weight[1000, 5] += change
    torch.manual_seed(seed)
    for block in model[1:]:
        block.up = Adapted(block.up)
    if layout == "fsdp1":
        model = fsdp1(model, use_orig_params=True)
    elif layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return Training(layout, seed, model, trainable_only=True)


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            self.dtypes |= {each.dtype for each in tree_leaves(args) if torch.is_tensor(each)}
        return function(*args, **kwargs or {})


def save_adapters(rank, root):
    adapters = {}
    for layout in ("fsdp1", "fsdp2"):
        training = lora(layout, 0)
        training.step()
        with Traffic() as traffic:
            training.net.state_dict()
        assert traffic.dtypes == {torch.uint8, torch.int64}  # pickles and their sizes, no weights
        with Checkpointer(root / layout) as checkpoints:
            checkpoints.save(1, training.state)
        state = training.net.state_dict()
        adapters[layout] = bits(whole(state["model"])), bits(whole(state["optimizer"]["state"]))
    return adapters


def restore_adapters(rank, root, adapters):
    for saved, layout in (("fsdp1", "fsdp2"), ("fsdp2", "fsdp1"), ("fsdp1", "plain")):
        for change in (0.0, 1e-6):
            training = lora(layout, 1, change)
            with Checkpointer(root / saved) as checkpoints, our_warnings() as messages:
                checkpoints.restore({"net": training.net})
            assert ["other base weights" in each for each in messages] == [True] * bool(change)
            state = training.net.state_dict()
            found = bits(whole(state["model"])), bits(whole(state["optimizer"]["state"]))
            assert found == adapters[saved]


@pytest.mark.slow
def test_adapters_are_saved_alone_and_know_their_base_under_any_sharding(tmp_path):
    adapters, *_ = run_ranks(3, save_adapters, tmp_path)
    for layout, (model, optimizer) in adapters.items():
        assert sorted(model) == sorted(optimizer) == ADAPTERS
        stored = dcp.FileSystemReader(tmp_path / layout / "checkpoint-1").read_metadata()
        assert not [key for key in stored.state_dict_metadata if key.endswith("weight")]
    run_ranks(2, restore_adapters, tmp_path, adapters)


def test_trainable_only_keeps_running_statistics_since_training_changes_them(tmp_path):
    model = Net(0).requires_grad_(False)
    model.first.bias.requires_grad_()
    other = copy.deepcopy(model)
    saved, target = (
        TrainState(each, torch.optim.Adam(each.parameters()), trainable_only=True)
        for each in (model, other)
    )
    with our_warnings() as messages:
        by_our_classes(train(saved, 2), target, tmp_path)
    assert messages == []
    assert everything(target) == everything(saved)
    assert "first.weight" not in saved.state_dict()["model"]
