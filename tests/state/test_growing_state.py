"""State that a fresh job cannot foresee, and what a model needs but no checkpoint holds."""

import io
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DistributedSampler

from dcp_ext import Checkpointer, StateMismatchError, TrainState, load_full, save_full
from tests.ranks import run_ranks
from tests.support import bits, load, our_warnings, save, warns


def carry(saved, target, root, **options):
    with Checkpointer(root) as checkpoints:
        checkpoints.save(1, saved, background=True)
        checkpoints.restore(target, **options)


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (torch.arange(15, dtype=torch.uint8), torch.empty(0)),
        ({"a": 1, "gained": torch.ones(2)}, {"a": 0}),
        ({"a": torch.ones(3)}, {"a": torch.zeros(3), "lost": 1}),
        ([torch.ones(1), {2: torch.ones(2)}], None),
        (None, torch.zeros(1)),
    ],
)
@pytest.mark.parametrize("route", ["run", "module", "classes"])
def test_extra_state_comes_back_as_it_was_saved(tmp_path, saved, fresh, route):
    models = [nn.Sequential(Extra(each)) for each in (saved, fresh)]
    states = [{"net": each if route == "module" else TrainState(each)} for each in models]
    if route == "classes":
        save(states[0], tmp_path)
        load(states[1], tmp_path)
    else:
        carry(*states, tmp_path)
    assert repr(models[1][0].extra) == repr(saved)


def test_a_statefuls_tensors_get_their_saved_size_and_string_keys_still_select(tmp_path):
    saved = {
        "tokens": torch.arange(700),
        "documents": [torch.ones(2), torch.ones(5)],
        "by shard": {3: torch.ones(1), 4: torch.ones(2)},
        "fits": torch.ones(2),
    }
    fits = torch.zeros(2)
    fresh = Holder({"tokens": torch.empty(0), "documents": [fits + 1], "by shard": {1: fits + 2}})
    fresh.state["fits"] = fits
    with warns("not loaded: 'loader.unwanted'"):
        carry({"loader": Holder(saved | {"unwanted": 1})}, {"loader": fresh}, tmp_path)
    assert bits(fresh.state) == bits(saved)
    assert fresh.state["fits"] is fits


class Wrapper(Holder):
    def __init__(self, width):
        self.parts = [nn.BatchNorm1d(width)]

    def state_dict(self):
        return dict(self.parts[0].state_dict())


@pytest.mark.parametrize(
    "make", [nn.BatchNorm1d, Wrapper, torch.ones, lambda n: TrainState(nn.BatchNorm1d(n))]
)
def test_parameters_buffers_and_bare_tensors_must_still_fit(tmp_path, make):
    with pytest.raises(StateMismatchError, match=r"nothing was loaded\. Size mismatch"):
        carry({"x": make(3)}, {"x": make(4)}, tmp_path)


def ragged(rank):
    tokens = torch.arange(rank * 3) if rank else torch.empty(0)
    return {"tokens": tokens, "epoch": 2, "files": {rank: f"shard {rank}"}}


def save_ragged(rank, root):
    fresh = Holder({"tokens": torch.empty(0), "epoch": 0, "files": {}})
    carry(
        {"data": {"loader": Holder(ragged(rank))}},
        {"data": {"loader": fresh}},
        root / f"{rank // 2}",
    )
    assert bits(fresh.state) == bits(ragged(rank))


def read_all_ranks(rank, root):
    with Checkpointer(root / ("1" if rank else "0")) as checkpoints:
        with pytest.raises(StateMismatchError, match="No rank saved 'loader' in step 1"):
            checkpoints.states_by_rank(1, "loader")
        return repr(checkpoints.states_by_rank(1, "data.loader"))


def test_each_rank_gets_its_own_size_and_any_job_every_ranks_state(tmp_path):
    run_ranks(3, save_ragged, tmp_path)  # on the disks of two nodes
    expected = repr({rank: ragged(rank) for rank in range(3)})
    assert run_ranks(2, read_all_ranks, tmp_path) == [expected] * 2


def loader_of(rank, ranks):
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = torch.arange(24.0).view(12, 2)
    sampler = DistributedSampler(data, ranks, rank)
    return StatefulDataLoader(data, batch_size=2, sampler=sampler, generator=torch.Generator())


