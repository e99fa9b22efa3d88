"""`dcp-ext audit`: its figures, and the logs that it must cope with."""

import contextlib
import json
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.audit_log import simulate_load
from dcp_ext.tools.audit.history import summarise
from tests.audit_logs import FROZEN, end, read, run_audit, start, summary_of, write_log
from tests.layouts import trained_state
from tests.ranks import run_ranks
from tests.support import load, save


def save_layout(rank, root, layout):
    save(trained_state(layout, width=256), root / "ckpt", audit=root / "log", compression="zstd")


def watched_load(rank, root, layout):
    """The bytes and the reads that the kernel gave this rank, by the writer of the file."""
    state, sizes, requests, preadv = (
        trained_state(layout, width=256),
        Counter(),
        Counter(),
        os.preadv,
    )

    def watching(descriptor, *arguments):
        count = preadv(descriptor, *arguments)
        writer = int(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")).split("_")[2])
        sizes[writer] += count
        requests[writer] += 1
        return count

    os.preadv = watching
    load(state, root / "ckpt", audit=root / "log", thread_count=1)
    return sizes, requests


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "loading"), [("fsdp2", 2), ("ddp", 2), ("fsdp2", 3)])
def test_the_figures_are_those_seen_at_the_filesystem(tmp_path, layout, loading):
    run_ranks(2, save_layout, tmp_path, layout)
    seen = run_ranks(loading, watched_load, tmp_path, layout)
    saved, loaded = summary_of(tmp_path / "log")["operations"]
    assert [rank["written_bytes"] for rank in saved["detail"]["ranks"]] == [
        sum(file.stat().st_size for file in tmp_path.glob(f"ckpt/__{rank}_*")) for rank in (0, 1)
    ]
    for rank, (sizes, requests) in zip(loaded["detail"]["ranks"], seen, strict=True):
        assert {
            source["writer_rank"]: (source["fetched_bytes"], source["requests"])
            for source in rank["sources"]
            if source["requests"]
        } == {writer: (sizes[writer], requests[writer]) for writer in sizes}
    pairs = {(r, w): size for r, (sizes, _) in enumerate(seen) for w, size in sizes.items()}
    cells = loaded["detail"]["cells"]
    assert (
        +Counter({(c["reader"], c["writer"]): c["own_bytes"] + c["foreign_bytes"] for c in cells})
        == pairs
    )
    assert loaded["fetched_bytes"] == sum(pairs.values())
    assert loaded["foreign_bytes"] == sum(size for (r, w), size in pairs.items() if r != w)
    assert (loaded["foreign_bytes"] > 0) == (loading == 3)
    if layout == "ddp":  # What one rank read, the other got from it, but for small copies.
        assert loaded["peer_bytes"] == pytest.approx(loaded["fetched_bytes"], rel=0.2)


def load_what_is_absent(rank, root):
    save({"w": 1}, root / "ckpt")
    with contextlib.suppress(dcp.CheckpointException):
        load({"absent": torch.zeros(1)}, root / "ckpt", audit=root / "log")


def test_ranks_that_fail_before_they_share_an_id_are_one_operation(tmp_path):
    run_ranks(3, load_what_is_absent, tmp_path)
    [operation] = summary_of(tmp_path / "log")["operations"]
    assert (operation["outcome"], operation["world_size"]) == ("failed", 3)
    [finding] = operation["findings"]
    assert finding["text"].startswith("Ranks 0-2 failed: StateMismatchError")


def test_a_log_of_version_1_reads():
    summary = summary_of(FROZEN)
    fields = ("outcome", "world_size", "written_bytes", "fetched_bytes", "foreign_bytes")
    assert [[each[field] for field in fields] for each in summary["operations"]] == [
        ["committed", 2, 1756021 + 1755862, 0, 0],
        ["loaded", 2, 0, 1756021 + 1755862, 0],
        ["loaded", 1, 0, 1756021 + 1755326, 1755326],
        ["failed", 1, 0, 0, 0],
    ]
    assert (summary["version"], summary["omissions"]) == (1, [])
    assert "Rank 0 read 1.76 MB from rank 1's file because the world" in run_audit(FROZEN).stdout


def joined():
    return b"".join(file.read_bytes() for file in sorted(FROZEN.iterdir()))


def interleaved(content):
    """As the loggers of several ranks would write to one file."""
    order = ["start", "file", "key", "end"]
    lines = content.splitlines(keepends=True)
    return b"".join(sorted(lines, key=lambda line: order.index(json.loads(line)["event"])))


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.replace(b"\n", b"\r\n\r\n  \n"),
        lambda content: b"\xef\xbb\xbf" + content.rstrip(),
        lambda content: content.replace(b'"rank"', b'"later": {"field": [1]}, "rank"'),
        lambda content: b'{"version": 1, "event": "later"}\n' + content,
        lambda content: content.replace(b"\n", b" " * 50_000 + b"\n"),  # several chunks
        interleaved,
    ],
)
def test_other_spellings_of_a_log_give_the_same_summary(tmp_path, change):
    (tmp_path / "all.txt").write_bytes(change(joined()))
    assert summary_of(tmp_path / "all.txt") == summary_of(FROZEN)


