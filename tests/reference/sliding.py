"""Writes references for prompts that are many sliding windows long: sliding.py FOLDER...

For each folder, sliding/NAME.jsonl gets greedy output, and sliding/NAME-search.jsonl beam searches. Every other prompt
starts as the first one does, so that they meet in the prefix cache.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from families import continuation, load
from search import search

# The window is 24 tokens and the context 256. Generating crosses into a new block after each of these.
GREEDY_LENGTHS = (246, 123, 219, 187, 236, 171, 155, 203, 108, 239)
SEARCH_LENGTHS = (205, 140, 173, 222)
SETTINGS = {"num_beams": 3, "n": 2, "max_tokens": 10, "min_tokens": 10}
# In bf16, these models' log-probabilities are off by up to 0.07, and the error depends on the batch.
NOISE, TRIALS = 0.15, 64


def write(path: Path, cases: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))


def write_references(folder: Path) -> None:
    model, chance = load(folder), random.Random(1)
    tokens, ends = range(model.config.vocab_size), [model.config.eos_token_id]
    common = chance.choices(tokens, k=256)

    def prompt(index: int, length: int) -> list[int]:
        shared = 0 if index % 2 else length - 20
        return common[:shared] + chance.choices(tokens, k=length - shared)

    def greedy(index: int, length: int) -> dict[str, Any]:
        while (case := continuation(model, [], prompt(index, length))) is None:
            pass
        return dict(case)

    def beams(index: int, length: int) -> dict[str, Any]:
        while True:
            ids = prompt(index, length)
            sequences = search(model, ids, SETTINGS, ends, 0)
            if all(search(model, ids, SETTINGS, ends, NOISE) == sequences for _ in range(TRIALS)):
                return {"request": {"prompt": ids, **SETTINGS}, "ids": sequences}

    target = Path(__file__).with_name("sliding")
    write(target / f"{folder.name}.jsonl", [greedy(*each) for each in enumerate(GREEDY_LENGTHS)])
    write(target / f"{folder.name}-search.jsonl", [beams(*each) for each in enumerate(SEARCH_LENGTHS)])


if __name__ == "__main__":
    torch.manual_seed(1)
    with torch.no_grad():
        for name in sys.argv[1:]:
            write_references(Path(name))
