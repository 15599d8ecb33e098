"""What each quantisation costs in perplexity, measured as llama-perplexity does it.

The text is cut into chunks, and the second half of each is scored.
"""

import math
import re
import subprocess
from pathlib import Path
from statistics import fmean

from .costs import Finding
from .servers import OURS, PEERS, THREADS, Failure, Setup

TEXT = "lcet10.txt"
CHUNKS, CHUNK_TOKENS = 16, 512
# The opening is a title page and a table of contents.
FIRST_CHARACTER, CHARACTERS = 10_000, 60_000
INT8_TARGET, INT4_TARGET = 0.01, 0.07


def changes(setup: Setup) -> list[Finding]:
    # The file is wrapped and indented, which a model predicts too easily.
    text = " ".join((setup.tools / TEXT).read_text()[FIRST_CHARACTER:][:CHARACTERS].split())
    ours = {name: our_perplexity(setup, name, text) for name in (OURS, "int8", "int4")}
    ours["fp8"] = our_perplexity(setup, OURS, text, "--kv-cache-dtype", "fp8")
    theirs = {name: llama_cpp_perplexity(setup, name, text) for name in ("f16", "q8_0", "q4_0")}
    change = {name: value / ours[OURS] - 1 for name, value in ours.items()}
    change |= {name: value / theirs["f16"] - 1 for name, value in theirs.items()}

    def beside(name: str, peer: str) -> str:
        return f"{change[name]:+.2%} ({PEERS[peer]}: {change[peer]:+.2%})"

    return [
        Finding("Perplexity at 16 bits", f"{ours[OURS]:.3f} (F16: {theirs['f16']:.3f})", "", None),
        Finding("Perplexity, int8", beside("int8", "q8_0"), "within 1%", abs(change["int8"]) <= INT8_TARGET),
        Finding("Perplexity, int4", beside("int4", "q4_0"), "under 7%", change["int4"] < INT4_TARGET),
        Finding("Perplexity, FP8 KV cache", f"{change['fp8']:+.2%}", "", None),
    ]


def our_perplexity(setup: Setup, name: str, text: str, *flags: str) -> float:
    with setup.serve("perplexity", [*setup.command(name), *flags]) as server:
        tokens = server.post("/tokenize", {"prompt": text})["tokens"]
        scored = []
        for start in range(0, CHUNKS * CHUNK_TOKENS, CHUNK_TOKENS):
            request = {"prompt": tokens[start : start + CHUNK_TOKENS], "max_tokens": 0, "echo": True, "logprobs": 0}
            logprobs = server.post("/v1/completions", request)["choices"][0]["logprobs"]["token_logprobs"]
            scored += logprobs[CHUNK_TOKENS // 2 + 1 :]
    return math.exp(-fmean(scored))


def llama_cpp_perplexity(setup: Setup, peer: str, text: str) -> float:
    file = setup.output / "perplexity.txt"
    file.write_text(text)
    flags = f"-t {THREADS} -c {CHUNK_TOKENS} -b {CHUNK_TOKENS} --chunks {CHUNKS}".split()
    program = setup.tools / "llama.cpp/bin/llama-perplexity"
    command: list[str | Path] = [program, "-m", setup.gguf(peer), "-f", file, *flags]
    run = subprocess.run(command, capture_output=True, text=True, env=setup.environment())
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)):
        raise Failure(f"llama-perplexity gave no estimate; its log ends:\n{run.stderr[-2000:]}")
    return float(found[1])
