"""Values come back bit for bit, and stock DCP agrees."""

import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from dcp_ext import StateMismatchError, extension_registry
from tests.ranks import run_ranks
from tests.support import (
    MiB,
    bits,
    fails_with,
    load,
    loaded,
    save,
    stored_size,
    weights,
)

COMPRESSIONS = [None, "zstd"]
SHARDABLE = [torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64, torch.float16]
DTYPES = [
    *SHARDABLE,
    *(torch.bool, torch.complex64, torch.complex128, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2),
]


def random_shape(rng):
    shape = [rng.choice([0, 1, 2, 3, 5, 8, 13, 17]) for _ in range(rng.randint(0, 4))]
    if shape and rng.random() < 0.25:  # several blocks
        shape[rng.randrange(len(shape))] *= rng.randint(100_000, 400_000) // (math.prod(shape) + 1)
    return shape


def random_tensor(rng, shape, dtype):
    """Random bits, NaN payloads among them, or bits that compress."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    top = 2 if dtype == torch.bool else rng.choice([4, 256])
    data = np.random.default_rng(rng.getrandbits(32)).integers(top, size=size, dtype=np.uint8)
    return torch.from_numpy(data).view(dtype).view(shape)


def random_view(rng, shape, dtype):
    """A tensor of `shape` that is permuted, stepped or offset within its storage."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    base = random_tensor(rng, [2, *(shape[dim] * steps[dim] for dim in order)], dtype)[1]
    restored = base.permute([order.index(dim) for dim in range(len(shape))])
    return restored[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_dtypes_and_strides(tmp_path, seed, compression):
    rng = random.Random(seed)
    forms = {str(n): (random_shape(rng), dtype) for n, dtype in enumerate(DTYPES * 2)}

    def fresh(make=random_view):
        return {key: make(rng, *form) for key, form in forms.items()}

    state = fresh()
    save(state, tmp_path, compression=compression, thread_count=1 + seed)
    by_us, by_stock = fresh(), fresh(random_tensor)
    load(by_us, tmp_path, thread_count=4 - seed)
    dcp.load(by_stock, storage_reader=dcp.FileSystemReader(tmp_path, extension_registry()))
    assert bits(by_us) == bits(by_stock) == bits(state)


@pytest.mark.parametrize("seed", range(4))
def test_random_stock_checkpoints(tmp_path, seed):
    rng = random.Random(seed)
    forms = {str(n): (random_shape(rng), dtype) for n, dtype in enumerate(DTYPES[:-1] * 2)}
    state, target = ({key: random_view(rng, *form) for key, form in forms.items()} for _ in "ab")
    state["long"], target["long"] = weights(1500, 1000).t(), torch.zeros(1000, 1500)
    dcp.save(state, checkpoint_id=tmp_path)
    load(target, tmp_path)
    assert bits(target) == bits(state)


def random_sharding(rng, meshes, tensor):
    mesh = rng.choice([None, *meshes, *meshes])
    if mesh is None or not tensor.dim():
        return tensor.clone()
    placements = [
        rng.choice([Replicate(), *map(Shard, range(tensor.dim()))]) for _ in range(mesh.ndim)
    ]
    sharded = distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
    local = sharded.to_local()
    if local.dim() > 1 and rng.random() < 0.3:
        local = local.transpose(0, -1).contiguous().transpose(0, -1)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def sharded_state(forms_seed, values_seed, sharding_seed):
    world = dist.get_world_size()
    shapes = [(world,), (2, 2)] if world == 4 else [(world,)]
    meshes = [init_device_mesh("cpu", shape) for shape in shapes]
    forms, values, shardings = map(random.Random, (forms_seed, values_seed, sharding_seed))
    tensors = [random_tensor(values, random_shape(forms), dtype) for dtype in SHARDABLE * 6]
    return {str(n): random_sharding(shardings, meshes, tensor) for n, tensor in enumerate(tensors)}


def save_sharded(rank, root, seed):
    state = sharded_state(seed, "saved", seed)
    dcp.save(state, checkpoint_id=root / "stock")
    save(state, root / "plain")
    save(state, root / "zstd", compression="zstd", replicas="rank" if seed % 2 else "once")


def load_resharded(rank, root, seed):
    reference = sharded_state(seed, "blank", "other")
    dcp.load(reference, checkpoint_id=root / "stock")
    assert bits(reference) == bits(sharded_state(seed, "saved", "other"))
    for name in ("stock", "plain", "zstd"):
        for locality in ("prefer", "off"):
            target = sharded_state(seed, "blank", "other")
            load(target, root / name, locality=locality)
            assert bits(target) == bits(reference), (name, locality)
    target = sharded_state(seed, "blank", "other")
    dcp.load(target, checkpoint_id=root / "plain")
    assert bits(target) == bits(reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "savers", "loaders"), [(0, 4, 4), (1, 4, 3), (2, 2, 4), (3, 1, 2)]
)
def test_random_shardings_into_other_shardings(tmp_path, seed, savers, loaders):
    run_ranks(savers, save_sharded, tmp_path, seed)
    run_ranks(loaders, load_resharded, tmp_path, seed)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_objects_and_odd_keys(tmp_path, compression):
    state = {
        "none": None,
        "tuple": (1, "two", (3.0,)),
        "set": {1, 2},
        "numpy": np.arange(500_000),
        "κλειδί/\n\x1b[31m \ud800": torch.ones(2),
        "conjugated": weights(5).to(torch.cfloat).mul(1j).conj(),
        "expanded": weights(5).expand(4, 5),
        "parameter": torch.nn.Parameter(weights(3)),
    }
    save(state, tmp_path / "checkpoint", compression=compression, audit=tmp_path / "audit")
    assert loaded(state, tmp_path / "checkpoint") == bits(state)


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage)")
def test_quantized_tensors_load_as_under_stock(tmp_path):
    def quantized(tensor):
        return {"q": torch.quantize_per_tensor(tensor, 0.001, 0, torch.qint8)}

    state, target = quantized(weights(4, 4)), quantized(torch.zeros(4, 4))
    save(state, tmp_path)
    load(target, tmp_path)
    assert torch.equal(target["q"].dequantize(), state["q"].dequantize())


