"""The four classes go wherever stock's do."""

import dataclasses
import io
import itertools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import (
    ExtensionRegistry,
    StreamTransformExtension,
    ZStandard,
)
from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_ext import (
    CheckpointExistsError,
    CheckpointReader,
    CheckpointWriter,
    CorruptCheckpointError,
    LocalityLoadPlanner,
    LocalitySavePlanner,
    StateMismatchError,
    UnsupportedFormatError,
    UntrustedPickleError,
)
from tests.layouts import trained_state
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.support import (
    bits,
    blank,
    data_files,
    fails_with,
    flip_bit,
    load,
    loaded,
    our_warnings,
    sample_state,
    save,
    warns,
    weights,
)


def sixteen_mixes(rank, root, layout):
    state = trained_state(layout)
    saves = itertools.product(
        (dcp.FileSystemWriter, CheckpointWriter), (dcp.DefaultSavePlanner, LocalitySavePlanner)
    )
    for number, (writer, save_planner) in enumerate(saves):
        dcp.save(state, storage_writer=writer(root / str(number)), planner=save_planner())
        for reader, planner in itertools.product(
            (dcp.FileSystemReader, CheckpointReader), (dcp.DefaultLoadPlanner, LocalityLoadPlanner)
        ):
            target = trained_state(layout, seed=1)
            with data_files_opened() as opened:
                dcp.load(target, storage_reader=reader(root / str(number)), planner=planner())
            mix = (writer, save_planner, reader, planner)
            assert bits(target) == bits(state), mix
            if reader is CheckpointReader or {LocalitySavePlanner, LocalityLoadPlanner} <= {*mix}:
                assert not foreign(opened, rank), mix


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_all_sixteen_mixes_with_stock(tmp_path, layout):
    run_ranks(2, sixteen_mixes, tmp_path, layout)


def sharded(seed, group=None):
    mesh = dist.DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
    return {
        "sharded": distribute_tensor(
            weights(50, 9, seed=seed), mesh, [Shard(0)], src_data_rank=None
        ),
        "scalar": distribute_tensor(weights(seed=seed), mesh, [Replicate()], src_data_rank=None),
        "plain": weights(600, 600, seed=seed),
        "step": seed,
    }


def async_saves(rank, root, kind):
    writer = CheckpointWriter(root / "unused", compression="zstd", audit=root / "audit")
    for step in range(2):
        state = sharded(step) | {"buffer": io.BytesIO(b"before")}
        future = dcp.async_save(
            state,
            checkpoint_id=root / str(step),
            storage_writer=writer,
            planner=LocalitySavePlanner(),
            async_checkpointer_type=kind,
        )
        state["buffer"].write(b"after!")
        for key in ("sharded", "scalar", "plain"):
            state[key].zero_()
        future.result()
        target = sharded(9) | {"buffer": None}
        load(target, root / str(step))
        assert target.pop("buffer").getvalue() == b"before"
        assert bits(target) == bits(sharded(step))


@pytest.mark.slow
@pytest.mark.parametrize("kind", AsyncCheckpointerType)
def test_async_saves_store_the_snapshot_and_their_audit_log(tmp_path, kind):
    run_ranks(2, async_saves, tmp_path, kind)
    logs = [log.read_text() for log in (tmp_path / "audit").iterdir()]
    assert (len(logs), sum('"committed"' in log for log in logs)) == (4, 2)


def deprecated_functions(rank, path):
    state = trained_state("fsdp1")
    writer = CheckpointWriter(path)
    dcp.save_state_dict(state, writer, coordinator_rank=1, planner=LocalitySavePlanner())
    assert writer.report.outcome == ["written", "committed"][rank]
    target = {"model": trained_state("fsdp1", seed=1)["model"]}
    with data_files_opened() as opened:
        dcp.load_state_dict(target, CheckpointReader(path), coordinator_rank=1)
        target |= load_sharded_optimizer_state_dict(
            target["model"], "optim", CheckpointReader(path), LocalityLoadPlanner()
        )
    assert bits(target) == bits(state)
    assert not foreign(opened, rank)


def test_deprecated_functions_and_the_sharded_optimizer_loader(tmp_path):
    run_ranks(2, deprecated_functions, tmp_path)


