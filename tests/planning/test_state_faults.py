"""States that stock DCP brings back changed without a word."""

import collections
import dataclasses
import io
import json
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_ext import (
    CheckpointError,
    CheckpointReader,
    CheckpointWriter,
    LocalityLoadPlanner,
    LocalitySavePlanner,
    StateMismatchError,
    UntrustedPickleError,
)
from dcp_ext.format.values import load_value
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.support import (
    MiB,
    bits,
    blank,
    fails_with,
    load,
    our_warnings,
    save,
    stored_size,
    torchscript_archive,
    warns,
    weights,
)

either_reader = pytest.mark.parametrize("reader", [CheckpointReader, dcp.FileSystemReader])


def load_with(reader, state, path, **options):
    """The warnings that it gave."""
    with our_warnings() as messages:
        dcp.load(state, storage_reader=reader(path), planner=LocalityLoadPlanner(**options))
    return messages


def per_rank_state(rank):
    return {
        "rng": torch.Generator().manual_seed(rank).get_state(),
        "ragged": torch.arange(rank + 2),
        "loader": {"position": 10 * rank, "offsets": {rank: 5, 7: rank}},
        "evals": [{"loss": rank + number} for number in range(2 - rank)],
    }


def per_rank_values(rank, path):
    save(per_rank_state(rank), path)
    target = blank(per_rank_state(rank)) | {"loader": {"position": 0, "offsets": {}}, "evals": []}
    assert load_with(CheckpointReader, target, path) == []
    assert bits(target) == bits(per_rank_state(rank))
    assert target["loader"] == per_rank_state(rank)["loader"]
    # Stock's reader does not tell the planner its rank, and the ranks' lists must not be pooled.
    with fails_with(StateMismatchError, "'evals'"):
        load_with(dcp.FileSystemReader, {"evals": []}, path)


def test_each_rank_gets_its_own_values_shapes_and_containers(tmp_path):
    run_ranks(2, per_rank_values, tmp_path)


@either_reader
@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (70000.0, torch.float32, torch.float16),
        (-3.4e38, torch.float32, torch.bfloat16),
        (1e39, torch.float64, torch.float32),
        (1000.0, torch.bfloat16, torch.float8_e4m3fn),
        (math.inf, torch.float32, torch.float8_e4m3fn),
        (300, torch.int64, torch.int8),
        (-1, torch.int8, torch.uint8),
        (2, torch.int32, torch.bool),
        (2**53 + 1, torch.int64, torch.float64),
        (1.5, torch.float32, torch.int32),
        (math.nan, torch.float32, torch.int64),
        (1 + 2j, torch.complex64, torch.float32),
        (1e300j, torch.complex128, torch.complex64),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_cast_that_loses_a_value_needs_consent(tmp_path, reader, value, source, target):
    saved = torch.zeros(300_000, dtype=source)
    saved[-1] = value
    save({"x": saved}, tmp_path)
    state = {"x": torch.zeros(300_000, dtype=target)}
    with fails_with(StateMismatchError, "(?=.*'x')(?=.*allow_lossy_cast)"):
        load_with(reader, state, tmp_path)
    load_with(reader, state, tmp_path, allow_lossy_cast=True)
    assert bits(state) == bits({"x": saved.to(target)})


@either_reader
@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([0.1, math.inf, -math.inf, math.nan, 65510.0, 1e-30], torch.float32, torch.float16),
        ([-128, 127], torch.int64, torch.int8),
        ([0.0, 3.0], torch.float32, torch.int64),
        ([0, 1], torch.uint8, torch.bool),
        ([448.0, math.nan], torch.float32, torch.float8_e4m3fn),
        ([1.5], torch.float64, torch.complex64),
    ],
)
def test_values_that_fit_are_cast(tmp_path, reader, values, source, target):
    saved = torch.tensor(values, dtype=source)
    save({"x": saved}, tmp_path)
    state = {"x": torch.zeros(len(values), dtype=target)}
    assert load_with(reader, state, tmp_path) == []
    torch.testing.assert_close(
        state["x"].to(torch.cdouble), saved.to(target).to(torch.cdouble), equal_nan=True
    )


