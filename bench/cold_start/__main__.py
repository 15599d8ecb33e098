"""Measures the time from an empty cache to Ready, from local servers that cap each connection. Prints Markdown."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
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
| source | combined rate | download | warm start | cold start | of the combined rate | times the longer | peak memory |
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
    with_warmup = (cold.seconds, warm.seconds)
    without = (cold.seconds - cold.warmup_seconds, warm.seconds - warm.warmup_seconds)

    def both(cell: Callable[[float, float], str]) -> str:
        return f"{cell(*with_warmup)} ({cell(*without)})"

    cells = [
        f"{combined / MB:.0f} MB/s",
        f"{cold.download_seconds:.1f} s",
        both(lambda _, warm: f"{warm:.1f} s"),
        both(lambda cold, _: f"{cold:.1f} s"),
        both(lambda cold, _: f"{size / cold / combined:.0%}"),
        both(lambda whole, warm: f"{whole / max(cold.download_seconds, warm):.2f}"),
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
    parser.add_argument("--flags", default="", help="for `shardwright serve`")
    arguments = parser.parse_args()
    if arguments.tools is None and arguments.sources != ["hub"]:
        parser.error("s3 and oci need --tools")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        programs, tools = arguments.programs.resolve(), (arguments.tools or scratch).resolve()
        places = Places(programs, tools, scratch / "model", scratch)
        size = model.write(places.model, arguments.layers, arguments.files)
        print(f"{size / MB:.0f} MB of weights in {arguments.files} files. In brackets: without the warmup.\n")
        print(HEADER, flush=True)
        try:
            for kind in arguments.sources:
                with SOURCES[kind](places) as source:
                    for cap in arguments.caps:
                        row = measure(places, source, size, cap * MB, arguments.runs, arguments.flags.split())
                        print(f"| {kind} | {row} |", flush=True)
        except (Failure, OSError) as failure:
            sys.exit(f"bench/start: {failure}")


main()
