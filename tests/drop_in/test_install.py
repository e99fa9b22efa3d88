"""`install` on DCP's own entry points."""

import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import FileSystemReader as EarlyReader
from torch.distributed.checkpoint import FileSystemWriter as EarlyWriter
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from dcp_ext import CheckpointReader, CheckpointWriter, CorruptCheckpointError, install
from dcp_ext.compat.workarounds import funnels
from tests.ranks import run_ranks
from tests.support import bits, blank, data_files, fails_with, flip_bit, loaded, sample_state, warns


def is_compressed(path):
    locations = EarlyReader(path).read_metadata().storage_data.values()
    return all("dcp_ext" in str(each.transform_descriptors) for each in locations)


WAYS = {
    "checkpoint_id": lambda path: ({"checkpoint_id": path}, {"checkpoint_id": path}),
    "by name": lambda path: (
        {"storage_writer": dcp.FileSystemWriter(path), "planner": dcp.DefaultSavePlanner()},
        {"storage_reader": dcp.FileSystemReader(path), "planner": dcp.DefaultLoadPlanner()},
    ),
    "imported earlier": lambda path: (
        {"storage_writer": EarlyWriter(path)},
        {"storage_reader": EarlyReader(path)},
    ),
}


def per_rank_round_trips(rank, root):
    """Only our planners give each rank its own value back."""
    state = {"position": 10 + rank, "weights": torch.full((3,), float(rank))}
    with install(compression="zstd"):
        for name, way in WAYS.items():
            saving, loading = way(root / name)
            dcp.save(state, **saving)
            target = blank(state)
            dcp.load(target, **loading)
            assert bits(target) == bits(state), name
            assert is_compressed(root / name)


