"""Services that throttle, break off, stall, refuse and go away."""

import contextlib
import itertools
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import fsspec
import pytest
import torch.distributed.checkpoint as dcp

from benchmarks.proxy import TRANSIENT_FAULTS, at_random
from benchmarks.servers import BUCKET, s3_client, s3_options
from dcp_ext import (
    AccessDeniedError,
    BucketNotFoundError,
    CheckpointNotFoundError,
    CheckpointReader,
    CheckpointWriter,
    MissingExtraError,
    StorageError,
)
from dcp_ext.fs.remote.retries import LIMITS
from dcp_ext.tensors.buffers import as_bytes
from tests.fs.remote.test_conformance import large_state, sharded_state
from tests.ranks import run_ranks
from tests.remote import servers
from tests.remote.servers import BUCKETS, Buffered, BufferedFile, Place, web
from tests.support import MiB, bits, blank, fails_with, load, loaded, sample_state, save

on_buckets = pytest.mark.parametrize("place", BUCKETS, indirect=True)
on_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)


def first_time(fault, concerns=lambda request: True):
    """Fails each request that it `concerns` once, and lets its repetition pass."""
    seen = set()

    def choose(request):
        is_new = (request.method, request.path) not in seen
        seen.add((request.method, request.path))
        return fault if is_new and concerns(request) else None

    return choose


def unfinished_uploads(place):
    prefix = place.url.removeprefix(f"s3://{BUCKET}/")
    listed = s3_client(place.port).list_multipart_uploads(Bucket=BUCKET, Prefix=prefix)
    return [upload["Key"] for upload in listed.get("Uploads", ())]


@on_buckets
@pytest.mark.parametrize("fault", [503, "cut request", "cut answer", "lost answer"])
def test_every_kind_of_request_survives_a_failure(place, fault):
    state = large_state()
    save(sample_state(1), place.url, **place.keywords)
    with place.behind_proxy() as (flaky, proxy):
        proxy.fault = first_time(fault)
        report = save(state, flaky.url, **flaky.keywords)
        proxy.fault = first_time(fault)
        assert loaded(state, flaky.url, **flaky.keywords) == bits(state)
    assert set(place.directory().names()) == {".metadata", *report.files}
    if place.url.startswith("s3"):
        assert not unfinished_uploads(place)


@on_s3
@pytest.mark.parametrize("seed", [1, 2])
def test_random_failures_leave_the_right_values(place, seed):
    state = large_state(seed)
    with place.behind_proxy() as (flaky, proxy):
        proxy.fault = at_random(0.3, seed)
        save(state, flaky.url, compression="zstd", **flaky.keywords)
        assert loaded(state, flaky.url, **flaky.keywords) == bits(state)
        assert any(request.fault for request in proxy.take())


@on_buckets
def test_retries_are_those_that_the_server_saw(place, tmp_path):
    state = large_state()
    with place.behind_proxy() as (flaky, proxy):
        for step, operation in enumerate([save, load]):
            proxy.fault = first_time(503)
            report = operation(state, flaky.url, audit=tmp_path / str(step), **flaky.keywords)
            (log,) = (tmp_path / str(step)).iterdir()
            end = json.loads(log.read_text().splitlines()[-1])
            failed = sum(request.fault is not None for request in proxy.take())
            assert report.retries == end["retries"] == failed > 0


@on_buckets
@pytest.mark.parametrize("fault", [429, "reset"])
def test_the_clients_own_retries_do_not_multiply_the_limit(place, fault):
    with place.behind_proxy() as (down, proxy):
        proxy.fault = lambda _: fault
        with fails_with(StorageError, r"\.metadata.*after attempt 10"):
            loaded(sample_state(), down.url, **down.keywords)
        # aiohttp itself repeats a GET at once if the connection breaks before any answer.
        assert 10 <= len(proxy.take()) <= (10 if fault == 429 else 20)


