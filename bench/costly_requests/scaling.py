"""Time and memory of one request, at a size and at ten times that."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from comparison.servers import Failure
from comparison.tables import table

from .inputs import choices, digits_and_punctuation, reference_chain, required_properties
from .setup import CHAT, MIB, TEXT, Body, Models, encode, send, status_of

REPEATS = 5
ONE_TOKEN = {"prompt": "a", "max_tokens": 1}
TRUNCATED = {"max_tokens": 1, "truncate_prompt_tokens": 64}
LEAD_BYTE = 173
"""A token that starts a character and never ends one, so that it decodes to U+FFFD."""
SCORED = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


@dataclass(frozen=True)
class Case:
    title: str
    size: int
    path: str
    body: Callable[[int], Body]


CASES = [
    Case("Bytes to `/tokenize`", 200_000, "/tokenize", lambda size: {"prompt": digits_and_punctuation(size)}),
    Case("Bytes of a truncated prompt", 700_000, TEXT, lambda size: {"prompt": digits_and_punctuation(size)} | TRUNCATED),
    Case("Token ids of a truncated prompt", 100_000, TEXT, lambda size: {"prompt": [5] * size} | TRUNCATED),
    Case("Tokens to `/detokenize`", 50_000, "/detokenize", lambda size: {"tokens": [LEAD_BYTE] * size}),
    Case("Messages", 2000, CHAT, lambda size: {"messages": [{"role": "user", "content": "Hello"}] * size} | TRUNCATED),
    Case(
        "Echoed tokens of U+FFFD, in prompts of 2000",
        10_000,
        TEXT,
        lambda size: {"prompt": [[LEAD_BYTE] * 2000] * (size // 2000), "echo": True, "max_tokens": 1},
    ),
    Case("Tokens of 128 choices with 20 `logprobs`", 20, CHAT, lambda size: SCORED | {"n": 128, "max_tokens": size}),
    Case("`guided_choice` strings", 1000, TEXT, lambda size: ONE_TOKEN | {"guided_choice": choices(size)}),
    Case(
        "Prompts under 1000 such strings",
        50,
        TEXT,
        lambda size: {"prompt": ["a"] * size, "max_tokens": 4, "guided_choice": choices(1000)},
    ),
    Case("Required properties", 200, TEXT, lambda size: ONE_TOKEN | {"guided_json": required_properties(size)}),
    Case("`$ref`s in a chain", 25, TEXT, lambda size: ONE_TOKEN | {"guided_json": reference_chain(size)}),
]


def scaling(models: Models) -> str:
    rows = []
    for case in CASES:
        (short, small), (long, large) = (measure(models, case, case.size * factor) for factor in (1, 10))
        times, memory = f"{short * 1000:.0f}; {long * 1000:.0f}", f"{small:.0f}; {large:.0f}"
        rows.append([case.title, f"{case.size:,}", times, f"{long / short:.1f}", memory])
    return table(["input", "1×", "ms at 1×; 10×", "ratio", "MiB at 1×; 10×"], rows)


def measure(models: Models, case: Case, size: int) -> tuple[float, float]:
    """The median seconds, and the most that the RSS rose."""
    with models.serve(models.small, "--max-context 2048") as server:
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        before, seconds = server.peak_memory_bytes(), []
        for _ in range(REPEATS):
            body, start = encode(case.body(size)), time.monotonic()
            if (status := status_of(send(server, case.path, body))) != 200:
                raise Failure(f"{case.title}, at {size}: status {status}")
            seconds.append(time.monotonic() - start)
        return median(seconds), (server.peak_memory_bytes() - before) / MIB
