"""What one decode step asks of a GPU, as the simulated driver counts it. None of this is a time."""

import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from comparison.servers import Failure, Server, Setup

STREAMS = 16
FLAGS = f"--device cuda --matmul own --max-context 32 --max-batch-tokens {STREAMS} --max-batch-sequences {STREAMS}"
FIGURES = {"launches": "kernel launches", "globalReadBytes": "bytes read", "criticalPath": "critical path"}


def totals(report: Path) -> Counter[str]:
    """The second report from now is sure to have been begun after now."""
    for _ in range(2):
        last = report.stat().st_mtime_ns
        while report.stat().st_mtime_ns == last:
            time.sleep(0.02)
    [gpu] = json.loads(report.read_text())
    sums = {name: sum(kernel[name] for kernel in gpu["kernels"].values()) for name in FIGURES}
    return Counter(sums | {"steps": gpu["graphLaunches"]})


def full_step(server: Server, report: Path, models: list[str]) -> Counter[str]:
    """Requests for several models cannot be sent as one. So they queue while a step runs, which takes seconds here."""

    def ask(model: str, prompts: int) -> None:
        server.post("/v1/completions", {"model": model, "prompt": [[1]] * prompts, "max_tokens": 1})

    before = totals(report)
    ask(models[0], 1)
    between = totals(report)
    with ThreadPoolExecutor(len(models) + 1) as clients:
        requests = [clients.submit(ask, models[0], 1)]
        time.sleep(0.2)
        requests += [clients.submit(ask, model, STREAMS // len(models)) for model in models]
        for request in requests:
            request.result()
    return totals(report) - between - (between - before)


def report(setup: Setup, simulator: Path, flags: str, cases: dict[str, list[str]]) -> None:
    path = setup.output / "gpu.json"
    os.environ |= {"LD_LIBRARY_PATH": str(simulator), "GPUSIM_DEVICES": "1xA10G", "GPUSIM_REPORT": str(path)}
    with setup.serve("simulated", setup.our_command(f"{flags} {FLAGS} --memory-fraction 0.1")) as server:
        steps = {title: full_step(server, path, models) for title, models in cases.items()}
    if any(step["steps"] != 1 for step in steps.values()):
        raise Failure("the requests did not share one step; run it again")
    print(f"\nOne decode step of {STREAMS} streams on a simulated A10G. These are counts, and not times.\n")
    print(f"| | {' | '.join(FIGURES.values())} |\n| --- |{' --- |' * len(FIGURES)}")
    for title, step in steps.items():
        print(f"| {title} | {' | '.join(f'{step[name]:,}' for name in FIGURES)} |")
