import pytest

from dcp_ext.fs.remote.retries import LIMITS
from tests.remote.servers import Services


@pytest.fixture(scope="package")
def services(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Services(tmp_path_factory.mktemp) as services:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield services


@pytest.fixture
def place(request, services):
    """A new path on the service that the test's parameter names."""
    return services.place(request.param)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(LIMITS, "first_pause", 0.002)
    monkeypatch.setattr(LIMITS, "longest_pause", 0.02)
