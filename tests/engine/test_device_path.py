"""The accelerator's code path, on host tensors and a stand-in stream that ends its copies late."""

import pytest
import torch

from benchmarks.stand_in import stand_in_device
from dcp_ext import Checkpointer, StateMismatchError, load_full, save_full
from dcp_ext.format import codec
from tests.deltas import drifting
from tests.support import (
    MiB,
    bits,
    blank,
    bytes_read,
    data_files,
    fails_with,
    load,
    loaded,
    sample_state,
    save,
    weights,
)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_buffers_are_used_only_after_their_copies(tmp_path, monkeypatch, compression, thread_count):
    state = sample_state() | {
        "long": weights(3000, 1100),
        "in large blocks": weights(8 * MiB, dtype=torch.bfloat16),
        "strided": weights(900, 700).t(),
        "noise": torch.randint(-(2**62), 2**62, (5000,)) * 2 + torch.randint(2, (5000,)),
        "complex": weights(999).to(torch.cdouble),
        "one element, with a stride": weights(4, 4)[2:3, 1],
        "bytes": torch.ones(5000, dtype=torch.bool),
    }
    options = {"compression": compression, "thread_count": thread_count}
    save(state, tmp_path / "host", **options)
    monkeypatch.setattr(codec, "_SMALLEST_WORTH_FOLDING", float("inf"))  # A device never folds.
    save(state, tmp_path / "host, in planes", **options)
    with stand_in_device(is_late=True) as stream:
        save(state, tmp_path / "device", **options)
    assert stream.copies
    for name in ("device", "host"):
        targets = blank(state) | {"one element, with a stride": torch.zeros(4, 4)[2:3, 1]}
        with stand_in_device(is_late=True) as stream:
            load(targets, tmp_path / name, thread_count=thread_count)
        assert stream.copies
        assert bits(targets) == bits(state)
    # So the planes that torch splits and joins are those that numpy does.
    on_host, on_device = (data_files(tmp_path / name) for name in ("host, in planes", "device"))
    assert [hash(f.read_bytes()) for f in on_host] == [hash(f.read_bytes()) for f in on_device]
    assert loaded(state, tmp_path / "device") == bits(state)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_task_takes_one_wait_and_a_block_at_most_one_copy(tmp_path, compression):
    state = {"w": weights(8 * MiB, dtype=torch.bfloat16).repeat(7)}
    with stand_in_device(is_late=True) as saving:
        save(state, tmp_path, compression=compression, thread_count=1)
    with stand_in_device(is_late=True) as loading:
        load(target := blank(state), tmp_path, thread_count=1)
    assert torch.equal(target["w"], state["w"])
    assert (saving.copies, saving.waits, loading.waits) == (7, 7, 7)
    assert loading.copies <= 28


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_device_casts_and_checks_what_it_loads(tmp_path, compression):
    state = {"w": weights(3000, 1100)}
    with stand_in_device(is_late=True):
        save(state, tmp_path, compression=compression)
        load(target := {"w": torch.zeros(1100, 3000, dtype=torch.half).t()}, tmp_path)
        assert torch.equal(target["w"], state["w"].half())
        state["w"][2999, 7] = 1e9
        save(state, tmp_path, compression=compression)
        with fails_with(StateMismatchError, "1000000000.0 would become inf"):
            load(target, tmp_path)


@pytest.mark.parametrize("keeps_base", [True, False])
def test_a_device_finds_and_applies_the_differences_that_the_host_does(tmp_path, keeps_base):
    def state(step):
        return {
            "large": drifting(step, 4096, 1024),
            "strided": drifting(step, 300, 200, dtype=torch.float32).t(),
            "bytes": drifting(step, 999, dtype=torch.float8_e5m2),
            "dense": weights(700, 1000) + step * 1e-8,
        }

    options = {"max_deltas": 9, "cache_staged_state_dict": keeps_base}
    on_host, on_device = (Checkpointer(tmp_path / name, **options) for name in ("host", "device"))
    steps = Checkpointer(tmp_path / "device").follow(target := state(99))
    for step in range(5):
        on_host.save(step, expected := state(step))
        with stand_in_device(is_late=True):
            on_device.save(step, expected)
            if step != 2:
                with bytes_read() as counts:
                    assert next(steps) == step
        assert step == 2 or bits(target) == bits(expected)
        assert (sum(counts) > 4 * MiB) == (step == 0)
        assert on_device.report.stored_bytes == pytest.approx(on_host.report.stored_bytes, rel=0.01)


def test_a_model_directory_goes_out_and_in(tmp_path):
    state = {"long": weights(3000, 1100), "strided": weights(900, 700).t(), "one": weights(1)}
    with stand_in_device(is_late=True) as stream:
        save_full(tmp_path, state, dtype=torch.half, max_shard_size=MiB)
        load_full(tmp_path, target := blank(state))
    assert stream.copies
    assert bits(target) == bits({key: tensor.half().float() for key, tensor in state.items()})


def test_a_view_with_flipped_signs_is_resolved_on_the_device(tmp_path):
    state = {"conjugate": torch.view_as_complex(weights(500, 2)).conj()}
    with stand_in_device(is_late=True):
        save_full(tmp_path / "model", state)
        save(state, tmp_path / "checkpoint")
    assert (
        loaded(state, tmp_path / "model") == loaded(state, tmp_path / "checkpoint") == bits(state)
    )
