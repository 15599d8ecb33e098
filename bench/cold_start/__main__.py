"""Measures the time from an empty cache to Ready, from local servers that cap each connection. Prints Markdown."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from comparison.servers import Failure

from . import model
from .relay import capped
from .sources import SOURCES, Places, Source
from .timing import Start, start

CONNECTIONS = 16
"""As many as the runtime opens. The combined rate is that of so many at their cap."""
MB = 1e6
HEADER = """\
| source | combined rate | download | warm start | cold start | of the combined rate | of the longer | peak memory |
| --- | --- | --- | --- | --- | --- | --- | --- |"""


def median(starts: list[Start]) -> Start:
    return sorted(starts, key=lambda each: each.seconds)[len(starts) // 2]


def measure(places: Places, source: Source, size: int, cap: float, runs: int, flags: Sequence[str]) -> str:
    cache, colds, warms = places.scratch / "cache", [], []
    with capped(source.port, cap) as address:
        for _ in range(runs):
            # Otherwise the download would wait for the disk to take what came before it.
            os.sync()
            colds.append(start(places, *source.at(address), cache, flags))
            warms.append(start(places, *source.at(address), cache, flags))
            shutil.rmtree(cache)
    cold, warm, combined = median(colds), median(warms), CONNECTIONS * cap
    cells = [
        f"{combined / MB:.0f} MB/s",
        *(f"{seconds:.2f} s" for seconds in (cold.download_seconds, warm.seconds, cold.seconds)),
        f"{size / cold.seconds / combined:.0%}",
        f"{cold.seconds / max(cold.download_seconds, warm.seconds):.2f} times",
        f"{cold.peak_memory_bytes / cold.planned_memory_bytes:.0%} of the plan",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/start", description=__doc__)
    parser.add_argument("programs", type=Path, metavar="BIN_DIR", help="the folder with shardwright and hub-standin")
    parser.add_argument("--tools", type=Path, help="the folder with minio, docker-registry and oras")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--caps", nargs="+", type=float, default=[4, 16], metavar="MB/S", help="for each connection")
    parser.add_argument("--layers", type=int, default=12, help="of 88 MB each, beside 262 MB of embeddings")
    parser.add_argument("--files", type=int, default=3, help="how many files hold the weights")
    parser.add_argument("--runs", type=int, default=3, help="the median is shown")
    parser.add_argument("--flags", default="--max-batch-tokens 32", help="for `shardwright serve`")
    arguments = parser.parse_args()
    if arguments.tools is None and arguments.sources != ["hub"]:
        parser.error("s3 and oci need --tools")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        places = Places(arguments.programs.resolve(), (arguments.tools or scratch).resolve(), scratch / "model", scratch)
        size = model.write(places.model, arguments.layers, arguments.files)
        print(f"{size / MB:.0f} MB of weights in {arguments.files} files\n\n{HEADER}", flush=True)
        try:
            for kind in arguments.sources:
                with SOURCES[kind](places) as source:
                    for cap in arguments.caps:
                        row = measure(places, source, size, cap * MB, arguments.runs, arguments.flags.split())
                        print(f"| {kind} | {row} |", flush=True)
        except (Failure, OSError) as failure:
            sys.exit(f"bench/start: {failure}")


main()
