import argparse
import collections
import math

import numpy as np
import pytest
import torch

from tests.cli.support import cannot_run, run, run_json, whole_state
from tests.support import save, weights


@pytest.fixture
def differences(tmp_path):
    def between(a, b, *options):
        save(a, tmp_path / "a")
        save(b, tmp_path / "b")
        arguments = ("diff", tmp_path / "a", tmp_path / "b", *options)
        found = run_json(*arguments, code=1)["differences"]
        assert f"Different: {len(found)} of" in run(*arguments, code=1).stdout
        return {each["key"]: each for each in found}

    return between


def test_sharding_and_format_make_no_difference(tmp_path, samples):
    torch.save(whole_state(), tmp_path / "whole.pt")
    assert "Equal bit for bit: 9 keys" in run("diff", samples / "plain", samples / "zstd").stdout
    run("diff", samples / "stock", tmp_path / "whole.pt")
    run("diff", samples / "zstd", tmp_path / "whole.pt", "--exclude=loader")


def test_per_rank_values_are_compared_rank_by_rank(samples):
    found = run_json("diff", samples / "stock", samples / "plain", code=1)["differences"]
    assert {(d["key"], d["rank"], d["a"], d["b"]) for d in found} == {
        ("loader.position", 1, "0", "10"),
        ("loader.buffer", 1, "int64[3]", "int64[4]"),
    }


def test_the_figures_are_torchs(differences):
    a, b = weights(700, 1024), weights(700, 1024)
    b[::7] += weights(100, 1024, seed=1)
    found = differences({"w": a}, {"w": b})["w"]
    gap = a.double() - b.double()
    assert (found["elements"], found["differing"]) == (a.numel(), int((a != b).sum()))
    assert found["max_abs"] == gap.abs().max().item()
    assert found["relative"] == pytest.approx((gap.norm() / a.double().norm()).item())


def test_each_kind_of_difference(differences):
    same = {
        "nan": torch.tensor([math.nan, math.inf]),
        "values": ({1, 2}, math.nan, np.arange(3), torch.ones(2)),
        "sparse": torch.eye(2).to_sparse(),
        "foreign": argparse.Namespace(a=1),
        "empty": torch.ones(0),
    }
    fp4 = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    pairs = {
        "shape": (torch.ones(2), torch.ones(3)),
        "dtype": (torch.ones(2), torch.ones(2).half()),
        "type": (torch.ones(2), 1),
        "zero": (torch.tensor(0.0), torch.tensor(-0.0)),
        "huge": (torch.tensor(2**60), torch.tensor(2**60 + 1)),
        "became nan": (torch.ones(2), torch.tensor([1, math.nan])),
        "complex": (torch.tensor([1j]), torch.tensor([2j])),
        "fp4": (fp4, torch.ones(2, dtype=torch.uint8).view(fp4.dtype)),
        "array": (np.zeros(2), np.ones(2)),
        "pickle": (argparse.Namespace(a=1), argparse.Namespace(a=2)),
    }
    a, b = ({key: pair[side] for key, pair in pairs.items()} | same for side in (0, 1))
    # Unless it is told to check, torch 2.11 warns when it loads a sparse tensor.
    with pytest.warns(UserWarning, match="refuses"), torch.sparse.check_sparse_tensor_invariants():
        found = differences(a | {"only in a": 1}, b | {"only in b": 1})
    kinds = ("shape", "dtype", "type", "only in a", "only in b")
    expected = dict.fromkeys(pairs, "values") | {kind: kind for kind in kinds}
    assert {key: each["kind"] for key, each in found.items()} == expected
    assert (found["became nan"]["differing"], found["dtype"]["max_abs"]) == (1, 0)


def test_a_tolerance_accepts_rounding_but_not_infinity(differences):
    a = {"close": weights(100), "far": torch.ones(1), "inf": torch.ones(1)}
    b = {"close": weights(100).bfloat16(), "far": torch.ones(1) * 2, "inf": torch.ones(1) / 0}
    assert differences(a, b, "--rtol=0.01").keys() == {"far", "inf"}
    assert differences(a, b, "--atol=1").keys() == {"inf"}


def test_a_checkpoint_against_its_export(tmp_path, samples):
    torch.save(whole_state()["model"], tmp_path / "weights.pt")
    sides = (samples / "zstd", tmp_path / "weights.pt", "--strip-prefix=model")
    assert run_json("diff", *sides, "--include=rows")["keys"] == 1
    assert run_json("diff", *sides, "--exclude=optim", "--exclude=loader")["keys"] == 5
    assert "No key" in cannot_run("diff", *sides, "--exclude=*")


def test_tensors_inside_a_pickled_value_are_compared_by_their_values(tmp_path):
    for name, seed in (("a", 0), ("same", 0), ("other", 1)):
        save(
            {"recent": collections.deque([weights(3, 2, seed=seed).T, torch.ones(0)], 4)},
            tmp_path / name,
        )
    for name, code in (("a", 0), ("same", 0), ("other", 1)):
        run("diff", tmp_path / "a", tmp_path / name, code=code)
