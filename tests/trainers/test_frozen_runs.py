"""Runs that attached trainers have stored must resume in every later release."""

import tarfile
from pathlib import Path

import pytest

from tests.trainers.launch import run_job

FROZEN = Path(__file__).parents[1] / "fixtures" / "trainers-v1.tar.xz"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["hugging-face", "lightning"])
def test_a_frozen_run_ends_as_an_unbroken_one(tmp_path, name):
    with tarfile.open(FROZEN) as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / name
    [resumed] = run_job(1, "frozen_jobs", "weights_by_step", name, tmp_path / "output", root)
    [unbroken] = run_job(1, "frozen_jobs", "weights_by_step", name, tmp_path / "unbroken", None)
    assert [*resumed] == [4, 5, 6, "best"]
    for step, weights in resumed.items():  # The frozen steps were rounded by another processor.
        assert weights == pytest.approx(unbroken[step], abs=1e-5)
