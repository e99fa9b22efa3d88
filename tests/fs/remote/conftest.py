import pytest

from dcp_ext.fs.remote.retries import LIMITS


@pytest.fixture
def place(request, services):
    """A new path on the service that the test's parameter names."""
    return services.place(request.param)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(LIMITS, "first_pause", 0.002)
    monkeypatch.setattr(LIMITS, "longest_pause", 0.02)
