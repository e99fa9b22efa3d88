import random
import threading

import pytest

from dcp_ext.engine.pipeline import Pipeline
from dcp_ext.engine.resources import Budget


def pipeline_of(threads):
    return Pipeline(Budget(threads, task_size=1, in_flight=20))


def append(pipeline, last, file, work):
    """Submits `work` as a file's writer does, to run after that file's previous task."""
    previous = last.get(file)

    def in_turn(_):
        if previous:
            pipeline.wait_for(previous)
        work()

    last[file] = pipeline.submit(in_turn, 1, previous)


def test_a_file_that_stalls_does_not_hold_up_another():
    submitted, finished, last, waited = threading.Event(), threading.Event(), {}, []
    with pipeline_of(2) as pipeline:
        append(pipeline, last, "stalled", lambda: waited.append(finished.wait(30)))
        append(pipeline, last, "quick", submitted.wait)
        for work in (int, int, finished.set):
            append(pipeline, last, "stalled", int)
            append(pipeline, last, "quick", work)
        submitted.set()
    assert waited == [True]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_file_and_all_callbacks_keep_their_order(threads):
    files = random.Random(threads).choices(range(4), k=500)
    written, reported, last = {file: [] for file in files}, [], {}
    with pipeline_of(threads) as pipeline:
        for number, file in enumerate(files):
            append(pipeline, last, file, lambda n=number, f=file: written[f].append(n))
            pipeline.then(lambda n=number: reported.append(n))
    assert reported == list(range(500))
    assert written == {file: [n for n in reported if files[n] == file] for file in files}


def test_a_failure_ends_the_tasks_that_follow_it():
    def fail():
        raise OSError("no space")

    submitted, last, ran, pipeline = threading.Event(), {}, [], pipeline_of(2)
    for work in (submitted.wait, fail, *[lambda: ran.append(1)] * 5):
        append(pipeline, last, "only", work)
    with pytest.raises(OSError, match="no space"), pipeline:
        submitted.set()
    assert not ran
