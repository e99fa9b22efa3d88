"""Server programs on loopback, and a real S3 server among them."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

BUCKET = "runs"
_KEY, _SECRET = "dummy-key", "dummy-secret"
_PATIENCE = 90


def reserve_port() -> int:
    """A port for a server that starts later. It stays reserved until this process ends.

    Linux gives a bound port to no socket that asks for any free one. A server that names it may
    still listen on it, if both sockets have SO_REUSEADDR.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


class Server:
    """A context manager. It can be stopped and started again on the same port and files."""

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        home: Path,
        environment: Mapping[str, str] | None = None,
        probe: Callable[[], object] = lambda: None,
    ) -> None:
        self.port = port
        self._command, self._home, self._probe = list(map(str, command)), home, probe
        self._environment = {**os.environ, **(environment or {})}

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once the port is open and `probe` no longer raises."""
        log = self._home / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command, cwd=self._home, env=self._environment, stdout=output, stderr=output
            )
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                self._probe()
                return
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise RuntimeError(f"No server: {log.read_text()[-2000:]}") from error
                time.sleep(0.1)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def s3_options(port: int) -> dict[str, Any]:
    return {
        "endpoint_url": f"http://127.0.0.1:{port}",
        "key": _KEY,
        "secret": _SECRET,
        "client_kwargs": {"region_name": "us-east-1"},
    }


def s3_client(port: int) -> Any:
    """A client that shares nothing with dcp_ext."""
    from botocore import config, session  # type: ignore[import-untyped]

    return session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=_KEY,
        aws_secret_access_key=_SECRET,
        config=config.Config(retries={"total_max_attempts": 1}),
    )


def fill_bucket(port: int) -> None:
    """Succeeds once the server stores and returns data."""
    client = s3_client(port)
    if BUCKET not in [bucket["Name"] for bucket in client.list_buckets().get("Buckets", ())]:
        client.create_bucket(Bucket=BUCKET)
    client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(1 << 20))
    client.get_object(Bucket=BUCKET, Key="probe")["Body"].read()


def seaweedfs(home: Path) -> Server:
    """Needs `weed`, from conda-forge's seaweedfs."""
    port_of = {name: reserve_port() for name in ("master", "volume", "filer", "s3")}
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
        *(f"-{name}.port={port}" for name, port in port_of.items()),
        *(f"-{name}.port.grpc={reserve_port()}" for name in port_of),
        *("-s3.port.iceberg=0", "-master.peers=none", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=40", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
    ]
    environment = {"AWS_ACCESS_KEY_ID": _KEY, "AWS_SECRET_ACCESS_KEY": _SECRET}
    # By default a bucket starts with seven volumes, and the first uploads wait 15 s for them.
    environment["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"
    return Server(command, port_of["s3"], home, environment, lambda: fill_bucket(port_of["s3"]))
