"""Starts both programs with each method, and times a load on one of them."""

import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.servers import AVX512, LLAMA_CPP_FLAGS, THREADS, WITHOUT_PROXY, Server, Setup

REPO = Path(__file__).resolve().parents[2]
MODEL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, PEER = "Shardwright", "llama.cpp"
PLAIN = "plain"
METHODS = [PLAIN, "ngram", "draft"]
# Its cache is allocated whole, and six servers run at once.
PEER_CONTEXT = "4096"


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    texts: list[str]
    drafted: float
    accepted: float


class Contenders:
    def __init__(self, setup: Setup):
        self.setup = setup
        # The one in which llama.cpp multiplies several rows faster.
        self.peer_format = "BF16" if setup.isa == AVX512 else "F16"

    def folder(self, repo: str) -> Path:
        fetch_model = self.setup.shardwright.with_name("fetch-model")
        return Path(subprocess.check_output([fetch_model, repo], text=True).strip())

    def gguf(self, repo: str) -> Path:
        path = self.setup.tools / f"{Path(repo).name}-{self.peer_format}.gguf"
        if not path.exists():
            python, partial = self.setup.tools / "python/bin/python", path.with_suffix(".partial")
            to_gguf = REPO / "bench/to_gguf.py"
            subprocess.run([python, to_gguf, self.folder(repo), self.peer_format, partial], check=True)
            partial.rename(path)
        return path

    def command(self, program: str, method: str) -> list[str | Path]:
        if program == OURS:
            flags = {PLAIN: [], "ngram": ["--speculation", "ngram"], "draft": ["--draft-model", str(self.folder(DRAFT))]}
            device = ["--device", "cpu", "--threads", str(THREADS)]
            return [self.setup.shardwright, "serve", self.folder(MODEL), *device, *flags[method]]
        flags = {
            PLAIN: [],
            "ngram": ["--spec-type", "ngram-simple"],
            "draft": ["--spec-type", "draft-simple", "--model-draft", str(self.gguf(DRAFT))],
        }
        server = self.setup.tools / "llama.cpp/bin/llama-server"
        return [server, "-m", self.gguf(MODEL), *LLAMA_CPP_FLAGS.split(), "-c", PEER_CONTEXT, *flags[method]]


def run(program: str, server: Server, prompts: list[str], tokens: int) -> Result:
    """Over whole requests, with no help from a prefix cache."""

    def complete(prompt: str) -> Any:
        uncached: dict[str, Any] = {"cache_salt": str(uuid.uuid4())} if program == OURS else {"cache_prompt": False}
        request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return server.post("/v1/completions", request | uncached)

    before = our_counts(server) if program == OURS else []
    with ThreadPoolExecutor(len(prompts)) as threads:
        start = time.monotonic()
        replies = list(threads.map(complete, prompts))
        seconds = time.monotonic() - start
    if program == OURS:
        drafted, accepted = (after - earlier for after, earlier in zip(our_counts(server), before, strict=True))
    else:
        drafted, accepted = (sum(it["timings"].get(name, 0) for it in replies) for name in ("draft_n", "draft_n_accepted"))
    generated = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return Result(generated / seconds, [reply["choices"][0]["text"] for reply in replies], drafted, accepted)


def our_counts(server: Server) -> list[float]:
    with WITHOUT_PROXY.open(server.url + "/metrics") as response:
        values = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines())
    return [float(values[f"shardwright_spec_decode_num_{name}_tokens_total"]) for name in ("draft", "accepted")]
