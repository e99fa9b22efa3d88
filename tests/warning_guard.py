"""A pytest plugin that fails a test for each `CheckpointWarning` that it did not expect.

Warnings are recorded and never raised, so the code under test runs as it does for a user, and
nothing can swallow the failure. `run_ranks` and the CLI tests' `run` pass theirs on to the caller.

A test expects a warning with `warns(pattern)` of `tests.support`, or checks what `our_warnings()`
collects. One that may or may not come gets `pytest.mark.filterwarnings("ignore:pattern")`.
"""

import warnings

import pytest

from dcp_ext import CheckpointWarning

_UNEXPECTED = pytest.StashKey[list]()


def divert(record):
    """Hands each of our warnings that passes the filters to `record(text, origin)`."""
    show = warnings.showwarning

    def showwarning(message, category, filename, *others, **options):
        if issubclass(category, CheckpointWarning):
            record(str(message), filename)
        else:
            show(message, category, filename, *others, **options)

    warnings.showwarning = showwarning


def pass_on(text, origin):
    """Gives here a warning that was given out of this process's sight."""
    warnings.warn_explicit(text, CheckpointWarning, origin, 0)


@pytest.hookimpl(wrapper=True, trylast=True)  # inside of pytest's own filters and recording
def pytest_runtest_protocol(item):
    unexpected = item.stash[_UNEXPECTED] = []
    with warnings.catch_warnings():
        divert(lambda text, origin: unexpected.append(f"{origin}: {text}"))
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if unexpected := item.stash.get(_UNEXPECTED, None):
        text = "\n".join(f"Unexpected warning from {each}" for each in dict.fromkeys(unexpected))
        unexpected.clear()
        if report.failed:
            report.sections.append(("Unexpected warnings", text))
        else:
            report.outcome, report.longrepr = "failed", text
            vars(report).pop("wasxfail", None)
    return report
