"""Paths as users type them, and secrets. Services have their tests in `remote/`."""

import pickle
import uuid
from pathlib import Path

import fsspec
import pytest
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem

from dcp_ext import AccessDeniedError, CheckpointReader, CheckpointWriter, StorageError
from dcp_ext.fs.secrets import redact_url
from tests.support import bits, blank, fails_with, loaded, sample_state, save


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
        ("sftp://me@corp:my pass@host/run", "sftp://me@corp:***@host/run"),
        ("https://host/step 1?signature", "https://host/step 1?***"),
        ("sftp://host:22/run@2", "sftp://host:22/run@2"),
    ],
)
def test_secrets_in_urls_are_masked(url, shown):
    assert redact_url(url) == shown
