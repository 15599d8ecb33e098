"""Starts the runtime, and follows it through `/livez` until it is ready."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from comparison.servers import Failure, Server

from .relay import LOOPBACK
from .sources import Places, Variables, free_port, running

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Start:
    seconds: float
    """From the start of the process to Ready."""
    download_seconds: float
    """From the first report of the weights' size until all their bytes are on disk."""
    peak_memory_bytes: int
    planned_memory_bytes: int


def start(places: Places, model: str, variables: Variables, cache: Path, flags: Sequence[str]) -> Start:
    port, program, log = free_port(), places.programs / "shardwright", places.scratch / "runtime.log"
    own = ["--device", "cpu", "--host", LOOPBACK, "--port", str(port), "--download-dir", str(cache)]
    began, first_report, downloaded = time.monotonic(), None, None
    with running([program, "serve", model, *own, *flags], variables, log) as process:
        server, report = Server(process, f"http://{LOOPBACK}:{port}", log, program), {}
        server.wait_for("/livez")
        while report.get("phase") != "ready":
            time.sleep(POLL_SECONDS)
            try:
                report = server.get("/livez")
            except OSError:
                raise Failure(f"the runtime has stopped:\n{log.read_text()[-2000:]}") from None
            now = time.monotonic()
            if weights := report.get("weights"):
                first_report = first_report or now
                downloaded = downloaded or (now if weights["doneBytes"] == weights["totalBytes"] else None)
        planned = server.get("/info")["plan"]["hostMemoryBytes"]
        return Start(now - began, (downloaded or now) - (first_report or now), server.peak_memory_bytes(), planned)
