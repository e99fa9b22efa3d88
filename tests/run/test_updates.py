"""`updates` fetches a step while an engine serves, and changes the state only in `apply`."""

import copy
import shutil
from warnings import catch_warnings, simplefilter

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dcp_ext import (
    Checkpointer,
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    TrainState,
    stream_weights,
)
from tests.deltas import drifting, policy, publish
from tests.full_state.test_transformers import tensors_in, tiny
from tests.ranks import run_ranks
from tests.support import bits, bytes_read, data_files, flip_bit, our_warnings, warns

MiB = 1 << 20
MOVING = ["count", "model.cube", "model.large"]
ALL = sorted([*MOVING, "model.frozen"])


def bytes_to_apply(update):
    with bytes_read() as counts:
        update.apply()
    return sum(counts)


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
def test_an_update_touches_nothing_until_apply_which_reads_nothing(tmp_path, options):
    updates, held = Checkpointer(tmp_path).updates(state := policy(999)), 999
    for step, changed in ((1, ALL), (2, MOVING), (3, ALL)):
        publish(tmp_path, [step], max_deltas=1, **options)
        update = next(updates)
        assert (update.step, update.changed, bits(state)) == (step, changed, bits(policy(held)))
        assert (bytes_to_apply(update), bits(state)) == (0, bits(policy(held := step)))
        update.apply()
        assert bits(state) == bits(policy(step))


@pytest.mark.parametrize("wrap", [TrainState, lambda model: model])
def test_a_model_that_was_built_in_inference_mode_is_updated(tmp_path, wrap):
    def net():
        return nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512))

    trained, served = net(), torch.inference_mode()(net)()
    updates = Checkpointer(tmp_path).updates({"model": wrap(served)})
    with Checkpointer(tmp_path, max_deltas=2) as published:
        for step in (1, 2):
            trained[0].weight.data[step] += 1
            published.save(step, {"model": wrap(trained)})
            next(updates).apply()
            assert bits(served.state_dict()) == bits(trained.state_dict())


def test_an_update_that_is_not_applied_is_superseded(tmp_path):
    updates, taken = Checkpointer(tmp_path).updates(state := policy(999), timeout=0), []
    for step in (1, 2, 3):
        publish(tmp_path, [step])
        taken.append(next(updates))
        if step == 1:
            taken[0].apply()
    with pytest.raises(CheckpointError, match="superseded"):
        taken[1].apply()
    assert (list(updates), bits(state)) == ([], bits(policy(1)))
    shutil.rmtree(tmp_path)
    taken[2].apply()
    assert bits(state) == bits(policy(3))


def test_a_tensor_that_changes_before_apply_is_loaded_whole_and_reported(tmp_path):
    updates = Checkpointer(tmp_path).updates(state := policy(999))
    for step in (1, 2):
        publish(tmp_path, [step])
        update = next(updates)
        state["model"]["frozen"][0, 0] += 1
        update.apply()
    assert (update.changed, bits(state)) == (ALL, bits(policy(2)))


def large(step):
    return {"weight": torch.full([5 * MiB], float(step))}


def test_a_step_beyond_the_limit_is_read_by_apply_or_gives_way_to_the_newest(tmp_path):
    trainer = Checkpointer(tmp_path, keep_last=1, sync_files=False)
    updates = Checkpointer(tmp_path, memory_limit=16 * MiB).updates(state := large(0), timeout=0)
    trainer.save(1, large(1))
    assert bytes_to_apply(next(updates)) > 20 * MiB
    trainer.save(2, large(2))
    update = next(updates)
    trainer.save(3, large(3))
    update.apply()
    assert update.step == 3
    assert torch.equal(state["weight"], large(3)["weight"])

    trainer.save(4, large(4))
    flip_bit(data_files(tmp_path / "checkpoint-4")[0], MiB)
    with pytest.raises(CorruptCheckpointError, match="Every step"):
        next(updates).apply()


def test_changes_that_do_not_fit_the_limit_decoded_are_applied_too(tmp_path):
    trainer = Checkpointer(tmp_path, max_deltas=1)
    updates = Checkpointer(tmp_path, memory_limit=16 * MiB).updates(state := policy(999, rows=6000))
    trainer.save(0, policy(0, rows=6000))
    next(updates).apply()
    trainer.save(10, saved := policy(10, rows=6000))  # 1.5 million changes, or 27 MB
    assert (trainer.report.base_step, bytes_to_apply(next(updates))) == (0, 0)
    assert bits(state) == bits(saved)


