"""`stream_weights` yields what `save_pretrained` would write, and holds little of it."""

import subprocess
import sys
import threading
import time
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from dcp_ext import (
    Checkpointer,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    TrainState,
    save_full,
    stream_weights,
)
from tests.full_state.test_save_pretrained import with_lora
from tests.full_state.test_transformers import fsdp2, tensors_in, tiny
from tests.ranks import run_ranks
from tests.support import bits, bytes_read, data_files, flip_bit, save, warns, weights

MiB = 1 << 20
KINDS = ["llama", "qwen3_moe"]


def streamed(path, **options):
    pairs = list(stream_weights(path, **options))
    assert len(dict(pairs)) == len(pairs)
    assert all(tensor.is_contiguous() for _, tensor in pairs)
    return bits(dict(pairs))


def drifted(kind, step):
    model = tiny(kind)
    for parameter in model.parameters():
        parameter.data.view(-1)[::7] += step
    return model


def train(rank, root):
    for kind in KINDS:
        with Checkpointer(root / kind / "run", best_by="loss", max_deltas=2) as checkpoints:
            for step, loss in enumerate((3, 1, 2)):
                fsdp2(model := drifted(kind, step))
                net = TrainState(model, torch.optim.AdamW(model.parameters()))
                checkpoints.save(step, {"net": net, "seen": weights(3)}, info={"loss": loss})


@pytest.mark.slow
def test_a_sharded_step_comes_under_the_names_and_layouts_of_save_pretrained(tmp_path):
    run_ranks(2, train, tmp_path, frameworks=True)
    for kind in KINDS:
        run, theirs = tmp_path / kind / "run", tmp_path / kind / "theirs"
        for which, step in ((None, 2), ("best", 1), (0, 0)):
            drifted(kind, step).save_pretrained(theirs)
            assert streamed(run, step=which) == tensors_in(theirs)
        assert streamed(theirs) == streamed(run / "checkpoint-0") == tensors_in(theirs)
        in_bf16 = streamed(theirs, dtype=torch.bfloat16)
        drifted(kind, 0).bfloat16().save_pretrained(theirs)
        assert streamed(run, step=0, dtype=torch.bfloat16) == in_bf16 == tensors_in(theirs)


@pytest.mark.slow
def test_an_adapter_and_our_own_sharded_export_come_as_save_pretrained_has_them(tmp_path):
    (adapted := with_lora("PeftModel")).save_pretrained(tmp_path / "adapter")
    Checkpointer(tmp_path / "run").save(1, {"net": TrainState(adapted, trainable_only=True)})
    expected = tensors_in(tmp_path / "adapter")
    assert streamed(tmp_path / "run") == streamed(tmp_path / "adapter") == expected
    tiny("llama").save_pretrained(tmp_path / "theirs")
    save_full(tmp_path / "ours", tiny("llama"), max_shard_size=10_000)
    assert streamed(tmp_path / "ours") == tensors_in(tmp_path / "theirs")


