"""`TrainState(dtype=)` saves a model's floats in another dtype."""

import pytest
import torch
from torch import nn

from dcp_ext import Checkpointer, TrainState, open_checkpoint, save_full
from tests.full_state.test_transformers import tensors_in
from tests.ranks import run_ranks
from tests.support import bits, stored_size, warns
from tests.training import model_of, plain_model, whole


def saved_model(path):
    found = open_checkpoint(path)
    return {key.removeprefix("net.model."): found[key] for key in found if ".model." in key}


def publish(rank, root):
    for layout in ("fsdp2", "tp", "ddp", "fsdp1"):
        model = model_of(layout, seed=1)
        before = bits(whole(TrainState(model).state_dict()["model"]))
        state = {"net": TrainState(model, dtype=torch.bfloat16)}
        with Checkpointer(root / layout) as checkpoints:
            checkpoints.save(1, state)
            checkpoints.save(2, state, background=True)
        assert bits(whole(TrainState(model).state_dict()["model"])) == before


@pytest.mark.slow
def test_every_layout_saves_its_shards_cast(tmp_path):
    run_ranks(2, publish, tmp_path)
    expected = bits(dict(plain_model(1).bfloat16().state_dict()))
    steps = list(tmp_path.glob("*/checkpoint-*"))
    assert len(steps) == 8
    for step in steps:
        assert bits(saved_model(step)) == expected, step


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2000, 50), nn.BatchNorm1d(50), nn.Linear(50, 2000, False))
    model[2].weight = model[0].weight
    model.register_buffer("temperature", torch.tensor(1 / 3))
    return model


@pytest.mark.parametrize("background", [False, True])
def test_ties_are_stored_once_and_only_floats_with_dimensions_are_cast(tmp_path, background):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"net": TrainState(tied(), dtype=torch.float16)}, background=background)
    expected = dict(tied().half().state_dict()) | {"temperature": torch.tensor(1 / 3)}
    assert bits(saved_model(tmp_path / "checkpoint-1")) == bits(expected)
    assert stored_size(tmp_path / "checkpoint-1") < 1.5 * expected["0.weight"].nbytes


@pytest.mark.slow
def test_a_transformers_model_keeps_in_fp32_what_its_export_does(tmp_path):
    from tests.campaigns.tiny_models import tiny_model

    model = tiny_model("t5")
    save_full(tmp_path / "export", model, dtype=torch.float16)
    before = bits(torch.get_rng_state())
    Checkpointer(tmp_path / "run").save(1, {"net": TrainState(model, dtype=torch.float16)})
    saved, exported = saved_model(tmp_path / "run/checkpoint-1"), tensors_in(tmp_path / "export")
    assert {each.dtype for each in saved.values()} == {torch.float16, torch.float32}
    assert bits({key: saved[key] for key in exported}) == exported
    assert bits(torch.get_rng_state()) == before


def test_a_restore_fills_the_model_itself_without_a_cast(tmp_path):
    Checkpointer(tmp_path).save(1, {"net": TrainState(plain_model(1))})
    model = plain_model(2)
    model[0].weight.data.fill_(1e30)  # as `to_empty` may leave it
    Checkpointer(tmp_path).restore({"net": TrainState(model, dtype=torch.float16)})
    assert bits(model.state_dict()) == bits(plain_model(1).state_dict())


def test_a_value_that_would_overflow_is_refused_and_nan_is_noticed(tmp_path):
    state, checkpoints = (
        {"net": TrainState(model := tied(), dtype=torch.float16)},
        Checkpointer(tmp_path),
    )
    model[1].bias.data[3] = 1e6
    with pytest.raises(ValueError, match=r"'1\.bias' does not survive"):
        checkpoints.save(1, state)
    assert checkpoints.steps() == []
    model[1].bias.data[3] = torch.nan
    with warns(r"net\.model\.1\.bias"):
        checkpoints.save(1, state)


def test_it_takes_no_optimizer_and_only_a_wide_float():
    model = tied()
    with pytest.raises(ValueError, match="another TrainState"):
        TrainState(model, torch.optim.SGD(model.parameters()), dtype=torch.bfloat16)
    for dtype in (torch.int8, torch.float8_e4m3fn, "bfloat16"):
        with pytest.raises(ValueError, match="16 bits or more"):
            TrainState(model, dtype=dtype)