def subgroups_and_no_dist(rank, root):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    path, target = root / str(rank % 2), sharded(9, group)
    dcp.save(
        sharded(rank % 2, group),
        storage_writer=CheckpointWriter(path),
        planner=LocalitySavePlanner(),
        process_group=group,
    )
    with data_files_opened() as opened:
        dcp.load(target, storage_reader=CheckpointReader(path), process_group=group)
    assert bits(target) == bits(sharded(rank % 2, group))
    assert opened == {f"__{rank // 2}_0.distcp"}

    path, target = root / f"alone {rank}", sample_state(9)
    writer, planner = CheckpointWriter(path), LocalitySavePlanner()
    dcp.save(sample_state(rank), storage_writer=writer, planner=planner, no_dist=True)
    dcp.load(target, storage_reader=CheckpointReader(path), no_dist=True)
    assert bits(target) == bits(sample_state(rank))


def test_subgroups_and_no_dist(tmp_path):
    run_ranks(4, subgroups_and_no_dist, tmp_path)


def without_collectives(rank, path, writer):
    state, target = sharded(0) | {"mine": weights(2 + rank)}, sharded(9)
    target["mine"] = torch.zeros(2 + rank)
    dcp.save(
        state, storage_writer=writer(path), planner=LocalitySavePlanner(), use_collectives=False
    )
    with data_files_opened() as opened:
        load(target, path)
    assert bits(target) == bits(state)
    assert not foreign(opened, rank)
    by_stock = sharded(9)
    dcp.load(by_stock, checkpoint_id=path)
    assert bits(by_stock) == bits(sharded(0))
    with pytest.raises(CheckpointExistsError, match="use_collectives=False"):
        dcp.save(state, storage_writer=CheckpointWriter(path), use_collectives=False)


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, CheckpointWriter])
def test_a_save_without_collectives_loads_on_any_topology_or_not_at_all(tmp_path, writer):
    run_ranks(2, without_collectives, tmp_path, writer)
    whole = {"sharded": weights(50, 9)}
    with warns("no place for 4 of the saved keys"):
        assert loaded(whole, tmp_path) == bits(whole)
    (tmp_path / "__1.metadata").unlink()
    for planner in (dcp.DefaultLoadPlanner, LocalityLoadPlanner):
        with fails_with(StateMismatchError, "only part .* 'sharded'"):
            dcp.load(blank(whole), storage_reader=CheckpointReader(tmp_path), planner=planner())
    save(sample_state(), tmp_path)
    assert not list(tmp_path.glob("__*.metadata"))


def cached_plans(rank, path, planner, writer):
    sent, create_local_plan = [], planner.create_local_plan

    def watched(self):
        sent.append(plan := create_local_plan(self))
        return plan

    for step in range(6):
        state = sharded(step)
        if planner is LocalitySavePlanner:
            state["sometimes per rank"] = torch.tensor(rank * (step in (2, 3)))
            state["changes dtype"] = weights(4, dtype=torch.float16 if step < 4 else torch.float64)
        before = set(data_files(path))
        dist.barrier()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(planner, "create_local_plan", watched)  # A subclass would not cache.
            dcp.save(state, storage_writer=writer(path), planner=planner(enable_plan_caching=True))
        assert writer is dcp.FileSystemWriter or not before & set(data_files(path))
        target = sharded(9) | {key: blank(state[key]) for key in list(state)[4:]}
        load(target, path)
        assert bits(target) == bits(state)
    return [plan.usable for plan in sent]


@pytest.mark.parametrize(
    ("planner", "writer", "full_plans"),
    [
        (dcp.DefaultSavePlanner, CheckpointWriter, [0]),
        (LocalitySavePlanner, CheckpointWriter, [0, 4]),
        (LocalitySavePlanner, dcp.FileSystemWriter, [0, 4]),
    ],
)
def test_overwrites_with_cached_plans(tmp_path, planner, writer, full_plans):
    expected = [step in full_plans for step in range(6)]
    assert run_ranks(2, cached_plans, tmp_path, planner, writer) == [expected] * 2


class HalvingPlanner(LocalitySavePlanner):
    def create_global_plan(self, all_plans):
        plans, metadata = super().create_global_plan(all_plans)
        return plans, dataclasses.replace(metadata)

    def resolve_data(self, write_item):
        data = super().resolve_data(write_item)
        return data.half() if write_item.index.fqn in ("small", "large") else data


class DoublingPlanner(LocalityLoadPlanner):
    def resolve_tensor(self, read_item):
        self.pending = super().resolve_tensor(read_item)
        return torch.empty_like(self.pending)

    def commit_tensor(self, read_item, tensor):
        self.pending.copy_(2 * tensor)


class OldStyleWriter(CheckpointWriter):
    def set_up_storage_writer(self, is_coordinator):
        super().set_up_storage_writer(is_coordinator)