def test_a_cut_anywhere_is_mentioned_and_the_rest_is_read():
    content = next(FROZEN.glob("*save-rank0*")).read_bytes().rstrip()
    for size in range(content.index(b"\n"), len(content)):
        kept = content[:size]
        summary = summarise([("log", [kept])])
        assert [each.outcome for each in summary.operations] == ["unfinished"]
        is_between_lines = b"\n" in content[size - 1 : size + 1]
        cut = f"Left out 1 line cut off in the middle at log:{len(kept.splitlines())}."
        assert summary.omissions == ([] if is_between_lines else [cut])


def test_a_cut_shows_in_the_terminal_and_the_page(tmp_path):
    (tmp_path / "log.jsonl").write_bytes(joined()[:-20])
    result = run_audit(tmp_path, "--html", tmp_path / "new" / "report.html")
    assert result.exit_code == 0
    assert "cut off" in result.stdout
    assert "cut off" in (tmp_path / "new" / "report.html").read_text()


def test_a_log_given_twice_counts_once():
    twice = summary_of(FROZEN, *FROZEN.iterdir())
    assert twice["operations"] == summary_of(FROZEN)["operations"]
    assert "seen before" in twice["omissions"][0]


def test_values_of_later_releases_are_shown_as_they_are(tmp_path):
    records = [start(operation="copy", world_size=1), *read(1, 5, "whim"), end("x", {"nap": 1})]
    write_log(tmp_path, 0, [*records, {"version": 2, "event": "start"}])
    summary = summary_of(tmp_path, "--html", tmp_path / "report.html")
    [operation] = summary["operations"]
    assert (operation["operation"], operation["outcome"]) == ("copy", "x")
    assert (operation["reasons"], operation["slowest"]["phase"]) == ({"whim": 5}, "nap")
    assert "newer dcp_ext" in summary["omissions"][0]


@pytest.mark.slow
def test_no_value_in_a_field_breaks_the_summary_or_the_page(tmp_path):
    generator = random.Random(0)
    values = [None, -1, 0, 1, 1 << 62, 1e300, float("nan"), "", "failed", "save", [], {}, {"": 0}]
    for _ in range(40):
        records = list(map(json.loads, joined().splitlines()))
        for record in generator.sample(records, 12):
            record[generator.choice(list(record))] = generator.choice(values)
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        result = run_audit(tmp_path, "--html", tmp_path / "report.html")
        assert result.exit_code == 0, result.stderr


def test_detail_is_kept_for_the_last_of_each_kind_or_for_those_chosen():
    def detailed(*options):
        return [bool(each["detail"]) for each in summary_of(FROZEN, *options)["operations"]]

    assert detailed("--last", 1) == [True, False, False, True]
    assert detailed("--operation", "3452") == [False, True, False, False]


@pytest.mark.slow
def test_a_log_and_a_report_on_s3(services):
    place = services.place("s3")
    store, root = fsspec.url_to_fs(place.url, **place.options)
    store.pipe({f"{root}/log/{file.name}": file.read_bytes() for file in FROZEN.iterdir()})
    store.pipe_file(f"{root}/all.jsonl", joined().replace(b"\n", b" " * 50_000 + b"\n"))
    flags = [f"--storage-option={key}={json.dumps(v)}" for key, v in place.options.items()]
    flags += ["--html", f"{place.url}/report.html"]
    for name in ("log/", "all.jsonl"):
        assert summary_of(f"{place.url}/{name}", *flags) == summary_of(FROZEN)
    assert b"<svg" in store.cat_file(f"{root}/report.html")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "no audit log"),
        (["."], "no audit log"),
        (["noise"], "no audit records"),
        ([FROZEN, "--operation", "zz"], "no operation"),
        ([FROZEN, "--html", "log.jsonl"], "a log's name"),
        ([FROZEN, "--html", "."], "Is a directory"),
    ],
)
def test_what_cannot_be_done_is_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noise").write_bytes(random.Random(0).randbytes(1 << 20))
    result = run_audit(*arguments)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout, cause in line) == (2, "", True)


@pytest.mark.slow
def test_memory_does_not_grow_with_keys_or_with_ranks_of_earlier_operations(tmp_path):
    def peak(keys, operations):
        log = tmp_path / f"{keys}-{operations}"
        for number in range(operations):
            simulate_load(log, 128, keys, number=number)
        files = [(file.name, file.read_bytes().splitlines(True)) for file in sorted(log.iterdir())]
        # Twice, as one of the interpreter's own tables may happen to grow meanwhile.
        return min(peak_of(files) for _ in range(2))

    def peak_of(files):
        tracemalloc.start()
        try:
            summarise(files, last=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(4, 2)
    assert max(peak(100, 2), peak(4, 12)) < 1.5 * small


@pytest.mark.parametrize("arguments", [["--help"], ["audit", FROZEN, "--html", "report.html"]])
def test_torch_is_not_imported(tmp_path, arguments):
    arguments = [tmp_path / each if each == "report.html" else each for each in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "dcp_ext", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert ("typer" in imported, "torch" in imported) == (True, False)