def train_with_loader(rank, root, last_step):
    """The loop of the manual's recipe."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout())
    optimizer, loader = torch.optim.Adam(model.parameters()), loader_of(rank, dist.get_world_size())
    state, losses = {"net": TrainState(model, optimizer), "loader": loader, "epoch": 0}, []
    with Checkpointer(root) as checkpoints:
        step = checkpoints.restore(state) or 0
        while step < last_step:
            loader.sampler.set_epoch(state["epoch"])
            for batch in loader:
                losses.append(model(batch).sum().item())
                checkpoints.save(step := step + 1, state)
                if step == last_step:
                    return losses
            state["epoch"] += 1
    return losses


def stop_and_resume(rank, root):
    whole = train_with_loader(rank, root / "whole", 8)
    in_pieces = [train_with_loader(rank, root / "stopped", last) for last in (2, 3, 4, 8)]
    assert [loss for piece in in_pieces for loss in piece] == whole


@pytest.mark.slow
def test_a_stateful_data_loader_resumes_bit_for_bit_and_warns_on_another_world_size(tmp_path):
    run_ranks(2, stop_and_resume, tmp_path)
    with Checkpointer(tmp_path / "whole") as checkpoints:
        with warns("'loader' was saved on 2 ranks.*states_by_rank"):
            checkpoints.restore({"loader": loader_of(0, 1)})
        positions = checkpoints.states_by_rank(8, "loader")
    assert [each["_num_yielded"] for each in positions.values()] == [2, 2]


def tuned(kind):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    model[0].requires_grad_(False)
    return model, kind(model.parameters(), 0.1)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.Adagrad])
def test_a_layer_that_was_trained_and_then_frozen_is_kept(tmp_path, kind):
    model, optimizer = tuned(kind)
    state = {"net": TrainState(model, optimizer, trainable_only=True)}
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    model[1].requires_grad_(False)
    for job in range(2):  # The second has to learn it from the checkpoint.
        fresh, its_optimizer = tuned(kind)
        fresh[1].requires_grad_(False)
        target = {"net": TrainState(fresh, its_optimizer, trainable_only=True)}
        carry(state, target, tmp_path / str(job))
        assert bits(fresh.state_dict()) == bits(model.state_dict())
        assert list(target["net"].state_dict()["model"]) == [
            "1.weight",
            "1.bias",
            "2.weight",
            "2.bias",
        ]
        state = target


def test_leaving_out_the_optimizer_or_the_generators_is_no_cause_for_a_warning(tmp_path):
    model, optimizer = tuned(torch.optim.Adam)
    full = TrainState(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    fresh, flat = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), {"step": 0}
    with our_warnings() as messages:
        carry({"net": full}, {"net": TrainState(fresh)}, tmp_path / "full")
        carry({"step": 5}, flat, tmp_path / "flat", rng=False)
    assert (messages, flat) == ([], {"step": 5})
    assert bits(fresh.state_dict()) == bits(model.state_dict())


def test_a_state_dict_still_goes_through_torch_save_and_stocks_stager(tmp_path):
    state = TrainState(*tuned(torch.optim.Adam))
    torch.save(state.state_dict(), stream := io.BytesIO())
    assert bits(torch.load(io.BytesIO(stream.getvalue()))) == bits(state.state_dict())
    stager = DefaultStager(StagingOptions(False, False, False, False))
    dcp.async_save({"net": state}, checkpoint_id=tmp_path, async_stager=stager).result()
    fresh = TrainState(model := nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))))
    load({"net": fresh}, tmp_path)
    assert bits(model.state_dict()) == bits(state.model.state_dict())


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("frequencies", 1 / torch.arange(1.0, 5.0), persistent=False)


def from_meta(make):
    with torch.device("meta"):
        model = make()
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.fill_(3)  # what arbitrary memory may hold
    return model


def test_a_buffer_that_to_empty_left_unset_is_named_and_never_overwritten(tmp_path):
    carry({"net": TrainState(Rotary())}, {"net": TrainState(Rotary())}, tmp_path / "sound")
    fresh = from_meta(Rotary)
    with warns("The buffers 'frequencies' are not persistent"):
        carry({"net": TrainState(Rotary())}, {"net": TrainState(fresh)}, tmp_path / "unset")
    assert fresh.frequencies.tolist() == [3] * 4


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, **settings))


def llama_with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(target_modules=["q_proj"]))


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, llama_with_lora])
def test_a_transformers_model_from_the_meta_device_gets_its_buffers(tmp_path, make):
    saved, tokens = make(), torch.arange(8).unsqueeze(0)
    bare, wrapped, from_file = (from_meta(make) for _ in range(3))
    carry({"net": saved}, {"net": bare}, tmp_path / "bare")
    carry({"net": TrainState(saved)}, {"net": TrainState(wrapped)}, tmp_path / "wrapped")
    save_full(file := tmp_path / "weights.pt", saved)
    load_full(file, from_file)
    for fresh in (bare, wrapped, from_file):
        assert torch.equal(fresh(tokens).logits, saved(tokens).logits)


@pytest.mark.slow
def test_a_rotary_embedding_that_has_grown_keeps_its_frequencies(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10.0}
    model, tokens = llama(max_position_embeddings=4, rope_parameters=rope), torch.arange(16)[None]
    expected = model(tokens).logits
    carry({"net": model}, {"net": model}, tmp_path)
    assert torch.equal(model(tokens).logits, expected)


def stepped_with_bare_optimizer(seed, steps, is_sharded):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    for _ in range(steps):
        take_step(**state)
    return state


def take_step(model, optimizer):
    model(torch.ones(2, 4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def resume_bare_optimizer(rank, root, is_sharded):
    saved, fresh = (stepped_with_bare_optimizer(n, 2 - 2 * n, is_sharded) for n in (0, 1))
    carry(saved, fresh, root)
    for state in (saved, fresh):
        take_step(**state)
    for key, each in saved.items():
        assert bits(fresh[key].state_dict()) == bits(each.state_dict())


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_bare_optimizer_that_has_not_stepped_gets_its_state(tmp_path, is_sharded):
    run_ranks(2, resume_bare_optimizer, tmp_path, is_sharded)


def test_a_fresh_optimizers_state_dict_does_not_resume_without_its_moments(tmp_path):
    def state(steps):
        return {"optim": stepped_with_bare_optimizer(0, steps, False)["optimizer"].state_dict()}

    with pytest.raises(StateMismatchError, match=r"resume without 'optim\.state\.0\.step'"):
        carry(state(1), state(0), tmp_path)
    with warns("no place for 12 of the saved keys"):
        assert Checkpointer(tmp_path, allow_partial_load=True).restore(state(0)) == 1


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (torch.empty(0, dtype=torch.int64), torch.empty(0)),
        (torch.tensor(1.5), torch.tensor(0)),
        ([torch.ones(2), torch.zeros(2)], [torch.empty(2)] * 2),
    ],
)
def test_a_statefuls_stand_in_does_not_change_the_saved_value(tmp_path, saved, fresh):
    carry({"x": Holder({"v": saved})}, {"x": (target := Holder({"v": fresh}))}, tmp_path)
    assert repr(target.state["v"]) == repr(saved)


def tensor_on_one_rank(rank, root):
    for number, (other, holder) in enumerate(itertools.product((None, math.inf), range(2))):
        own = torch.arange(3) if rank == holder else other
        fresh = Holder({"v": other})
        carry({"x": Holder({"v": own})}, {"x": fresh}, root / str(number))
        assert repr(fresh.state["v"]) == repr(own)


def test_a_value_may_be_a_tensor_on_only_some_ranks(tmp_path):
    run_ranks(2, tensor_on_one_rank, tmp_path)


def late_shards(rank, root):
    average = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    fresh = Holder({"average": None})
    with warns("'x.average' were saved in shards, but each rank gets them whole"):
        carry({"x": Holder({"average": average})}, {"x": fresh}, root)
    assert fresh.state["average"].tolist() == [0, 1, 2, 3]


def test_shards_that_the_fresh_object_lacks_come_whole_with_a_warning(tmp_path):
    run_ranks(2, late_shards, tmp_path)
