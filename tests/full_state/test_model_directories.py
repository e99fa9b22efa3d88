"""Safetensors on all ranks: who reads and writes them, their checksums, and their assets."""

import builtins
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointReader,
    CorruptCheckpointError,
    StateMismatchError,
    load_full,
    save_full,
)
from dcp_ext.engine import discovery
from dcp_ext.fs import local
from dcp_ext.full_state import export_plan
from tests.cli.support import run, run_json
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.support import MiB, bits, blank, fails_with, flip_bit, load, loaded, save, weights


def model(seed=0):
    return {
        "rows": weights(1501, 1000, seed=seed),
        "columns": weights(700, 1003, dtype=torch.bfloat16, seed=seed),
        "replicated": weights(3 * MiB, seed=seed + 1),
        "small": weights(2, 3, seed=seed),
        "count": torch.tensor(seed),
        "empty": weights(0, 4),
    }


def spread(whole):
    mesh = cpu_mesh(dist.get_world_size())
    cuts = {"rows": Shard(0), "columns": Shard(1), "small": Shard(0), "empty": Replicate()}
    return {
        key: distribute_tensor(each, mesh, [cuts[key]], src_data_rank=None) if key in cuts else each
        for key, each in whole.items()
    }


def in_files(path):
    if (index := path / "model.safetensors.index.json").exists():
        names = set(json.loads(index.read_text())["weight_map"].values())
    names = ["model.safetensors"] if (path / "model.safetensors").exists() else names
    return bits({key: v for name in names for key, v in load_file(path / name).items()})


