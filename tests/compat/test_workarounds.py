"""Why each workaround is needed, shown on stock's classes. If one fails, torch has changed."""

import collections
import dataclasses
import functools
import pickle
import threading
from concurrent.futures import Future

import pytest
import torch
import torch.distributed.checkpoint as dcp
import zstandard
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta

from dcp_ext import CheckpointWriter
from dcp_ext.compat import workarounds
from tests.support import bits, loaded, sample_state


class Spy:
    """Notes the arguments of the hooks that it is told to watch."""

    def __init__(self, owner, *hooks):
        self.calls = collections.defaultdict(list)
        for name in hooks:
            setattr(owner, name, self._watching(name, getattr(owner, name)))

    def _watching(self, name, hook):
        @functools.wraps(hook)
        def call(*args, **kwargs):
            self.calls[name].append([*args, *kwargs.values()])
            return hook(*args, **kwargs)

        return call


@pytest.fixture
def saved(tmp_path):
    dcp.save({"w": torch.arange(4.0)}, checkpoint_id=tmp_path)
    return tmp_path


def test_1_a_planner_gets_the_very_objects_that_storage_returns_and_never_the_storage(saved):
    meta, metadata = StorageMeta(), dcp.FileSystemReader(saved).read_metadata()
    writer, reader = dcp.FileSystemWriter(saved / "new"), dcp.FileSystemReader(saved)
    writer.storage_meta, reader.read_metadata = lambda: meta, lambda: metadata
    saver, loader = dcp.DefaultSavePlanner(), dcp.DefaultLoadPlanner()
    spies = [Spy(planner, "set_up_planner") for planner in (saver, loader)]
    dcp.save({"w": torch.ones(4)}, storage_writer=writer, planner=saver)
    dcp.load({"w": torch.ones(4)}, storage_reader=reader, planner=loader)
    for spy, carrier in zip(spies, (meta, metadata), strict=True):
        [(state_dict, received, is_coordinator)] = spy.calls["set_up_planner"]
        assert received is carrier
        assert (type(state_dict), is_coordinator) == (dict, True)


def test_1_a_context_is_not_pickled_with_its_carrier():
    workarounds.attach(metadata := Metadata({}), threading.Event())
    assert workarounds.attached(metadata, threading.Event)
    assert not workarounds.attached(pickle.loads(pickle.dumps(metadata)), threading.Event)


def test_2_dcp_buries_the_error_of_read_metadata_and_the_stack_shows_who_calls(tmp_path):
    reader, answers = dcp.FileSystemReader(tmp_path), []

    def read_metadata():
        answers.append(workarounds.called_by_dcp_load())
        raise LookupError("the cause")

    reader.read_metadata = read_metadata
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load({}, storage_reader=reader)
    with pytest.raises(LookupError):
        reader.read_metadata()
    assert (type(caught.value.failures[0][0]), answers) == (AssertionError, [True, False])


def save_twice_with_stocks_cache(path, kind):
    """The calls that the second save's writer got."""

    class Planner(dcp.DefaultSavePlanner):
        pass

    Planner.__name__ = f"planner for {path}"  # Stock's cache goes by this.
    for name in ("first", "second"):
        writer = kind(path / name)
        spy = Spy(writer, "prepare_global_plan", "write_data")
        dcp.save(sample_state(), storage_writer=writer, planner=Planner(enable_plan_caching=True))
    return spy.calls


def test_3_stocks_cached_plan_comes_with_an_earlier_saves_storage_data(tmp_path):
    [(plan, _)] = save_twice_with_stocks_cache(tmp_path, CheckpointWriter)["write_data"]
    first = dcp.FileSystemReader(tmp_path / "first").read_metadata()
    assert plan.storage_data.save_id.encode() in zstandard.decompress(first.dcp_ext["manifest"])
    assert loaded(sample_state(), tmp_path / "second") == bits(sample_state())


