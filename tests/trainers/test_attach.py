import inspect
import subprocess
import sys

import pytest
import torch

from dcp_ext import Checkpointer, attach
from dcp_ext.drop_in.options import CheckpointerOptions
from dcp_ext.trainers.trainer_run import Keeping, RunOptions, Step, TrainerRun
from tests.campaigns import trainers


def test_the_options_are_those_of_checkpointer():
    parameters = inspect.signature(Checkpointer).parameters.values()
    named = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    del named["group"]
    assert RunOptions.__annotations__ == CheckpointerOptions.__annotations__ | named


def test_anything_but_a_trainer_is_refused():
    with pytest.raises(TypeError, match=r"not Linear\. In a loop of your own, use Checkpointer"):
        attach(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("keeping", "options", "kept"),
    [
        (Keeping(None, 1, "loss"), {}, [1, 2, 3, 4]),
        (Keeping(1, 1, "loss"), {}, [2, 4]),
        (Keeping(None, 2, "loss", "max"), {"keep_last": 1}, [1, 3, 4]),
        (Keeping(1, 1, "loss", "max"), {"best_by": "other"}, [3, 4]),
        (Keeping(2), {"keep_last": None}, [1, 2, 3, 4]),
    ],
)
def test_options_win_over_the_trainers_retention(tmp_path, keeping, options, kept):
    with TrainerRun(tmp_path, options, keeping).checkpoints as checkpoints:
        for step, loss in enumerate([0.9, 0.1, 0.8, 0.5], start=1):
            checkpoints.save(step, {"step": step}, info={"loss": loss, "other": abs(step - 3)})
        assert checkpoints.steps() == kept


def test_the_path_that_a_trainer_stores_has_no_password_and_still_names_its_step():
    run = TrainerRun("sftp://me:secret@127.0.0.1:1/run/", {"stop_on": ()}, Keeping(None))
    assert "secret" not in run.path_of(3)
    assert run.step_at(run.path_of(3)) == Step(None, 3)


@pytest.mark.slow
def test_no_framework_is_imported_for_attach():
    check = "from dcp_ext import attach; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert not {"transformers", "accelerate", "peft", "lightning"} & {*modules}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", trainers.TRAINERS)
def test_a_trainer_that_is_killed_and_preempted_ends_as_an_unbroken_one(tmp_path, trainer):
    counts = trainers.run(tmp_path, trainer, 2)
    assert counts["SIGKILL in a save"] == counts["SIGTERM in an epoch"] == 1