class OldStyleReader(CheckpointReader):
    def read_metadata(self):
        return dataclasses.replace(super().read_metadata())

    def set_up_storage_reader(self, metadata, is_coordinator):
        super().set_up_storage_reader(metadata, is_coordinator)

    def read_data(self, plan, planner):
        for item in plan.items:
            name = self.storage_data[item.storage_index].relative_path
            assert self.fs.exists(self.fs.concat_path(self.path, name))
        return super().read_data(plan, planner)


def subclasses(rank, path):
    state = {"small": weights(5), "large": weights(1500, 1000)}
    dcp.save(state, storage_writer=OldStyleWriter(path), planner=HalvingPlanner())
    target = blank(state)
    with data_files_opened() as opened:
        dcp.load(target, storage_reader=OldStyleReader(path), planner=DoublingPlanner())
    assert bits(target) == bits({key: 2 * value.half().float() for key, value in state.items()})
    assert not foreign(opened, rank)


def test_subclasses_see_true_keys_and_keep_checksums(tmp_path):
    run_ranks(2, subclasses, tmp_path)
    flip_bit(tmp_path / "__0_0.distcp", 330)
    with fails_with(CorruptCheckpointError, "checksum"):
        target = {"small": torch.zeros(5), "large": torch.zeros(1500, 1000)}
        dcp.load(target, storage_reader=OldStyleReader(tmp_path))


class HalvingOnePlanner(LocalitySavePlanner):
    def create_local_plan(self):
        plan = super().create_local_plan()
        plan.items[0].tensor_data.properties.dtype = torch.float16
        return plan

    def resolve_data(self, write_item):
        return super().resolve_data(write_item).to(write_item.tensor_data.properties.dtype)


def test_a_subclass_may_set_one_items_dtype_in_place(tmp_path):
    state = {"a": weights(5), "b": weights(5)}
    dcp.save(state, storage_writer=CheckpointWriter(tmp_path), planner=HalvingOnePlanner())
    assert loaded(state, tmp_path) == bits(state | {"a": weights(5).half().float()})


class ReusingPlanner(dcp.DefaultSavePlanner):
    buffer = torch.empty(1000)

    def transform_object(self, write_item, value):
        return self.buffer.copy_(value) if torch.is_tensor(value) else io.BytesIO(value)


class RawBytesPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item, value):
        self.original_state_dict[read_item.dest_index.fqn] = value.read()


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, CheckpointWriter])
def test_a_planner_may_reuse_its_buffer_and_store_raw_bytes(tmp_path, writer):
    state = {str(n): weights(1000, seed=n) for n in range(3)} | {"empty": b"", "raw": b"next"}
    dcp.save(state, storage_writer=writer(tmp_path), planner=ReusingPlanner())
    target = blank(state)
    dcp.load(target, storage_reader=CheckpointReader(tmp_path), planner=RawBytesPlanner())
    assert bits(target) == bits(state)


class RebuildingPlanner(LocalitySavePlanner):
    def create_local_plan(self):
        plan = super().create_local_plan()
        return dcp.SavePlan(plan.items, planner_data=plan.planner_data)


def rebuilt_plans(rank, path):
    state = {"differs": torch.full((1000, 1000), rank + 1.0)}
    with our_warnings() as messages:
        dcp.save(state, storage_writer=CheckpointWriter(path), planner=RebuildingPlanner())
    load(state, path)
    return state["differs"].unique().tolist(), len(messages)


def test_a_plan_that_lost_its_fingerprints_warns_and_blends_nothing(tmp_path):
    assert run_ranks(2, rebuilt_plans, tmp_path) == [([1.0], 1), ([1.0], 0)]


class Inverting(StreamTransformExtension):
    TABLE = bytes(range(255, -1, -1))

    class Stream(io.RawIOBase):
        def __init__(self, inner):
            self.inner = inner

        def write(self, data):
            return self.inner.write(bytes(data).translate(Inverting.TABLE))

        def readinto(self, out):
            data = self.inner.read(min(len(out), 70_000))
            out[: len(data)] = data.translate(Inverting.TABLE)
            return len(data)

    registry_name = staticmethod(lambda: "test.inverting")
    from_descriptor = staticmethod(lambda version: Inverting())
    transform_to = transform_from = Stream

    def get_descriptor(self):
        return "test.inverting/1"


