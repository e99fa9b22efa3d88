import pytest

from tests.cli.support import save_samples
from tests.ranks import run_ranks


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """Shared, so a test copies what it changes."""
    folder = tmp_path_factory.mktemp("samples")
    run_ranks(2, save_samples, folder)
    return folder
