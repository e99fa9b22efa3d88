"""A run that diverges keeps its last finite step, and says which that is."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dcp_ext import Checkpointer, StateMismatchError, TrainState, save_full
from dcp_ext.compat.internals import norms_of
from dcp_ext.state import finite
from dcp_ext.state.state_tree import expanded
from tests.cli.support import run, run_json
from tests.layouts import trained
from tests.ranks import run_ranks
from tests.runs import restored
from tests.support import data_files, flip_bit, our_warnings, warns


def linear(value=None, dtype=torch.float32):
    model = torch.nn.Linear(8, 8, dtype=dtype)
    if value is not None:
        model.weight.data[3, 5] = value
    return model


def found_in(state):
    return finite.non_finite_weights(state, expanded(state))


@pytest.fixture(params=["sums", "norms, as on an accelerator"])
def either_reduction(request, monkeypatch):
    if request.param != "sums":
        monkeypatch.setattr(finite, "_totals", norms_of)


@pytest.mark.usefixtures("either_reduction")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_bad_element_is_found_in_each_dtype_and_large_finite_ones_are_not(value):
    dtypes = torch.half, torch.bfloat16, torch.float32, torch.float64
    state = {f"bad {dtype}": linear(value, dtype) for dtype in dtypes}
    expected = sorted(f"{key}.weight" for key in state)
    for dtype in dtypes:
        state[f"large {dtype}"] = large = linear(dtype=dtype)
        large.weight.data.fill_(torch.finfo(dtype).max)
    assert found_in(state) == expected


class Holder:
    def __init__(self, held, state):
        self.held, self.state = held, state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.usefixtures("either_reduction")
def test_masks_buffers_samples_and_figures_are_no_weights():
    model, mask = linear(), torch.tensor([0, -math.inf, math.inf])
    model.register_buffer("mask", mask)
    model.register_buffer("unset", torch.full((2,), math.nan))
    state = {
        "net": TrainState(model, torch.optim.AdamW(model.parameters())),
        "bare": model,
        "plain": {"mask": mask, "loss": torch.tensor(math.nan), "empty": torch.ones(0)},
        "loader": Holder(None, {"samples": torch.full((2,), math.nan)}),
    }
    model.frozen = torch.nn.Parameter(mask, requires_grad=False)
    state["losses"] = torch.full((9,), math.nan)
    assert found_in(state) == []
    assert found_in({"losses": state["losses"]}) == ["losses"]
    bad = linear(math.nan)
    state = {"plain": bad.state_dict(), "app": Holder(bad, {"model": bad.state_dict()})}
    assert found_in(state) == ["app.model.weight", "plain.weight"]
    state = {"net": model, "app": Holder(None, {"inner": TrainState(bad).state_dict()})}
    assert found_in(state | {"far": Holder(None, bad.state_dict())}) == [
        "app.inner.model.weight",
        "far.weight",
    ]


def test_a_step_that_is_not_finite_is_never_the_best(tmp_path):
    checkpoints = Checkpointer(tmp_path, keep_last=1, keep_best=1, best_by="loss")
    with warns("Step 2 has NaN"):
        for step, value, loss in ((1, None, 1), (2, math.nan, 0), (3, None, 2)):
            checkpoints.save(step, {"net": linear(value)}, info={"loss": loss})
    assert (checkpoints.steps(), checkpoints.best_step()) == ([1, 3], 1)


def test_steps_that_were_never_checked_stay_while_no_later_one_is_finite(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run-v1", root := tmp_path / "run")
    checkpoints = Checkpointer(root, keep_last=1)
    earlier = checkpoints.steps()
    with warns("No earlier step is known to be finite"):
        for step in (1000, 1001):
            checkpoints.save(step, {"net": linear(math.nan)})
    assert earlier
    assert checkpoints.steps() == [*earlier, 1001]


def test_prune_removes_nothing_if_the_last_finite_step_is_damaged(tmp_path):
    with Checkpointer(tmp_path) as checkpoints, warns("Step 3 has NaN"):
        for step, value in ((1, None), (2, None), (3, math.nan)):
            checkpoints.save(step, {"net": linear(value)})
    flip_bit(data_files(tmp_path / "checkpoint-2")[0], 900)
    run("prune", tmp_path, "--keep-last", "1", code=1)
    assert checkpoints.steps() == [1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"max_deltas": 2}, {"mirror_every": 1}])
def test_the_last_finite_step_stays_and_is_named_until_the_run_recovers(tmp_path, options):
    root, mirror = tmp_path / "run", tmp_path / "mirror"

    def job(steps, value=None, back_to=None):
        checkpoints = Checkpointer(root, mirror=mirror, keep_last=1, **options)
        with our_warnings() as messages, checkpoints:
            checkpoints.restore({"net": TrainState(linear())}, back_to)
            for step in steps:
                checkpoints.save(step, {"net": TrainState(linear(value))}, background=True)
        return messages

    assert job([1, 2, 3]) == []
    [message] = job(range(4, 13), math.nan)
    assert "Step 4 has NaN or infinity in weights such as 'net.model.weight'" in message
    of_restore, of_save = job([13], math.nan)
    assert all("newest finite step is 3" in each for each in (message, of_restore, of_save))
    for tier in (root, mirror):
        run("prune", tier)
        steps = run_json("ls", tier)["steps"]
        assert [each["step"] for each in steps if each["last_finite"]] == [3]
        assert all(each["not_finite"] == (each["step"] > 3) for each in steps)
    assert "committed, last finite" in run("ls", root).stdout
    job([20, 21, 22, 23], back_to=3)
    assert min(Checkpointer(root).steps()) >= 20


def one_shard_diverges(rank, root, layout):
    model, optimizer = trained(layout)
    state = {"net": TrainState(model, optimizer)}
    with Checkpointer(root, keep_last=1) as checkpoints, our_warnings() as messages:
        checkpoints.save(1, state)
        if rank == 1:
            parts = (getattr(each, "_local_tensor", each) for each in model.parameters())
            next(part for part in parts if part.numel()).data.fill_(math.inf)
        for step in (2, 3):
            checkpoints.save(step, state)
        dist.barrier()
        assert checkpoints.steps() == [1, 3]
    return messages


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_all_ranks_hear_of_one_ranks_shard(tmp_path, layout):
    first, second = run_ranks(2, one_shard_diverges, tmp_path, layout)
    assert first == second
    assert ["Step 2 has NaN or infinity" in each for each in first] == [True]


def test_a_run_that_was_never_finite_says_so(tmp_path):
    with warns("No earlier step is known to be finite"):
        Checkpointer(tmp_path).save(1, {"net": linear(math.nan)})


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_tensor_whose_storage_was_freed_is_refused_by_name(tmp_path, background, dtype):
    freed = torch.ones(1000, 100, dtype=dtype)
    freed.untyped_storage().resize_(0)
    with pytest.raises(StateMismatchError, match=r"Cannot save 'a\.w'.*storage has been freed"):
        Checkpointer(tmp_path).save(1, {"a": {"w": freed}}, background=background)
    assert restored(tmp_path) is None


def test_verify_names_the_tensors_that_are_not_finite(tmp_path):
    bad = {"fp8": torch.tensor([1, math.nan]).to(torch.float8_e4m3fn), "count": torch.ones(2).int()}
    bad["both"] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    with Checkpointer(root := tmp_path / "run") as checkpoints, warns("Step 2 has NaN"):
        checkpoints.save(1, {"net": linear(), "note": "text"})
        checkpoints.save(2, bad)
    save_full(file := tmp_path / "bad.safetensors", bad)
    assert run_json("verify", root)["non_finite"] is None
    assert run_json("verify", root / "checkpoint-1", "--finite")["non_finite"] == []
    for path, step in ((root, 2), (root / "checkpoint-2", None), (file, None)):
        result = run_json("verify", path, "--finite", code=1)
        found = sorted(tuple(each.values()) for each in result["non_finite"])
        assert (result["sound"], found) == (True, [("both", 1, 2, step), ("fp8", 1, 0, step)])
    assert "step 2, 'both': 1 NaN, 2 infinite" in run("verify", root, "--finite", code=1).stdout
