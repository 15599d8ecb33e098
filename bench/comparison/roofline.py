"""How near a load comes to the machine's limits, by the roofline model.

A step takes at least the time to read its weights and its KV cache, and at least the time to multiply. `roofline.c`
measures both rates.
"""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .costs import Work
from .servers import AVX2, AVX512, OURS, THREADS, Failure, Load, Server, Setup

COMPILER_FLAGS = {AVX512: "-mavx512f -mavx512vnni", AVX2: "-mavx2 -mfma"}
ARITHMETIC = {
    AVX512: {OURS: "f32", "int8": "int8", "int4": "int8"},
    AVX2: {OURS: "f32", "int8": "int16", "int4": "int8"},
}
"""What each of our servers multiplies its weights in. Attention is always in f32."""
INT16_ROWS = 32
"""From so many tokens, a prompt takes int16 in place of f32."""
KV_BYTES = 2
DONE = 0.9
"""At this share of a limit, a load has met its target whatever its ratio."""


@dataclass(frozen=True)
class Share:
    """The least time that a load could take, over the time that it took."""

    share: float
    limit: str
    """What sets most of that time."""
    peaks: dict[str, float]
    """`bandwidth` in bytes per second, and each kind of arithmetic in multiply-adds per second."""


class Roofline:
    def __init__(self, setup: Setup, isa: str) -> None:
        self.program, self.arithmetic = setup.output / "roofline", ARITHMETIC[isa]
        self.work = Work.of(json.loads((setup.model / "config.json").read_text()))
        flags = f"-O2 -fopenmp -DTHREADS={THREADS} {COMPILER_FLAGS[isa]}".split()
        if subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", self.program]).returncode != 0:
            raise Failure("roofline.c did not compile")

    def peaks(self) -> dict[str, float]:
        return dict(json.loads(subprocess.check_output(self.program)))

    def load(self, name: str, server: Server, load: Load) -> tuple[dict[str, Any], Share]:
        """A shared machine's limits drift, so they are measured before and after the load, and their means count."""
        before, report, after = self.peaks(), server.load(load), self.peaks()
        peaks = {limit: (before[limit] + after[limit]) / 2 for limit in before}
        return report, self.share(name, server, load, report["seconds"], peaks)

    def share(self, name: str, server: Server, load: Load, seconds: float, peaks: dict[str, float]) -> Share:
        work, usual = self.work, self.arithmetic[name]
        weight_bytes = server.get("/info")["plan"]["ranks"][0]["weightBytes"]
        least = dict.fromkeys(peaks, 0.0)
        # The prompts make one step, and then each step has a token of every stream.
        for context in range(load.prompt_tokens, load.prompt_tokens + load.output_tokens):
            tokens = context if context == load.prompt_tokens else 1
            kind = "int16" if usual == "f32" and tokens >= INT16_ROWS else usual
            products = tokens * work.layer_weights + work.output_weights
            attention = tokens * (2 * context - tokens + 1) * work.query_width
            cache_bytes = load.streams * 2 * context * work.kv_width * KV_BYTES
            times = {
                "bandwidth": (weight_bytes + cache_bytes) / peaks["bandwidth"],
                kind: load.streams * (products / peaks[kind] + attention / peaks["f32"]),
            }
            least[max(times, key=times.__getitem__)] += max(times.values())
        return Share(sum(least.values()) / seconds, max(least, key=least.__getitem__), peaks)
