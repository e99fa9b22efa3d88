"""`attach` on Lightning's `Trainer`. The jobs make the assertions, on their ranks."""

import pytest

from tests.support import warns
from tests.trainers.launch import run_job

pytestmark = pytest.mark.slow


def run_trainer(name, *args, ranks=1):
    return run_job(ranks, "lightning_jobs", name, *args)


@pytest.mark.parametrize(
    "variant",
    [
        "a shuffled loader",
        "a loader with a generator",
        "workers",
        "a stateful loader",
        "a stream",
        "a stateful stream",
        "manual optimization",
        "a hook at each epoch's start",
        "a hook that adds a parameter group",
        "scheduled accumulation",
        "stochastic weight averaging",
        "a backbone that is unfrozen",
        "averaged weights and a gradient scaler",
    ],
)
def test_a_job_that_is_stopped_at_every_step_ends_as_an_unbroken_one(tmp_path, variant):
    run_trainer("resumes_from_every_step", tmp_path, variant)


@pytest.mark.parametrize(
    "name",
    [
        "goes_on_when_max_steps_is_raised",
        "keeps_and_loads_the_best_steps",
        "loads_the_best_step_of_a_run_that_was_moved",
        "saves_its_last_step_unless_it_never_saves",
        "keeps_its_best_step_beside_a_better_one_that_it_passed_over",
        "does_not_resume_from_an_export_of_the_best_step",
        "does_not_take_over_an_export",
        "takes_over_files_in_folders_and_warns_of_useless_ones",
        "warns_of_a_metric_that_is_never_logged",
        "ranks_a_step_only_by_a_metric_that_is_its_own",
        "stops_early_as_an_unbroken_job",
        "options_win",
        "resumes_from_a_named_step",
        "takes_over_lightnings_files",
        "runs_the_modules_hooks",
        "outlasts_a_signal_to_its_workers",
        "warns_of_lost_gradients",
        "warns_of_another_global_batch",
        "catches_sigterm_only_in_each_fit",
        "resumes_from_slurms_requeue",
        "refuses",
    ],
)
def test_an_attached_trainer(tmp_path, name):
    run_trainer(name, tmp_path)


@pytest.mark.parametrize("variant", ["a stateful loader", "a stateful loader for each rank"])
def test_each_rank_gets_its_own_loader_back(tmp_path, variant):
    run_trainer("resumes_from_every_step", tmp_path, variant, ranks=2)


def test_ranks_resume_with_a_weight_of_which_each_has_written_a_part(tmp_path):
    run_trainer("resumes_with_a_weight_that_ranks_share", tmp_path, ranks=2)


def test_under_fsdp_an_epochs_hook_takes_effect_once(tmp_path):
    run_trainer("resumes_a_sharded_model_with_a_hook_at_each_epochs_start", tmp_path, ranks=2)


def test_a_step_of_fsdp_is_evaluated_without_it_but_resumed_only_with_it(tmp_path):
    run_trainer("loads_weights_under_another_strategy", tmp_path, ranks=2)


@pytest.mark.parametrize("loader", ["plain", "stateful"])
def test_on_other_ranks_no_sample_is_skipped_or_repeated(tmp_path, loader):
    first = run_trainer("train_until", tmp_path, loader, 2, 3, ranks=2)
    with warns("RNG state for 2 of these 4 ranks", "lowest saving rank"):
        second = run_trainer("train_until", tmp_path, loader, 1, 6, ranks=4)
    assert all(when_resumed == first[0][2] for _, when_resumed, _ in second)
    assert sorted(sample for samples, *_ in first + second for sample in samples) == [*range(48)]
