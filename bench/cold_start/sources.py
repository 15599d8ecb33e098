"""Local servers that hold the model: the hub's stand-in, MinIO, and a Docker registry."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from comparison.servers import TIMEOUT_SECONDS, WITHOUT_PROXY, Failure

from .relay import LOOPBACK

KEY, SECRET = "benchmark", "benchmark-secret"
Variables = dict[str, str]


@dataclass(frozen=True)
class Places:
    programs: Path
    tools: Path
    """What `install-tools storage` has installed."""
    model: Path
    scratch: Path


@dataclass(frozen=True)
class Source:
    port: int
    at: Callable[[str], tuple[str, Variables]]
    """The MODEL argument and the variables that make `shardwright serve` read it at an address."""


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(command: Sequence[str | Path], variables: Variables, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """It gets no other variable, so that no proxy or credential of this machine takes part."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, env={"HOME": str(log.parent)} | variables, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving(command: Sequence[str | Path], variables: Variables, probe: str, places: Places) -> Iterator[None]:
    log, deadline = places.scratch / "source.log", time.monotonic() + TIMEOUT_SECONDS
    with running(command, variables, log) as process:
        while True:
            try:
                WITHOUT_PROXY.open(probe, timeout=TIMEOUT_SECONDS).close()
                break
            except OSError:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"{command[0]} did not start:\n{log.read_text()[-2000:]}") from None
                time.sleep(0.1)
        yield


def run(command: Sequence[str | Path], places: Places) -> None:
    variables = {"PATH": os.environ["PATH"], "HOME": str(places.scratch)}
    outcome = subprocess.run(command, cwd=places.model, env=variables, capture_output=True, text=True)
    if outcome.returncode != 0:
        raise Failure(f"{command[0]} failed: {outcome.stderr}")


@contextmanager
def hub(places: Places) -> Iterator[Source]:
    port = free_port()
    # A redirect would lead around the relay.
    flags = ["--listen", f"{LOOPBACK}:{port}", "--simple-mirror", f"bench/model={places.model}"]
    probe = f"http://{LOOPBACK}:{port}/bench/model/resolve/main/config.json"
    with serving([places.programs / "hub-standin", *flags], {}, probe, places):
        yield Source(port, lambda address: ("bench/model", {"HF_ENDPOINT": f"http://{address}"}))


@contextmanager
def s3(places: Places) -> Iterator[Source]:
    port = free_port()
    url = f"http://{LOOPBACK}:{port}"
    command: list[str | Path] = [places.tools / "minio", "server", "--address", f"{LOOPBACK}:{port}"]
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with serving([*command, places.scratch / "minio"], variables, f"{url}/minio/health/cluster", places):
        signed = f"--aws-sigv4 aws:amz:us-east-1:s3 --user {KEY}:{SECRET} -H x-amz-content-sha256:UNSIGNED-PAYLOAD"
        curl = ["curl", "--fail", "--silent", "--show-error", *signed.split()]
        run([*curl, "-X", "PUT", f"{url}/bench"], places)
        for file in places.model.iterdir():
            run([*curl, "--upload-file", file, f"{url}/bench/model/{file.name}"], places)
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        yield Source(port, lambda address: ("s3://bench/model", keys | {"AWS_ENDPOINT_URL": f"http://{address}"}))


@contextmanager
def oci(places: Places) -> Iterator[Source]:
    port, config = free_port(), places.scratch / "registry.yaml"
    storage = {"filesystem": {"rootdirectory": str(places.scratch / "registry")}}
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": f"{LOOPBACK}:{port}"}}))
    with serving([places.tools / "docker-registry", "serve", config], {}, f"http://{LOOPBACK}:{port}/v2/", places):
        files = sorted(file.name for file in places.model.iterdir())
        run([places.tools / "oras", "push", "--plain-http", f"{LOOPBACK}:{port}/model:1", *files], places)
        yield Source(port, lambda address: (f"oci://{address}/model:1", {}))


SOURCES = {"hub": hub, "s3": s3, "oci": oci}