def test_4_stocks_plan_cache_outlives_the_planner(tmp_path):
    [[[plan]]] = save_twice_with_stocks_cache(tmp_path, dcp.FileSystemWriter)["prepare_global_plan"]
    assert (plan.usable, plan.items) == (False, [])


def test_5_a_writer_hears_nothing_of_a_planners_failure(tmp_path):
    writer, planner = dcp.FileSystemWriter(tmp_path), dcp.DefaultSavePlanner()
    hooks = [name for name in vars(dcp.StorageWriter) if not name.startswith("_")]
    spy = Spy(writer, *hooks)
    planner.finish_plan = lambda plan: (spy.calls.clear(), 1 / 0)
    with pytest.raises(dcp.CheckpointException):
        dcp.save({"w": torch.ones(4)}, storage_writer=writer, planner=planner)
    assert not spy.calls


def test_5_an_async_save_has_a_thread_of_its_own_that_ends_with_it(tmp_path):
    writer, threads = dcp.FileSystemWriter(tmp_path), []
    writer.storage_meta = lambda: threads.append(threading.current_thread())
    dcp.async_save({"w": torch.ones(4)}, storage_writer=writer, no_dist=True).result()
    threads[0].join(60)
    assert threads[0].name.startswith(workarounds._ASYNC_SAVE_THREAD)
    assert not threads[0].is_alive()


def test_6_stock_has_one_location_for_an_index_and_finds_one_that_a_planner_adds(saved):
    class Redirecting(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            [item], locations = plan.items, self.metadata.storage_data
            location = locations.pop(item.storage_index)
            index = workarounds.redirected(item.storage_index, location, self.metadata)
            return dcp.LoadPlan([dataclasses.replace(item, storage_index=index)])

    dcp.load(state := {"w": torch.zeros(4)}, checkpoint_id=saved, planner=Redirecting())
    assert state["w"].tolist() == [0, 1, 2, 3]
    copy = workarounds.CopyIndex(original := MetadataIndex("w", [0]), MetadataIndex("alias", [0]))
    assert (copy, pickle.loads(pickle.dumps(copy))) == (original, copy.alias)


def test_7_stocks_reader_casts_unchecked_between_hooks_that_it_finds_on_the_instance(tmp_path):
    dcp.save({"w": torch.tensor([1e30])}, checkpoint_id=tmp_path)
    planner, state = dcp.DefaultLoadPlanner(), {"w": torch.zeros(1, dtype=torch.half)}
    spy = Spy(planner, "finish_plan", "resolve_tensor", "commit_tensor")
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    assert [*spy.calls] == ["finish_plan", "resolve_tensor", "commit_tensor"]
    assert state["w"].isinf().all()


def test_8_stock_rebuilds_containers_although_no_tensor_is_sharded():
    planner, state = dcp.DefaultSavePlanner(flatten_state_dict=False), {"lr": {1: 0.1}}
    planner.set_up_planner(state)
    assert planner.state_dict == {"lr": {"1": 0.1}}
    with workarounds.lean_flattening(planner, False):
        planner.set_up_planner(state)
    assert planner.state_dict is state


def test_9_saves_and_loads_look_their_storage_and_their_steps_up_where_install_patches(
    tmp_path, monkeypatch
):
    patched = [*workarounds.funnels()]
    for module in workarounds.storage_namespaces():
        patched += (module, "FileSystemWriter"), (module, "FileSystemReader")
    assert all(callable(getattr(owner, name)) for owner, name in patched)
    reached = []
    for owner, name in workarounds.funnels():
        monkeypatch.setattr(
            owner, name, lambda *_, name=name, **__: reached.append(name) or Future()
        )
    dcp.save({}, checkpoint_id=tmp_path)
    dcp.load({}, checkpoint_id=tmp_path)
    dcp.async_save({}, checkpoint_id=tmp_path, no_dist=True)
    assert reached == ["_save_state_dict", "_load_state_dict", "execute_save"]
