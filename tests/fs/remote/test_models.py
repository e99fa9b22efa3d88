"""Model directories behind URLs."""

import contextlib
import time
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch.distributed.tensor import DTensor, Shard

from dcp_ext import StorageError, load_full, save_full
from dcp_ext.fs.remote.retries import LIMITS
from tests.fs.remote.test_failures import on_s3
from tests.full_state.test_model_directories import model, spread
from tests.layouts import cpu_mesh
from tests.ranks import run_ranks
from tests.remote.servers import WRITABLE, web
from tests.support import MiB, bits, loaded, weights


@pytest.mark.parametrize("place", WRITABLE, indirect=True)
def test_a_model_goes_to_every_service_and_back(place):
    save_full(place.url, model(), max_shard_size=8 * MiB, **place.keywords)
    load_full(place.url, target := model(1), **place.keywords)
    assert bits(target) == loaded(model(), place.url, **place.keywords) == bits(model())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_model_loads_from_a_web_server(tmp_path, ranges):
    save_full(tmp_path / "model", model(), max_shard_size=8 * MiB)
    with web(tmp_path, ranges=ranges) as site:
        load_full(f"{site.url}/model", target := model(1))
    assert bits(target) == bits(model())


def export(rank, url, options):
    save_full(url, spread(model()), max_shard_size=8 * MiB, storage_options=options)


def fetch(rank, url, options, layout):
    def sharded(whole):
        return spread(whole) if layout == "sharded" else whole

    load_full(url, target := sharded(model(1)), storage_options=options)
    assert bits(target) == bits(sharded(model()))


@on_s3
def test_four_ranks_send_and_fetch_each_byte_once(place):
    (place / "theirs").directory().replace("model.safetensors", save(model()))
    size = sum(each.nbytes for each in model().values())
    with place.behind_proxy() as (seen, proxy):
        run_ranks(4, export, (seen / "ours").url, seen.options)
        assert size < sum(request.sent for request in proxy.take()) < 1.01 * size
        for name in ("ours", "theirs"):
            for layout in ("sharded", "replicated"):
                run_ranks(4, fetch, (seen / name).url, seen.options, layout)
                assert size < sum(request.received for request in proxy.take()) < 1.05 * size
    ours = (place / "ours").directory()
    files = [load(ours.read(name)) for name in ours.names() if name.endswith(".safetensors")]
    assert len(files) == len(ours.names()) - 1 == 3
    assert bits({key: value for file in files for key, value in file.items()}) == bits(model())


def small_tensors():
    return {key: weights(30, seed=seed) for seed, key in enumerate("abcdef")}


def export_small_files(rank, url, options):
    save_full(url, small_tensors(), max_shard_size=120, storage_options=options)


@pytest.mark.parametrize("place", ["gcs"], indirect=True)
def test_no_object_changes_twice_in_a_second_which_gcs_would_throttle(place):
    changed_at = {}

    def throttle(request):
        if request.method not in ("POST", "DELETE"):
            return None
        url, now = urlsplit(request.path), time.monotonic()
        [name] = parse_qs(url.query).get("name", [unquote(url.path.rpartition("/")[2])])
        if now < changed_at.get(name, -1) + 1:
            return 429
        changed_at[name] = now
        return None

    with place.behind_proxy() as (seen, proxy):
        proxy.fault = throttle
        run_ranks(4, export_small_files, seen.url, seen.options)
        assert [request.path for request in proxy.take() if request.fault] == []
    assert len([name for name in changed_at if name.endswith(".tmp")]) == 4
    assert len(place.directory().names()) == 7  # the shards and the index
    assert loaded(small_tensors(), place.url, **place.keywords) == bits(small_tensors())


def extra_memory(rank, url, options):
    def resident(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))

    mesh, limit, growth = cpu_mesh(2), 48 * MiB, []
    for call in (save_full, load_full):  # The client's own memory is not the call's.
        call(f"{url}/warm", {"a": weights(9), "b": weights(9)}, storage_options=options)
    state = {"w": DTensor.from_local(torch.full((8192, 3072), float(rank)), mesh, [Shard(1)])}
    for call in (save_full, load_full):
        dist.barrier()
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = resident("VmRSS")
        call(url, state, storage_options=options, memory_limit=limit)
        growth.append((resident("VmHWM") - before) / limit)
    return growth


@on_s3
def test_a_tensor_of_four_times_the_limit_stays_within_it(place):
    for growth in run_ranks(2, extra_memory, place.url, place.options):
        assert max(growth) <= 1


@on_s3
@pytest.mark.parametrize(("old_size", "new_size"), [(MiB, 120), (120, 120), (120, MiB)])
def test_an_outage_from_any_request_on_leaves_the_old_weights_or_the_new(
    place, monkeypatch, old_size, new_size
):
    monkeypatch.setattr(LIMITS, "attempts", 1)
    old, new = (
        {key: weights(30, seed=seed) + at for at, key in enumerate("ab")} for seed in (0, 1)
    )
    outcomes = []
    with place.behind_proxy() as (dying, proxy):
        while not outcomes or any(request.fault for request in proxy.take()):
            name = str(len(outcomes))
            save_full((place / name).url, old, max_shard_size=old_size, **place.keywords)
            proxy.fault = lambda _: 500 if len(proxy.requests) >= len(outcomes) else None
            with contextlib.suppress(StorageError):
                save_full((dying / name).url, new, max_shard_size=new_size, **dying.keywords)
            found = loaded(old, (place / name).url, **place.keywords)
            outcomes.append([bits(old), bits(new)].index(found))
    assert (outcomes[0], outcomes[-1], outcomes) == (0, 1, sorted(outcomes))
