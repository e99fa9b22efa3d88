"""Checkpoints of released format versions. They are frozen: never write them again."""

import pickletools
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import (
    Checkpointer,
    CorruptCheckpointError,
    LocalityLoadPlanner,
    UnsupportedFormatError,
    extension_registry,
)
from dcp_ext.format.metadata import decode_metadata
from tests.format.encoding import encode_metadata
from tests.ranks import data_files_opened, foreign, run_ranks
from tests.runs import restored, run_of
from tests.support import bits, blank, fails_with, flip_bit, load, loaded, save

FIXTURES = Path(__file__).parents[1] / "fixtures"


def frozen_state(rank):
    """What each of two ranks saved."""
    values = (torch.arange(4096) * 7919 % 1009 / 1024).to(torch.bfloat16).view(64, 64)
    return {
        "sharded": distribute_tensor(values, init_device_mesh("cpu", (2,)), [Shard(1)]),
        "replicated": {"step": torch.tensor(7.0), "betas": (0.9, 0.99)},
        "per rank": {"position": 100 + rank, "ragged": torch.arange(2 + rank)},
    }


def load_frozen(rank, path):
    state = frozen_state(rank)
    by_stock_reader = blank(state)
    with data_files_opened() as opened:
        assert loaded(state, path) == bits(state)
        reader = dcp.FileSystemReader(path, extension_registry())
        dcp.load(by_stock_reader, storage_reader=reader, planner=LocalityLoadPlanner())
    assert bits(by_stock_reader) == bits(state)
    assert not foreign(opened, rank)


@pytest.mark.parametrize("name", ["plain", "zstd", "stock-writer", "indexed", "indexed-zstd"])
def test_released_formats_load(name):
    run_ranks(2, load_frozen, FIXTURES / "v1" / name)


def folded_state():
    """Signs and mantissas that look random, over a few exponents, and two outliers."""
    noise = torch.arange(33_000) ** 3 % 1_000_003 * 2654435761 % (1 << 32)
    single = (noise & 0x83FFFFFF | 0x3C000000).to(torch.int32).view(torch.float32)
    single[[5, -1]] = torch.tensor([0.0, 1e30])
    return {"bf16": single.bfloat16(), "fp32": single[:16_500].clone()}


def test_released_folded_frames_load():
    state, path = folded_state(), FIXTURES / "v1" / "folded"
    by_stock = blank(state)
    dcp.load(by_stock, storage_reader=dcp.FileSystemReader(path, extension_registry()))
    assert loaded(state, path) == bits(state) == bits(by_stock)


@pytest.mark.parametrize("name", ["indexed", "indexed-zstd"])
def test_released_ties_and_outlines_load(name):
    target = {"sharded": torch.zeros(64, 64), "tied": torch.ones(64, 64), "by step": {}}
    load(target, FIXTURES / "v1" / name)
    assert torch.equal(target["tied"], target["sharded"])
    assert target["by step"] == {10: 0.5, 20: {}}


def test_a_released_checkpoint_is_overwritten(tmp_path):
    path = shutil.copytree(FIXTURES / "v1" / "indexed", tmp_path / "copy")
    report = save(state := folded_state(), path)
    assert loaded(state, path) == bits(state)
    assert {file.name for file in path.iterdir()} == {".metadata", *report.files}


def test_released_safetensors_load_and_their_checksums_count(tmp_path):
    state, path = folded_state(), shutil.copytree(FIXTURES / "safetensors-v1", tmp_path / "copy")
    state = {key: value[:100] for key, value in state.items()}
    assert loaded(state, path) == bits(state)
    flip_bit(file := path / "model.safetensors", file.stat().st_size - 1)
    with fails_with(CorruptCheckpointError, "checksum"):
        loaded(state, path)


def frozen_delta(rank, step):
    """A block that is unchanged, one that differs, one that is whole, and one with wide steps."""
    state = frozen_state(rank)
    words = state["sharded"].to_local().view(torch.int16).view(-1)
    for done in range(step):
        words[done::37] += 1 - 2 * rank
    wide = torch.arange(600) ** 2 * 2654435761
    wide[[3, 500]] -= step << 40
    return state | {"same": folded_state()["fp32"][:900], "wide": wide, "step": torch.tensor(step)}


def load_frozen_deltas(rank):
    for step in range(3):
        state = frozen_delta(rank, step)
        assert loaded(state, FIXTURES / "v2" / f"checkpoint-{step}") == bits(state)
    state = frozen_delta(rank, 0)
    assert Checkpointer(FIXTURES / "v2").restore(state, rng=False) == 2
    assert bits(state) == bits(frozen_delta(rank, 2))


def test_released_deltas_load():
    run_ranks(2, load_frozen_deltas)


def test_what_torch_2_16_saved_loads_under_any_torch():
    """Frozen: by stock, and by a release that still stored that torch's six tensor properties."""
    state, saved = {"w": torch.arange(6.0).view(2, 3)}, FIXTURES / "torch-2.16"
    assert loaded(state, saved / "stock") == bits(state)
    assert Checkpointer(saved / "run").restore(target := blank(state), rng=False) == 1
    assert bits(target) == bits(state)


def test_what_is_written_does_not_depend_on_the_savers_torch_or_python(tmp_path, monkeypatch):
    five = TensorProperties.__getstate__
    monkeypatch.setattr(TensorProperties, "__getstate__", lambda self: (*five(self), "newer"))
    save({"w": torch.ones(2)}, tmp_path)
    data = (tmp_path / ".metadata").read_bytes()
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert "TensorProperties" in texts
    assert not [text for text in texts if text == "newer" or text.startswith("pathlib")]


@pytest.mark.parametrize("novelty", ["a dtype", "a memory format"])
def test_sound_metadata_that_this_torch_cannot_build_is_no_damage(tmp_path, novelty):
    class NewDtype:
        __module__ = "torch"

        def __reduce__(self):
            return "float3"

    run_of(tmp_path, [1, 2])
    metadata = decode_metadata((file := tmp_path / "checkpoint-2/.metadata").read_bytes())
    metadata.storage_data, fields = (
        dict(metadata.storage_data),
        [*TensorProperties().__getstate__()],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "float3", NewDtype(), raising=False)
        patch.setattr(TensorProperties, "__getstate__", lambda _: fields)
        fields[0 if novelty == "a dtype" else 3] = torch.float3 if novelty == "a dtype" else 7
        file.write_bytes(encode_metadata(metadata))
    with pytest.raises(UnsupportedFormatError, match="another torch"):
        restored(tmp_path)
