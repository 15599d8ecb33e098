"""Has transformers write and run the models of shrunk_configs.py: shrunk.py FOLDER [NAME...]

FOLDER/NAME gets the checkpoint, tools/tiny-models/manifests/NAME.json what it takes to make it again, and
shrunk/NAME.json its outputs.
"""

import json
import random
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from shrunk_configs import MODELS, Json, Shrunk
from shrunk_weights import MATRIX, Recipe, digest, folded, value_range
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

HERE = Path(__file__).parent
WEIGHTS = "model.safetensors"
# Most end just before a block of 16 tokens does, so that decoding starts the next.
PROMPT_LENGTHS = (2, 13, 28, 45, 61, 65, 109, 156)
NEW_TOKENS = 6
SURE_TOKEN_LEAD = 0.1
# A router's choice is sure if it withstands this much noise in its input, in each of so many trials.
ROUTER_NOISE, ROUTER_TRIALS = 0.01, 32


def auto_class(model: Shrunk) -> Any:
    return AutoModelForImageTextToText if "vision_config" in model.config else AutoModelForCausalLM


def saved(built: Any, model: Shrunk) -> tuple[Json, dict[str, Any]]:
    """The config and the tensors that `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        built.save_pretrained(folder, save_original_format=not model.stacked)
        return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, WEIGHTS))


def load(folder: Path, model: Shrunk, dtype: Any) -> Any:
    loaded, report = auto_class(model).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"] or report["mismatched_keys"] or set(report["unexpected_keys"]) - set(model.skipped):
        sys.exit(f"{folder} is not what transformers expects: {report}")
    return loaded


def write_checkpoint(folder: Path, model: Shrunk) -> Json:
    """Fills the tensors that transformers saves for the config, and returns the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config))
    built = auto_class(model).from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    saved_config, initial = saved(built, model)
    recipes = {}
    for name, tensor in initial.items():
        dtype = "F32" if re.search(model.float32, name) else "BF16"
        recipes[name] = Recipe(dtype, tuple(tensor.shape), *value_range(name, tensor, model.ranges))
    skipped = {name: Recipe("BF16", tuple(shape), *MATRIX) for name, shape in model.skipped.items()}
    tensors = {name: recipe.tensor(name) for name, recipe in (recipes | skipped).items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})

    _, written = saved(load(folder, model, torch.float32), model)
    if digest(written) != digest({name: tensors[name] for name in recipes}):
        sys.exit(f"transformers saves other tensors than it loaded from {folder}")
    return {
        "config": model.config,
        "saved_config": saved_config,
        "sha256": digest(written),
        "tensors": folded(recipes),
        "skipped": folded(skipped),
    }


def watch_routers(model: Any) -> list[int]:
    """Returns a list that gets the position of each token whose choice of experts is a near tie."""
    ties: list[int] = []

    def chosen(outputs: Any) -> Any:
        return next(output for output in outputs if not output.is_floating_point()).sort().values

    def note(router: Any, inputs: Any, outputs: Any) -> None:
        hidden = inputs[0].flatten(end_dim=-2)
        noise = torch.randn(ROUTER_TRIALS, *hidden.shape[1:], generator=torch.Generator().manual_seed(1))
        noisy = hidden + ROUTER_NOISE * hidden.std(-1, keepdim=True) * noise[:, None]
        trials = chosen(router.forward(noisy.flatten(end_dim=1), *inputs[1:])).unflatten(0, noisy.shape[:2])
        ties.extend((trials != chosen(outputs)).any(2).any(0).nonzero().flatten().tolist())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(note)
    return ties


def log_probabilities(model: Any, tokens: list[int]) -> Any:
    """[tokens, vocabulary]"""
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def scores(model: Any, tokens: list[int]) -> Any:
    """The log-probability of each token but the first."""
    return log_probabilities(model, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]


def continuation(model: Any, expert_ties: list[int], prompt: list[int]) -> list[int] | None:
    """None if it meets a near tie, between tokens or between experts."""
    ids: list[int] = []
    expert_ties.clear()
    for _ in range(NEW_TOKENS):
        best = log_probabilities(model, prompt + ids)[-1].topk(2)
        if expert_ties or best.values[0] - best.values[1] < SURE_TOKEN_LEAD:
            return None
        ids.append(best.indices[0].item())
    return ids


def outputs(model: Any, in_bf16: Any) -> Json:
    """Draws each prompt again from its first near tie, until neither it nor its continuation has one."""
    expert_ties, chance = watch_routers(model), random.Random(1)
    vocabulary = range(model.config.get_text_config().vocab_size)
    cases, prompt_errors, decoding_errors = [], [], []
    for length in PROMPT_LENGTHS:
        prompt = chance.choices(vocabulary, k=length)
        while (ids := continuation(model, expert_ties, prompt)) is None:
            kept = min([*expert_ties, length - 2])
            prompt[kept:] = chance.choices(vocabulary, k=length - kept)
        exact = scores(model, prompt + ids)
        errors = (scores(in_bf16, prompt + ids) - exact).abs()
        prompt_errors.append(errors[:-NEW_TOKENS])
        decoding_errors.append(errors[-NEW_TOKENS:])
        rounded = [round(score, 3) for score in exact.tolist()]
        prompt_logprobs, logprobs = rounded[:-NEW_TOKENS], rounded[-NEW_TOKENS:]
        cases.append({"prompt_ids": prompt, "prompt_logprobs": prompt_logprobs, "ids": ids, "logprobs": logprobs})
    return {
        "bf16_prompt_error": round(torch.cat(prompt_errors).median().item(), 4),
        "bf16_decoding_error": round(torch.cat(decoding_errors).median().item(), 4),
        "cases": cases,
    }


def write_json(path: Path, fields: Json) -> None:
    """With a line for each field."""
    lines = (f'"{name}":{json.dumps(value, separators=(",", ":"))}' for name, value in fields.items())
    path.write_text("{" + ",\n".join(lines) + "}\n")


def main() -> None:
    torch.set_grad_enabled(False)
    for name in sys.argv[2:] or MODELS:
        folder, model = Path(sys.argv[1], name), MODELS[name]
        write_json(HERE / f"../../tools/tiny-models/manifests/{name}.json", write_checkpoint(folder, model))
        both = (load(folder, model, dtype) for dtype in (torch.float32, torch.bfloat16))
        write_json(HERE / f"shrunk/{name}.json", outputs(*both))


if __name__ == "__main__":
    main()