@on_buckets
def test_a_stalled_request_is_given_up_and_repeated(place, monkeypatch):
    state = large_state()
    save(sample_state(), place.url, **place.keywords)
    monkeypatch.setattr(LIMITS, "stall", 1.5)
    with place.behind_proxy() as (slow, proxy):
        for operation, method in [(save, "PUT"), (load, "GET")]:
            stalls = iter(["stall"])
            proxy.fault = lambda request, method=method, stalls=stalls: (
                next(stalls, None)
                if request.method == method and "distcp" in request.path
                else None
            )
            target = state if operation is save else blank(state)
            operation(target, slow.url, **slow.keywords)
            assert "stall" in [request.fault for request in proxy.take()]
    assert bits(target) == bits(state)


@on_s3
def test_a_server_that_is_only_busy_gets_more_time(place, monkeypatch):
    place.directory().replace("file", b"content")
    monkeypatch.setattr(LIMITS, "stall", 0.5)
    with place.behind_proxy() as (busy, proxy):
        proxy.delay = 0.7
        assert busy.directory().read("file") == b"content"


def test_a_download_that_is_slow_but_moving_is_no_stall(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(4 * MiB))
    monkeypatch.setattr(LIMITS, "stall", 1)
    with web(tmp_path, ranges=True) as site, (site / ".").behind_proxy() as (slow, proxy):
        proxy.rate = 2 * MiB
        assert len(slow.directory().read("file")) == 4 * MiB
        assert len(proxy.take()) == 1


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_a_web_server_may_fail_too(tmp_path, ranges, fault):
    save(sample_state(), tmp_path / "run")
    with web(tmp_path, ranges=ranges) as site, (site / "run").behind_proxy() as (flaky, proxy):
        faults = itertools.cycle([fault, None, None])
        proxy.fault = lambda _: next(faults)
        assert loaded(sample_state(), f"{flaky.url}?signature=s") == bits(sample_state())
        assert all(request.path.endswith("?signature=s") for request in proxy.take())


@on_s3
def test_a_read_that_broke_off_goes_on_from_there(place):
    content = os.urandom(4 * MiB)
    place.directory().replace("file", content)
    with place.behind_proxy() as (flaky, proxy):
        proxy.fault, buffer = first_time("cut answer"), as_bytes(bytearray(4 * MiB))
        proxy.rate = 20 * MiB
        flaky.directory().reader("file").read_into(0, [buffer])
        assert bytes(buffer) == content
        assert sum(request.received for request in proxy.take()) < 5 * MiB


@on_s3
def test_a_block_damaged_on_its_way_is_fetched_once_more(place):
    state = sample_state()
    save(state, place.url, **place.keywords)
    with place.behind_proxy() as (flaky, proxy):
        counts = []
        for flipped in (None, 0, 1):  # the block table, then data
            gets = itertools.count()
            proxy.fault = lambda request, flipped=flipped, gets=gets: (
                "flip"
                if request.method == "GET" and "distcp" in request.path and next(gets) == flipped
                else None
            )
            assert loaded(state, flaky.url, **flaky.keywords) == bits(state)
            counts.append(len(proxy.take()))
    assert counts[1:] == [counts[0] + 1] * 2


@on_s3
def test_a_failed_upload_is_aborted_and_the_old_checkpoint_stays(place):
    old = save(sample_state(), place.url, **place.keywords)
    with place.behind_proxy() as (flaky, proxy):
        proxy.fault = lambda request: 500 if "partNumber=2" in request.path else None
        with fails_with(StorageError, r"Cannot write .*distcp.*Internal Server Error"):
            save(large_state(1), flaky.url, **flaky.keywords)
    assert not unfinished_uploads(place)
    assert [name for name in place.directory().names() if "distcp" in name] == list(old.files)
    assert loaded(sample_state(), place.url, **place.keywords) == bits(sample_state())


@on_s3
def test_a_lost_upload_is_not_mistaken_for_a_completed_one(place):
    directory = place.directory()
    directory.replace("file", bytes(9 * MiB))
    file = directory.publish("file", 9 * MiB)
    file.write([as_bytes(b"n" * 9 * MiB)])
    client, complete = s3_client(place.port), file._transfer.complete

    def expire_first():  # as a bucket's lifecycle rule may
        for upload in client.list_multipart_uploads(Bucket=BUCKET)["Uploads"]:
            client.abort_multipart_upload(
                Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"]
            )
        complete()

    file._transfer.complete = expire_first
    with pytest.raises(StorageError):
        file.close()


