"""Training jobs on several NCCL ranks, for `make test-gpu`. Without a GPU they run on gloo."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import (
    Checkpointer,
    CheckpointWriter,
    LocalitySavePlanner,
    TrainState,
    load_full,
    save_full,
)
from tests.end_to_end.accelerator import (
    DEVICE,
    needs,
    own_device,
    run_job,
    small_llama,
    small_model,
    train,
    weights_of,
)
from tests.layouts import state_of
from tests.ranks import data_files_opened, foreign
from tests.support import bits, load, save, weights

IS_HOST = DEVICE.type == "cpu"


@functools.cache
def mesh_of(*shape):
    """Cached, because NCCL takes seconds to connect each new group."""
    names = ("replicate", "shard")[-len(shape) :]
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=names)


def fsdp2(seed, optimizer=torch.optim.AdamW, shape=(2,), **options):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = fully_shard(small_model(seed), mesh=mesh_of(*shape), mp_policy=policy, **options)
    return model, optimizer(model.parameters())


def fused(seed):
    return fsdp2(seed, functools.partial(torch.optim.AdamW, fused=True))


def low_bit(seed):
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")  # Compiling its step would take most of the time.
    return fsdp2(seed, AdamW8bit)


def offloaded(seed):
    return fsdp2(seed, offload_policy=CPUOffloadPolicy(pin_memory=not IS_HOST))


def hsdp(seed):
    return fsdp2(seed, shape=(2, 2))


def capturable_ddp(seed):
    """Its learning rate and its step counts are tensors on the device."""
    model = nn.parallel.DistributedDataParallel(small_model(seed))
    rate = torch.tensor(1e-3, device=DEVICE)
    return model, torch.optim.AdamW(model.parameters(), rate, capturable=not IS_HOST, foreach=False)


def fsdp1(seed, use_orig_params=True):
    model = FullyShardedDataParallel(
        small_model(seed), use_orig_params=use_orig_params, device_id=own_device()
    )
    return model, torch.optim.AdamW(model.parameters())


def flat_fsdp1(seed):
    return fsdp1(seed, use_orig_params=False)


def resumes(rank, root, builds, options):
    for build in builds:
        model, optimizer = build(0)
        with Checkpointer(root / build.__name__, keep_last=2, save_every=1, **options) as run:
            for step in range(3):
                train(model, optimizer)
                assert run.should_save(step)
                run.save(step, {"net": TrainState(model, optimizer)}, background=True)
            train(model, optimizer)
            unbroken = weights_of(model)
            model, optimizer = build(1)
            assert run.restore({"net": TrainState(model, optimizer)}) == 2
            train(model, optimizer)
            assert weights_of(model) == unbroken, build.__name__


# Several models share a job, because starting one takes longer than all that it does.
@pytest.mark.parametrize(
    ("ranks", "builds", "options"),
    [
        pytest.param(2, [fsdp2, fused, offloaded], {}, id="fsdp2"),
        pytest.param(2, [fsdp2], {"background_type": "process"}, id="in a process"),
        pytest.param(2, [fused, offloaded, fsdp1], {"snapshot": "overlapped"}, id="overlapped"),
        pytest.param(2, [fsdp2], {"compression": "zstd", "max_deltas": 3}, id="deltas"),
        pytest.param(2, [fsdp1, flat_fsdp1, capturable_ddp], {}, id="fsdp1 and ddp"),
        pytest.param(4, [hsdp], {}, id="hsdp"),
        pytest.param(2, [low_bit], {}, id="8-bit AdamW", marks=needs("torchao")),
    ],
)
def test_a_job_resumes_bit_for_bit_from_a_background_save(tmp_path, ranks, builds, options):
    run_job(ranks, resumes, tmp_path, builds, options)


def trained(build, seed):
    model, optimizer = build(seed)
    train(model, optimizer)
    return model, optimizer


def reads_own_files(rank, path):
    saved, target = (state_of(*trained(fsdp1, seed)) for seed in (0, 1))
    save(saved, path)
    with data_files_opened() as opened:
        load(target, path)
    assert bits(target) == bits(saved)
    assert opened
    assert not foreign(opened, rank)


def test_under_fsdp1_no_rank_opens_anothers_file(tmp_path):
    run_job(2, reads_own_files, tmp_path)


def resumes_from_one_file(rank, root):
    for build in (fsdp1, flat_fsdp1):
        path = root / f"{build.__name__}.pt"
        saved, fresh = trained(build, 0), build(1)
        save_full(path, {"net": TrainState(*saved)})
        load_full(path, {"net": TrainState(*fresh)})
        for model, optimizer in (saved, fresh):
            torch.manual_seed(2)
            train(model, optimizer)
        assert weights_of(fresh[0]) == weights_of(saved[0]), build.__name__


def test_fsdp1_resumes_from_a_full_state(tmp_path):
    run_job(2, resumes_from_one_file, tmp_path)


def saves_asynchronously(rank, path):
    model, optimizer = trained(fsdp2, 0)
    expected, state = weights_of(model), {"net": TrainState(model, optimizer)}
    saving = dcp.async_save(
        state,
        storage_writer=CheckpointWriter(path),
        planner=LocalitySavePlanner(),
        process_group=dist.new_group(backend="gloo"),
    )
    train(model, optimizer)
    saving.result()
    load(state, path)
    assert weights_of(model) == expected


def test_async_save_on_a_gloo_group_stores_the_state_before_the_next_step(tmp_path):
    run_job(2, saves_asynchronously, tmp_path)


def imports_and_exports(rank, root):
    from transformers import AutoModelForCausalLM

    original = small_llama(0)
    expected = original.state_dict()
    if rank == 0:
        original.save_pretrained(root / "in")
    dist.barrier()
    with torch.device("meta"):
        model = small_llama(1)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(2))
    model.to_empty(device=DEVICE)
    load_full(root / "in", model)

    save_full(root / "out.pt", model)
    assert bits(torch.load(root / "out.pt")) == bits(expected)
    save_full(root / "out", model, dtype=torch.bfloat16)
    exported = AutoModelForCausalLM.from_pretrained(root / "out").state_dict()
    assert bits(exported) == bits({key: value.bfloat16() for key, value in expected.items()})

    tokens = torch.arange(16, device=DEVICE)[None]
    with torch.no_grad():  # The logits also depend on buffers that no file holds.
        torch.testing.assert_close(model(tokens).logits, original.to(DEVICE)(tokens).logits)


@needs("transformers")
def test_a_model_directory_loads_into_fsdp_and_is_exported_again(tmp_path):
    run_job(2, imports_and_exports, tmp_path, frameworks=True)


def follows(rank, root):
    def sharded(tensor, dimension):
        return {"w": distribute_tensor(tensor, mesh_of(2), [Shard(dimension)], src_data_rank=None)}

    master = weights(4096, 2048).to(DEVICE)
    update = weights(4096, 2048, seed=1).to(DEVICE) * 1e-4
    served = sharded(torch.zeros_like(master, dtype=torch.bfloat16), 1)
    with Checkpointer(root, max_deltas=5) as trainer, Checkpointer(root) as server:
        steps = server.follow(served, timeout=5)
        for step in range(4):
            published = master.add_(update).bfloat16()
            trainer.save(step, sharded(published, 0), background=True)
            trainer.wait()
            assert next(steps) == step
            assert bits(served) == bits(sharded(published, 1))
        assert trainer.report.base_step == 2


def test_a_follower_with_another_sharding_gets_each_delta(tmp_path):
    run_job(2, follows, tmp_path)
