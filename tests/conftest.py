import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=80)
settings.load_profile("seeded")

# Workers and ranks already fill the cores, so OpenMP's threads would spin waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides the imported libraries from the garbage collector, which takes 0.4 s to scan them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """Shared by all of a worker's tests, because SeaweedFS takes no data in its first 15 s."""
    from tests.remote.servers import Services  # It imports torch, which reads OMP_NUM_THREADS.

    with Services(tmp_path_factory.mktemp) as services:
        yield services