def test_rounding_is_noted_in_the_audit_log(tmp_path):
    save({"cast": weights(9), "same": weights(9)}, tmp_path / "checkpoint")
    target = {"cast": torch.zeros(9, dtype=torch.bfloat16), "same": torch.zeros(9)}
    load(target, tmp_path / "checkpoint", audit=tmp_path / "log")
    records = map(json.loads, next((tmp_path / "log").iterdir()).read_text().splitlines())
    casts = {record["key"]: record["cast"] for record in records if record["event"] == "key"}
    assert casts == {"cast": "float32 to bfloat16", "same": None}


def fresh_adam(rank, path):
    model = torch.nn.Linear(3, 3)
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    adam.step()
    save({"model": model, "adam": adam, f"only {rank}": {"w": weights(2)}}, path)
    target = {"adam": torch.optim.Adam(model.parameters()), f"only {rank}": {"w": weights(2)}}
    with fails_with(StateMismatchError, "An optimizer has no state yet"):
        load_with(CheckpointReader, target, path)
    return load_with(CheckpointReader, target, path, allow_partial_load=True)


def test_one_warning_names_the_keys_that_no_rank_reads(tmp_path):
    [message], others = run_ranks(2, fresh_adam, tmp_path)
    assert others == []
    assert "6 of the saved keys" in message
    assert "'adam.state.0.exp_avg'" in message


def scheduler(milestones):
    sgd = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    return torch.optim.lr_scheduler.MultiStepLR(sgd, milestones)


@either_reader
@pytest.mark.parametrize("planner", [LocalitySavePlanner, dcp.DefaultSavePlanner])
@pytest.mark.parametrize("milestones", [[3, 7], [5]])
def test_a_schedulers_milestones_keep_their_type(tmp_path, reader, planner, milestones):
    dcp.save({"lr": scheduler([3, 7])}, checkpoint_id=tmp_path, planner=planner())
    target = scheduler(milestones)
    assert load_with(reader, {"lr": target}, tmp_path) == []
    assert repr(target.milestones) == "Counter({3: 1, 7: 1})"
    save({"lr": target}, tmp_path)


@either_reader
@pytest.mark.parametrize(
    ("saved", "target"),
    [
        ([{"loss": 1.0}, {"loss": 0.5, "bleu": [1, 2]}], []),
        ([{"loss": 1.0}], [{"loss": 0}, {"loss": 0}]),
        ([], [{"loss": 0}]),
        ([{}, {"loss": torch.tensor(0.5)}], []),
        ({"best": 3, "by step": {100: 0.5, (1, "a"): None, 2.5: {}}}, {}),
        ({"nested": [collections.OrderedDict(b=1, a=2), collections.Counter("aab")]}, None),
        ({}, None),
        (None, {}),
        ({"a": {}}, {"a": {1: 2}}),
        (torch.tensor([0.5, 2.0]), None),
    ],
    ids=range(10),
)
def test_containers_come_back_as_they_were_saved(tmp_path, reader, saved, target):
    save({"top": {"x": saved, "w": weights(2)}}, tmp_path)
    state = {"top": {"x": eval(repr(target)), "w": weights(2)}}
    assert load_with(reader, state, tmp_path) == []
    assert repr(state["top"]["x"]) == repr(saved)


def test_an_empty_dict_is_filled_in_place_and_only_if_the_load_goes_ahead(tmp_path):
    dcp.save({"metrics": {"loss": 1, "7": 2}, "w": weights(2)}, checkpoint_id=tmp_path)
    metrics = {}
    with fails_with(StateMismatchError, "Size mismatch"):
        load_with(CheckpointReader, {"metrics": metrics, "w": weights(3)}, tmp_path)
    assert metrics == {}
    [message] = load_with(CheckpointReader, {"metrics": metrics}, tmp_path)
    assert metrics == {"loss": 1, "7": 2}
    assert "'7' as strings" in message