def test_each_way_of_calling_gets_our_storage_and_planners(tmp_path):
    run_ranks(2, per_rank_round_trips, tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_damage_is_noticed(tmp_path, way):
    with install():
        saving, loading = WAYS[way](tmp_path)
        dcp.save(sample_state(), **saving)
        flip_bit(max(data_files(tmp_path), key=lambda file: file.stat().st_size), 100_000)
        with fails_with(CorruptCheckpointError):
            dcp.load(sample_state(1), **loading)


@pytest.mark.parametrize("way", ["checkpoint_id", "by name"])
def test_urls_work(tmp_path, way):
    url = f"memory://{tmp_path.name}/step"
    with install(compression="zstd"):
        dcp.save(sample_state(), **WAYS[way](url)[0])
        target = sample_state(1)
        dcp.load(target, **WAYS[way](url)[1])
    assert bits(target) == loaded(target, url) == bits(sample_state())


def test_an_async_save_is_ours_even_if_it_runs_after_the_block(tmp_path, monkeypatch):
    from torch.distributed.checkpoint import state_dict_saver

    block_ended, save = threading.Event(), state_dict_saver.save
    monkeypatch.setattr(
        state_dict_saver, "save", lambda *a, **k: block_ended.wait() and save(*a, **k)
    )
    with install(compression="zstd"):
        future = dcp.async_save(sample_state(), checkpoint_id=tmp_path)
    block_ended.set()
    future.result()
    assert is_compressed(tmp_path)


def save_in_a_process(rank, path):
    with install(compression="zstd"):
        kind = AsyncCheckpointerType.PROCESS
        dcp.async_save(sample_state(), checkpoint_id=path, async_checkpointer_type=kind).result()


@pytest.mark.slow
def test_the_process_type_of_async_save_is_ours(tmp_path):
    run_ranks(1, save_in_a_process, tmp_path)
    assert is_compressed(tmp_path)


def test_format_utils_convert_both_ways(tmp_path):
    torch.save(sample_state(), tmp_path / "in.pt")
    with install(compression="zstd"):
        format_utils.torch_save_to_dcp(tmp_path / "in.pt", tmp_path / "dcp")
        format_utils.dcp_to_torch_save(tmp_path / "dcp", tmp_path / "out.pt")
    assert is_compressed(tmp_path / "dcp")
    assert bits(torch.load(tmp_path / "out.pt")) == bits(sample_state())


@pytest.mark.parametrize("writer", [EarlyWriter, lambda *a, **k: dcp.FileSystemWriter(*a, **k)])
def test_the_callers_own_arguments_are_kept(tmp_path, writer):
    with install(compression="zstd", single_file_per_rank=True):
        dcp.save(sample_state(), storage_writer=writer(tmp_path, False))
        assert len(data_files(tmp_path)) == 5
        with fails_with(FileExistsError):
            dcp.save(sample_state(), storage_writer=writer(tmp_path, overwrite=False))
        target = {"step": torch.tensor(0), "new": torch.ones(1)}
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(target, checkpoint_id=tmp_path, planner=planner)
    assert target["step"] == 7


def test_subclasses_are_left_alone(tmp_path):
    calls = []
    with install(compression="zstd"):

        class Writer(dcp.FileSystemWriter):
            def finish(self, *args, **kwargs):
                calls.append("finish")
                super().finish(*args, **kwargs)

        class Planner(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                calls.append("plan")
                return super().create_local_plan()

        dcp.save(sample_state(), storage_writer=Writer(tmp_path), planner=Planner())
        assert not isinstance(dcp.FileSystemWriter(tmp_path), Writer)
        assert isinstance(EarlyWriter(tmp_path), dcp.FileSystemWriter)
    assert calls == ["plan", "finish"]
    assert not is_compressed(tmp_path)


def test_hugging_face_storage_still_works(tmp_path):
    state, target = sample_state()["model"], sample_state(1)["model"]
    with install():
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
        dcp.load(target, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
    assert bits(target) == bits(state)


def test_installations_nest_and_come_off_in_any_order(tmp_path):
    before = [getattr(*funnel) for funnel in funnels()]
    outer, inner = install(), install(compression="zstd")
    imported_meanwhile = dcp.FileSystemWriter
    assert type(pickle.loads(pickle.dumps(imported_meanwhile(tmp_path)))) is CheckpointWriter
    assert type(dcp.FileSystemReader(path=tmp_path)) is CheckpointReader
    with warns("without having seen a save or a load"):
        outer.uninstall()
    outer.uninstall()
    dcp.save(sample_state(), checkpoint_id=tmp_path)
    assert is_compressed(tmp_path)
    inner.uninstall()
    assert (dcp.FileSystemWriter, dcp.FileSystemReader) == (EarlyWriter, EarlyReader)
    assert type(imported_meanwhile(tmp_path)) is EarlyWriter
    assert [getattr(*funnel) for funnel in funnels()] == before


@pytest.mark.parametrize(
    ("options", "kind", "match"),
    [
        ({"compresion": "zstd"}, TypeError, "unknown options 'compresion'"),
        ({"compression": "gzip"}, ValueError, "gzip"),
        ({"mirror": "elsewhere"}, TypeError, "all would share"),
    ],
)
def test_bad_options_install_nothing(options, kind, match):
    with pytest.raises(kind, match=match):
        install(**options)
    assert dcp.FileSystemWriter is EarlyWriter


def test_an_installation_that_only_torch_save_ran_under_warns(tmp_path):
    with warns("cannot reach code that calls torch.save"), install():
        torch.save(sample_state(), tmp_path / "all.pt")
    with pytest.raises(ZeroDivisionError), install():  # A failure is cause enough.
        raise ZeroDivisionError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "is_idle"), [("pass", True), ("dcp.save({'a': 1}, checkpoint_id='c')", False)]
)
def test_so_does_one_that_lasts_until_the_process_ends(tmp_path, rest, is_idle):
    script = f"import dcp_ext, torch.distributed.checkpoint as dcp; dcp_ext.install(); {rest}"
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert ("install() has ended" in ended.stderr) == is_idle


@pytest.mark.slow
def test_importing_patches_nothing():
    script = (
        "import torch.distributed.checkpoint as dcp\n"
        "find = lambda: (dcp.FileSystemWriter, dcp.state_dict_saver._save_state_dict)\n"
        "before = find()\n"
        "from dcp_ext import Checkpointer, TrainState, install\n"
        "assert find() == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
