"""Round trips on real hardware, for `make test-gpu`.

Without an accelerator the same code runs on the host, which keeps the tests themselves sound.
`test_device_path.py` checks the order of the device's copies without any hardware.
"""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from dcp_ext import Checkpointer, CheckpointWriter, TrainState, load_full, save_full
from tests.end_to_end.accelerator import DEVICE, NATIVE, run_job
from tests.layouts import Block
from tests.support import MiB, bits, blank, load, loaded, save, weights

# One rank on NCCL, and two that share a device over gloo.
in_both_jobs = pytest.mark.parametrize(("ranks", "backend"), [(1, NATIVE), (2, "gloo")])


def whole_mesh():
    if DEVICE.type != "cpu":
        torch.accelerator.set_device_index(0)
    return dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)


def on_device(rank=0):
    return {
        "replicated": weights(3 * MiB, dtype=torch.bfloat16).to(DEVICE),
        "strided": weights(900, 700).to(DEVICE).t(),
        f"of rank {rank}": weights(9, seed=rank).to(DEVICE),
        "conjugate": torch.view_as_complex(weights(MiB, 2)).to(DEVICE).conj(),
        "in large blocks": weights(2048, 2048, dtype=torch.bfloat16).to(DEVICE),
        "one element": weights(1, 4).to(DEVICE)[:, 0],
    }


def round_trips(rank, path):
    mesh, state = whole_mesh(), on_device(rank)
    local = weights(1500, 1000, seed=rank).to(DEVICE)
    state["sharded"] = DTensor.from_local(local, mesh, [Shard(0)])
    for compression in (None, "zstd"):
        save(state, path, compression=compression)
        assert loaded(state, path) == bits(state)
    for name, group in itertools.product(("full.pt", "model"), (None, dist.group.WORLD)):
        save_full(path / name, state, process_group=group)
        load_full(path / name, target := blank(state), strict=False, process_group=group)
        assert bits(target) == bits(state)


@in_both_jobs
def test_plain_compressed_and_full_state(tmp_path, ranks, backend):
    run_job(ranks, round_trips, tmp_path, backend=backend)


def resumes(rank, root, kind, offloads):
    mesh = whole_mesh()

    def fresh(seed):
        torch.manual_seed(seed)
        policy = CPUOffloadPolicy(DEVICE.type != "cpu") if offloads else OffloadPolicy()
        model = fully_shard(Block(64), mesh=mesh, offload_policy=policy)
        return TrainState(model, torch.optim.AdamW(model.parameters()))

    def train(state):
        """Without a forward pass, for which gloo lacks collectives on a device."""
        for parameter in state.model.parameters():
            parameter.grad = parameter.detach() * torch.rand((), device=DEVICE).item()
        state.optimizer.step()
        return bits(state.model.state_dict())

    state, expected = fresh(0), []
    with Checkpointer(root, background_type=kind) as checkpoints:
        for step in (0, 1):  # At first the optimizer has no state.
            checkpoints.save(step, {"net": state}, background=True)
            expected.append(train(state))
        for step in (0, 1):
            checkpoints.restore({"net": (resumed := fresh(1))}, step)
            assert train(resumed) == expected[step]


@pytest.mark.parametrize(
    ("ranks", "backend", "kind", "offloads"),
    [(1, NATIVE, "thread", True), (2, "gloo", "thread", True), (1, NATIVE, "process", False)],
)
def test_fsdp_resumes_with_the_devices_random_numbers(tmp_path, ranks, backend, kind, offloads):
    run_job(ranks, resumes, tmp_path, kind, offloads, backend=backend)


def test_a_snapshot_is_complete_when_stage_returns_and_pinned_on_cuda(tmp_path):
    state, writer = on_device(), CheckpointWriter(tmp_path)
    expected, snapshot = bits(state), writer.stage(state)
    for value in state.values():
        value.zero_()
    assert {value.is_pinned() for value in snapshot.values()} == {DEVICE.type == "cuda"}
    assert bits(snapshot) == expected
    dcp.save(snapshot, storage_writer=writer)
    entries = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata.values()
    assert not any(entry.properties.pin_memory for entry in entries)


def test_a_tensor_inside_a_value_comes_back_on_the_device(tmp_path):
    save({"rates": (rate := torch.tensor(0.5, device=DEVICE),)}, tmp_path)
    load(state := {"rates": None}, tmp_path)
    assert (state["rates"][0].device, state["rates"][0].item()) == (rate.device, 0.5)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_device_tensors_are_ordered_behind_the_callers_stream(tmp_path, compression):
    expected = {"plain": weights(3000, 2000) + 20, "strided": weights(900, 700).t() + 20}
    with torch.Stream(DEVICE):
        state = {key: value.to(DEVICE) - 20 for key, value in expected.items()}
        for value in state.values():
            value += 20
        save(state, tmp_path, compression=compression)
        target = blank(state)
        load(target, tmp_path)
        assert bits(target) == bits(state) == bits(expected)


def test_sparse_deltas_are_right_when_the_snapshot_is_their_base(tmp_path):
    state, saved = on_device(), {}
    with Checkpointer(tmp_path, max_deltas=3) as checkpoints:
        for step in range(3):
            state["replicated"][step::50] += 1
            state["strided"][step::40] += 1
            checkpoints.save(step, state, background=True)
            saved[step] = bits(state)
    for step, expected in saved.items():
        checkpoints.restore(state, step)
        assert bits(state) == expected


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA")
@pytest.mark.parametrize("snapshot", ["blocking", "overlapped"])
def test_a_graph_is_captured_beside_a_background_save(tmp_path, snapshot):
    net = torch.nn.Linear(8192, 8192, device=DEVICE)
    state = {"net": TrainState(net, torch.optim.SGD(net.parameters()))}
    expected, count, graph = (
        bits(net.weight),
        torch.zeros((), device=DEVICE),
        torch.cuda.CUDAGraph(),
    )
    options = {"snapshot": snapshot, "cache_staged_state_dict": False}  # so it is unpinned too
    with Checkpointer(tmp_path, **options) as checkpoints, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        checkpoints.save(1, state, background=True)
        graph.capture_begin()
        checkpoints.wait()
        count += 1
        graph.capture_end()
    graph.replay()
    assert (count.item(), checkpoints.restore(state), bits(net.weight)) == (1, 1, expected)
