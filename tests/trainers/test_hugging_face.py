"""`attach` on Hugging Face's `Trainer`. The jobs make the assertions, on their ranks."""

import json

import pytest

from tests.cli.support import run
from tests.support import warns
from tests.trainers.launch import run_job

pytestmark = pytest.mark.slow


def run_trainer(name, *args, ranks=1):
    return run_job(ranks, "hugging_face_jobs", name, *args)


@pytest.mark.parametrize(
    "variant",
    [
        "evaluation at each epoch's end",
        "a stream that is read twice",
        "an order from the global generator",
        "a sampler that keeps the epoch",
    ],
)
def test_a_job_that_is_stopped_at_every_step_ends_as_an_unbroken_one(tmp_path, variant):
    run_trainer("resumes_from_every_step", tmp_path, variant)


@pytest.mark.parametrize(
    "name",
    [
        "goes_on_when_max_steps_is_raised",
        "restores_the_gradient_scaler",
        "keeps_and_loads_the_best_step",
        "loads_the_best_step_of_a_run_that_was_moved",
        "saves_its_last_step_unless_it_never_saves",
        "renames_nothing_for_a_mistyped_checkpoint",
        "stops_early_as_an_unbroken_job",
        "options_win",
        "warns_of_a_metric_that_is_never_logged",
        "keeps_the_best_step_by_a_metric_that_a_callback_adds",
        "overlaps_its_snapshots",
        "resumes_from_a_named_step",
        "runs_hooks_of_subclasses_and_callbacks",
        "outlasts_a_signal_to_its_workers",
        "warns_of_another_global_batch",
        "refuses",
    ],
)
def test_an_attached_trainer(tmp_path, name):
    run_trainer(name, tmp_path)


def test_ranks_go_back_past_a_step_whose_weights_are_damaged(tmp_path):
    run_trainer("goes_back_past_a_damaged_step", tmp_path, {"num_train_epochs": 3}, ranks=2)


@pytest.mark.parametrize("root", [None, "elsewhere"])
def test_the_trainers_own_folders_are_taken_over_and_never_deleted(tmp_path, root):
    run_trainer("takes_over_the_trainers_folders", tmp_path, root)


def test_a_run_on_s3_goes_from_2_ranks_to_4_and_its_best_step_is_exported(tmp_path, services):
    place = services.place("s3")
    first = run_trainer("train_on_storage", tmp_path / "first", place, 2, 3, ranks=2)
    with warns("RNG state for 2 of these 4 ranks", "lowest saving rank"):
        second = run_trainer("train_on_storage", tmp_path / "second", place, 1, 6, ranks=4)
    options = [f"--storage-option={k}={json.dumps(v)}" for k, v in place.options.items()]
    run("convert", place.url, tmp_path / "best", "--format=hf", "--step=best", *options)

    (_, _, when_stopped, best), *_ = first
    assert all(when_resumed == when_stopped for _, when_resumed, _, _ in second)
    assert sorted(sample for samples, *_ in first + second for sample in samples) == [*range(48)]
    assert run_trainer("weights_in", tmp_path / "best") == [best]
