"""Starts the runtime, and follows it through `/livez` until it is ready."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    warmup_seconds: float
    """It needs all the weights, so nothing can overlap it."""
    peak_memory_bytes: int
    planned_memory_bytes: int


def start(places: Places, model: str, variables: Variables, cache: Path, flags: Sequence[str]) -> Start:
    port, program, log = free_port(), places.programs / "shardwright", places.scratch / "runtime.log"
    own = ["--device", "cpu", "--host", LOOPBACK, "--port", str(port), "--download-dir", str(cache)]
    began, first_report, downloaded, loaded = time.monotonic(), None, None, None
    with running([program, "serve", model, *own, *flags], variables, log) as process:
        server = Server(process, f"http://{LOOPBACK}:{port}", log, program)
        report: dict[str, Any] = {}
        server.wait_for("/livez")
        while report.get("phase") != "ready":
            time.sleep(POLL_SECONDS)
            try:
                report = server.get("/livez")
            except OSError:
                raise Failure(f"the runtime has stopped:\n{log.read_text()[-2000:]}") from None
            now = time.monotonic()
            loaded = loaded or (now if report["phase"] == "warmingUp" else None)
            if weights := report.get("weights"):
                first_report = first_report or now
                downloaded = downloaded or (now if weights["doneBytes"] == weights["totalBytes"] else None)
        planned = server.get("/info")["plan"]["hostMemoryBytes"]
        download, warmup = (downloaded or now) - (first_report or now), now - (loaded or now)
        return Start(now - began, download, warmup, server.peak_memory_bytes(), planned)