def logged(folder, event):
    lines = (json.loads(line) for log in folder.iterdir() for line in log.read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def bytes_by_rank(folder):
    files = logged(folder, "file")
    return [sum(f["stored_bytes"] for f in files if f["rank"] == rank) for rank in range(3)]


def out_and_in(rank, root, mount):
    socket.gethostname = lambda: f"host {rank}"
    path = root / ("model" if rank == 0 or mount != "on rank 0" else f"elsewhere {rank}")
    if mount == "last writer wins":
        write_at = local.Patcher.write_at
        local.Patcher.write_at = lambda *args: write_at(*args) if rank == 2 else None
    save_full(
        path, spread(model()), max_shard_size=8 * MiB, audit=root / "saves", memory_limit=16 * MiB
    )
    load_full(path, target := spread(model(1)), audit=root / "loads", memory_limit=16 * MiB)
    assert bits(target) == bits(spread(model()))


@pytest.mark.parametrize("mount", ["shared", "on rank 0", "last writer wins"])
def test_ranks_that_share_the_storage_share_the_work_and_the_files_are_the_same(tmp_path, mount):
    run_ranks(3, out_and_in, tmp_path, mount)
    save_full(tmp_path / "alone", model(), max_shard_size=8 * MiB)
    assert in_files(tmp_path / "model") == bits(model())
    for file in (tmp_path / "alone").iterdir():
        assert hash((tmp_path / "model" / file.name).read_bytes()) == hash(file.read_bytes())
    assert len(os.listdir(tmp_path / "model")) == 4
    assert not list(tmp_path.glob("elsewhere*"))
    size = sum(each.nbytes for each in model().values())
    for log in ("saves", "loads"):
        by_rank = bytes_by_rank(tmp_path / log)
        assert sum(by_rank) == size
        assert list(map(bool, by_rank)) == [True] + [mount != "on rank 0"] * 2
        run("audit", tmp_path / log, "--html", tmp_path / "report.html")
    assert sorted(end["outcome"] for end in logged(tmp_path / "saves", "end")) == [
        "committed",
        "written",
        "written",
    ]


def lookalikes(rank, root):
    load_full(root / str(min(rank, 1)), target := spread(model(5)))
    assert bits(target) == bits(spread(model(0)))


def test_another_ranks_files_of_the_same_names_sizes_and_times_are_not_used(tmp_path):
    for seed in (0, 1):
        (tmp_path / str(seed)).mkdir()
        save_file(model(seed), file := tmp_path / f"{seed}/model.safetensors")
        os.utime(file, ns=(0, 0))
    run_ranks(2, lookalikes, tmp_path)


def by_plain_dcp(rank, root):
    read_header, headers = discovery._read_header, []
    discovery._read_header = lambda *args: (headers.append(1), read_header(*args))[1]
    paths = ["theirs", "theirs/model.safetensors", "ours", "ours/model.safetensors.index.json"]
    for path in paths:
        report = load(target := spread(model(1)), root / path)
        assert bits(target) == bits(spread(model()))
        dist.all_reduce(fetched := torch.tensor(report.foreign_bytes))
        assert fetched == sum(each.nbytes for each in model().values())
    assert bool(headers) == (rank == 0)
    dcp.load(target := spread(model(1)), storage_reader=CheckpointReader(root / "ours"))
    assert bits(target) == bits(spread(model()))
    load(target := spread(model(1)), root / ("copy" if rank else "theirs"))
    assert bits(target) == bits(spread(model()))
    with fails_with(CheckpointError, "another model"):
        load(target, root / ("other" if rank else "theirs"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*and load the other ranks'")
def test_the_reader_opens_files_indexes_and_directories_and_one_rank_reads_the_headers(tmp_path):
    for name, tensors in (("theirs", model()), ("other", model() | {"more": weights(2)})):
        (tmp_path / name).mkdir()
        save_file(tensors, tmp_path / name / "model.safetensors")
    shutil.copytree(tmp_path / "theirs", tmp_path / "copy")
    save_full(tmp_path / "ours", model(), max_shard_size=8 * MiB)
    save_file(model(3), tmp_path / "ours/consolidated.safetensors")
    run_ranks(3, by_plain_dcp, tmp_path)


def test_the_reader_checks_casts(tmp_path):
    save_file({"a": torch.tensor([70000.0])}, tmp_path / "model.safetensors")
    with fails_with(StateMismatchError, "would become inf"):
        load({"a": torch.zeros(1, dtype=torch.float16)}, tmp_path)


@pytest.mark.parametrize("name", ["__0_0.distcp", "checkpoint.json", "checkpoint.unfinished"])
def test_a_folder_with_a_checkpoints_file_is_no_model_directory(tmp_path, name):
    save_full(tmp_path, model())
    (tmp_path / name).touch()
    with fails_with(CheckpointNotFoundError):
        loaded(model(), tmp_path)
    with pytest.raises(CheckpointNotFoundError, match="a checkpoint's files"):
        load_full(tmp_path, model())
    with pytest.raises(CheckpointExistsError, match=name):
        save_full(tmp_path, model())
    assert loaded(model(), tmp_path / "model.safetensors") == bits(model())


def test_an_export_in_a_step_does_not_stand_in_for_it(tmp_path):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"small": weights(2, 3)})
        save_full(f"{checkpoints.path(1)}/model.safetensors", {"small": weights(2, 3, seed=1)})
        (tmp_path / "checkpoint-1/.metadata").unlink()
        with pytest.raises(CorruptCheckpointError):
            checkpoints.restore({"small": weights(2, 3)})


def test_a_directory_without_a_model_says_what_it_has(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match="does not exist"):
        load_full(tmp_path / "absent", {})
    torch.save({}, tmp_path / "weights.bin")
    with pytest.raises(CheckpointNotFoundError, match=r"only 'weights\.bin'"):
        load_full(tmp_path, {})


def untouched(rank, path, message):
    target = spread(model(1))
    with pytest.raises(CorruptCheckpointError, match=message):
        load_full(path, target)
    with fails_with(CorruptCheckpointError, message):
        load(target, path)
    assert bits(target) == bits(spread(model(1)))


@pytest.mark.parametrize("fault", ["bytes of data", "is missing", "points outside"])
def test_a_broken_directory_is_named_before_any_tensor_is_touched(tmp_path, fault):
    save_full(path := tmp_path / "model", model(), max_shard_size=8 * MiB)
    last, index = path / "model-00003-of-00003.safetensors", path / "model.safetensors.index.json"
    if fault == "bytes of data":
        os.truncate(last, last.stat().st_size - 1)
    else:
        last.rename(tmp_path / last.name)
    if fault == "points outside":
        index.write_text(index.read_text().replace(last.name, f"../{last.name}"))
    run_ranks(2, untouched, path, fault)


def test_no_flipped_bit_loads_as_a_wrong_value(tmp_path):
    state = {"a": weights(5), "b": weights(3, dtype=torch.bfloat16)}
    save_full(file := tmp_path / "m.safetensors", state)
    noticed = 0
    for offset in range(size := file.stat().st_size):
        flip_bit(file, offset, offset % 8)
        try:
            load_full(file, target := blank(state))
            assert bits(target) == bits(state)
        except CorruptCheckpointError:
            noticed += 1
        flip_bit(file, offset, offset % 8)
    assert noticed >= size - len("dcp_ext_checksums")


def test_verify_and_the_reader_use_the_checksums(tmp_path):
    save_full(tmp_path, model())
    file = tmp_path / "model.safetensors"
    result = run_json("verify", tmp_path)
    assert (result["checked_bytes"], result["notes"]) == (file.stat().st_size, [])
    flip_bit(file, 3 * MiB)
    [damage] = run_json("verify", tmp_path, code=1)["damage"]
    assert (damage["keys"], damage["problem"]) == (["rows"], "block 3 fails its checksum")
    with fails_with(CorruptCheckpointError, "'rows'.*checksum"):
        loaded(model(), tmp_path)


def test_a_file_that_another_program_has_rewritten_with_our_note_still_loads(tmp_path):
    save_full(file := tmp_path / "model.safetensors", model())
    with safe_open(file, "pt") as opened:
        notes = opened.metadata()
    save_file(model(1), file, notes)
    assert loaded(model(), tmp_path) == bits(model(1))


def test_a_file_that_is_replaced_during_a_load_is_noticed(tmp_path, monkeypatch):
    save_file(model(), file := tmp_path / "model.safetensors")
    save_file(model(1), tmp_path / "new")
    preadv, reads = os.preadv, itertools.count()

    def replacing(*arguments):
        if next(reads) == 4:
            os.replace(tmp_path / "new", file)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", replacing)
    with pytest.raises(CheckpointNotFoundError, match="replaced while"):
        load_full(file, model(2))


def test_assets_are_copied_and_weights_never(tmp_path):
    kept = ["tokenizer.model", "additional_chat_templates/tools.jinja", "modeling_mine.py"]
    kept += ["1_Pooling/config.json", "second_tokenizer/tokenizer_config.json"]
    left = [
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "model-1-of-2.safetensors",
        ".git/x",
    ]
    for name in (*kept, *left, "onnx/config.json", "onnx/model.onnx", "logs/debug.log"):
        (tmp_path / "base" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "base" / name).write_text(name)
    (tmp_path / "base/config.json").write_text('{"torch_dtype": "float32", "layers": 2}')
    save_full(out := tmp_path / "out", model(), assets_from=tmp_path / "base", dtype=torch.float16)
    files = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert files == {*kept, "config.json", "model.safetensors", ".tokenizer_checksum"}
    assert json.loads((out / "config.json").read_text()) == {"torch_dtype": "float16", "layers": 2}
    with pytest.raises(CheckpointNotFoundError, match="assets_from"):
        save_full(tmp_path / "never", model(), assets_from=tmp_path / "absent")
    with pytest.raises(ValueError, match="assets_from"):
        save_full(tmp_path / "never.safetensors", model(), assets_from=tmp_path / "base")
    assert not list(tmp_path.glob("never*"))


def casts(rank, root):
    save_full(root / "model", spread(model()), dtype=torch.float16)
    save_full(root / "a.pt", spread(model()), dtype=torch.float16)
    huge = model()
    huge["rows"][-1, -1] = 1e6
    for path in ("model", "a.pt"):
        with pytest.raises(ValueError, match=r"'rows' does not survive.*would become inf"):
            save_full(root / path, spread(huge), dtype=torch.float16)
    with pytest.raises(ValueError, match="dtype must be"):
        save_full(root / "model", spread(model()), dtype=torch.int8)


def test_floats_are_cast_unless_they_would_overflow(tmp_path):
    run_ranks(2, casts, tmp_path)
    expected = bits({k: v.half() if v.is_floating_point() else v for k, v in model().items()})
    assert in_files(tmp_path / "model") == bits(torch.load(tmp_path / "a.pt")) == expected
    assert os.listdir(tmp_path / "model") == ["model.safetensors"]


def small(seed):
    return {"rows": weights(6, 5, seed=seed), "columns": weights(6, 5, seed=seed + 1)}


def killed_at(rank, path, victim, call, shard_size):
    calls = itertools.count()

    def deadly(real):
        def wrapped(first, *args, **kwargs):
            is_storage = isinstance(first, int) or str(first).startswith(str(path))
            if rank == victim and is_storage and next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(first, *args, **kwargs)

        return wrapped

    state = spread(small(10))
    for name in ("pwritev", "writev", "fsync", "rename", "replace", "unlink"):
        setattr(os, name, deadly(getattr(os, name)))
    builtins.open = deadly(builtins.open)
    with contextlib.suppress(CheckpointError, RuntimeError):
        save_full(path, state, assets_from=path.parent / "base", max_shard_size=shard_size)
    return "alive"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old_size", "new_size", "victim"), [(MiB, 120, 0), (120, 120, 0), (120, MiB, 0), (120, 120, 1)]
)
def test_a_kill_at_any_storage_call_leaves_the_old_weights_or_the_new(
    tmp_path, old_size, new_size, victim
):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text('{"age": "new"}')
    outcomes = set()
    for call in itertools.count():
        save_full(path := tmp_path / str(call), small(0), max_shard_size=old_size)
        (path / "config.json").write_text('{"age": "old"}')
        results = run_ranks(2, killed_at, path, victim, call, new_size, may_die=True)
        is_new = [bits(small(0)), bits(small(10))].index(in_files(path))
        assert loaded(small(0), path) == in_files(path)
        outcomes.add((is_new, json.loads((path / "config.json").read_text())["age"]))
        if results[victim]:
            break
    before = (0, "old" if victim else "new")  # Rank 0 alone writes the config and then commits.
    assert {before, (1, "new")} <= outcomes <= {(0, "old"), (0, "new"), (1, "new")}


