"""Optimizer state and settings follow their parameters to any split of a pipeline."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from dcp_ext import Checkpointer, StateMismatchError, TrainState
from tests.ranks import run_ranks
from tests.support import bits, load, our_warnings, save, warns


def part(layers, seed):
    modules = OrderedDict()
    for layer in layers:
        torch.manual_seed(10 * seed + layer)
        modules[f"layer{layer}"] = nn.Linear(4, 4, bias=layer != 3)
    return nn.Sequential(modules)


def optimizer_of(model, seed):
    """Layer 3 has no bias, so a stage of that alone has one group fewer."""
    weights, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": biases, "lr": 0.3 + seed}, {"params": weights, "lr": 0.1 + seed}]
    return torch.optim.NAdam([group for group in groups if group["params"]])


def stage(splits, seed, **options):
    """With a part, an optimizer and a scheduler for each of `splits`."""
    parts = [part(layers, seed) for layers in splits]
    optimizers = [optimizer_of(each, seed) for each in parts]
    schedulers = [
        lr_scheduler.ChainedScheduler(
            [lr_scheduler.LambdaLR(each, lambda step: 1 / (1 + step)), lr_scheduler.StepLR(each, 2)]
        )
        for each in optimizers
    ]
    lists = parts, optimizers, schedulers
    return TrainState(*(each if len(each) > 1 else each[0] for each in lists), **options), lists


def train(lists, steps):
    """Layer 2 joins in late, so that it may still have no state."""
    for step in steps:
        for model, optimizer, scheduler in zip(*lists, strict=True):
            for name, parameter in model.named_parameters():
                is_used = parameter.requires_grad and (step > 3 or "layer2" not in name)
                parameter.grad = (parameter.detach() + step).sin() if is_used else None
            optimizer.step()
            scheduler.step()


def by_name(lists):
    return {
        name: bits({"weight": parameter, "lr": group["lr"], **optimizer.state.get(parameter, {})})
        for model, optimizer, _ in zip(*lists, strict=True)
        for name, parameter in model.named_parameters()
        for group in optimizer.param_groups
        if any(each is parameter for each in group["params"])
    }


def save_stages(rank, root, splits):
    state, lists = stage(splits[rank], 0)
    train(lists, range(3))
    save({"net": state}, root / "classes")
    with Checkpointer(root / "run") as checkpoints:
        checkpoints.save(1, {"net": state}, background=True)


def resume_stages(rank, root, splits):
    results = []
    for route in ("run", "classes"):
        state, lists = stage(splits[rank], 1)
        if route == "run":
            with Checkpointer(root / route) as checkpoints:
                checkpoints.restore({"net": state}, rng=False)
        else:
            load({"net": state}, root / route)
        restored = by_name(lists)
        train(lists, range(3, 6))
        results.append((restored, by_name(lists)))
    assert results[0] == results[1]
    return results[0]


TWO, UNEVEN = [[[0, 1]], [[2, 3]]], [[[0, 1, 2]], [[3]]]
FOUR, ONE = [[[layer]] for layer in range(4)], [[[0, 1, 2, 3]]]
INTERLEAVED, REPLICATED = [[[0], [2]], [[3], [1]]], [*TWO, *TWO]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "others"),
    [
        (TWO, [TWO, UNEVEN, FOUR, ONE, INTERLEAVED]),
        (INTERLEAVED, [INTERLEAVED, TWO, ONE]),
        (REPLICATED, [UNEVEN]),
        (ONE, [FOUR]),
    ],
)
def test_any_split_goes_on_as_the_whole_model_would(tmp_path, saved, others):
    _, whole = stage(*ONE, 0)
    train(whole, range(3))
    expected = [by_name(whole)]
    train(whole, range(3, 6))
    expected.append(by_name(whole))
    run_ranks(len(saved), save_stages, tmp_path, saved)
    for splits in others:
        results = run_ranks(len(splits), resume_stages, tmp_path, splits)
        merged = [
            {k: v for own in each for k, v in own.items()} for each in zip(*results, strict=True)
        ]
        assert merged == expected, splits


def save_unlike_stages(rank, root):
    state, lists = stage(TWO[rank], 0)
    lists[1][0].param_groups[1]["betas"] = (0.5 + rank / 4, 0.9)
    train(lists, range(2))
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"net": state})
        state, lists = stage(UNEVEN[rank], 1)
        before = by_name(lists)
        with pytest.raises(StateMismatchError, match=r"'layer2\.weight'.* whose 'betas' differ"):
            checkpoints.restore({"net": state})
        assert by_name(lists) == before
        state, lists = stage(TWO[1 - rank], 1)
        checkpoints.restore({"net": state})
    return lists[1][0].param_groups[1]["betas"][0]


def test_settings_follow_their_layers_and_a_conflict_changes_nothing(tmp_path):
    assert run_ranks(2, save_unlike_stages, tmp_path) == [0.75, 0.5]


def adapters(splits, seed):
    state, lists = stage(splits, 0, trainable_only=True)
    for model in lists[0]:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("layer1" in name or "layer3" in name)
            parameter.data += seed * parameter.requires_grad
    return TrainState(state.model, state.optimizer, trainable_only=True), lists


def save_adapters(rank, root):
    state, lists = adapters(TWO[rank], 0)
    train(lists, range(2))
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"net": state})
    return bits(lists[0][0].state_dict())


def test_the_base_of_one_stage_is_not_compared_with_that_of_another(tmp_path):
    first, second = run_ranks(2, save_adapters, tmp_path)
    state, lists = adapters(*ONE, 1)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore({"net": state})
    assert bits(lists[0][0].state_dict()) == first | second


def test_parts_and_optimizers_that_clash_are_refused_when_saving(tmp_path):
    with pytest.raises(ValueError, match=r"different values named 'layer0\.weight'"):
        TrainState([part([0], 0), part([0], 1)]).state_dict()
    model = part([0], 0)
    with pytest.raises(ValueError, match=r"'layer0\.bias'.* are in two optimizers"):
        TrainState(model, [optimizer_of(model, 0), optimizer_of(model, 0)]).state_dict()
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or a list of them"):
        TrainState([])


def odd_stage(layers, seed, oddity):
    model = part(layers, seed)
    if oddity == "tied" and 3 in layers:
        model.layer3.weight = model.layer0.weight if 0 in layers else part([0], seed).layer0.weight
    for layer in {0, 1} & {*layers} if oddity == "frozen" else ():
        model.add_module(f"layer{layer}", getattr(part([layer], 0), f"layer{layer}"))
        getattr(model, f"layer{layer}").requires_grad_(False)
    trained = nn.ParameterList(p for p in model.parameters() if p.requires_grad)
    optimizers = [optimizer_of(trained, seed)] if trained else []
    state = TrainState([model], optimizers, trainable_only=oddity == "frozen")
    for step in range(2 * (seed == 0)):
        for each in model.parameters():
            each.grad = (each.detach() + step).sin() if each.requires_grad else None
        for optimizer in optimizers:
            optimizer.step()
    return state, (model, optimizers)


def resplit(rank, root, oddity):
    def contents(model, optimizers):
        return bits(
            {"model": model.state_dict(), "rest": [each.state_dict() for each in optimizers]}
        )

    splits = [[0, 3], [1, 2]], [[0, 1], [2, 3]], [[0, 1, 2], [3]], [[0, 1, 2, 3]] * 2
    for number, saved in enumerate(splits):
        with Checkpointer(root / str(number)) as checkpoints:
            checkpoints.save(1, {"net": odd_stage(saved[rank], 0, oddity)[0]})
            for split in splits:
                state, objects = odd_stage(split[rank], 1, oddity)
                with our_warnings() as messages:
                    checkpoints.restore({"net": state})
                # A stage can have the same trainable layers as before, and other frozen ones.
                assert all(split != saved and "base weights" in each for each in messages)
                _, expected = odd_stage(split[rank], 0, oddity)
                assert contents(*objects) == contents(*expected), (saved, split)


@pytest.mark.slow
@pytest.mark.parametrize("oddity", ["tied", "frozen"])
def test_tied_weights_and_wholly_frozen_stages_follow_any_split(tmp_path, oddity):
    run_ranks(2, resplit, tmp_path, oddity)


def test_other_schedulers_than_were_saved_are_named(tmp_path):
    def state(*kinds):
        optimizer = optimizer_of(model := part([0], 0), 0)
        return {"net": TrainState(model, optimizer, [kind(optimizer, 2) for kind in kinds])}

    steps, cosine = lr_scheduler.StepLR, lr_scheduler.CosineAnnealingLR
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state(cosine, steps))
        with warns("StepLR gets the state of another kind.*'T_max'", "saved with 2 schedulers"):
            checkpoints.restore(state(steps))
        other = state(lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda _: 1), steps)
        with warns("another kind"), pytest.raises(StateMismatchError, match="needs 'lr_lambdas'"):
            checkpoints.restore(other)
