"""Shards as they really lie: packed, declared by attributes, and on several meshes."""

import dataclasses
import os
import random

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from dcp_ext import (
    Checkpointer,
    CheckpointReader,
    CheckpointWriter,
    LocalityLoadPlanner,
    LocalitySavePlanner,
    StateMismatchError,
    TrainState,
    load_full,
    save_full,
)
from tests.ranks import run_ranks
from tests.support import (
    MiB,
    bits,
    blank,
    fails_with,
    load,
    our_warnings,
    save,
    stored_size,
    warns,
    weights,
)

ROWS = torch.arange(8.0).unsqueeze(1).repeat(1, 3)


def cut(whole, mesh, placements):
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)


def declared(whole, rows):
    """The `rows` of `whole`, each a shard, with a row of padding after each."""
    local = torch.full((2 * len(rows), *whole.shape[1:]), -7.0)
    local[::2] = whole[list(rows)]
    rest = (0,) * (whole.dim() - 1)
    local.global_shape = tuple(whole.shape)
    local.global_offsets = tuple((row, *rest) for row in rows)
    local.local_offsets = tuple((2 * at, *rest) for at in range(len(rows)))
    local.local_sizes = ((1, *whole.shape[1:]),) * len(rows)
    return local


def packed_rows(rank, root):
    mesh = init_device_mesh("cpu", (2,))

    def packed(whole):
        return cut(whole, mesh, [_StridedShard(0, split_factor=2)])

    assert packed(ROWS).to_local()[:, 0].tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][rank]
    save({"w": packed(ROWS)}, root / "ours")
    dcp.save({"w": packed(ROWS)}, checkpoint_id=root / "mixed", planner=LocalitySavePlanner())
    dcp.save({"w": ROWS}, checkpoint_id=root / "stock")
    for name in ("ours", "mixed", "stock"):
        dcp.load(plain := {"w": torch.zeros(8, 3)}, checkpoint_id=root / name)
        assert torch.equal(plain["w"], ROWS)
        for reader in (CheckpointReader(root / name), dcp.FileSystemReader(root / name)):
            target = {"w": packed(-ROWS)}
            dcp.load(target, storage_reader=reader, planner=LocalityLoadPlanner())
            assert torch.equal(target["w"].to_local(), packed(ROWS).to_local())
    with fails_with(StateMismatchError, "'w' other elements.*LocalityLoadPlanner"):
        dcp.load({"w": packed(-ROWS)}, storage_reader=CheckpointReader(root / "stock"))
    save_full(root / "w.safetensors", {"w": packed(ROWS)})
    assert torch.equal(safetensors.torch.load_file(root / "w.safetensors")["w"], ROWS)
    load_full(root / "w.safetensors", target := {"w": packed(-ROWS)})
    assert torch.equal(target["w"].to_local(), packed(ROWS).to_local())

    tied = packed(ROWS)
    save({"a": tied, "b": tied}, root / "tied")
    load(target := dict.fromkeys("ab", packed(-ROWS)), root / "tied")
    assert torch.equal(target["b"].to_local(), packed(ROWS).to_local())


def test_a_packed_shard_has_its_own_rows_in_every_path(tmp_path):
    run_ranks(2, packed_rows, tmp_path)


class Interleaved(Shard):
    """Some library's own placement."""


def unplaceable(rank, root):
    mesh = init_device_mesh("cpu", (2,))
    save({"w": ROWS}, root / "sound")
    save_full(root / "sound.pt", {"w": ROWS})
    form = {"run_check": False, "shape": ROWS.shape, "stride": ROWS.stride()}
    odd = cut(ROWS, mesh, [Shard(0)])
    odd._spec = dataclasses.replace(odd._spec, placements=(Interleaved(0),))
    for tensor, cause in (
        (odd, "placement Interleaved"),
        (DTensor.from_local(ROWS, mesh, [Partial()]), "placement Partial"),
        (DTensor.from_local(ROWS[: 3 + 2 * rank], mesh, [Shard(0)], **form), "less than"),
    ):
        for call, path in ((save, "new"), (load, "sound")):
            with fails_with(StateMismatchError, f"'w' .*{cause}"):
                call({"w": tensor}, root / path)
        for call, path in ((save_full, "new.pt"), (load_full, "sound.pt")):
            with pytest.raises(StateMismatchError, match=f"'w' .*{cause}"):
                call(root / path, {"w": tensor})
    assert not (root / "new.pt").exists()


