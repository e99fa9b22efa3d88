"""Paths as users type them, and URLs."""

import os
import pickle
import uuid
from pathlib import Path

import fsspec
import pytest
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

from dcp_ext import AccessDeniedError, CheckpointReader, CheckpointWriter, StorageError
from dcp_ext.storage.resources import _cgroup_cores
from dcp_ext.storage.secrets import redact_urls
from tests.ranks import run_ranks
from tests.support import MiB, bits, blank, fails_with, loaded, sample_state, save, weights


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~/run", "home/run"),
        ("run/step 1/", "run/step 1"),
        (Path("läuft/[a]*?"), "läuft/[a]*?"),
        ("a::b", "a::b"),
        ("file://{root}/run", "run"),
    ],
)
def test_local_paths(tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    typed = typed.format(root=tmp_path) if isinstance(typed, str) else typed
    save(sample_state(), typed)
    assert (tmp_path / meant / ".metadata").exists()
    assert loaded(sample_state(), typed) == bits(sample_state())


def test_a_url_that_went_through_pathlib_is_refused():
    with pytest.raises(ValueError, match="as a string"):
        CheckpointWriter(Path("s3://bucket/run"))


def test_a_path_that_is_a_file_is_named(tmp_path):
    (tmp_path / "model.pt").touch()
    for operation in (save, loaded):
        with fails_with(StorageError, "model.pt"):
            operation(sample_state(), tmp_path / "model.pt")


def test_an_unknown_protocol_is_named():
    with pytest.raises(StorageError, match="nonesuch"):
        CheckpointReader("nonesuch://bucket/run")


class Guarded(MemoryFileSystem):
    protocol = "guarded"

    def __init__(self, token=None):
        super().__init__()
        self.token = token

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])

    def cat_file(self, path, start=None, end=None, **_):
        if self.token != "right-token":
            raise PermissionError(f"{self.token} is not valid")
        return super().cat_file(path, start, end)


fsspec.register_implementation("guarded", Guarded)


def test_storage_options_survive_reset_and_pickling_and_secrets_stay_out(tmp_path, caplog):
    url, options = f"guarded://me:hunter2@{uuid.uuid4()}", {"token": "right-token"}
    writer = CheckpointWriter(f"{url}/unused", storage_options=options, audit=tmp_path)
    dcp.save(sample_state(), storage_writer=pickle.loads(pickle.dumps(writer)), checkpoint_id=url)
    reader, target = CheckpointReader("", storage_options=options), blank(sample_state())
    dcp.load(target, storage_reader=reader, checkpoint_id=url)
    assert bits(target) == bits(sample_state())
    with fails_with(AccessDeniedError, r"\*\*\* is not valid"):
        loaded(target, url, storage_options={"token": "wrong-token"}, audit=tmp_path)
    # DCP itself logs a `checkpoint_id=` argument as it was given.
    texts = [record.getMessage() for record in caplog.records if record.name == "dcp_ext"]
    texts += [repr(reader.report), str(Guarded(**options).cat_file(f"{url}/.metadata"))]
    everything = "".join([*texts, *(log.read_text() for log in tmp_path.iterdir())])
    assert not [secret for secret in ("hunter2", "-token") if secret in everything]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:pa/ss@host/run", "sftp://me:***@host/run"),
        ("https://token@host/run", "https://***@host/run"),
        ("az://container/run?sig=abc&se=1", "az://container/run?***"),
        ("sftp://me@host:22/run@2?", "sftp://me@host:22/run@2?"),
        ("sftp://host:22/run@2", "sftp://host:22/run@2"),
    ],
)
def test_secrets_in_urls_are_masked(url, shown):
    assert redact_urls(url) == shown


@pytest.fixture(scope="module")
def s3():
    """The options for an S3 server on loopback that has the bucket "runs"."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"endpoint_url": endpoint, "key": "dummy-key", "secret": "dummy-secret"}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        fsspec.filesystem("s3", **options).call_s3("create_bucket", Bucket="runs")
        yield options
    server.stop()


def through_url(rank, url, options):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for seed, compression in enumerate([None, "zstd"]):
        state = sample_state(seed) | {"multipart": weights(5 * MiB, seed=seed)}
        report = save(
            state,
            f"{url}/[1] é/",
            compression=compression,
            storage_options=options,
            audit=f"{url}/log",
        )
        assert loaded(state, f"{url}/[1] é", storage_options=options) == bits(state)
    return report.files


@pytest.mark.parametrize("service", ["memory", "s3"])
def test_save_overwrite_and_load_through_a_url(request, service):
    url, options = f"{service}://runs/{uuid.uuid4()}", {}
    if service == "s3":
        options = request.getfixturevalue("s3")
        by_rank = run_ranks(2, through_url, url, options)
    else:
        by_rank = [through_url(0, url, options)]
    fs = fsspec.filesystem(service, **options)
    stored = {os.path.basename(path) for path in fs.ls(f"{url}/[1] é", detail=False)}
    assert stored == {".metadata"}.union(*by_rank)
    assert len(fs.ls(f"{url}/log")) == 2 * len(by_rank)


def test_a_mirror_and_a_fallback_at_a_url(tmp_path, s3):
    state, url = sample_state(), "s3://runs/mirror"
    save(state, tmp_path / "disk", mirror=url, storage_options=s3, compression="zstd")
    assert loaded(state, tmp_path / "new disk", fallback=url, storage_options=s3) == bits(state)
    with fails_with(StorageError, "stands, but the mirror"):
        save(state, tmp_path / "disk", mirror="s3://no-such-bucket/run", storage_options=s3)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_cgroups_quota_counts_as_its_cores(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert _cgroup_cores(tmp_path) == cores
