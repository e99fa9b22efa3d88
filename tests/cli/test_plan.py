"""`plan` against what real ranks read, as the operating system's calls show it."""

import collections
import os
import shutil

import pytest
import torch.distributed.checkpoint as dcp

from tests.cli.support import cannot_run, run, run_json, sharded_state
from tests.layouts import trained_state
from tests.ranks import run_ranks
from tests.support import bits, load, save


def _save_and_watch_loads(rank, layout, folder):
    state = trained_state(layout, width=128)
    save(state, folder / "plain")
    save(state, folder / "zstd", compression="zstd", replicas="rank")
    dcp.save(state, checkpoint_id=folder / "stock")
    ranges, preadv = collections.defaultdict(list), os.preadv

    def watching(file, buffers, offset):
        count = preadv(file, buffers, offset)
        *_, checkpoint, name = os.readlink(f"/proc/self/fd/{file}").split("/")
        if name.endswith(".distcp"):
            ranges[checkpoint, name].append((offset, offset + count))
        return count

    os.preadv = watching
    received = {name: load(state, folder / name).peer_bytes for name in ("plain", "zstd", "stock")}
    seen = collections.defaultdict(collections.Counter)
    for (checkpoint, name), spans in ranges.items():
        end = 0  # A request may cross a small item that another has read. That counts once.
        for start, stop in sorted(spans):
            seen[checkpoint][name] += max(0, stop - max(start, end))
            end = max(end, stop)
    return dict(seen), received


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks"), [("fsdp1", 2), ("fsdp2", 3), ("ddp", 2), ("tp", 2), ("hsdp", 4)]
)
def test_the_figures_equal_what_ranks_read(tmp_path, layout, ranks):
    observed = run_ranks(ranks, _save_and_watch_loads, layout, tmp_path)
    for name in ("plain", "zstd", "stock"):
        planned = run_json("plan", tmp_path / name)["ranks"]
        for plan, (seen, received) in zip(planned, observed, strict=True):
            assert {need["file"]: need["read_bytes"] for need in plan["files"]} == seen[name]
            assert plan["read_bytes"] == seen[name].total()
            for need in plan["files"]:
                assert need["size"] == (tmp_path / name / need["file"]).stat().st_size
            assert plan["peer_bytes"] <= received[name]
            if layout.startswith("fsdp"):
                assert plan["peer_bytes"] == pytest.approx(received[name], rel=0.02)


def _loads_from_own_disk(rank, folder):
    load(state := sharded_state(rank), folder / str(rank))
    assert bits(state) == bits(sharded_state(rank))


def test_a_ranks_list_is_enough_to_load_and_needs_only_the_metadata(tmp_path, samples):
    for rank in range(2):
        (disk := tmp_path / str(rank)).mkdir()
        shutil.copy(samples / "zstd" / ".metadata", disk)
        names = run("plan", disk, "--rank", rank).stdout.splitlines()
        assert names == [".metadata", f"__{rank}_0.distcp"]
        for name in names:
            shutil.copy(samples / "zstd" / name, disk)
    run_ranks(2, _loads_from_own_disk, tmp_path)
    assert "no rank 2" in cannot_run("plan", samples / "zstd", "--rank=2")
    assert "for 2 ranks" in run("plan", samples / "zstd").stdout