def test_shards_whose_place_is_unknown_are_refused_by_name(tmp_path):
    run_ranks(2, unplaceable, tmp_path)


def wrongly_declared(rank, root):
    overlapping = declared(ROWS, range(4 * rank, 4 * rank + 4))
    overlapping.global_offsets = ((3 * rank, 0),)  # as many elements as needed, but one row twice
    overlapping.local_offsets, overlapping.local_sizes = ((0, 0),), ((4, 3),)
    for tensor, cause in (
        (declared(ROWS, [rank]), "holes"),
        (declared(ROWS, []), "holes"),
        (overlapping, "overlap"),
        (declared(ROWS + rank, range(8)), "values differ"),
    ):
        with fails_with(StateMismatchError, cause):
            save({"w": tensor}, root / "checkpoint")
        with pytest.raises(StateMismatchError, match=cause):
            save_full(root / "w.pt", {"w": tensor})
    assert not [*root.glob("*.pt"), *root.glob("*/.metadata")]


def test_declared_shards_that_make_no_tensor_are_refused_before_anything_is_written(tmp_path):
    run_ranks(2, wrongly_declared, tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"global_offsets": (0, 0)}, "one tuple of integers for each shard"),
        ({"local_sizes": ((1, 3),)}, "one tuple of integers for each shard"),
        ({"global_shape": (24,)}, "a number for each dimension"),
        ({"global_offsets": ((0, 0), (2, 0))}, "outside"),
        ({"local_offsets": ((0, 0), (-1, 0))}, "outside"),
        ({"local_offsets": ((0, 0), (0, 0))}, "overlap"),
        ({"global_shape": (3, 3)}, "holes"),
    ],
)
def test_a_malformed_declaration_is_named(tmp_path, change, cause):
    tensor = declared(ROWS[:2], [0, 1])
    vars(tensor).update(change)
    with fails_with(StateMismatchError, f"'w'.*{cause}"):
        save({"w": tensor}, tmp_path)


def linear_of_group(mesh, seed):
    torch.manual_seed(seed)
    return fully_shard(nn.Linear(1024, 1024), mesh=mesh["dp"])