def layers(prefix="", infix=""):
    return {f"{prefix}layers.{n}.{infix}weight": weights(2, seed=n) for n in range(40)}


@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        (layers("module."), layers()),
        (layers(), layers("_orig_mod.")),
        ({"model": layers("module."), "w": weights(1)}, {"model": layers(), "w": weights(1)}),
        (layers(infix="_orig_mod."), layers()),
    ],
    ids=range(4),
)
def test_missing_keys_are_counted_and_the_suggested_rename_works(tmp_path, saved, wanted):
    save(saved, tmp_path)
    target = blank(wanted)
    with pytest.raises(dcp.CheckpointException) as caught:
        load(target, tmp_path)
    message = str(caught.value.failures[0][0])
    assert "40 in all" in message
    assert "and 35 more" in message
    rename = eval(message.partition("rename=")[2].removesuffix(")."))
    for reader in (CheckpointReader, dcp.FileSystemReader):
        target = blank(wanted)
        assert load_with(reader, target, tmp_path, rename=rename) == []
        assert bits(target) == bits(wanted)


def test_a_rename_that_merges_keys_is_refused(tmp_path):
    save({"a": 1, "b": 2}, tmp_path)
    with fails_with(StateMismatchError, "both 'a' and 'b'"):
        load_with(CheckpointReader, {"b": 0}, tmp_path, rename={"a": "b"})
    with pytest.raises(ValueError, match="rename"):
        LocalityLoadPlanner(rename="module.")


def test_all_problems_are_told_at_once_and_nothing_is_touched(tmp_path):
    state = {key: weights(2) for key in ("fine", "shape", "number")}
    save(state | {"complex": torch.ones(2) * 1j}, tmp_path)
    (tmp_path / "__0_0.distcp").write_bytes(b"")
    target = {"shape": weights(3), "number": 0.5, "complex": weights(2), "absent": 1}
    target["fine"] = torch.zeros(2)
    named = [tmp_path.name, "'shape'", "'number'", "'complex'", "'absent'", "__0_0.distcp"]
    with fails_with(StateMismatchError, "(?s)" + "".join(f"(?=.*{name})" for name in named)):
        load(target, tmp_path)
    assert not target["fine"].any()


def test_a_cached_plan_follows_a_change_of_ties(tmp_path):
    tied = weights(4)
    for second in (tied, tied + 1, tied):
        state = {"a": tied, "b": second}
        planner = LocalitySavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=CheckpointWriter(tmp_path), planner=planner)
        target = blank(state)
        load(target, tmp_path)
        assert bits(target) == bits(state)


class Skipping(LocalitySavePlanner):
    skipped = None

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.index.fqn != self.skipped]
        return dataclasses.replace(plan, items=items)


def save_with_changing_classes(rank, root):
    state = {"w": distribute_tensor(weights(8), init_device_mesh("cpu", (2,)), [Shard(0)]), "n": 3}
    skipping = Skipping(enable_plan_caching=True)
    skipping.skipped = "w"
    dcp.save(state, storage_writer=CheckpointWriter(root / "part"), planner=skipping)
    writers = CheckpointWriter, dcp.FileSystemWriter, CheckpointWriter
    saves = [(Skipping, CheckpointWriter), *((LocalitySavePlanner, each) for each in writers)]
    for number, (planner, writer) in enumerate(saves):
        path = root / str(number)
        dcp.save(state, storage_writer=writer(path), planner=planner(enable_plan_caching=True))
        load(target := blank(state), path)
        assert bits(target) == bits(state)


def test_a_cached_plan_follows_a_change_of_writer_or_of_a_subclasses_choice(tmp_path):
    run_ranks(2, save_with_changing_classes, tmp_path)