@pytest.mark.parametrize(
    ("writer", "extensions", "options"),
    [
        (dcp.FileSystemWriter, [ZStandard], {}),
        (dcp.FileSystemWriter, [Inverting], {}),
        (CheckpointWriter, [ZStandard], {}),
        (CheckpointWriter, [Inverting, ZStandard], {}),
        (CheckpointWriter, [Inverting], {"compression": "zstd", "thread_count": 3}),
    ],
)
def test_stream_extensions(tmp_path, writer, extensions, options):
    state, registry = sample_state() | {"long": weights(2000, 1000).t()}, ExtensionRegistry()
    registry.register(Inverting)
    instances = [extension() for extension in extensions]
    dcp.save(state, storage_writer=writer(tmp_path, _extensions=instances, **options))
    assert loaded(state, tmp_path, _extension_registry=registry) == bits(state)
    if Inverting in extensions:
        with fails_with(UnsupportedFormatError, "test.inverting"):
            loaded(state, tmp_path)


def test_a_file_for_each_item(tmp_path):
    state = {str(number): weights(3, seed=number) for number in range(300)}
    save(state, tmp_path, single_file_per_rank=False, thread_count=3)
    assert len(data_files(tmp_path)) == 300
    assert loaded(state, tmp_path) == bits(state)


def test_an_empty_state(tmp_path):
    assert save({}, tmp_path).outcome == "committed"
    assert load({}, tmp_path).outcome == "loaded"


def save_for_stock(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    save(sample_state() | {"sharded": distribute_tensor(weights(9, 4), mesh, [Shard(1)])}, path)


WITHOUT_DCP_EXT = """
import sys
sys.modules["dcp_ext"] = None
import torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
state = {"sharded": torch.zeros(9, 4), "step": torch.tensor(0)}
dcp.load(state, checkpoint_id="checkpoint")
torch.save(state, "loaded.pt")
dcp_to_torch_save("checkpoint", "converted.pt")
"""


@pytest.mark.slow
def test_stock_torch_without_dcp_ext_loads_and_converts(tmp_path):
    run_ranks(2, save_for_stock, tmp_path / "checkpoint")
    subprocess.run([sys.executable, "-c", WITHOUT_DCP_EXT], cwd=tmp_path, check=True)
    state = sample_state() | {"sharded": weights(9, 4)}
    assert bits(torch.load(tmp_path / "converted.pt")) == bits(state)
    assert bits(torch.load(tmp_path / "loaded.pt")) == bits(
        {k: state[k] for k in ("sharded", "step")}
    )


def test_stock_names_dcp_ext_when_it_meets_compression(tmp_path):
    save(sample_state(), tmp_path, compression="zstd")
    with fails_with(ValueError, "dcp_ext"):
        dcp.load(sample_state(), checkpoint_id=tmp_path)


@dataclasses.dataclass
class Settings:
    rate: float


class AnnotatingPlanner(dcp.DefaultSavePlanner):
    def create_global_plan(self, all_plans):
        plans, metadata = super().create_global_plan(all_plans)
        metadata.settings = Settings(0.5)
        return plans, metadata


def test_a_users_class_in_the_metadata_must_be_allowed_and_the_save_says_so(tmp_path):
    with our_warnings() as messages:
        dcp.save({}, storage_writer=CheckpointWriter(tmp_path), planner=AnnotatingPlanner())
    assert "Settings" in messages[0]
    with torch.serialization.safe_globals([Settings]):
        assert CheckpointReader(tmp_path).read_metadata().settings == Settings(0.5)


@pytest.mark.filterwarnings("ignore:.*were not loaded. 'fine'")
def test_a_users_class_needs_trust_and_the_save_says_so(tmp_path):
    with our_warnings() as messages:
        save({"settings": Settings(0.5), "fine": {1}}, tmp_path)
    assert ["'settings'" in message and "fine" not in message for message in messages] == [True]
    with fails_with(UntrustedPickleError, "'settings'.*trust_pickle"):
        load({"settings": None}, tmp_path)
    trusted, allowed = {"settings": None}, {"settings": None}
    dcp.load(trusted, checkpoint_id=tmp_path, planner=LocalityLoadPlanner(trust_pickle=True))
    with torch.serialization.safe_globals([Settings]):
        load(allowed, tmp_path)
    assert trusted == allowed == {"settings": Settings(0.5)}


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (CheckpointWriter, {"compression": "gzip"}),
        (CheckpointWriter, {"thread_count": 0}),
        (CheckpointWriter, {"memory_limit": 256}),
        (CheckpointReader, {"memory_limit": "1GB"}),
        (CheckpointReader, {"locality": True}),
        (CheckpointReader, {"timeout": 0}),
        (lambda path, **option: LocalitySavePlanner(**option), {"replicas": "all"}),
    ],
)
def test_a_bad_argument_is_refused_by_name(tmp_path, kind, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kind(tmp_path, **option)