@on_buckets
def test_lasting_failures_are_distinct_and_not_retried(place):
    state, scheme = sample_state(), place.url.partition("://")[0]
    with place.behind_proxy() as (seen, proxy):
        for operation in (save, load):
            with fails_with(BucketNotFoundError, "mistyped"):
                operation(state, f"{scheme}://mistyped/run", **seen.keywords)
            assert len(proxy.take()) <= 2
        with fails_with(CheckpointNotFoundError, "no checkpoint"):
            load(state, seen.url, **seen.keywords)
        assert len(proxy.take()) == 2
        proxy.fault = lambda _: 403
        for operation in (save, load):
            with fails_with(AccessDeniedError, "403|Forbidden"):
                operation(state, seen.url, **seen.keywords)
            assert len(proxy.take()) <= 4  # once more, with a new client


@pytest.mark.parametrize("place", ["s3", "azure", "sftp"], indirect=True)
def test_wrong_credentials_are_denied_and_never_shown(place, tmp_path, caplog):
    url, options, secret = place.url, place.options, "d3Jvbmctc2VjcmV0"
    if url.startswith("s3"):
        servers.program("weed", "conda-forge's seaweedfs: moto checks no credentials")
        options |= {"secret": secret}
    elif url.startswith("az"):
        options = servers.azure_options(place.port, secret)
    else:
        url, options = url.replace("@", f":{secret}@"), options | {"client_keys": None}
    caplog.set_level(logging.DEBUG, "dcp_ext")
    for operation in (save, load):
        with pytest.raises(dcp.CheckpointException) as caught:
            operation(sample_state(), url, storage_options=options, audit=tmp_path)
        ((error, _),) = caught.value.failures.values()
        assert isinstance(error, AccessDeniedError)
        logs = [log.read_text() for log in tmp_path.iterdir()]
        assert secret not in "".join([str(caught.value), caplog.text, *logs])


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("gs", "gcs"), ("sftp", "sftp")])
def test_a_missing_extra_comes_with_its_command(monkeypatch, protocol, extra):
    registry = sys.modules["fsspec.registry"]
    monkeypatch.delitem(registry._registry, protocol, raising=False)
    absent = {"class": "absent.FileSystem", "err": "Install it."}
    monkeypatch.setitem(registry.known_implementations, protocol, absent)
    for endpoint in (CheckpointWriter, CheckpointReader):
        with pytest.raises(MissingExtraError, match=rf'pip install "dcp-ext\[{extra}\]"'):
            endpoint(f"{protocol}://127.0.0.1/run")


def test_a_password_that_breaks_its_url_is_named_but_not_shown():
    with pytest.raises(StorageError, match="belongs in storage_options") as caught:
        Place("sftp://me:hunter/2@127.0.0.1/run").directory()
    assert "hunter" not in str(caught.value)


def test_a_web_server_cannot_be_saved_to(tmp_path):
    with web(tmp_path, ranges=True) as site, fails_with(StorageError, "can only be read"):
        save(sample_state(), site.url)


@on_s3
def test_a_mirror_and_a_fallback_at_a_url(place, tmp_path):
    state = large_state()
    save(state, tmp_path / "disk", mirror=place.url, compression="zstd", **place.keywords)
    assert loaded(state, tmp_path / "new disk", fallback=place.url, **place.keywords) == bits(state)
    with fails_with(StorageError, "stands, but the mirror"):
        save(state, tmp_path / "disk", mirror="s3://no-such-bucket/run", **place.keywords)