@either_reader
def test_tied_targets_are_refused_if_their_saved_values_differ(tmp_path, reader):
    save({"a": weights(MiB), "b": weights(MiB)}, tmp_path)
    tied = torch.zeros(MiB)
    assert load_with(reader, {"a": tied, "b": tied.detach()}, tmp_path) == []
    assert torch.equal(tied, weights(MiB))
    save({"a": weights(MiB, seed=1), "b": weights(MiB)}, tmp_path)
    with fails_with(StateMismatchError, "'a' and 'b' are one tensor"):
        load_with(reader, {"a": tied, "b": tied.detach()}, tmp_path)


def test_tied_targets_load_from_a_reader_with_other_storage_data(tmp_path):
    save_file({"a": weights(3), "b": weights(3)}, tmp_path / "model.safetensors")
    tied = torch.zeros(3)
    assert load_with(dcp.HuggingFaceStorageReader, {"a": tied, "b": tied}, str(tmp_path)) == []
    assert torch.equal(tied, weights(3))


def tied_state(rank, seed=0):
    mesh = init_device_mesh("cpu", (2,))
    tensors = {
        "plain": weights(MiB, seed=seed),
        "small": weights(9, seed=seed),
        "sharded": distribute_tensor(weights(MiB, seed=seed), mesh, [Shard(0)]),
        "one row": distribute_tensor(weights(1, 9, seed=seed), mesh, [Shard(0)]),
        "replicated": distribute_tensor(weights(MiB, seed=seed), mesh, [Replicate()]),
        "per rank": weights(9, seed=seed + rank),
        "tied on one rank": weights(9, seed=seed),
    }
    again = {key: value.detach() for key, value in tensors.items()}
    if rank:
        again["tied on one rank"] = weights(9, seed=seed + 1)
    return {"first": tensors, "again": again}


def tied_tensors(rank, root):
    state = tied_state(rank)
    save(state, root / "ours")
    dcp.save(state, checkpoint_id=root / "stock's writer", planner=LocalitySavePlanner())
    for path in (root / "ours", root / "stock's writer"):
        for target in (blank(state), tied_state(rank, seed=5)):
            with data_files_opened() as opened:
                assert load_with(CheckpointReader, target, path) == []
            assert bits(target) == bits(state)
            assert not foreign(opened, rank)
    by_stock = {"again": blank({key: state["again"][key] for key in ("plain", "sharded")})}
    dcp.load(by_stock, checkpoint_id=root / "ours")
    assert bits(by_stock["again"]).items() <= bits(state["again"]).items()


def test_tied_tensors_are_stored_once(tmp_path):
    run_ranks(2, tied_tensors, tmp_path)
    assert 12 * MiB < stored_size(tmp_path / "ours") < 12.1 * MiB


@either_reader
@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage)")
def test_a_quantized_target_gets_the_saved_scale(tmp_path, reader):
    saved = torch.quantize_per_tensor(weights(4, 4), 0.001, 3, torch.qint8)
    save({"q": saved, "float": weights(4, 4)}, tmp_path)
    target = {"q": torch.quantize_per_tensor(torch.zeros(4, 4), 0.5, 0, torch.qint8)}
    load_with(reader, target, tmp_path)
    assert torch.equal(target["q"].dequantize(), saved.dequantize())
    with fails_with(StateMismatchError, "float32 to qint8"):
        load_with(reader, {"float": target["q"]}, tmp_path)
    with fails_with(StateMismatchError, "qint8 to float32"):
        load_with(reader, {"q": weights(4, 4)}, tmp_path)


@either_reader
def test_without_flattening_values_are_restored_whole(tmp_path, reader):
    state = {"epoch": 3, "by step": {1: "a", 2: {}}, "w": weights(2)}
    planner = LocalitySavePlanner(flatten_state_dict=False)
    dcp.save(state, storage_writer=CheckpointWriter(tmp_path), planner=planner)
    target = {"epoch": 0, "by step": {}, "w": torch.zeros(2)}
    load_with(reader, target, tmp_path, flatten_state_dict=False)
    assert repr(target) == repr(state)


