"""What Shardwright costs besides its speed: start-up, memory, idling, threads, and growth with the job."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from .servers import OURS, Load, Server, Setup

REPEATS = 3
READY_SECONDS = 5
IDLE_SECONDS = 3
SHORT_CONTEXT, LONG_CONTEXT = 128, 1280
SHORT_QUEUE, LONG_QUEUE = 32, 320
NOISE = 1.15
"""How much faster than the workload a cost may grow before it counts as a miss."""


@dataclass(frozen=True)
class Finding:
    subject: str
    measured: str
    target: str
    met: bool | None
    """None if it could not be measured."""


def time_to_ready(setup: Setup) -> Finding:
    def start() -> float:
        began = time.monotonic()
        with setup.serve("ready", setup.command(OURS)):
            return time.monotonic() - began

    seconds = median(start() for _ in range(REPEATS))
    return Finding(
        "From a cached model to Ready", f"{seconds:.2f} s", f"under {READY_SECONDS} s", seconds < READY_SECONDS
    )


def peak_memory(server: Server) -> Finding:
    peak, plan = server.peak_memory_bytes(), server.get("/info")["plan"]
    planned = plan["hostMemoryBytes"]
    subject = "Peak RSS" if plan["shards"] == 1 else f"Peak RSS, {plan['shards']} shards"
    return Finding(subject, f"{peak / 2**20:.0f} MiB", f"the plan's {planned / 2**20:.0f} MiB at most", peak <= planned)


def idle_cpu(server: Server) -> Finding:
    time.sleep(1)  # threads may spin for a moment after the last step
    before = server.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    used = server.cpu_seconds() - before
    return Finding("CPU time while idle", f"{used:.2f} s in {IDLE_SECONDS} s", "none", used == 0)


def threads_under_quota(setup: Setup) -> Finding:
    subject = f"Threads under a quota of 1 of {len(os.sched_getaffinity(0))} CPUs"
    with ExitStack() as stack:
        try:
            members = stack.enter_context(cgroup_of_one_cpu())
        except OSError as error:
            return Finding(subject, f"not measured: cannot make a cgroup ({error.strerror})", "1", None)
        enter: list[str | Path] = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', members]
        server = stack.enter_context(setup.serve("quota", enter + setup.our_command()))
        threads = sum(map(int, re.findall(r"threads: (\d+)", server.log.read_text())))
    return Finding(subject, str(threads), "1", threads == 1)


@contextmanager
def cgroup_of_one_cpu() -> Iterator[Path]:
    """A child of this process's cgroup. Yields the file to which a PID is written to join it."""
    root, quota = Path("/sys/fs/cgroup"), {"cpu.max": "100000 100000"}
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controller: path for _, controllers, path in entries for controller in controllers.split(",")}
    if "cpu" in own:  # version 1
        root, quota = root / "cpu", {"cpu.cfs_period_us": "100000", "cpu.cfs_quota_us": "100000"}
    child = root / own.get("cpu", own.get("", "")).lstrip("/") / f"shardwright-bench-{os.getpid()}"
    child.mkdir()
    try:
        for name, value in quota.items():
            (child / name).write_text(value)
        yield child / "cgroup.procs"
    finally:
        child.rmdir()


@dataclass(frozen=True)
class Work:
    """The least that a Llama model must do."""

    layer_weights: int
    output_weights: int
    query_width: int
    """Summed over the layers, as is `kv_width`."""
    kv_width: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Work":
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        layer = hidden * (2 * hidden + 2 * kv + 3 * config["intermediate_size"])
        return cls(layers * layer, config["vocab_size"] * hidden, layers * hidden, layers * kv)

    def prefill_multiplications(self, tokens: int) -> int:
        return tokens * self.layer_weights + tokens * (tokens + 1) * self.query_width + self.output_weights

    def decode_values_read(self, context: int) -> int:
        return self.layer_weights + self.output_weights + 2 * context * self.kv_width


def growth_with_context(setup: Setup, server: Server) -> list[Finding]:
    work, short, long = Work.of(json.loads((setup.model / "config.json").read_text())), SHORT_CONTEXT, LONG_CONTEXT
    pairs = [(server.load(Load(1, short, 16)), server.load(Load(1, long, 16))) for _ in range(REPEATS)]

    def measured(figure: str) -> float:
        return float(median(large[figure]["p50"] / small[figure]["p50"] for small, large in pairs))

    arithmetic = work.prefill_multiplications(long) / work.prefill_multiplications(short)
    reading = work.decode_values_read(long) / work.decode_values_read(short)
    return [
        growth(f"Prefill of {long} tokens over {short}", measured("timeToFirstTokenMs"), arithmetic, "arithmetic"),
        growth(f"A decode step after {long} tokens over {short}", measured("timeBetweenTokensMs"), reading, "bytes"),
    ]


def growth_with_queue(server: Server) -> Finding:
    def seconds(requests: int) -> float:
        return float(server.load(Load(requests, 2, 2))["seconds"])

    ratio = median(seconds(LONG_QUEUE) / seconds(SHORT_QUEUE) for _ in range(REPEATS))
    return growth(f"{LONG_QUEUE} requests at once over {SHORT_QUEUE}", ratio, LONG_QUEUE / SHORT_QUEUE, "tokens")


def growth(subject: str, measured: float, needed: float, unit: str) -> Finding:
    target = f"within {NOISE - 1:.0%} of {needed:.2f}× the {unit}"
    return Finding(subject, f"{measured:.2f}× the time", target, measured <= needed * NOISE)
