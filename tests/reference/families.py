"""Writes the references of the families' small checkpoints: families.py FOLDER...

For each folder, families/NAME.jsonl gets transformers' greedy output, and families/NAME.json the config as it saves it.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# None crosses position 64 while it generates, where LongRoPE changes its factors.
PROMPT_LENGTHS = (2, 15, 23, 32, 45, 56, 65, 72, 80, 91, 101, 130)
NEW_TOKENS = 8
SURE_TOKEN_LEAD = 0.25
SURE_EXPERT_LEAD = 0.06
VISION = ("vision_tower", "multi_modal_projector")


def load(folder: Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    missing = [name for name in report["missing_keys"] if not any(part in name for part in VISION)]
    if missing or report["unexpected_keys"] or report["mismatched_keys"]:
        sys.exit(f"{folder} is not what transformers expects: {report}")
    return model


def watch_routers(model: Any) -> list[int]:
    """Returns a list that gets the position of each token whose last chosen expert nearly ties with the next."""
    ties: list[int] = []

    def note(router: Any, _inputs: Any, outputs: Any) -> None:
        scores = outputs[0].topk(router.top_k + 1).values
        ties.extend((scores[:, -2] - scores[:, -1] < SURE_EXPERT_LEAD).nonzero().flatten().tolist())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(note)
    return ties


def continuation(model: Any, expert_ties: list[int], prompt: list[int]) -> dict[str, Any] | None:
    """None if it meets a near tie, between tokens or between experts."""
    ids: list[int] = []
    logprobs: list[float] = []
    expert_ties.clear()
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1).topk(2)
        if expert_ties or best.values[0] - best.values[1] < SURE_TOKEN_LEAD:
            return None
        ids.append(best.indices[0].item())
        logprobs.append(round(best.values[0].item(), 4))
    return {"prompt_ids": prompt, "ids": ids, "logprobs": logprobs, "sure_tokens": NEW_TOKENS}


def sure_cases(model: Any) -> Iterator[dict[str, Any]]:
    """Draws each prompt again from its first near tie, until neither it nor its continuation has one."""
    expert_ties, chance = watch_routers(model), random.Random(1)
    tokens = range(model.config.get_text_config().vocab_size)
    for length in PROMPT_LENGTHS:
        prompt = chance.choices(tokens, k=length)
        while (case := continuation(model, expert_ties, prompt)) is None:
            kept = min([*expert_ties, length - 2])
            prompt[kept:] = chance.choices(tokens, k=length - kept)
        yield case


def save_config(folder: Path, target: Path) -> None:
    config = json.loads(AutoConfig.from_pretrained(folder).to_json_string())
    target.with_suffix(".json").write_text(json.dumps(config) + "\n")


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        with torch.no_grad():
            cases = list(sure_cases(load(folder)))
        target = Path(__file__).with_name("families") / folder.name
        target.with_suffix(".jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
        save_config(folder, target)


if __name__ == "__main__":
    main()
