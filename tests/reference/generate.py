"""Prints transformers' greedy output for a small checkpoint: generate.py FOLDER [OTHER.jsonl] > NAME.jsonl

The prompts are random, or those of the other file.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

PROMPT_LENGTHS = (1, 5, 16, 17, 33, 70, 120, 200)
NEW_TOKENS = 24
SURE_LEAD = 0.1


def continuation(model: Any, prompt: list[int]) -> dict[str, Any]:
    ids: list[int] = []
    logprobs: list[float] = []
    leads: list[float] = []
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1).topk(2)
        ids.append(best.indices[0].item())
        logprobs.append(round(best.values[0].item(), 4))
        leads.append((best.values[0] - best.values[1]).item())
    sure = next((index for index, lead in enumerate(leads) if lead < SURE_LEAD), NEW_TOKENS)
    return {"prompt_ids": prompt, "ids": ids, "logprobs": logprobs, "sure_tokens": sure}


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    chance = random.Random(1)
    prompts = [[chance.randrange(model.config.vocab_size) for _ in range(length)] for length in PROMPT_LENGTHS]
    if len(sys.argv) > 2:
        prompts = [json.loads(line)["prompt_ids"] for line in Path(sys.argv[2]).read_text().splitlines()]
    with torch.no_grad():
        for prompt in prompts:
            print(json.dumps(continuation(model, prompt)))


if __name__ == "__main__":
    main()