def test_damage_is_found_before_the_state_is_touched(tmp_path):
    publish(tmp_path, [1], max_deltas=0)
    updates = Checkpointer(tmp_path).updates(state := policy(999), timeout=0)
    flip_bit(data_files(tmp_path / "checkpoint-1")[0], MiB)
    with warns("stays as it is"), pytest.raises(CorruptCheckpointError):
        next(updates)
    assert bits(state) == bits(policy(999))


def two_layers(step, *, tied, dtype=torch.bfloat16):
    model = nn.Sequential(*(nn.Linear(200, 200, bias=False, dtype=dtype) for _ in range(2)))
    for layer in model:
        layer.weight.data.copy_(drifting(step, 200, 200))
    if tied:
        model[1].weight = model[0].weight
    return model


def hands_out_copies(model):
    def cast(_, state_dict, prefix, metadata):
        state_dict.update({key: each.bfloat16() for key, each in state_dict.items()})

    model.register_state_dict_post_hook(cast)
    return model


@pytest.mark.parametrize(
    ("saves_tied", "model", "warnings"),
    [
        (True, two_layers(99, tied=True), 0),
        (True, two_layers(99, tied=False), 0),
        (False, hands_out_copies(two_layers(99, tied=False, dtype=torch.float32)), 0),
        (False, two_layers(99, tied=True), 1),
        (False, two_layers(99, tied=False, dtype=torch.float32), 1),
    ],
    ids=["tied", "untied", "copies", "tied only here", "another dtype"],
)
def test_a_module_takes_the_differences_or_is_told_once(tmp_path, saves_tied, model, warnings):
    trainer = Checkpointer(tmp_path, max_deltas=9)
    updates = Checkpointer(tmp_path).updates({"net": TrainState(model)})
    with our_warnings() as messages:
        for step in range(5):
            trained = two_layers(step, tied=saves_tied, dtype=torch.float32)
            trainer.save(step, {"net": TrainState(trained, dtype=torch.bfloat16)})
            assert trainer.report.base_step == (step - 1 if step else None)
            update = next(updates)
            assert update.changed == ["net.model.0.weight", "net.model.1.weight"]
            assert bool(bytes_to_apply(update)) == bool(warnings and step)
            assert all(torch.equal(each.weight.float(), trained[0].weight) for each in model)
    assert ["loaded whole at every step" in each for each in messages] == [True] * warnings


