"""Other people's optimizers. `tests.campaigns.optimizers` tries all of them."""

import collections
import enum

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    StateMismatchError,
    TrainState,
    UntrustedPickleError,
    load_full,
    save_full,
)
from tests.campaigns.optimizers import Job, all_optimizers, by_checkpointer, by_torch, resumes
from tests.cli.support import run
from tests.ranks import run_ranks
from tests.support import bits, load, save

SAMPLE = [
    "torch.optim.LBFGS",
    "torch.optim.Muon",
    "torchao.optim.AdamW8bit",
    "torchao.optim.AdamW4bit",
    "torchao.optim.AdamWFp8",
    "schedulefree.AdamWScheduleFree",
    "pytorch_optimizer.ScheduleFreeWrapper",
    *(f"pytorch_optimizer.{name}" for name in ("StableSPAM", "AggMo", "Lookahead", "SOAP", "SAM")),
    *(f"pytorch_optimizer.{name}" for name in ("MADGRAD", "Prodigy", "TRAC", "Kron")),
]


@pytest.fixture(autouse=True)
def _without_a_compiler():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_what_resumes_under_torch_save_resumes_here(name):
    make = all_optimizers()[name]
    assert resumes(make, by_torch, 4)
    assert resumes(make, by_checkpointer, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["StableSPAM", "AggMo", "Lookahead"])
def test_the_four_classes_and_a_single_file_carry_it_too(tmp_path, name):
    def carry(saved, fresh):
        target = fresh()
        write({"net": TrainState(saved.model, saved.optimizer)})
        read({"net": TrainState(target.model, target.optimizer)})
        return target

    file = tmp_path / "all.pt"
    for write, read in (  # noqa: B007
        (lambda state: save(state, tmp_path / "dcp"), lambda state: load(state, tmp_path / "dcp")),
        (lambda state: save_full(file, state), lambda state: load_full(file, state)),
    ):
        assert resumes(all_optimizers()[f"pytorch_optimizer.{name}"], carry, 4)


def sharded_job(name, seed):
    def make(model):
        model[0] = nn.Linear(64, 256)  # so that a rank's shard is large enough to be quantized
        model[2] = nn.Linear(256, 8)
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        return all_optimizers()[name](model)

    return Job(make, seed)


def resume_sharded(rank, root, name):
    with torch.compiler.set_stance("force_eager"), Checkpointer(root) as checkpoints:
        saved, target = sharded_job(name, 0), sharded_job(name, 1)
        saved.train(range(3))
        checkpoints.save(3, {"net": TrainState(saved.model, saved.optimizer)}, background=True)
        unbroken = saved.train(range(3, 9))
        checkpoints.restore({"net": TrainState(target.model, target.optimizer)})
        assert target.train(range(3, 9)) == unbroken


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["torchao.optim.AdamW8bit", "pytorch_optimizer.ScheduleFreeWrapper", "pytorch_optimizer.AggMo"],
)
def test_sharded_state_resumes_from_a_save_that_training_ran_beside(tmp_path, name):
    run_ranks(2, resume_sharded, tmp_path, name, frameworks=True)


@pytest.mark.slow
def test_state_by_position_is_refused_for_other_parameters(tmp_path):
    from pytorch_optimizer import Lookahead

    model = nn.Linear(2, 2)
    forwards, backwards = (
        {"net": TrainState(model, Lookahead(torch.optim.Adam([*model.parameters()][::order])))}
        for order in (1, -1)
    )
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, forwards)
        with pytest.raises(StateMismatchError, match="only by their position"):
            checkpoints.restore(backwards)


class Colour(enum.Enum):
    RED = 1


