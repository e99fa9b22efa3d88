"""What the audit says in words."""

import pytest

from tests.audit_logs import end, findings_in, read, start, summary_of, write_log

GB = 10**9
LOCAL = "Every rank read only its own files."
SAVE = start(operation="save")

# The records of rank 0 and of rank 1, and all that is to be said about them.
CASES = {
    "local": ([start(), *read(0, GB, "own file"), end()], [start(), end()], [LOCAL]),
    "foreign": (
        [start(), end()],
        [start(), *read(0, 21 * GB // 10, "no own copy"), end()],
        [
            "Rank 1 read 2.1 GB from rank 0's file because it stored no copy, or cannot see its "
            "own (largest key: 'w')."
        ],
    ),
    "overfetch": (
        [start(), read(0, 3 * GB, "own file")[0], read(0, GB, "own file")[1], end()],
        [start(), end()],
        ["The ranks fetched 3 GB to get 1 GB.", LOCAL],
    ),
    "fallback, retries and a cast": (
        [start(), *read(0, 9, "own file", fallback_bytes=7, cast="a to b"), end(retries=1)],
        [start(), end(retries=4)],
        [
            "Rank 0 took 7 B from the fallback",
            "Storage requests were retried 5 times, most often by rank 1 on node (4).",
            LOCAL,
            "The load cast 1 item from a to b.",
        ],
    ),
    "straggler": (
        [start(), end()],
        [start(host="slow"), end(phases={"read": 8})],
        ["Rank 1 on slow spent 8 s in its read phase, against a median of 1 s", LOCAL],
    ),
    "latecomer": (
        [start(), end(phases={"plan": 31})],
        [start(), end(phases={"plan": 1})],
        ["Rank 1 on node came to planning 30 s after the others", LOCAL],
    ),
    "failed": (
        [start(), end("abandoned")],
        [start(), end("failed", error="OSError: full")],
        ["Rank 1 failed: OSError: full", "Rank 0 stopped, because"],
    ),
    "killed": ([start(), end()], [start()], ["Rank 1 logged no end"]),
    "missing": ([start(world_size=9), end()], [], ["Ranks 1-8 left no log"]),
    "uncommitted": ([SAVE, end("written")], [SAVE, end("written")], ["No rank logged a commit"]),
    "lopsided": (
        [SAVE, *read(0, GB, None, raw_bytes=2 * GB), end("committed")],
        [SAVE, end("written")],
        ["Rank 0 wrote 1 GB, against a median of 0 B", "Compression stored 2 GB in 1 GB: 50%."],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_stands_out_is_said_and_nothing_else(tmp_path, case):
    *logs, expected = CASES[case]
    for rank, records in enumerate(logs):
        write_log(tmp_path, rank, records)
    said = findings_in(tmp_path)
    assert [text[: len(each)] for text, each in zip(said, expected, strict=True)] == expected


def test_waiting_for_the_others_does_not_make_the_committing_rank_the_slowest(tmp_path):
    write_log(tmp_path, 0, [SAVE, end("committed", {"write": 1, "wait": 8, "commit": 1})])
    write_log(tmp_path, 1, [SAVE, end("written", {"plan": 1, "write": 8})])
    [operation] = summary_of(tmp_path)["operations"]
    assert (operation["slowest"]["rank"], operation["slowest"]["phase"]) == (1, "write")


def test_a_failed_attempt_is_not_mixed_into_the_next_one(tmp_path):
    for number, second in enumerate((0, 30)):
        for rank in (0, 1):
            began = start(time=f"2026-01-01T00:00:{second:02}+00:00", world_size=1)
            write_log(tmp_path, rank, [began, end("failed", error=str(number))], f"{number}{rank}")
    assert [each["findings"][0]["text"] for each in summary_of(tmp_path)["operations"]] == [
        "Ranks 0-1 failed: 0",
        "Ranks 0-1 failed: 1",
    ]