def test_targets_may_be_views_of_a_fused_buffer(tmp_path):
    fused = torch.zeros(90, 140, dtype=torch.bfloat16)
    trainer = Checkpointer(tmp_path, max_deltas=9)
    updates = Checkpointer(tmp_path).updates({"q": fused[:, :70], "k": fused[:, 70:]})
    for step in range(3):
        q, k = drifting(step, 90, 70), drifting(step // 2, 90, 70, seed=1)
        trainer.save(step, {"q": q, "k": k})
        update = next(updates)
        assert (update.changed, bytes_to_apply(update)) == (["q"] if step == 1 else ["k", "q"], 0)
        assert bits(fused) == bits(torch.cat([q, k], 1))


def train_and_update(rank, root):
    updates = Checkpointer(root).updates(state := policy(999, 1))
    with Checkpointer(root, max_deltas=1) as trainer:
        for step, changed in ((1, ALL), (2, MOVING), (3, ALL)):
            before = bits(state)
            trainer.save(step, policy(step, 0))
            dist.barrier()
            update = next(updates)
            assert (update.changed, bits(state)) == (changed, before)
            assert (bytes_to_apply(update), bits(state)) == (0, bits(policy(step, 1)))
    with pytest.raises(ValueError, match="only a shard"):
        stream_weights(update)


@pytest.mark.slow
def test_ranks_of_another_layout_hold_full_steps_and_deltas(tmp_path):
    run_ranks(2, train_and_update, tmp_path)


@pytest.mark.slow
def test_an_engine_gets_only_the_changed_tensors_under_the_names_of_the_files(tmp_path):
    model, engine = tiny("mixtral", tie_word_embeddings=True), {}
    trainer = Checkpointer(tmp_path / "run", max_deltas=9)
    updates = Checkpointer(tmp_path / "run").updates()
    experts = {f"model.layers.1.block_sparse_moe.experts.{n}.w2.weight" for n in range(4)}
    changes = {
        "model.norm.weight": None,
        "model.layers.1.mlp.experts.down_proj": experts,
        "lm_head.weight": {"model.embed_tokens.weight"},
    }
    for step, (key, names) in enumerate(changes.items()):
        model.get_parameter(key).data += 1
        trainer.save(step, {"net": TrainState(model, dtype=torch.bfloat16)})
        changed = dict(stream_weights(next(updates)))
        assert changed.keys() == (names or changed.keys())
        assert all(changed[name].data_ptr() == engine[name].data_ptr() for name in names or ())
        engine |= changed
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    assert bits(engine) == tensors_in(tmp_path / "theirs")


def test_without_a_state_it_needs_a_train_state(tmp_path):
    publish(tmp_path, [1])
    with pytest.raises(StateMismatchError, match="no TrainState"):
        next(Checkpointer(tmp_path).updates())


def swap_data(tensor):
    """As `Module.to` does to a parameter."""
    tensor.data = tensor.data.clone()


def resize_storage(tensor):
    """Engines free and regain their weights' memory in this way."""
    storage = tensor.untyped_storage()
    storage.resize_(2 * storage.nbytes())


@pytest.mark.parametrize("move", [swap_data, resize_storage])
@pytest.mark.parametrize("moved_at", [1, 2], ids=["full step", "delta"])
def test_a_tensor_may_get_other_memory_between_fetch_and_apply(tmp_path, move, moved_at):
    state = policy(999)
    state["model"]["large"] = tensor = state["model"]["large"].clone()  # which may be resized
    updates = Checkpointer(tmp_path).updates(state)
    for step in (1, 2, 3):
        publish(tmp_path, [step])
        update = next(updates)
        if step == moved_at:
            move(tensor)
        assert bool(bytes_to_apply(update)) == (step == moved_at)
        assert bits(copy.deepcopy(state)) == bits(policy(step))  # numpy would fix its size.


def test_a_tensor_that_was_replaced_since_the_fetch_is_not_left_stale_silently(tmp_path):
    publish(tmp_path, [1])
    update = next(updates := Checkpointer(tmp_path).updates(state := policy(999)))
    state["model"]["large"] = state["model"]["large"].clone()
    with pytest.raises(StateMismatchError, match=r"other tensors for 'model\.large'"):
        update.apply()
    publish(tmp_path, [2])
    next(updates).apply()
    assert bits(state) == bits(policy(2))


def test_a_held_step_is_cast_without_a_warning_from_torch(tmp_path):
    Checkpointer(tmp_path).save(1, {"weight": (saved := drifting(1, 60, 60))})
    update = next(Checkpointer(tmp_path).updates(state := {"weight": torch.zeros(60, 60)}))
    torch.set_warn_always(True)
    try:
        with catch_warnings(record=True) as caught:
            simplefilter("always")
            update.apply()
    finally:
        torch.set_warn_always(False)
    assert (caught, bits(state["weight"])) == ([], bits(saved.float()))


def stream_with_a_wrong_key(update):
    with pytest.raises(StateMismatchError):
        stream_weights(update, key="other")


@pytest.mark.parametrize(
    "miss",
    [
        lambda update: update.apply(),
        stream_weights,
        lambda update: next(stream_weights(update)),
        stream_with_a_wrong_key,
    ],
    ids=["only applied", "never started", "stopped early", "failed"],
)
def test_changes_come_again_until_a_stream_of_them_has_ended(tmp_path, miss):
    model, trainer = nn.Linear(60, 60), Checkpointer(tmp_path, max_deltas=9)
    updates = Checkpointer(tmp_path).updates()

    def update_of(step, changed):
        changed.data[0] += 1
        trainer.save(step, {"net": TrainState(model)})
        return next(updates)

    def streamed(update):
        return bits(dict(stream_weights(update)))

    assert streamed(update_of(1, model.bias)) == bits(dict(model.state_dict()))
    miss(missed := update_of(2, model.weight))
    update = update_of(3, model.bias)
    assert streamed(update) == streamed(update) == bits(dict(model.state_dict()))
    with pytest.raises(CheckpointError, match="no longer holds step 2"):
        stream_weights(missed)
    assert streamed(update_of(4, model.bias)) == bits({"bias": model.bias.data})
