"""The commands on a delta. `ls`, `cp` and `prune` on runs are in `tests/run/test_chains.py`."""

import shutil

import pytest
import torch.distributed.checkpoint as dcp

from tests.cli.support import run, run_json
from tests.deltas import policy, save_chain
from tests.support import bits, data_files, flip_bit, load, loaded, save


@pytest.fixture
def chain(tmp_path):
    save_chain(tmp_path / "chain", 3, audit=tmp_path / "log")
    return tmp_path / "chain"


def test_inspect_and_plan_name_the_bases(chain):
    assert run_json("inspect", chain / "2")["bases"] == ["1", "0"]
    assert "this is delta 2 after 0" in run("inspect", chain / "2").stdout
    needed = run("plan", chain / "2", "--rank", 0).stdout.split()
    assert {(chain / "2" / name).resolve() for name in needed} == {
        chain / "2" / ".metadata",
        *chain.glob("*/*.distcp"),
    }


def test_convert_makes_a_checkpoint_that_stock_reads_and_diff_finds_equal(chain, tmp_path):
    run("convert", chain / "2", tmp_path / "whole")
    run("diff", chain / "2", tmp_path / "whole")
    run("diff", chain / "2", chain / "1", code=1)
    shutil.rmtree(chain)
    dcp.load(state := policy(0), checkpoint_id=tmp_path / "whole")
    assert bits(state) == bits(policy(2))


def test_neither_convert_nor_cp_writes_over_a_base_that_it_needs(chain, tmp_path):
    assert "is a base" in run("convert", chain / "2", chain / "0", "--overwrite", code=2).stderr
    assert loaded(policy(0), chain / "2") == bits(policy(2))
    assert "Rename DST" in run("cp", chain / "2", tmp_path / "copy" / "0", code=2).stderr
    assert not (tmp_path / "copy").exists()


def test_verify_finds_damage_in_a_base_and_the_keys_that_it_affects(chain):
    assert run_json("verify", chain / "2")["sound"]
    flip_bit(file := data_files(chain / "0")[0], 5000)
    [damage] = run_json("verify", chain / "2", code=1)["damage"]
    assert (damage["file"], damage["keys"]) == (str(file), ["model.large"])
    shutil.rmtree(chain / "1")
    [damage] = run_json("verify", chain / "2", code=1)["damage"]
    assert "its base '" in damage["problem"]


def test_cp_puts_the_bases_beside_the_copy(chain, tmp_path):
    assert len(run_json("cp", chain / "1", tmp_path / "copy" / "one")["steps"]) == 2
    assert len(run_json("cp", chain / "2", tmp_path / "copy" / "two")["steps"]) == 1
    assert loaded(policy(0), tmp_path / "copy" / "two") == bits(policy(2))
    save(policy(9), tmp_path / "taken" / "0")
    assert "another save" in run("cp", chain / "1", tmp_path / "taken" / "1", code=2).stderr


def test_the_audit_report_counts_what_is_read_from_bases(chain, tmp_path):
    report = load(policy(0), chain / "2", audit=tmp_path / "log")
    assert report.files == ("../0/__0_0.distcp", "../1/__0_0.distcp", "__0_0.distcp")
    operations = run_json("audit", tmp_path / "log")["operations"]
    assert [each["base"] for each in operations] == [None, "0", "1", "1"]
    assert operations[1]["base_bytes"] > 2_000_000 < operations[3]["needed_bytes"]
    assert all(each["level"] == "note" for each in operations[3]["findings"])
    assert "delta of: 1" in run("audit", tmp_path / "log").stdout
