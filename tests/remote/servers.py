"""The services that remote storage is tested against: all on loopback, with dummy credentials."""

import base64
import contextlib
import functools
import getpass
import http.server
import os
import re
import shutil
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from benchmarks.proxy import Proxy
from benchmarks.servers import BUCKET, Server, fill_bucket, reserve_port, s3_options, seaweedfs
from dcp_ext.fs.locations import Locations

AZURE_KEY = base64.b64encode(b"dummy-azure-key").decode()


@dataclass(frozen=True)
class Place:
    url: str
    options_for: Callable[[int], dict] = lambda port: {}
    port: int = 0

    @property
    def options(self):
        return self.options_for(self.port)

    @property
    def keywords(self):
        return {"storage_options": self.options}

    def __truediv__(self, name):
        return replace(self, url=f"{self.url}/{name}")

    def directory(self):
        return Locations(self.options, None, None).open(self.url, self.url)

    @contextlib.contextmanager
    def behind_proxy(self):
        with Proxy(self.port) as proxy:
            url = self.url.replace(f":{self.port}/", f":{proxy.server_port}/")
            yield replace(self, url=url, port=proxy.server_port), proxy


def program(name, source):
    """CI installs every server, so there a missing one is a failure."""
    if found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return found
    refuse = pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip
    return refuse(f"needs {name}, from {source}")


def s3_server(home):
    if shutil.which("weed") or os.environ.get("REQUIRE_SERVERS"):
        program("weed", "conda-forge's seaweedfs")
        return seaweedfs(home)
    port = reserve_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    return Server(command, port, home, probe=lambda: fill_bucket(port))


@contextlib.contextmanager
def s3(home):
    with s3_server(home) as server:
        yield Place(f"s3://{BUCKET}", s3_options, server.port)


def azure_options(port, key=AZURE_KEY):
    endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/dummy"
    return {"connection_string": f"AccountName=dummy;AccountKey={key};{endpoint}"}


@contextlib.contextmanager
def azure(home):
    from azure.storage.blob import BlobServiceClient

    port = reserve_port()
    command = [program("azurite-blob", "npm's azurite"), "--blobHost", "127.0.0.1"]
    command += ["--blobPort", port, "--silent", "--skipApiVersionCheck", "--disableTelemetry"]
    with Server(command, port, home, {"AZURITE_ACCOUNTS": f"dummy:{AZURE_KEY}"}):
        connection = azure_options(port)["connection_string"]
        BlobServiceClient.from_connection_string(connection).create_container(BUCKET)
        yield Place(f"az://{BUCKET}", azure_options, port)


def gcs_options(port):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "dummy"}


@contextlib.contextmanager
def gcs(home):
    pytest.importorskip("gcp_storage_emulator")
    port = reserve_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    command += ["--port", port, "--in-memory", "--default-bucket", BUCKET, "--quiet"]
    with Server(command, port, home):
        yield Place(f"gs://{BUCKET}", gcs_options, port)


def sftp_options(home, port):
    keys = {"client_keys": [f"{home}/user"], "known_hosts": f"{home}/known_hosts"}
    return {"port": port, "agent_path": None, "config": None, **keys}


@contextlib.contextmanager
def sftp(home):
    import asyncssh

    sshd, port = program("sshd", "openssh-server"), reserve_port()
    for name in ("host", "user"):
        key = asyncssh.generate_private_key("ssh-ed25519")
        key.write_private_key(home / name)
        key.write_public_key(home / f"{name}.pub")
        (home / name).chmod(0o600)
    (home / "known_hosts").write_text(f"* {(home / 'host.pub').read_text()}")  # on any port
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": home / "host",
        "AuthorizedKeysFile": home / "user.pub",
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "StrictModes": "no",
        "PidFile": "none",
        "Subsystem": f"sftp internal-sftp -d {home}",
    }
    (home / "config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # where sshd drops its privileges
    with Server([sshd, "-D", "-e", "-f", home / "config"], port, home):
        options = functools.partial(sftp_options, home)
        yield Place(f"sftp://{getpass.getuser()}@127.0.0.1{home}", options, port)


class _Files(http.server.SimpleHTTPRequestHandler):
    """Python's own server, which has an index and ignores ranges."""

    def log_message(self, *_):
        pass


class _Bucket(_Files):
    """As a signed URL to a bucket: ranges, but no index and no HEAD."""

    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return self.send_error(404)
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().do_GET()
        start, size = int(wanted[1]), path.stat().st_size
        if start >= size:
            return self.send_error(416)
        with path.open("rb") as file:
            data = os.pread(file.fileno(), int(wanted[2]) + 1 - start, start)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{size}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)


@contextlib.contextmanager
def web(root, *, ranges):
    handler = functools.partial(_Bucket if ranges else _Files, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)
        server.handle_error = lambda *_: None  # a client that has seen enough hangs up
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield Place(f"http://127.0.0.1:{server.server_port}", port=server.server_port)
        server.shutdown()


def documented_filesystem():
    """The class that docs/storage.md shows, registered as it is there."""
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text()
    (example,) = [
        code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "_open" in code
    ]
    namespace = {"__name__": __name__}
    exec(example, namespace)
    return namespace["ShelfFileSystem"]


class Buffered(fsspec.AbstractFileSystem):
    """Written the other usual way: fsspec's buffered file, which reads ahead, and its cache."""

    protocol = "buffered"
    files, fetched = {}, []

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            below = {}
            for name, content in list(self.files.items()):
                if name.startswith(f"{path}/"):
                    child, deeper, _ = name[len(path) + 1 :].partition("/")
                    kind = "directory" if deeper else "file"
                    below[child] = {"name": f"{path}/{child}", "type": kind, "size": len(content)}
            self.dircache[path] = list(below.values())
            return list(below.values())
        return self.dircache.get(path, [])

    def _rm(self, path):
        if self.files.pop(path, None) is None:
            raise FileNotFoundError(path)

    def _open(self, path, mode="rb", **_):
        return BufferedFile(self, path, mode)


class BufferedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched.append(len(data := self.fs.files[self.path][start:end]))
        return data

    def _initiate_upload(self):
        self.chunks = []

    def _upload_chunk(self, final=False):
        self.chunks.append(self.buffer.getvalue())
        if final:
            self.fs.files[self.path] = b"".join(self.chunks)


fsspec.register_implementation("buffered", Buffered, clobber=True)


@contextlib.contextmanager
def documented(home):
    documented_filesystem()
    yield Place("shelf://runs", lambda _: {"root": str(home)})


_SERVICES = {
    "local": lambda home: contextlib.nullcontext(Place(str(home))),
    "memory": lambda _: contextlib.nullcontext(Place("memory://runs")),
    "buffered": lambda _: contextlib.nullcontext(Place("buffered://runs")),
    "documented": documented,
    "s3": s3,
    "azure": azure,
    "gcs": gcs,
    "sftp": sftp,
}
WRITABLE = list(_SERVICES)
BUCKETS = ["s3", "azure", "gcs"]


class Services(contextlib.ExitStack):
    """Starts each service when a test first asks for a place on it."""

    def __init__(self, make_home):
        super().__init__()
        self._make_home, self._running = make_home, {}

    def place(self, service):
        if service not in self._running:
            home = self._make_home(service)
            self._running[service] = self.enter_context(_SERVICES[service](home))
        return self._running[service] / uuid.uuid4().hex
