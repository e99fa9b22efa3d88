"""`save_full` and `load_full` on real ranks, against files that plain torch writes and reads."""

import functools
import itertools
import json
import os
import resource

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from dcp_ext import (
    CheckpointNotFoundError,
    StateMismatchError,
    StorageError,
    TrainState,
    load_full,
    save_full,
)
from dcp_ext.full_state import assembly, reading
from tests import ranks
from tests.layouts import LAYOUTS, Block, cpu_group, cpu_mesh, parallel_model, state_of, trained
from tests.support import MiB, bits, our_warnings, warns, weights

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["gloo", pytest.param("cuda:gloo", marks=pytest.mark.slow)])
def run_ranks(request):
    """Also in a job whose default group has no backend for the CPU."""
    return functools.partial(ranks.run_ranks, backend=request.param)


def plain_trained(seed=0):
    """What `trained` gives, without any parallelism."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1003, 32), Block(32), Block(32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1), foreach=False)
    for _ in range(seed + 1):
        model(torch.arange(12).view(3, 4) + seed).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def only_on_rank_0(rank, path):
    return path if rank == 0 else path.parent / "not here" / path.name


def _round_trip(rank, layout, folder):
    state = state_of(*trained(layout))
    for name, part in (("all.pt", state), ("model.safetensors", state["model"])):
        save_full(only_on_rank_0(rank, folder / name), part)
    model, optimizer = trained(layout, seed=1)
    other = state_of(model, optimizer)
    load_full(only_on_rank_0(rank, folder / "all.pt"), other)
    assert bits(other) == bits(state)

    load_full(only_on_rank_0(rank, folder / "model.safetensors"), model)
    assert bits(get_model_state_dict(model)) == bits(state["model"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_goes_to_an_ordinary_file_and_back(run_ranks, tmp_path, layout):
    run_ranks(4 if layout in ("hsdp", "fsdp2+tp") else 2, _round_trip, layout, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["all.pt", "model.safetensors"]
    saved = torch.load(tmp_path / "all.pt", weights_only=True)
    assert bits(load_file(tmp_path / "model.safetensors")) == bits(saved["model"])
    expected = state_of(*plain_trained())
    assert saved["optim"]["param_groups"] == expected["optim"]["param_groups"]
    torch.testing.assert_close(saved["optim"]["state"], expected["optim"]["state"])
    torch.testing.assert_close(saved["model"], expected["model"], atol=2e-3, rtol=0)


def _resume_from_plain_files(rank, layout, folder, keyed_by):
    model = parallel_model(layout, 32, seed=5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0, foreach=False)
    first, second = {"epoch": 0, "model": model}, {"epoch": 0, "optim": optimizer}
    load_full(folder / "epoch_3_model.pth", first)
    if layout == "fsdp1":
        with pytest.raises(ValueError, match="TrainState"):
            load_full(folder / f"{keyed_by}.pth", second)
        second["optim"] = get_optimizer_state_dict(model, optimizer)
    load_full(folder / f"{keyed_by}.pth", second)
    if layout == "fsdp1":
        set_optimizer_state_dict(model, optimizer, second["optim"])
    assert (first["epoch"], second["epoch"]) == (3, 3)
    save_full(folder / "again.pt", state_of(model, optimizer))
    model(torch.arange(12).view(3, 4)).sum().backward()
    optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize("keyed_by", ["index", "name"])
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2", "tp", "ddp"])
def test_plain_torch_files_load_into_a_fresh_optimizer(run_ranks, tmp_path, layout, keyed_by):
    model, optimizer = plain_trained()
    expected = state_of(model, optimizer)
    torch.save({"epoch": 3, "model": model.state_dict()}, tmp_path / "epoch_3_model.pth")
    torch.save({"epoch": 3, "optim": optimizer.state_dict()}, tmp_path / "index.pth")
    torch.save({"epoch": 3, "optim": expected["optim"]}, tmp_path / "name.pth")
    run_ranks(2, _resume_from_plain_files, layout, tmp_path, keyed_by)
    assert bits(torch.load(tmp_path / "again.pt")) == bits(expected)


def train_state(layout, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(7, 8), Block(8), Block(8), nn.Linear(8, 7))
    model[3].weight = model[0].weight
    if layout == "fsdp1":
        policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
        model = FullyShardedDataParallel(model, cpu_group(), auto_wrap_policy=policy, device_id=cpu)
    elif layout == "fsdp2":
        fully_shard(model, mesh=cpu_mesh(2))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    return TrainState(model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3]))


def losses(state, steps):
    values = []
    for _ in range(steps):
        loss = state.model(torch.arange(6)).square().mean()
        loss.backward()
        for step in (state.optimizer.step, state.scheduler.step, state.optimizer.zero_grad):
            step()
        values.append(loss.item())
    return values


def _train_state_resumes(rank, layout, folder):
    load_full(folder / "plain.pt", first := train_state(layout, 1))
    save_full(folder / "again.pt", {"net": first})
    save_full(folder / "weights.safetensors", TrainState(first.model))
    load_full(folder / "again.pt", {"net": (second := train_state(layout, 2))})
    load_full(folder / "weights.safetensors", TrainState(second.model))
    return losses(first, 3), losses(second, 3)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_a_train_state_resumes_from_a_plain_file_and_from_its_own(run_ranks, tmp_path, layout):
    plain = train_state("plain", 0)
    losses(plain, 2)
    parts = ("model", "optimizer", "scheduler")
    torch.save({key: getattr(plain, key).state_dict() for key in parts}, tmp_path / "plain.pt")
    first, second = run_ranks(2, _train_state_resumes, layout, tmp_path)[0]
    again = torch.load(tmp_path / "again.pt")["net"]
    assert again["scheduler"] == plain.scheduler.state_dict()
    assert bits(again["optimizer"]["state"]) == bits(plain.state_dict()["optimizer"]["state"])
    assert "model.3.weight" not in load_file(tmp_path / "weights.safetensors")
    assert first == second == pytest.approx(losses(plain, 3))


def test_a_wrappers_prefix_is_recognised_and_can_be_renamed(tmp_path):
    model, optimizer = plain_trained()
    saved = {"net": nn.DataParallel(model).state_dict(), "optim": optimizer.state_dict()}
    torch.save(saved, tmp_path / "a.pt")
    other, fresh = plain_trained(seed=1)
    with pytest.raises(StateMismatchError, match=r"rename=\{'net.module.': 'net.'\}"):
        load_full(tmp_path / "a.pt", {"net": other})
    rename = {"net.module.": "model.", "optim.": "optimizer."}
    load_full(tmp_path / "a.pt", TrainState(other, fresh), rename=rename)
    assert bits(state_of(other, fresh)) == bits(state_of(model, optimizer))


def test_a_cast_may_round_but_not_overflow(tmp_path):
    save_full(path := tmp_path / "a.safetensors", {"a": torch.tensor([70000.0])})
    load_full(path, state := {"a": torch.zeros(1, dtype=torch.bfloat16)})
    assert state["a"].item() == 70144
    with pytest.raises(StateMismatchError, match=r"70000\.0 would become inf"):
        load_full(path, state := {"a": torch.zeros(1, dtype=torch.float16)})
    load_full(path, state, allow_lossy_cast=True)
    assert state["a"].isinf()


def test_named_optimizer_state_is_matched_by_name_whatever_its_order(tmp_path):
    model, optimizer = plain_trained()
    save_full(tmp_path / "o.pt", get_optimizer_state_dict(model, optimizer))
    named = list(model.named_parameters())
    fresh = torch.optim.AdamW(reversed(named))
    load_full(tmp_path / "o.pt", fresh)
    for _, parameter in named:
        assert bits(fresh.state[parameter]) == bits(optimizer.state[parameter])

    for parameters, message in [
        (reversed(list(model.parameters())), "Size mismatch for 'state.0.exp_avg'"),
        (named[1:], r"have \[12\] parameters, and the saved ones \[13\]"),
        ([(f"x{name}", parameter) for name, parameter in named], "lacks 'x0.weight'"),
    ]:
        with pytest.raises(StateMismatchError, match=message):
            load_full(tmp_path / "o.pt", torch.optim.AdamW(parameters))


def test_state_that_the_file_does_not_have_leaves_the_optimizer(tmp_path):
    model, optimizer = plain_trained()
    save_full(tmp_path / "o.pt", torch.optim.AdamW(model.parameters()))
    load_full(tmp_path / "o.pt", optimizer)
    assert not optimizer.state


def test_optimizer_state_that_belongs_to_no_parameter_is_kept(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state["clock"] = torch.tensor(5)
    save_full(tmp_path / "o.pt", optimizer)
    load_full(tmp_path / "o.pt", fresh := torch.optim.SGD(model.parameters()))
    assert fresh.state["clock"] == 5


def test_a_scheduler_keeps_its_key_types_and_refuses_another_state(tmp_path):
    def scheduler(milestones):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)

    torch.save(scheduler([3, 7]).state_dict(), tmp_path / "s.pt")
    load_full(tmp_path / "s.pt", other := scheduler([5]))
    assert other.state_dict() == scheduler([3, 7]).state_dict()
    torch.save({"epoch": 1}, tmp_path / "e.pt")
    with pytest.raises(StateMismatchError, match="milestones"):
        load_full(tmp_path / "e.pt", other)


def test_groups_that_shared_a_tensor_learning_rate_share_it_again(tmp_path):
    def optimizer(rate):
        groups = [{"params": [nn.Parameter(torch.ones(1))]} for _ in range(2)]
        return torch.optim.SGD(groups, lr=torch.tensor(rate))

    save_full(tmp_path / "a.pt", {"groups": optimizer(0.5).state_dict()["param_groups"]})
    load_full(tmp_path / "a.pt", state := {})
    first, second = (group["lr"] for group in state["groups"])
    assert first is second
    assert first == 0.5


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *arguments):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)


@pytest.mark.parametrize("part_of", [nn.DataParallel, nn.Module.state_dict])
def test_a_pt_file_keeps_the_modules_versions(tmp_path, part_of):
    model = nn.Sequential(Versioned(1, 1))
    save_full(tmp_path / "a.pt", {"model": part_of(model)})
    model.load_state_dict(torch.load(tmp_path / "a.pt")["model"])
    assert model[0].loaded_version == 2


def test_a_mismatch_is_found_before_anything_changes(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, path := tmp_path / "m.safetensors")
    for key, message in (("b", "Size mismatch for 'b'"), ("c", "lacks 'c'")):
        state = {"a": torch.zeros(2), key: torch.zeros(4)}
        with pytest.raises(StateMismatchError, match=message):
            load_full(path, state)
        assert not state["a"].any()
    load_full(path, state, strict=False)
    assert (state["a"].tolist(), state["c"].tolist()) == ([1, 1], [0] * 4)
    with our_warnings() as messages:
        load_full(path, {"a": torch.zeros(2)})
    assert len(messages) == 1
    assert "not loaded: 'b'" in messages[0]


def test_nested_and_dotted_keys_find_each_other(tmp_path):
    nested = {"net": {"layers": [weights(2), weights(3)]}}
    flat = {"net.layers.0": weights(2), "net.layers.1": weights(3)}
    save_full(tmp_path / "a.safetensors", nested)
    save_full(tmp_path / "a.pt", nested)
    assert bits(load_file(tmp_path / "a.safetensors")) == bits(flat)
    load_full(
        tmp_path / "a.safetensors", one := {"net": {"layers": [torch.ones(2), torch.ones(3)]}}
    )
    load_full(tmp_path / "a.pt", two := {key: torch.ones_like(v) for key, v in flat.items()})
    assert (bits(one), bits(two)) == (bits(nested), bits(flat))


def test_tied_targets_take_equal_values_and_refuse_different_ones(tmp_path):
    tied, path = torch.zeros(2), tmp_path / "m.safetensors"
    save_file({"a": torch.ones(2), "b": weights(2)}, path)
    with pytest.raises(StateMismatchError, match="'a' and 'b' are one tensor here"):
        load_full(path, {"a": tied, "b": tied})
    assert not tied.any()
    save_file({"a": torch.ones(2), "b": torch.ones(2).half()}, path)
    load_full(path, {"a": tied, "b": tied})
    assert tied.tolist() == [1, 1]


def test_the_result_lists_what_was_not_loaded_and_nothing_is_an_error(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, path := tmp_path / "m.safetensors")
    assert load_full(path, {"a": torch.zeros(2), "c": 1}, strict=False) == (["c"], ["b"])
    state = {"a": torch.zeros(4), "b": torch.zeros(3)}
    assert load_full(path, state, ignore_mismatched_sizes=True).missing_keys == ["a"]
    assert (state["a"].tolist(), state["b"].tolist()) == ([0] * 4, [1] * 3)
    with pytest.raises(StateMismatchError, match=r"Nothing in .* fits"):
        load_full(path, {"c": torch.zeros(2)}, strict=False)


def _awkward_shards(rank, folder):
    mesh = cpu_mesh(3)
    whole = {
        "few rows": weights(2, 5),
        "columns": weights(2200, 2050),  # more than one parcel
        "empty": weights(0, 3),
    }

    def spread(make):
        dims = {"few rows": 0, "columns": 1, "empty": 0}
        return {k: distribute_tensor(make(v), mesh, [Shard(dims[k])]) for k, v in whole.items()}

    stage = {f"stage{rank}": torch.full((2,), rank)}
    with our_warnings() as messages:
        save_full(folder / "a.pt", spread(torch.clone) | stage | {"seen": torch.tensor(rank)})
    assert ["'seen' differ" in message for message in messages] == [True] * (rank == 0)
    stages = {f"stage{each}": torch.full((2,), each) for each in range(3)}
    assert bits(torch.load(folder / "a.pt")) == bits(whole | stages | {"seen": torch.tensor(0)})

    target = spread(lambda tensor: torch.ones_like(tensor).double())
    target[f"stage{rank}"] = torch.full((2,), 9)
    load_full(folder / "a.pt", target)
    assert bits(target) == bits(spread(torch.Tensor.double) | stage)


def test_uneven_shards_pipeline_stages_and_per_rank_values(run_ranks, tmp_path):
    with warns("not loaded: 'seen'"):
        run_ranks(3, _awkward_shards, tmp_path)


def _from_rank_0s_memory(rank, folder):
    columns, rows = weights(1200, 700).T, weights(1000, 600)
    whole = {"a.b": torch.tensor([0.5]), "a": {"b": torch.tensor([7])}, "t": columns, "rows": rows}
    save_full(folder / "a.pt", whole)
    assert bits(saved := torch.load(folder / "a.pt")) == bits(whole)
    assert saved["t"].stride() == columns.stride()

    def spread(tensor, dim):
        return distribute_tensor(tensor.contiguous(), cpu_mesh(2), [Shard(dim)], src_data_rank=None)

    target = {"a.b": torch.zeros(1), "a": {"b": torch.tensor([0])}}
    target |= {"t": spread(columns * 0, 1), "rows": spread(rows * 0, 0)}
    load_full(only_on_rank_0(rank, folder / "a.pt"), target, audit=folder / "log")
    assert bits(target) == bits(whole | {"t": spread(columns, 1), "rows": spread(rows, 0)})
    [log] = folder.glob(f"log/*-rank{rank}-*")
    return json.loads(log.read_text().splitlines()[-1])["peer_bytes"] / (
        columns.nbytes + rows.nbytes
    )


def test_a_rank_gets_only_its_part_of_a_pt_file_whatever_the_strides_and_keys(run_ranks, tmp_path):
    assert run_ranks(2, _from_rank_0s_memory, tmp_path) == [0, pytest.approx(0.5, abs=0.01)]


def _in_a_subgroup(rank, folder):
    group = dist.new_group([1, 2], backend="gloo")
    if rank:
        save_full(folder / "a.pt", {rank: weights(2, seed=rank)}, process_group=group)
        load_full(folder / "a.pt", state := {}, process_group=group)
        assert bits(state) == bits({1: weights(2, seed=1), 2: weights(2, seed=2)})


def test_a_process_group_need_not_hold_rank_0(run_ranks, tmp_path):
    run_ranks(3, _in_a_subgroup, tmp_path)


class Moody:
    def __init__(self, fails_in=None):
        self.fails_in = fails_in

    def state_dict(self):
        if self.fails_in == "state_dict":
            raise KeyError("no state today")
        return {"mood": 1}

    def load_state_dict(self, state):
        if self.fails_in == "load_state_dict":
            raise KeyError(lambda: "cannot be pickled")


def _failures(rank, folder):
    mesh = cpu_mesh(2)
    path, torch_path = folder / "a.safetensors", folder / "b.pt"
    state = {key: distribute_tensor(weights(600, 1024), mesh, [Shard(0)]) for key in "abc"}
    save_full(path, state)
    save_full(torch_path, state)
    save_full(folder / "moody.pt", Moody())
    before = path.read_bytes()

    def fail(*_):
        raise MemoryError("out of memory")

    with pytest.raises(CheckpointNotFoundError, match=r"absent\.pt"):
        load_full(folder / "absent.pt", state)
    with pytest.raises(ValueError, match="'epoch'"):
        save_full(path, state | {"epoch": 1})
    with pytest.raises(ValueError, match="Partial"):
        save_full(path, {"p": DTensor.from_local(torch.ones(1), mesh, [Partial()])})
    with pytest.raises(StateMismatchError, match="do not make up one tensor"):
        save_full(path, state if rank else {})
    with pytest.raises(StateMismatchError, match="'d'"):
        load_full(path, state | ({"d": torch.ones(1)} if rank else {}))
    with pytest.raises(KeyError, match="no state today"):
        save_full(path, Moody("state_dict" if rank else None))
    with pytest.raises(Exception, match="lambda"):
        load_full(folder / "moody.pt", Moody("load_state_dict" if rank else None))
    for failing in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            if rank == failing:
                patch.setattr(assembly, "copy_whole", fail)
                patch.setattr(assembly, "checksum", fail)
                patch.setattr(reading.ItemSink, "of", fail)
            for function, file in itertools.product((save_full, load_full), (path, torch_path)):
                with pytest.raises(MemoryError):
                    function(file, state)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * MiB, resource.RLIM_INFINITY))
    for name in (path.name, "a.pt"):
        with pytest.raises(StorageError, match="File too large"):
            save_full(folder / name, state)
    assert path.read_bytes() == before
    assert sorted(os.listdir(folder)) == ["a.safetensors", "b.pt", "moody.pt"]
    load_full(path, state)


def test_a_failure_on_one_rank_is_raised_on_all_and_keeps_the_old_file(run_ranks, tmp_path):
    run_ranks(2, _failures, tmp_path)


def _peak_growth(rank, folder):
    def resident(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))

    mesh = cpu_mesh(2)
    state = {n: DTensor.from_local(torch.ones(5120, 1024), mesh, [Shard(0)]) for n in range(8)}
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = resident("VmRSS")
    save_full(folder / "a.safetensors", state)
    load_full(folder / "a.safetensors", state)
    return resident("VmHWM") - before


@pytest.mark.slow
def test_rank_0_holds_one_full_tensor_at_a_time_and_the_others_none(run_ranks, tmp_path):
    first, second = run_ranks(2, _peak_growth, tmp_path)  # of 8 tensors of 40 MiB
    assert first < 70 * MiB
    assert second < 30 * MiB


def _export(rank, source, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(REAL_MODEL)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=cpu_mesh(2))
    model.to_empty(device="cpu")
    load_full(source, model)  # The file has no lm_head, which is tied.
    assert bits(model.model.rotary_emb.inv_freq) == bits(
        type(model.model.rotary_emb)(config).inv_freq
    )
    save_full(folder / "model.safetensors", model, max_shard_size=100 * 10**6)
    if rank == 0:
        config.save_pretrained(folder)


@pytest.mark.slow
def test_the_export_of_a_real_model_opens_in_transformers_with_equal_logits(run_ranks, tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    source = hf_hub_download(REAL_MODEL, "model.safetensors")
    run_ranks(2, _export, source, tmp_path)
    shards = sorted(tmp_path.glob("model-0000?-of-00003.safetensors"))
    assert {key for shard in shards for key in load_file(shard)} == load_file(source).keys()
    exported, notes = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values())
    original = AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    tokens = torch.arange(1000, 1016).view(1, -1)
    assert torch.equal(exported(tokens).logits, original(tokens).logits)
