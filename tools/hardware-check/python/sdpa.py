"""Times PyTorch's scaled_dot_product_attention in bf16, on the shapes of our steps.

usage: sdpa.py DEVICE CONFIG_JSON LAYERS CASES_JSON

A case has the key of its figure, and groups of [sequences, new tokens, context]. Each group is one call, so nothing is
padded. The keys are contiguous, where ours are paged.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import figures
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

TRIAL_SECONDS = 0.005
TRIALS = 3
ROUNDS = 4


def attention(config: dict[str, Any], device: str, sequences: int, tokens: int, context: int) -> Callable[[], Tensor]:
    def random(heads: int, length: int) -> Tensor:
        return torch.randn(sequences, heads, length, config["head_dim"], dtype=torch.bfloat16, device=device)

    queries = random(config["num_attention_heads"], tokens)
    keys, values = (random(config["num_key_value_heads"], context) for _ in range(2))
    # `is_causal` would align new tokens with the start of their context. They are its end.
    mask = causal_lower_right(tokens, context) if tokens > 1 else None
    return lambda: scaled_dot_product_attention(queries, keys, values, attn_mask=mask, enable_gqa=True)


def seconds_for(calls: list[Callable[[], Tensor]], device: str) -> float:
    """From a graph, as ours are timed, so that Python's own time does not count."""

    def run_all() -> None:
        for call in calls * ROUNDS:
            call()

    def timed(run: Callable[[], None], times: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(times):
            run()
        wait()
        return (time.perf_counter() - start) / times

    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    run: Callable[[], None] = run_all
    timed(run, 1)
    if device == "cuda" and os.environ.get("SHARDWRIGHT_ENFORCE_EAGER") != "true":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        run = graph.replay
    times = math.ceil(TRIAL_SECONDS / timed(run, 1))
    return min(timed(run, times) for _ in range(TRIALS)) / ROUNDS


def main() -> None:
    device, config, layers = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    for case in json.loads(sys.argv[4]):
        model, step, op = case["key"]
        print(step)
        calls = [attention(config, device, *group) for _ in range(layers) for group in case["groups"]]
        figures.record(model, step, op, seconds_for(calls, device) / layers)


if __name__ == "__main__":
    with torch.no_grad():
        main()
