"""Checks that both programs compute the same model. Otherwise their speeds could not be compared."""

import random

from .costs import Finding
from .servers import VOCABULARY, Failure, Server

PROMPTS, PROMPT_TOKENS, OUTPUT_TOKENS = 12, 80, 4
NEEDED = 9
"""Fewer than all, since each side rounds in its own way, and so may settle a near tie differently."""


def greedy_replies(ours: Server, peer: Server) -> Finding:
    prompts, equal = random.Random(0), 0
    for _ in range(PROMPTS):
        prompt = prompts.choices(range(VOCABULARY), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0}
        equal += len({server.post("/v1/completions", body)["choices"][0]["text"] for server in (ours, peer)}) == 1
    if equal < NEEDED:
        raise Failure(f"only {equal} of {PROMPTS} greedy replies equal llama.cpp's, so the two do not do the same work")
    subject = f"Greedy replies of {OUTPUT_TOKENS} tokens that equal llama.cpp F16's"
    return Finding(subject, f"{equal} of {PROMPTS}", str(NEEDED), True)