class Hoarder(torch.optim.Optimizer):
    """Its state has every form, and none of it shows in the first step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        pass

    def hoard(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {
                "history": [torch.randn(number) for number in range(3)],
                "transposed": torch.randn(3, 5).T,
                "expanded": torch.randn(1, 4).expand(3, 4),
                "sparse": torch.eye(3).to_sparse(),
                "mask": parameter > 0,
                0.5: {(1, "a"): torch.randn(2), torch.float16: 3, Colour.RED: {}},
            }
        self.state["counts"] = collections.defaultdict(list, seen=[1])


def test_state_of_any_form_key_type_and_stride_comes_back(tmp_path):
    saved, target = (Hoarder(nn.Linear(2, 2).parameters()) for _ in range(2))
    models = [nn.ParameterList(each.param_groups[0]["params"]) for each in (saved, target)]
    saved.hoard()
    with Checkpointer(tmp_path, trust_pickle=True) as checkpoints:
        checkpoints.save(1, {"net": TrainState(models[0], saved)}, background=True)
        checkpoints.restore({"net": TrainState(models[1], target)})
    ours, theirs = target.state_dict()["state"], saved.state_dict()["state"]
    assert repr({key: ours[key] for key in theirs}) == repr(theirs)
    for key in ("transposed", "expanded"):
        assert ours[0][key].stride() == theirs[0][key].stride()
    fresh = Hoarder(models[1].parameters())
    with pytest.raises(UntrustedPickleError, match=r"keys .* are of a class.*trust_pickle"):
        Checkpointer(tmp_path).restore({"net": TrainState(models[1], fresh)})


def test_a_setting_that_is_newer_than_the_checkpoint_gets_its_default(tmp_path):
    saved, target, other = (
        Job(lambda model, kind=kind: kind(model.parameters(), 0.1), seed)
        for seed, kind in enumerate((torch.optim.Adam, torch.optim.Adam, torch.optim.SGD))
    )
    saved.train(range(2))
    del saved.optimizer.param_groups[0]["maximize"]
    before = bits(other.model.state_dict())
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"net": TrainState(saved.model, saved.optimizer)})
        checkpoints.restore({"net": TrainState(target.model, target.optimizer)})
        with pytest.raises(StateMismatchError, match=r"is SGD, but Adam was saved.*'momentum'"):
            checkpoints.restore({"net": TrainState(other.model, other.optimizer)})
    saved.optimizer.param_groups[0]["maximize"] = False
    assert target.train(range(2, 4)) == saved.train(range(2, 4))
    assert bits(other.model.state_dict()) == before


@pytest.mark.slow
def test_a_snapshot_of_quantized_weights_is_a_copy(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    from dcp_ext import CheckpointWriter

    saved, target = nn.Sequential(nn.Linear(64, 64)), nn.Sequential(nn.Linear(64, 64))
    for model in (saved, target):
        quantize_(model, Int8WeightOnlyConfig())
    expected = saved(torch.eye(64))
    snapshot = CheckpointWriter(tmp_path / "unused").stage(saved.state_dict())
    with Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, {"net": TrainState(saved)}, background=True)
        saved[0].weight.copy_(target[0].weight)
        checkpoints.restore({"net": TrainState(target)})
    assert torch.equal(target(torch.eye(64)), expected)
    saved.load_state_dict(snapshot)
    assert torch.equal(saved(torch.eye(64)), expected)


@pytest.mark.filterwarnings("ignore:The values of .* hold classes")
def test_a_setting_of_an_untrusted_class_is_named_by_its_saved_key(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "colour": Colour.RED}])
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state := {"net": TrainState(model, optimizer)})
        with pytest.raises(
            UntrustedPickleError, match=r"'net\.optimizer\.param_groups\.0\.colour'"
        ):
            checkpoints.restore(state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The values of .* hold classes")
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "IntxWeightOnlyConfig"])
def test_quantized_weights_load_only_into_their_like_and_equal_themselves(tmp_path, config):
    from torchao import quantization

    saved, target, plain = (nn.Sequential(nn.Linear(64, 64)) for _ in range(3))
    for model in (saved, target):
        quantization.quantize_(model, getattr(quantization, config)())
    with Checkpointer(tmp_path, trust_pickle=True) as checkpoints:
        checkpoints.save(1, {"net": saved}, background=True)
        checkpoints.restore({"net": target})
        with pytest.raises(StateMismatchError, match=r"'net\.0\.weight' was saved as a Int"):
            checkpoints.restore({"net": plain})
        nn.init.zeros_(plain[0].weight)
        quantization.quantize_(plain, getattr(quantization, config)())
        checkpoints.save(2, {"net": plain})
        first, second = map(checkpoints.path, (1, 2))
    assert torch.equal(target(torch.eye(64)), saved(torch.eye(64)))
    for trust in ([], ["--trust-pickle"]):
        run("diff", first, first, *trust)
        run("diff", first, second, "--include=*.weight", *trust, code=1)


def test_a_nested_tensor_is_refused_by_name(tmp_path):
    ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    with (
        Checkpointer(tmp_path) as checkpoints,
        pytest.raises(CheckpointError, match="'x' is a nested"),
    ):
        checkpoints.save(1, {"x": ragged})
