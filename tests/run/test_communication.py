"""How often and how much a Checkpointer's ranks talk, counted where they call torch."""

import contextlib
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_ext import Checkpointer, CheckpointError, TrainState
from dcp_ext.distributed.collective import Collectives
from dcp_ext.distributed.store import StoreChannel
from tests.layouts import cpu_mesh, state_of, trained
from tests.ranks import run_ranks
from tests.support import bits, weights

COLLECTIVES = ["gather_object", "scatter_object_list", "broadcast_object_list", "all_gather_object"]
COLLECTIVES += ["all_reduce", "barrier"]


@contextlib.contextmanager
def rounds():
    """For each collective or wait in the Store, the bytes that this rank has given it."""
    sizes = []

    def counting(function):
        def call(*arguments, **named):
            is_ours = bool(arguments) and isinstance(arguments[0], Collectives)
            sizes.append(len(pickle.dumps(arguments[1:])) if is_ours else 0)
            return function(*arguments, **named)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in COLLECTIVES:
            patch.setattr(dist, name, counting(getattr(dist, name)))
        for name in ("add", "gather", "broadcast", "scatter"):
            patch.setattr(Collectives, name, counting(getattr(Collectives, name)))
        for name in ("vote", "get", "gather", "wait_to_be_last"):
            patch.setattr(StoreChannel, name, counting(getattr(StoreChannel, name)))
        yield sizes


def counted(rank, root):
    model, optimizer = trained("fsdp2")
    state, counts = {"train": TrainState(model, optimizer), "position": rank}, {}
    with Checkpointer(root, keep_last=1, max_deltas=1) as run:
        run.save(0, state, background=True)
        run.wait()
        for step, background in enumerate((False, False, True), 1):
            with rounds() as counts[f"save {step}"]:
                run.save(step, state, background=background)
                run.wait()
        other = trained("fsdp2", seed=1)
        with rounds() as counts["restore"]:
            assert run.restore({"train": TrainState(*other), "position": None}) == 3
    assert bits(state_of(*other)) == bits(state_of(model, optimizer))
    return {name: len(sizes) for name, sizes in counts.items()}


@pytest.mark.parametrize("kind", ["", pytest.param("file://", marks=pytest.mark.slow)])
def test_a_save_and_a_restore_take_at_most_ten_rounds(tmp_path, kind):
    for counts in run_ranks(3, counted, f"{kind}{tmp_path}"):
        assert counts == {"save 1": 9, "save 2": 9, "save 3": 10, "restore": 10}


def shards(count, seed=0):
    mesh = cpu_mesh(dist.get_world_size())
    wholes = (weights(1 + n % 7, 3, seed=n + seed) for n in range(count))
    return {
        f"w{n}": distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
        for n, whole in enumerate(wholes)
    }


def sent_by_later_saves(rank, root):
    sent = []
    for count in (14, 700):
        with Checkpointer(root / str(count), keep_last=1) as run:
            for step in range(2):
                state = shards(count, step) | {"log": "." * 1000 * step}
                with rounds() as sizes:
                    run.save(step, state)
            sent.append(sum(sizes))
            target = shards(count, 9) | {"log": None}
            dcp.load(target, checkpoint_id=run.path(1))
            assert bits(target) == bits(state)
    return sent


@pytest.mark.slow
def test_a_later_save_sends_nothing_for_each_tensor_and_stock_reads_it(tmp_path):
    for few, many in run_ranks(4, sent_by_later_saves, tmp_path):
        assert many < few + 100


def changing(rank, root, compression):
    forms = [
        lambda seed: shards(8, seed),
        lambda seed: shards(8, seed) | {"count": torch.tensor(seed)},
        lambda seed: shards(8, seed) | {"count": torch.tensor(seed + rank)},
        lambda seed: {key: each.bfloat16() for key, each in shards(9, seed).items()},
        lambda seed: (tied := shards(8, seed)) | {"again": tied["w0"], "too": tied["w6"]},
        lambda seed: dict(list(shards(8, seed).items())[:: 1 if rank else -1]),
        lambda seed: shards(8, seed) if rank == 0 else dict(list(shards(8, seed).items())[1:7]),
    ]
    with Checkpointer(root, keep_last=1, compression=compression) as run:
        for step in range(3 * len(forms)):
            form = forms[step // 3]
            run.save(step, form(step))
            assert run.restore(target := form(99)) == step
            assert bits(target) == bits(form(step))
        with pytest.raises(CheckpointError, match="Cannot save 'w6'"):
            run.save(100, shards(7 if rank else 6))
        run.save(101, shards(8))
        assert run.steps() == [101]


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_state_that_changes_its_form_between_saves_comes_back_right(tmp_path, compression):
    run_ranks(3, changing, tmp_path, compression)


def some_have_optimizers(rank, root):
    def state(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=seed) if rank else None
        return {f"of {rank}": TrainState(model, optimizer)}

    with Checkpointer(root) as run:
        run.save(1, state(1))
        run.restore(target := state(2))
    [restored], [saved] = target.values(), state(1).values()
    assert bits(restored.state_dict()) == bits(saved.state_dict())


def test_a_rank_without_an_optimizer_restores_beside_one_that_has_one(tmp_path):
    run_ranks(2, some_have_optimizers, tmp_path)
