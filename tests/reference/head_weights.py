"""Writes the checkpoints of head_configs.py, and returns the manifests from which tools/tiny-models makes them."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from head_configs import DRAFT_VOCABULARY, WINNERS, Eagle3, Mtp
from safetensors.torch import save_file
from shrunk import WEIGHTS, auto_class, saved
from shrunk_configs import Json, Shrunk
from shrunk_weights import Recipe, folded, value_range
from transformers import AutoConfig

# These keep a head's input as small as what its layer adds, and its attention no more peaked than the model's.
MTP_RANGES = {r"eh_proj|mtp\.fc": (0.0, 0.125)}
EAGLE3_RANGES = {r"^fc\.": (0.0, 0.03125), "[qk]_proj": (0.0, 0.1875)}
# The model's tensor has the same name, and so the same seed.
EAGLE3_RANGES["lm_head"] = (0.0, -0.25)


def filled(initial: dict[str, Any], model: Shrunk, winners: list[int]) -> tuple[dict[str, Any], Json]:
    """The tensors and their manifest. Only `winners` have logits, and those add up to zero, so one is the largest."""
    recipes = {}
    for name, tensor in initial.items():
        dtype = "F32" if re.search(model.float32, name) else "BF16"
        recipes[name] = Recipe(dtype, tuple(tensor.shape), *value_range(name, tensor, model.ranges))
    tensors = {name: recipe.tensor(name) for name, recipe in recipes.items()}
    first, second = tensors["lm_head.weight"][winners[:2]]
    tensors["lm_head.weight"].zero_()[winners] = torch.stack([first, second, -first - second])
    return tensors, {"config": model.config, "winners": winners, "tensors": folded(recipes)}


def write_model(folder: Path, model: Shrunk, mtp: Mtp | None = None) -> Json:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config))
    config = AutoConfig.from_pretrained(folder)
    _, initial = saved(auto_class(model).from_config(config, dtype=torch.bfloat16), model)
    if mtp:
        initial |= mtp_tensors(mtp, initial)
    tensors, manifest = filled(initial, Shrunk(model.config, model.ranges | MTP_RANGES, model.float32), WINNERS)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    return manifest


def mtp_tensors(mtp: Mtp, of_model: dict[str, Any]) -> dict[str, Any]:
    """As they are before training, under their published names."""
    tensors = {
        name.replace(like, own): tensor
        for own, like in mtp.layers.items()
        for name, tensor in of_model.items()
        if name.startswith(like)
    }
    norm = next(tensor for name, tensor in tensors.items() if re.search(r"(input_layernorm|\d\.norm)\.", name))
    tensors |= dict.fromkeys(mtp.norms, norm) | dict.fromkeys(mtp.copies, of_model["lm_head.weight"])
    return tensors | {mtp.fc: torch.empty(len(norm), 2 * len(norm))}


def fill_eagle3(module: Any, head: Eagle3) -> Json:
    """Gives the authors' module its weights. The manifest has them under the publisher's names."""
    own = {
        name.replace("midlayer.", head.layer): parameter
        for name, parameter in module.named_parameters()
        if head.has_embedding or name != "embed_tokens.weight"
    }
    vocabulary = DRAFT_VOCABULARY if "draft_vocab_size" in head.config else None
    winners = [vocabulary.index(token) for token in WINNERS] if vocabulary else WINNERS
    tensors, manifest = filled(own, Shrunk(head.config, EAGLE3_RANGES), winners)
    for name, parameter in own.items():
        parameter.copy_(tensors[name])
    if vocabulary:
        module.d2t.copy_(torch.tensor(vocabulary) - torch.arange(len(vocabulary)))
    return manifest | {"target": head.target, "vocabulary": vocabulary}
