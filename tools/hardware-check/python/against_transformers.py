"""Serves a random checkpoint, and scores all that the server says with transformers in float32.

usage: against_transformers.py DEVICE SHARDWRIGHT FOLDER LONGEST_PROMPT [SERVE_FLAG...]

FOLDER has a config.json, and a tokenizer whose token N is the word `wN`. The weights are written there.
SERVER_LIBRARY_PATH is the server's LD_LIBRARY_PATH, as PyTorch brings libraries of its own.
"""

import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import figures
import torch
from transformers import AutoConfig, AutoModelForCausalLM

NEW_TOKENS = 24
# Alone, within our own matrix kernel's batch, and beyond it.
BATCHES = (1, 12, 40)
# Rounding to 16 bits moves a log-probability by less than this, and a broken kernel by far more.
TOLERANCE = 0.1
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


def write_checkpoint(folder: str, device: str) -> Any:
    """Attention and the logits are peaked, so that a wrong key or position changes the output."""
    torch.manual_seed(1)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    gains = {"q_proj": 1.5, "k_proj": 1.5, "lm_head": 2.0, "down_proj": 0.5}
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.uniform_(0.5, 1.5)
        elif "embed_tokens" in name:
            weight.normal_()
        else:
            weight.normal_(std=gains.get(name.split(".")[-2], 1.0) * weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    # Loaded afresh, as widening this one would keep any buffer that was rounded to 16 bits.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)


@contextmanager
def serving(program: str, folder: str, flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | {"LD_LIBRARY_PATH": os.environ["SERVER_LIBRARY_PATH"]}
    exit_log = Path(folder, "termination.log")
    flags = [*flags, f"--termination-log={exit_log}"]
    server = subprocess.Popen([program, "serve", folder, "--device=cuda", f"--port={port}", *flags], env=variables)
    url = f"http://127.0.0.1:{port}"
    try:
        while not is_ready(url):
            if server.poll() is not None:
                cause = exit_log.read_text() if exit_log.exists() else f"status {server.returncode}"
                sys.exit(f"error: the server ended before it was ready: {cause}")
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.wait()


def is_ready(url: str) -> bool:
    try:
        DIRECT.open(f"{url}/readyz").close()
    except OSError:
        return False
    return True


def complete(url: str, model: str, prompt: list[int]) -> Reply:
    body = {"model": model, "prompt": prompt, "max_tokens": NEW_TOKENS}
    body |= {"temperature": 0, "logprobs": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    with DIRECT.open(urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as answer:
        found = json.load(answer)["choices"][0]["logprobs"]
    return Reply(prompt, [int(word.strip()[1:]) for word in found["tokens"]], found["token_logprobs"])


def score(model: Any, reply: Reply) -> tuple[list[float], list[float]]:
    """For each token: the error of its log-probability, and how far it is behind transformers' choice."""
    ids = torch.tensor([reply.prompt + reply.tokens[:-1]], device=model.device)
    expected = model(ids, logits_to_keep=len(reply.tokens)).logits[0].log_softmax(-1).cpu()
    chosen = expected[range(len(reply.tokens)), reply.tokens]
    return (chosen - torch.tensor(reply.logprobs)).abs().tolist(), (expected.amax(-1) - chosen).tolist()


def main() -> None:
    device, program, folder, longest = *sys.argv[1:4], int(sys.argv[4])
    model, chance = write_checkpoint(folder, device), random.Random(1)
    worst = torch.zeros(())
    with serving(program, folder, sys.argv[5:]) as url:
        for batch in BATCHES:
            lengths = [longest // place**2 + chance.randint(1, 16) for place in range(1, batch + 1)]
            prompts = [chance.choices(range(model.config.vocab_size), k=length) for length in lengths]
            with ThreadPoolExecutor(batch) as clients:
                replies = list(clients.map(lambda prompt: complete(url, folder, prompt), prompts))
            scores = [score(model, reply) for reply in replies]
            errors = torch.tensor([errors for errors, _ in scores])
            behind = torch.tensor([behind for _, behind in scores])
            print(
                f"{batch} at a time: {(behind == 0).sum()} of {behind.numel()} tokens are transformers' choice,",
                f"and none is more than {behind.max():.3f} behind it;",
                f"log-probabilities differ by {errors.mean():.4f} on average, and {errors.max():.4f} at most",
            )
            worst = torch.stack([worst, errors.max(), behind.max()]).max()
    finding = f"the largest error in a log-probability is {worst:.4f}, and the tolerance {TOLERANCE}"
    figures.note("Against transformers", finding)
    if not worst <= TOLERANCE:
        sys.exit(f"error: {finding}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