@contextlib.contextmanager
def breaking_relay(port, every):
    """A port that leads to `port`, and cuts each connection after `every` bytes."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            passed = 0
            while passed < every and (chunk := source.recv(1 << 16)):
                sink.sendall(chunk)
                passed += len(chunk)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("place", ["sftp"], indirect=True)
def test_sftp_connects_again(place):
    state, target = large_state(), blank(large_state())
    with breaking_relay(place.port, every=10 * MiB) as port:
        options = replace(place, port=port).keywords
        reports = (
            save(state, place.url, thread_count=1, **options),
            load(target, place.url, **options),
        )
    assert bits(target) == bits(state)
    assert all(report.retries for report in reports)


def test_a_users_filesystem_is_retried_and_a_broken_stream_written_anew(services, monkeypatch):
    place, state = services.place("buffered"), large_state()

    def failing_once(owner, name, error, call_number):
        original, calls = getattr(owner, name), itertools.count()

        def method(self, *args, **kwargs):
            if next(calls) == call_number:
                raise error
            return original(self, *args, **kwargs)

        monkeypatch.setattr(owner, name, method)

    failing_once(BufferedFile, "_upload_chunk", ConnectionResetError(), 2)
    failing_once(BufferedFile, "_fetch_range", TimeoutError(), 2)
    failing_once(Buffered, "ls", OSError("503 Slow Down"), 0)
    assert save(state, place.url).retries == 2
    assert loaded(state, place.url) == bits(state)
    failing_once(BufferedFile, "_fetch_range", ValueError("a bug"), 0)
    with fails_with(StorageError, "ValueError: a bug$"):
        loaded(state, place.url)


def test_a_users_filesystem_that_hangs_is_left_behind(services, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(LIMITS, "opaque_call", 0.1)
    monkeypatch.setattr(Buffered, "ls", lambda *_, **__: released.wait())
    with fails_with(StorageError, "no answer"):
        save(sample_state(), services.place("buffered").url)
    released.set()


def test_a_rename_whose_answer_was_lost_counts(services, monkeypatch):
    place = services.place("documented")
    shelf = fsspec.get_filesystem_class("shelf")
    move = shelf.mv

    def unanswered(*arguments):
        move(*arguments)
        raise ConnectionResetError

    monkeypatch.setattr(shelf, "mv", unanswered)
    save(sample_state(), place.url, **place.keywords)
    assert loaded(sample_state(), place.url, **place.keywords) == bits(sample_state())


def overwrite(rank, url, options):
    LIMITS.first_pause = LIMITS.longest_pause = 0.01
    with pytest.raises(dcp.CheckpointException) as caught:
        save(sharded_state(2, seed=1), url, storage_options=options)
    return [str(error) for error, _ in caught.value.failures.values()]


def test_a_server_that_stops_during_an_overwrite_fails_every_rank_and_loses_nothing(tmp_path):
    servers.program("weed", "conda-forge's seaweedfs: moto forgets its objects")
    with servers.s3_server(tmp_path) as server:
        place = Place(f"s3://{BUCKET}/run", s3_options, server.port)
        save(sample_state(), place.url, **place.keywords)
        with place.behind_proxy() as (doomed, proxy):
            proxy.fault = lambda request: server.stop() if "partNumber=2" in request.path else None
            by_rank = run_ranks(2, overwrite, doomed.url, doomed.options)
        assert all("Cannot write 's3://runs/run/" in errors[0] for errors in by_rank)
        server.start()
        assert loaded(sample_state(), place.url, **place.keywords) == bits(sample_state())


LIFE_CYCLE = """
import json, os, sys, threading, torch, torch.distributed.checkpoint as dcp
from dcp_ext import CheckpointWriter

torch.set_num_threads(1)
url, options = sys.argv[1], json.loads(sys.argv[2])
writer = CheckpointWriter(url, storage_options=options)

def save(name):
    state = {"name": name, "x": torch.ones(3 << 20)}
    dcp.save(state, storage_writer=writer, checkpoint_id=f"{url}/{name}")

save("first")
if not os.fork():
    save("child")
    os._exit(0)
os.wait()
save("parent")
assert not writer.report.retries
threading.Thread(target=lambda: (threading.main_thread().join(), save("late"))).start()
"""


@pytest.mark.parametrize("place", [*BUCKETS, "sftp"], indirect=True)
def test_a_writer_works_after_a_fork_and_after_the_main_thread_has_ended(place):
    command = [sys.executable, "-c", LIFE_CYCLE, place.url, json.dumps(place.options)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100)
    for name in ("first", "child", "parent", "late"):
        assert place.directory().size(f"{name}/.metadata"), run.stderr
