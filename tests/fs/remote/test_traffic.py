"""How many requests and bytes go over the wire, counted at a proxy, and in how much memory."""

import os
import threading
import tracemalloc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.servers import BUCKET, s3_client
from dcp_ext import Checkpointer, CheckpointError
from dcp_ext.engine.resources import Budget
from dcp_ext.fs.remote.upload import part_size
from tests.ranks import run_ranks
from tests.remote.servers import Buffered, web
from tests.support import MiB, bits, blank, load, loaded, save, warns, weights

GiB = 1 << 30
on_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)


def layers(count=40):
    return {f"layer{n}": weights(MiB // 4, seed=n) for n in range(count)} | {"bias": weights(500)}


def fetched(proxy):
    gets = [request for request in proxy.take() if request.method == "GET"]
    return len(gets), sum(request.received for request in gets)


def put_stock(state, place, tmp_path):
    dcp.save(state, checkpoint_id=tmp_path)
    for file in tmp_path.iterdir():
        place.directory().replace(file.name, file.read_bytes())


@pytest.mark.parametrize("place", ["s3", "azure"], indirect=True)
@pytest.mark.parametrize("writer", ["ours", "stock"])
def test_a_load_fetches_what_it_needs_in_few_requests(place, writer, tmp_path):
    state = layers()
    if writer == "stock":
        put_stock(state, place, tmp_path)
    else:
        save(state, place.url, **place.keywords)
    with place.behind_proxy() as (seen, proxy):
        assert loaded(state, seen.url, **seen.keywords) == bits(state)
        count, size = fetched(proxy)
        assert count <= 9
        assert size < 1.01 * 40 * MiB
        bias = {"bias": state["bias"]}
        with warns("no place for 40 of the saved keys"):
            assert loaded(bias, seen.url, **seen.keywords) == bits(bias)
        assert fetched(proxy)[1] < 32 * 1024


def load_third(rank, url, options):
    mesh = init_device_mesh("cpu", (3,))
    state = {"w": distribute_tensor(weights(6000, 1024), mesh, [Shard(0)], src_data_rank=None)}
    return loaded(state, url, storage_options=options, locality="off") == bits(state)


@on_s3
def test_part_of_a_stock_chunk_costs_that_part(place, tmp_path):
    put_stock({"w": weights(6000, 1024)}, place, tmp_path)
    with place.behind_proxy() as (seen, proxy):
        assert all(run_ranks(3, load_third, seen.url, seen.options))
        assert fetched(proxy)[1] < 1.01 * 6000 * 4096


def test_a_users_filesystem_does_not_read_ahead(services):
    place, state = services.place("buffered"), layers(12)
    save(state, place.url)
    Buffered.fetched.clear()
    with warns("no place for 12 of the saved keys"):
        load({"layer3": torch.empty(MiB // 4)}, place.url)
    assert MiB < sum(Buffered.fetched) < 1.05 * MiB


def test_a_server_without_ranges_sends_each_file_once(tmp_path):
    state = layers(30)
    save(state, tmp_path / "run", thread_count=1)
    with web(tmp_path, ranges=False) as site, (site / "run").behind_proxy() as (seen, proxy):
        assert loaded(state, seen.url) == bits(state)
        assert fetched(proxy)[0] == 3  # the metadata, a refused range, and the file


def test_a_web_servers_index_or_guesses_stand_in_for_a_listing(tmp_path):
    dcp.save(layers(1), checkpoint_id=tmp_path / "step 1", use_collectives=False)
    with web(tmp_path, ranges=False) as site:
        assert site.directory().names() == ["step 1"]
    with web(tmp_path, ranges=True) as site:
        assert loaded(layers(1), f"{site.url}/step 1") == bits(layers(1))


def test_a_run_on_a_web_server_without_an_index_is_not_taken_for_an_empty_one(tmp_path):
    Checkpointer(tmp_path / "run").save(5, {"n": 1})
    with web(tmp_path, ranges=False) as site:
        assert Checkpointer(f"{site.url}/run").restore({"n": 0}) == 5
    with web(tmp_path, ranges=True) as site, pytest.raises(CheckpointError, match="no index page"):
        Checkpointer(f"{site.url}/run").restore({"n": 0})


@on_s3
def test_a_listing_has_all_its_pages(place, monkeypatch):
    directory, names = place.directory(), [f"file{n}" for n in range(7)]
    for name in names:
        directory.mark(name)
    monkeypatch.setattr(directory.service.fs, "s3_additional_kwargs", {"MaxKeys": 3})
    assert sorted(directory.names()) == names


@on_s3
def test_a_users_upload_arguments_are_kept(place):
    extra = {"Metadata": {"team": "vision"}, "ContentType": "application/x-test"}
    options = place.options | {"s3_additional_kwargs": extra}
    for name in (*save(layers(9), place.url, storage_options=options).files, ".metadata"):
        key = f"{place.url.rpartition('/')[2]}/{name}"
        head = s3_client(place.port).head_object(Bucket=BUCKET, Key=key)
        tags = {name.lower(): value for name, value in head["Metadata"].items()}
        assert (tags["team"], head["ContentType"]) == ("vision", "application/x-test")


@pytest.mark.parametrize("place", ["s3", "azure"], indirect=True)
def test_one_tensor_travels_over_several_connections(place):
    state = {"huge": weights(10 * MiB)}
    with place.behind_proxy() as (slow, proxy):
        proxy.rate = 10 * MiB
        for operation in (save, load):
            proxy.most_at_once = 0
            operation(state, slow.url, **slow.keywords)
            assert proxy.most_at_once >= 4


@on_s3
def test_an_overwrite_removes_the_old_files_side_by_side(place):
    state = {f"value{n}": n for n in range(12)}
    save(state, place.url, single_file_per_rank=False, **place.keywords)
    with place.behind_proxy() as (slow, proxy):
        proxy.delay = 0.1
        files = save(state, slow.url, **slow.keywords).files
        assert proxy.most_at_once >= 4
    assert sorted(place.directory().names()) == [".metadata", *files]


@on_s3
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_memory_limit_holds(place, compression):
    state, limit = {"huge": weights(24 * MiB)}, 32 * MiB
    target = blank({"huge": state["huge"].double()})  # A cast rules out reading in place.
    save(layers(1), place.url, **place.keywords)  # The client's set-up is not the save's.
    threads = threading.active_count()
    tracemalloc.start()
    try:
        save(state, place.url, memory_limit=limit, compression=compression, **place.keywords)
        kept = tracemalloc.get_traced_memory()[0]
        load(target, place.url, memory_limit=limit, **place.keywords)
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()
    assert kept < 5 * MiB
    assert torch.equal(target["huge"].float(), state["huge"])
    assert threading.active_count() < threads + 8  # those of the event loop's executor


@pytest.mark.parametrize("actual", [70 * GiB, 900 * GiB])
@pytest.mark.parametrize("is_expected", [True, False])
@pytest.mark.parametrize("usual", [5 * MiB, 8 * MiB])
def test_parts_stay_within_the_limits_of_s3_and_gcs(actual, is_expected, usual):
    sizes, left = [], actual
    while left > 0:
        sizes.append(part_size(usual, actual if is_expected else 0, len(sizes) + 1))
        left -= sizes[-1]
    assert len(sizes) <= 10_000
    assert all(5 * MiB <= size <= 5 * GiB and size % (256 << 10) == 0 for size in sizes)
    assert len(set(sizes)) == 1 or not is_expected


@pytest.mark.parametrize("limit", [16 * MiB, 100 * MiB, 256 * MiB, 8 * GiB])
@pytest.mark.parametrize("threads", [None, 1, 64, 1000])
def test_the_budget_for_downloads_adds_up(limit, threads):
    budget = Budget.of(limit, threads, 1, remote=True)
    assert 2 * (budget.in_flight + budget.threads * budget.scratch_size) <= limit
    assert 0 < budget.threads * budget.task_size <= budget.in_flight


def requests_of_a_new_job(place, steps, options):
    """Its first restore, `info` and save, and its second save."""
    state, counts = {"w": weights(9)}, []
    with place.behind_proxy() as (seen, proxy):
        checkpoints = Checkpointer(seen.url, **options, **seen.keywords)
        for call in (
            lambda: checkpoints.restore(state, 1),
            lambda: checkpoints.restore(state),
            lambda: checkpoints.info(1),
            lambda: checkpoints.save(steps + 1, state),
            lambda: checkpoints.save(steps + 2, state),
        ):
            call()
            counts.append(sum("continuation-token" not in each.path for each in proxy.take()))
    return counts


def requests_with(place, steps, policy, staging):
    """The run is saved to a disk and uploaded, which is quicker."""
    options = {name: steps if number == "all" else number for name, number in policy.items()}
    with Checkpointer(staging, sync_files=False, **options) as checkpoints:
        for step in range(1, steps + 1):
            checkpoints.save(step, {"w": weights(9)})
    files = [str(file.relative_to(staging)) for file in staging.glob("*/*")]
    directory = place.directory()
    directory.for_each(files, lambda name: directory.replace(name, (staging / name).read_bytes()))
    return requests_of_a_new_job(place, steps, options)


@on_s3
@pytest.mark.parametrize("policy", [{}, {"keep_last": "all"}, {"keep_last": 3, "keep_every": 1}])
def test_requests_do_not_grow_with_the_steps_that_are_kept(place, policy, tmp_path):
    many = int(os.environ.get("KEPT_STEPS", 100))
    few, more = (requests_with(place / f"{n}", n, policy, tmp_path / f"{n}") for n in (10, many))
    print(f"10 steps: {few}; {many} steps: {more}")
    assert all(0 < count <= limit for count, limit in zip(more, few, strict=True))
