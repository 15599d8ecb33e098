"""Our side: a server, and one HTTP request that holds all of a case's inputs."""

import base64
import urllib.error
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from comparison.servers import THREADS, Failure, Server, Setup

from .cases import BEAMS, Case, Embedding, Generation
from .contender import Contender, download


@contextmanager
def serve(setup: Setup, name: str, case: Case, flags: list[str]) -> Iterator[Contender]:
    is_int8 = isinstance(case, Generation) and case.is_int8
    command: list[str | Path] = [setup.shardwright, "serve", download(case.repo), "--served-model-name", name]
    command += ["--device", "cpu", "--threads", str(THREADS), *(["--quantization", "int8"] if is_int8 else []), *flags]
    with setup.serve(name, command) as server:

        def run() -> Any:
            return generate(server, name, case) if isinstance(case, Generation) else embed(server, name, case)

        yield Contender(f"Shardwright {'int8' if is_int8 else '16 bits'}", run)


def generate(server: Server, model: str, case: Generation) -> list[str]:
    body = {
        "model": model,
        "prompt": case.inputs,
        "temperature": 0,
        "num_beams": BEAMS,
        "early_stopping": True,  # CTranslate2 stops once it has as many hypotheses as beams
        "max_tokens": case.max_tokens,
        "min_tokens": case.min_tokens,
        "length_penalty": case.length_penalty,
        "no_repeat_ngram_size": case.no_repeat_ngram_size,
        "cache_salt": uuid.uuid4().hex,
    }
    reply = post(server, "/v1/completions", body)
    if (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"):
        raise Failure("an input came from the prefix cache, in spite of a new cache_salt")
    return [choice["text"] for choice in in_order(reply["choices"], len(case.inputs))]


def embed(server: Server, model: str, case: Embedding) -> Any:
    """In base64, which OpenAI's clients ask for by default. An embedder has no cache, and so needs no salt."""
    reply = post(server, "/v1/embeddings", {"model": model, "input": case.inputs, "encoding_format": "base64"})
    rows = in_order(reply["data"], len(case.inputs))
    return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows])


def post(server: Server, path: str, body: dict[str, Any]) -> Any:
    try:
        return server.post(path, body)
    except urllib.error.HTTPError as error:
        raise Failure(f"{path} answered {error.code}: {error.read().decode()}\nThe log is {server.log}") from error


def in_order(results: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    results = sorted(results, key=lambda result: result["index"])
    if [result["index"] for result in results] != list(range(count)):
        raise Failure(f"{count} inputs got {len(results)} results, or not one each")
    return results