def slowly(rank, path):
    export_plan.ROUND_SIZE, pwritev = MiB, os.pwritev
    os.pwritev = lambda *arguments: (time.sleep(0.3), pwritev(*arguments))[1]
    save_full(path, {} if rank else {"w": weights(4 * MiB)}, memory_limit=16 * MiB)


@pytest.mark.slow
def test_a_rank_with_nothing_to_write_outwaits_a_slow_one_past_the_jobs_timeout(tmp_path):
    run_ranks(2, slowly, tmp_path, timeout=2)
    assert in_files(tmp_path) == bits({"w": weights(4 * MiB)})


def test_convert_writes_a_model_directory_only_when_asked(tmp_path):
    save(model(), source := tmp_path / "checkpoint")
    run(
        "convert",
        source,
        tmp_path / "hf",
        "--format",
        "hf",
        "--dtype",
        "bfloat16",
        "--max-shard-size=4MB",
    )
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in model().items()}
    assert in_files(tmp_path / "hf") == bits(expected)
    (tmp_path / "hf/config.json").write_text('{"dtype": "bfloat16"}')
    run("convert", tmp_path / "hf", tmp_path / "again", "--format=hf", "--dtype=float32")
    assert json.loads((tmp_path / "again/config.json").read_text()) == {"dtype": "float32"}
    run("convert", tmp_path / "hf", tmp_path / "again", "--format=hf", code=2)
    run("convert", source, tmp_path / "again", "--overwrite", code=2)
    run("convert", source, tmp_path / "again", "--overwrite", "--format=hf", "--dtype=float64")
    assert json.loads((tmp_path / "again/config.json").read_text()) == {"dtype": "float64"}
    run("convert", tmp_path / "hf", tmp_path / "hf", "--format=hf", "--overwrite", code=2)
    for number, origin in enumerate((source, tmp_path / "again")):
        run("convert", origin, plain := tmp_path / f"plain {number}", "--dtype=bfloat16")
        assert (plain / ".metadata").exists()
        run("diff", plain, tmp_path / "hf")
    assert run_json("inspect", tmp_path / "hf")["format"] == "safetensors"


def test_shards_of_two_exports_are_not_mixed(tmp_path):
    for seed in (0, 10):
        save_full(tmp_path / str(seed), small(seed), max_shard_size=120)
    shutil.copy(min((tmp_path / "10").glob("*.safetensors")), tmp_path / "0")
    with pytest.raises(CorruptCheckpointError, match="different exports"):
        load_full(tmp_path / "0", small(0))


def test_a_folder_with_an_adapter_that_transformers_would_load_on_top_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointExistsError, match="adapter_config"):
        save_full(tmp_path, small(0))
    assert os.listdir(tmp_path) == ["adapter_config.json"]