def tied(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    model.register_buffer("empty", torch.zeros(0, 3))
    return model


def test_any_other_model_comes_with_all_of_its_own_keys(tmp_path):
    model = tied(0)
    Checkpointer(tmp_path / "bare").save(1, {"net": model, "step": 1})
    Checkpointer(tmp_path / "wrapped").save(1, {"net": TrainState(model), "ema": weights(3)})
    save(model.state_dict(), tmp_path / "checkpoint")
    save_full(tmp_path / "model.safetensors", model)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    for path in tmp_path.iterdir():
        assert streamed(path) == bits(model.state_dict()), path
        assert streamed(path, dtype=torch.float16) == bits(tied(0).half().state_dict())


@pytest.mark.parametrize("wrap", [TrainState, nn.Module.state_dict])
def test_key_chooses_among_several_models(tmp_path, wrap):
    Checkpointer(tmp_path).save(1, {"actor": wrap(tied(0)), "critic": wrap(tied(1))})
    with pytest.raises(ValueError, match=r"actor.*critic.*key="):
        stream_weights(tmp_path)
    assert streamed(tmp_path, key="critic") == bits(tied(1).state_dict())
    with pytest.raises(StateMismatchError, match="no dense tensor under 'judge'"):
        stream_weights(tmp_path, key="judge")


def test_bad_arguments_are_refused_by_the_call_itself(tmp_path):
    Checkpointer(tmp_path / "run").save(1, {"net": tied(0)})
    with pytest.raises(CheckpointNotFoundError):
        stream_weights(tmp_path / "nothing")
    with pytest.raises(CheckpointNotFoundError, match="no sound step 2"):
        stream_weights(tmp_path / "run", step=2)
    for options, cause in (
        ({"step": "last"}, "latest, best or a number"),
        ({"dtype": torch.int8}, "16 bits or more"),
        ({"memory_limit": 5}, "at least"),
    ):
        with pytest.raises(ValueError, match=cause):
            stream_weights(tmp_path / "run", **options)


def test_a_value_that_would_overflow_is_not_yielded(tmp_path):
    save({"large": torch.tensor([1.0, 1e6])}, tmp_path)
    with pytest.raises(ValueError, match="'large' does not survive the cast"):
        next(stream_weights(tmp_path, dtype=torch.float16))


def test_the_meta_device_is_refused(tmp_path):
    with pytest.raises(ValueError, match="meta device holds no values"):
        stream_weights(tmp_path, device="meta")


def layers(step):
    """24 MiB, which is more than the smallest `memory_limit`."""
    return {f"layer{number}": torch.full([MiB // 4], step + number / 64) for number in range(24)}


def workers():
    return [each for each in threading.enumerate() if each.name == "dcp_ext worker"]


def test_it_holds_no_more_than_its_limit(tmp_path):
    save(layers(1), tmp_path)
    tracemalloc.start()  # It sees numpy's arrays, in which the tensors lie.
    try:
        total = sum(each.nbytes for _, each in stream_weights(tmp_path, memory_limit=16 * MiB))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2 * MiB < peak < 16 * MiB < total


def test_it_reads_ahead_and_ends_its_threads_when_it_is_dropped(tmp_path):
    save(layers(1), tmp_path)
    with bytes_read() as counts:
        pairs = stream_weights(tmp_path, memory_limit=16 * MiB)
        next(pairs)
        deadline = time.monotonic() + 30
        while sum(counts) < 3 * MiB and time.monotonic() < deadline:
            time.sleep(0.01)
        assert workers()
        del pairs
    assert workers() == []
    assert 3 * MiB <= sum(counts) < 16 * MiB


@pytest.mark.slow
def test_a_script_may_end_with_a_stream_open(tmp_path):
    save(layers(1), tmp_path)
    code = f"import dcp_ext; next(s := dcp_ext.stream_weights('{tmp_path}', memory_limit=2**24))"
    ended = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, timeout=120, check=True
    )
    assert b"Exception" not in ended.stderr


def test_no_damaged_tensor_is_yielded(tmp_path):
    Checkpointer(tmp_path).save(1, {"model": layers(1)})
    flip_bit(data_files(tmp_path / "checkpoint-1")[0], 20 * MiB + MiB // 2)
    yielded = {}
    with pytest.raises(CorruptCheckpointError, match="layer20"):
        yielded.update(stream_weights(tmp_path, memory_limit=16 * MiB))
    assert 0 < len(yielded) <= 20
    assert bits(yielded) == bits({key: layers(1)[key] for key in yielded})
    assert workers() == []


def test_if_the_step_expires_all_tensors_come_again_from_the_next(tmp_path):
    trainer = Checkpointer(tmp_path, keep_last=1, sync_files=False)
    trainer.save(1, {"model": layers(1)})
    latest, first = (stream_weights(tmp_path, step=s, memory_limit=16 * MiB) for s in (None, 1))
    yielded = dict([next(latest)])
    trainer.save(2, {"model": layers(2)})
    with warns("has expired"):
        yielded.update(latest)
    assert bits(yielded) == bits(layers(2))
    with pytest.raises(CheckpointNotFoundError, match="no sound step 1"):
        next(first)


def test_a_file_without_checksums_that_is_replaced_meanwhile_is_noticed(tmp_path):
    save_file(layers(1), file := tmp_path / "model.safetensors")
    pairs = stream_weights(tmp_path, memory_limit=16 * MiB)
    next(pairs)
    save_file(layers(2), tmp_path / "new")
    (tmp_path / "new").replace(file)
    with pytest.raises(CheckpointNotFoundError, match="was replaced"):
        list(pairs)