def test_a_target_of_another_dtype_is_cast(tmp_path):
    save({"w": weights(900, 700)}, tmp_path, compression="zstd")
    target = {"w": torch.zeros(900, 700, dtype=torch.bfloat16)}
    load(target, tmp_path)
    assert torch.equal(target["w"], weights(900, 700, dtype=torch.bfloat16))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_tied_targets_must_have_been_saved_equal(tmp_path, compression):
    state = {"a": weights(MiB, seed=1), "b": weights(MiB, seed=2), "c": weights(MiB, seed=1)}
    save(state, tmp_path, compression=compression)
    tied = torch.zeros(MiB)
    with fails_with(StateMismatchError, "'a' and 'b' are one tensor"):
        load({"a": tied, "b": tied, "c": torch.zeros(MiB)}, tmp_path, thread_count=4)
    load({"a": tied, "b": torch.zeros(MiB), "c": tied}, tmp_path, thread_count=4)
    assert torch.equal(tied, state["a"])


def test_tensors_stay_resizable_and_autograd_sees_the_load(tmp_path):
    source, target = weights(8), torch.nn.Parameter(torch.zeros(8))
    save({"w": source}, tmp_path)
    loss = (target * target).sum()
    load({"w": target}, tmp_path)
    assert source.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_load(tmp_path):
    state = {"w": weights(600, 600)}
    save(state, tmp_path)
    with torch.inference_mode():
        target = {"w": torch.zeros(600, 600).t()}
        load(target, tmp_path, thread_count=2)
    assert bits(target) == bits(state)


def test_a_tensor_without_values_is_refused_by_name(tmp_path):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for key, tensor in {"on_meta": torch.ones(4, device="meta"), "freed": freed}.items():
        with fails_with(StateMismatchError, key):
            save({key: tensor}, tmp_path)


def test_noise_grows_by_under_a_thousandth(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=8 * MiB, dtype=np.uint8)
    save({"noise": torch.from_numpy(noise).view(torch.float32)}, tmp_path, compression="zstd")
    assert stored_size(tmp_path) < 1.001 * 8 * MiB


def test_low_planes_are_compressed_when_they_can_be(tmp_path):
    state = {"widened": weights(MiB, dtype=torch.bfloat16).float()}
    assert save(state, tmp_path, compression="zstd").stored_bytes < 0.36 * 4 * MiB
    assert loaded(state, tmp_path) == bits(state)