def same_name_on_two_meshes(rank, root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "dp"))
    group, own = rank // 2, linear_of_group(mesh, rank // 2)
    expected = own.weight.detach().full_tensor()
    for number, seed in enumerate((0, group, 0)):  # The cached plan must not hide a difference.
        planner = LocalitySavePlanner(enable_plan_caching=True)
        state = linear_of_group(mesh, seed).state_dict()
        dcp.save(state, storage_writer=CheckpointWriter(root / str(number)), planner=planner)
    assert [stored_size(root / number) // MiB for number in "012"] == [4, 8, 4]
    for placement in (Shard(0), Shard(1), Replicate()):
        target = {"weight": cut(torch.zeros(1024, 1024), mesh["dp"], [placement]), "bias": own.bias}
        load(target, root / "1")
        assert torch.equal(target["weight"].full_tensor(), expected)
    with fails_with(StateMismatchError, "another mesh's"):
        dcp.load(own.state_dict(), storage_reader=CheckpointReader(root / "1"))

    with our_warnings() as messages, Checkpointer(root / "run") as checkpoints:
        checkpoints.save(1, {"net": TrainState(own)}, background=True)
        checkpoints.restore({"net": TrainState(fresh := linear_of_group(mesh, 9))})
        save_full(root / "one.pt", own)
    assert torch.equal(fresh.weight.full_tensor(), expected)
    return messages, expected


@pytest.mark.slow
def test_each_mesh_gets_its_own_tensor_and_equal_ones_are_stored_once(tmp_path):
    (messages, first), _, (others, _), _ = run_ranks(4, same_name_on_two_meshes, tmp_path)
    assert others == []
    assert "The parameters 'net.model.bias', 'net.model.weight' have different" in messages[0]
    assert "'weight', 'bias' differ between ranks" in messages[1]
    assert torch.equal(torch.load(tmp_path / "one.pt")["weight"], first)
    with fails_with(StateMismatchError, "other meshes are loading them"):
        load(nn.Linear(1024, 1024).state_dict(), tmp_path / "1")


def own_experts(rank, ranks, *, is_declared):
    model = nn.Module()
    numbers = torch.arange(4.0).chunk(ranks)[rank]
    model.experts = nn.Parameter(numbers.unsqueeze(1).repeat(1, 3))
    if is_declared:
        vars(model.experts).update(
            global_shape=(4, 3),
            global_offsets=((int(numbers[0]), 0),),
            local_offsets=((0, 0),),
            local_sizes=((len(numbers), 3),),
        )
    return model


def save_expert_list(rank, root):
    experts = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    for number, expert in enumerate(experts):
        nn.init.constant_(expert.weight, 2 * rank + number)
    with our_warnings() as messages, Checkpointer(root / "list") as checkpoints:
        checkpoints.save(1, {"experts": experts})

    with our_warnings() as later, Checkpointer(root / "stacked") as checkpoints:
        checkpoints.save(1, {"moe": own_experts(rank, 2, is_declared=False)})
        model = own_experts(rank, 2, is_declared=True)
        nn.init.zeros_(model.experts)
        checkpoints.restore({"moe": model})
        checkpoints.save(2, {"moe": model}, background=True)
    assert "are declared as shards, but were saved as whole tensors" in later[-1]
    return messages


def restore_experts(rank, root):
    experts = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
    with Checkpointer(root / "list") as checkpoints:
        with pytest.raises(StateMismatchError, match="would be lost or repeated") as refusal:
            checkpoints.restore({"experts": experts}, rng=False)
        assert checkpoints.restore({}, rng=False) == 1
        assert checkpoints.states_by_rank(1, "experts")[1]["1.weight"].tolist() == [[3, 3]] * 2
    model = own_experts(rank, 4, is_declared=True)
    nn.init.zeros_(model.experts)
    with Checkpointer(root / "stacked") as checkpoints:
        checkpoints.restore({"moe": model}, rng=False)
    return str(refusal.value), model.experts.tolist()


def test_each_ranks_own_experts_load_on_no_other_ranks_until_they_are_declared(tmp_path):
    [at_save], _ = run_ranks(2, save_expert_list, tmp_path)
    results = run_ranks(4, restore_experts, tmp_path)
    for message in (at_save, results[0][0]):
        assert "The parameters 'experts.0.weight'" in message
        assert "global_shape, global_offsets, local_offsets, local_sizes" in message
    assert [experts for _, experts in results] == [[[float(rank)] * 3] for rank in range(4)]


class App:
    """As in torch's tutorial, but with the plain state dicts, which have no declarations."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def swap_experts(rank, root):
    def stepped(place, kind=torch.optim.Adam):
        model = own_experts(place, 2, is_declared=True)
        optimizer = kind(model.parameters())
        model.experts.grad = model.experts.detach() + 1
        optimizer.step()
        return model, optimizer

    for number, wrap in enumerate((App, lambda *both: dict(enumerate(both)))):
        target = stepped(1 - rank)
        target[1].step()
        with Checkpointer(root / str(number)) as checkpoints:
            checkpoints.save(1, {"x": wrap(*stepped(rank))}, background=True)
            checkpoints.restore({"x": wrap(*target)})
        assert bits(App(*target).state_dict()) == bits(App(*stepped(1 - rank)).state_dict())

    save_full(root / "full.pt", {"optimizer": stepped(rank)[1]})
    moments = torch.load(root / "full.pt")["optimizer"]["state"][0]["exp_avg"]
    assert torch.allclose(moments[:, 0], 0.1 * torch.arange(1.0, 5.0))

    def factored(place):
        return {"x": TrainState(*stepped(place, torch.optim.Adafactor))}

    with Checkpointer(root / "factored") as checkpoints, warns("'row_var of experts'.* cannot"):
        checkpoints.save(1, factored(rank))
        checkpoints.restore(factored(rank))
        with pytest.raises(StateMismatchError, match="this rank declares others"):
            checkpoints.restore(factored(1 - rank))


def test_optimizer_state_follows_declared_shards_or_is_refused(tmp_path):
    run_ranks(2, swap_experts, tmp_path)


def meshes_of_four():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    others = ([0, 1, 2, 3], [1, 2, 3], [2], [[0, 2], [1, 3]])
    return [grid, grid["outer"], grid["inner"], *(DeviceMesh("cpu", ranks) for ranks in others)]


def random_layout(draw, meshes, shape):
    """A function from a whole tensor to this rank's value. All ranks draw the same."""
    kind = draw.randrange(10)
    if kind == 0:
        return torch.clone
    if kind == 1 and 0 < shape[0] < 20:
        holders = [draw.sample(range(4), draw.randint(1, 2)) for _ in range(shape[0])]
        rows = [row for row, ranks in enumerate(holders) if dist.get_rank() in ranks]
        return lambda whole: declared(whole, rows[::-1])
    mesh, placements = draw.choice(meshes), []
    for _ in range(mesh.ndim):
        dim = draw.randrange(len(shape))
        strided = _StridedShard(dim, split_factor=draw.randint(2, 3))
        placements.append(draw.choice([Replicate(), Shard(dim), strided, strided]))
    return lambda whole: cut(whole, mesh, placements)


def check_full_tensor(value, whole):
    """`full_tensor` takes a strided placement beside another for an order of meshes, or fails."""
    mesh = value.device_mesh if isinstance(value, DTensor) else None
    if mesh and mesh.ndim == 1 and mesh.get_coordinate() is not None and whole.numel():
        assert torch.equal(value.full_tensor(), whole)


def random_layouts(rank, root, seeds):
    meshes = meshes_of_four()
    for seed in seeds:
        draw, path = random.Random(seed), root / str(seed)
        shapes = [
            [draw.choice([0, 1, 2, 5, 7, 12]) for _ in range(draw.randint(1, 3))] for _ in range(8)
        ]
        shapes += [
            [draw.randint(9, 19), 40_001],
            [1201, draw.randint(500, 700)],
        ]  # not copied to all
        wholes = {f"t{n}": weights(*shape, seed=seed + n) for n, shape in enumerate(shapes)}

        def state(wholes=wholes, draw=draw):
            layouts = {key: random_layout(draw, meshes, each.shape) for key, each in wholes.items()}
            return [{k: layouts[k](sign * each) for k, each in wholes.items()} for sign in (1, -1)]

        saved, _ = state()
        save(saved, path / "classes", compression=draw.choice([None, "zstd"]))
        save_full(path / "full.safetensors", saved)
        assert bits(safetensors.torch.load_file(path / "full.safetensors")) == bits(wholes), seed
        with Checkpointer(path / "run") as checkpoints:
            checkpoints.save(1, saved, background=draw.random() < 0.5)
            for route in ("classes", "run", "full.safetensors"):
                expected, target = state()
                if route == "run":
                    checkpoints.restore(target)
                elif route == "classes":
                    load(target, path / route)
                else:
                    load_full(path / route, target)
                assert bits(target) == bits(expected), (seed, route)
                for key, whole in wholes.items():
                    check_full_tensor(target[key], whole)
    return wholes


@pytest.mark.slow
def test_random_layouts_load_into_any_other(tmp_path):
    seeds = range(int(os.environ.get("LAYOUT_SEEDS", 6)))
    wholes, *_ = run_ranks(4, random_layouts, tmp_path, seeds, deadline=60 + 10 * len(seeds))
    load(alone := blank(wholes), tmp_path / str(seeds[-1]) / "classes")
    assert bits(alone) == bits(wholes)
