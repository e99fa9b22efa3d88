"""Credentials that come late or change, and options that must reach every request."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from google.auth.exceptions import RefreshError
from google.oauth2.credentials import Credentials

from benchmarks.servers import s3_options
from dcp_ext import AccessDeniedError, StorageError
from dcp_ext.fs.remote.directory import RemoteDirectory
from tests.fs.remote.test_conformance import large_state
from tests.fs.remote.test_failures import first_time, on_s3, unfinished_uploads
from tests.remote import servers
from tests.support import bits, fails_with, loaded, sample_state, save


@on_s3
def test_credentials_that_were_missing_or_are_rotated_are_read_again(place, tmp_path, monkeypatch):
    servers.program("weed", "conda-forge's seaweedfs: moto checks no credentials")
    file, options = tmp_path / "credentials", s3_options(place.port)
    key, secret = options.pop("key"), options.pop("secret")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    for in_file in (None, "expired"):
        if in_file:
            file.write_text(
                f"[default]\naws_access_key_id={key}\naws_secret_access_key={in_file}\n"
            )
        with fails_with(AccessDeniedError):
            save(sample_state(), place.url, storage_options=options)
    file.write_text(file.read_text().replace("expired", secret))
    save(sample_state(), place.url, storage_options=options)
    assert loaded(sample_state(), place.url, **place.keywords) == bits(sample_state())


@pytest.mark.parametrize("place", ["gcs"], indirect=True)
def test_a_token_refresh_that_fails_is_repeated_and_a_denial_if_it_lasts(place, monkeypatch):
    failures = [3]

    def refresh(self, request):
        if failures[0]:
            failures[0] -= 1
            raise RefreshError("The token server is busy.")
        self.token = "fresh"

    monkeypatch.setattr(Credentials, "refresh", refresh)
    options = place.options | {"token": (credentials := Credentials("first"))}
    save(sample_state(1), place.url, storage_options=options)
    credentials.token = None
    save(sample_state(), place.url, storage_options=options)
    assert failures == [0]
    assert loaded(sample_state(), place.url, **place.keywords) == bits(sample_state())
    credentials.token, failures[0] = None, 10**6
    with fails_with(AccessDeniedError):
        save(sample_state(), place.url, storage_options=options)


@on_s3
def test_requester_pays_and_an_acl_reach_the_requests(place):
    acl = "bucket-owner-full-control"
    with place.behind_proxy() as (seen, proxy):
        options = seen.options | {"requester_pays": True, "s3_additional_kwargs": {"acl": acl}}
        save(large_state(), seen.url, storage_options=options)
        loaded(large_state(), seen.url, storage_options=options)
        requests = proxy.take()
    assert {request.headers.get("x-amz-request-payer") for request in requests} == {"requester"}
    creating = [r for r in requests if r.method in ("PUT", "POST") and "uploadId" not in r.path]
    assert {(r.method, r.headers.get("x-amz-acl")) for r in creating} == {
        ("PUT", acl),
        ("POST", acl),
    }


@on_s3
def test_uploads_are_listed_as_s3_express_allows(place):
    lose_answer = first_time("lost answer", lambda request: request.path.endswith("?uploads"))

    def express(request):
        query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
        if request.method == "GET" and "uploads" in query:
            return None if query["prefix"][0].endswith("/") else 400
        return lose_answer(request)

    with place.behind_proxy() as (bucket, proxy):
        proxy.fault = express
        assert save(large_state(), bucket.url, **bucket.keywords).retries
    assert not unfinished_uploads(place)


@on_s3
def test_the_doctor_passes_on_a_bucket_and_never_shows_a_wrong_secret(place):
    def examine(options):
        flags = [f"--storage-option={key}={json.dumps(value)}" for key, value in options.items()]
        command = [sys.executable, "-m", "dcp_ext", "doctor", place.url, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert (result := examine(place.options)).returncode == 0, result.stdout + result.stderr
    assert not place.directory().names()
    servers.program("weed", "conda-forge's seaweedfs: moto checks no credentials")
    result = examine(place.options | {"secret": "d3Jvbmctc2VjcmV0"})
    assert (result.returncode, "credentials" in result.stdout) == (1, True)
    assert "d3Jvbmctc2VjcmV0" not in result.stdout + result.stderr


@pytest.mark.parametrize("chain", ["", "simplecache::"])
@pytest.mark.parametrize("place", ["sftp"], indirect=True)
def test_an_sftp_hosts_key_is_checked_as_by_ssh(place, chain, tmp_path, monkeypatch):
    import asyncssh

    options = place.options
    trusted = Path(options.pop("known_hosts")).read_text()
    impostor = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode()
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    for known in ("", f"* {impostor}"):
        (tmp_path / ".ssh/known_hosts").write_text(known)
        with pytest.raises(StorageError, match="Host key is not trusted"):
            RemoteDirectory(chain + place.url, {"sftp": options}).prepare()
    (tmp_path / ".ssh/known_hosts").write_text(trusted)
    (directory := RemoteDirectory(chain + place.url, {"sftp": options})).prepare()
    assert directory.names() == []