def test_without_flattening_keys_must_be_strings(tmp_path):
    planner = LocalitySavePlanner(flatten_state_dict=False)
    with fails_with(CheckpointError, "must be strings, unlike 7"):
        dcp.save({7: weights(2)}, storage_writer=CheckpointWriter(tmp_path), planner=planner)


def shards_in_a_tuple(rank, path):
    def pair(dim, seed):
        mesh = init_device_mesh("cpu", (2,))
        return {"pair": (distribute_tensor(weights(4, 4, seed=seed), mesh, [Shard(dim)]), 1)}

    with our_warnings() as messages:
        save(pair(0, seed=0), path)
    assert "'pair' has sharded tensors in a tuple" in messages[0]
    load(target := pair(0, seed=1), path)
    assert bits(target["pair"][0]) == bits(pair(0, seed=0)["pair"][0])
    with fails_with(StateMismatchError, "cannot reshard"):
        load(pair(1, seed=1), path)


def test_shards_in_a_tuple_load_only_as_they_were_saved(tmp_path):
    run_ranks(2, shards_in_a_tuple, tmp_path)


def unsound_shards(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    sharded = distribute_tensor(weights(4), mesh, [Shard(0)])
    with fails_with(StateMismatchError, "'half'.*holes"):
        save({"half": sharded} if rank else {}, path)


def test_a_save_of_shards_that_make_no_tensor_says_so(tmp_path):
    run_ranks(2, unsound_shards, tmp_path)


def test_a_value_that_is_torchscript_is_refused():
    stream = io.BytesIO(torchscript_archive())
    with pytest.raises(UntrustedPickleError, match="TorchScript"):
        load_value(stream)


def lone_ties(rank, path):
    best = weights(9, seed=rank)
    state = {"best": best, "last": best + 1 if rank else best}
    writer, planner = CheckpointWriter(path), LocalitySavePlanner()
    dcp.save(state, storage_writer=writer, planner=planner, use_collectives=False)
    target = blank(state)
    load(target, path)
    assert bits(target) == bits(state)


def test_ranks_that_never_compare_tie_nothing(tmp_path):
    run_ranks(2, lone_ties, tmp_path)


class Picking(LocalityLoadPlanner):
    def set_up_planner(self, *arguments):
        super().set_up_planner(*arguments)
        del self.state_dict["optim.lr"]

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.dest_index.fqn != "head"]
        return dataclasses.replace(plan, items=items)


class Adding(dcp.DefaultLoadPlanner):
    def resolve_tensor(self, read_item):
        return torch.empty(read_item.lengths)

    def commit_tensor(self, read_item, tensor):
        self.lookup_tensor(read_item.dest_index).add_(tensor)


class MixedIn(LocalityLoadPlanner, Adding):
    pass


def test_what_a_subclass_picks_or_a_mixin_does_is_respected(tmp_path):
    saved, tied = torch.ones(2), torch.zeros(2)
    save({"embedding": saved, "head": saved, "optim": {"lr": 0.1}}, tmp_path)
    state = {"embedding": tied, "head": tied, "optim": {"lr": 0.5}}
    with warns("not loaded: 'optim.lr'"):
        dcp.load(state, storage_reader=CheckpointReader(tmp_path), planner=Picking())
    assert (tied.tolist(), state["optim"]) == ([1, 1], {"lr": 0.5})
    state = {"head": torch.full((2,), 10.0)}
    dcp.load(state, storage_reader=CheckpointReader(tmp_path), planner=MixedIn())
    assert state["head"].tolist() == [11, 11]


def test_metadata_that_also_holds_save_plans_loads_as_megatrons_does(tmp_path):
    class KeepsPlans(dcp.DefaultSavePlanner):
        def create_global_plan(self, all_plans):
            plans, metadata = super().create_global_plan(all_plans)
            self.kept = all_plans
            return plans, metadata

    state, planner = {"w": weights(10, 4), "extra": "text"}, KeepsPlans()
    dcp.save(state, checkpoint_id=tmp_path, planner=planner)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.all_local_plans = planner.kept
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    load(target := blank(state), tmp_path)
    assert bits(target) == bits(state)
