"""An unexpected warning fails its test, wherever it is given."""

import contextlib
import os
import signal
import threading

import pytest

from dcp_ext import CheckpointWarning
from dcp_ext.errors import warn
from tests.ranks import run_ranks
from tests.support import our_warnings


def warn_on_rank_1(rank, die=False):
    if rank == 1:
        warn("Mind the gap.")
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
    return rank


class Cases:
    """Collected only by the test below."""

    def case_swallowed(self):
        with contextlib.suppress(BaseException):
            warn("Mind the gap.")

    def case_on_a_thread(self):
        thread = threading.Thread(target=warn, args=["Mind the gap."])
        thread.start()
        thread.join()

    def case_on_a_rank(self):
        assert run_ranks(2, warn_on_rank_1) == [0, 1]

    def case_on_a_killed_rank(self):
        run_ranks(2, warn_on_rank_1, True, may_die=True)

    def case_beside_an_expected_one(self):
        with pytest.warns(CheckpointWarning, match="step"):  # noqa: PT031
            warn("Mind the step.")
            warn("Mind the gap.")

    def case_expected(self):
        with pytest.warns(CheckpointWarning, match="gap"):
            run_ranks(2, warn_on_rank_1)
        with our_warnings():
            warn("Mind the gap.")


def test_only_a_test_that_expects_its_warning_passes():
    failures = {}

    class Listener:
        def pytest_runtest_logreport(self, report):
            if report.when == "call":
                failures[report.nodeid.split("::case_")[1]] = report.failed and report.longreprtext

    options = ["-o", "python_classes=Cases", "-o", "python_functions=case_"]
    pytest.main([__file__, *options, "-p", "no:cacheprovider"], plugins=[Listener()])
    here = f"Unexpected warning from {__file__}: Mind the gap."
    on_rank_1 = "Unexpected warning from rank 1: Mind the gap."
    assert failures.pop("on_a_thread") == here.replace(__file__, threading.__file__)
    assert failures == {
        "swallowed": here,
        "on_a_rank": on_rank_1,
        "on_a_killed_rank": on_rank_1,
        "beside_an_expected_one": here,
        "expected": False,
    }
