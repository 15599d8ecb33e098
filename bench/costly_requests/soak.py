"""`shardwright bench --soak`, against a server whose cgroup allows just the planned memory."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from comparison.servers import VOCABULARY, Failure

from .setup import MIB, Models

SERVER = "--threads 1 --max-context 256 --max-queued-requests 192"
CLIENTS = "--soak 600 --concurrency 256 --prompt-tokens 48 --shared-tokens 16 --output-tokens 48"
CGROUPS = Path("/sys/fs/cgroup")
IS_V2 = (CGROUPS / "cgroup.controllers").exists()
LIMIT, PEAK = ("memory.max", "memory.peak") if IS_V2 else ("memory.limit_in_bytes", "memory.max_usage_in_bytes")


def soak(models: Models) -> str:
    with models.serve(models.small, SERVER) as server:
        planned = int(server.get("/info")["plan"]["hostMemoryBytes"])
    with memory_cgroup(planned) as cgroup:
        join = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(cgroup / "cgroup.procs")]
        with models.serve(models.small, SERVER, join) as server:
            command = [str(server.client), "bench", server.url, *CLIENTS.split(), "--vocabulary", str(VOCABULARY)]
            run = subprocess.run(command, capture_output=True, text=True)
            if run.returncode != 0:
                raise Failure(f"{run.stderr.strip()}\nThe server's exit code: {server.process.poll()}")
            resident, charged = server.peak_memory_bytes() / MIB, int((cgroup / PEAK).read_text()) / MIB
    return f"{run.stdout}peak, MiB    RSS {resident:.0f}; the cgroup {charged:.0f}, of {planned / MIB:.0f}"


@contextmanager
def memory_cgroup(limit: int) -> Iterator[Path]:
    # In v2, a cgroup with processes, such as ours, cannot give its children a limit.
    parent = CGROUPS if IS_V2 else CGROUPS / "memory"
    for _, controller, path in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
        if controller == "memory" and (own := parent / path.lstrip("/")).is_dir():
            parent = own
    cgroup = parent / f"shardwright-soak-{os.getpid()}"
    try:
        cgroup.mkdir()
    except OSError as error:
        raise Failure(f"the soak needs root, to make a cgroup: {error}") from error
    try:
        (cgroup / LIMIT).write_text(str(limit))
        yield cgroup
    finally:
        cgroup.rmdir()
