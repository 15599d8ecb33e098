"""Has PEFT write LoRA adapters whose weights follow from their names: lora_adapters.py BASE FOLDER NAME...

FOLDER/NAME gets each adapter, all of which must be for the model BASE.
"""

import math
import re
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from shrunk_weights import Recipe
from transformers import AutoModelForCausalLM

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPREAD_OF_A = 0.1


class Adapter(NamedTuple):
    # A folder that `tiny-models` writes, or a hub id.
    base: str
    # For LoraConfig. Without `target_modules`, it has every linear layer that can be served.
    options: dict[str, Any]
    dtype: str = "F32"
    is_pickled: bool = False
    # The deviation of what it adds to a matrix, over that of the matrix.
    strength: float = 0.3


def alone(module: str, rank: int) -> Adapter:
    return Adapter("tiny", {"target_modules": [module], "r": rank}, strength=0.5)


PATTERNS = {
    "target_modules": "all-linear",
    "r": 6,
    "lora_alpha": 5,
    "use_rslora": True,
    "rank_pattern": {"k_proj": 20, r"layers\.1\.mlp\.(up|down)_proj": 3},
    "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 11, "gate_proj": 2},
}
ADAPTERS = {
    "q": alone("q_proj", 1),
    "k": alone("k_proj", 3),
    "v": alone("v_proj", 8),
    "o": alone("o_proj", 16),
    "gate": alone("gate_proj", 17),
    "up": alone("up_proj", 33),
    "down": alone("down_proj", 64),
    "all": Adapter("tiny", {"target_modules": "all-linear", "r": 16, "lora_alpha": 32}),
    "patterns": Adapter("tiny", PATTERNS, "BF16"),
    "one-layer": Adapter("tiny", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}, "F16"),
    "head": Adapter("tiny", {"target_modules": ["lm_head", "v_proj"], "r": 5}),
    "tied-head": Adapter("tiny-llama3", {"target_modules": ["lm_head", "o_proj"]}),
    **{name: Adapter(f"families/{name}", {}) for name in ("phi3", "qwen2", "gemma3-vision")},
    **{name: Adapter(f"shrunk/{name}", {}) for name in ("qwen3.5", "deepseek-v3", "nemotron-h-latent")},
    "gemma4-e2b": Adapter("shrunk/gemma4-e2b", {"exclude_modules": ".*(vision|audio).*"}),
    "qwen3-next": Adapter("shrunk/qwen3-next", {"target_parameters": ["mlp.gate.weight"]}),
    **{name: Adapter(f"quantized/{name}", {}) for name in ("awq", "fp8-static")},
    **{name: Adapter(f"encoder-decoders/{name}", {}) for name in ("flan-t5", "bart")},
    "embedder": Adapter("embedders/bert", {}),
    "reranker": Adapter("rerankers/bert", {}),
    "smollm2-all": Adapter(SMOLLM2, {"target_modules": "all-linear", "r": 16, "lora_alpha": 32}, strength=0.08),
    "smollm2-pickled": Adapter(
        SMOLLM2, {"target_modules": ["q_proj", "v_proj", "lm_head"], "use_rslora": True}, "F16", True, 0.08
    ),
}
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def servable_modules(model: Any) -> list[str]:
    """By their last two words, so that a shared expert's names do not also stand for the routed experts'."""
    names = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    # PEFT refuses Mamba's out_proj.
    others = r"lm_head|kv_b_proj|mixer\.out_proj"
    return sorted({re.sub(r".*\d\.(?=\D)", "", name) for name in names if not re.search(others, name)})


def write(model: Any, adapter: Adapter, folder: Path, saves_head: bool) -> dict[str, Recipe]:
    """Returns the recipe of each tensor. `model` is changed."""
    wrapped = get_peft_model(model, LoraConfig(**{"target_modules": servable_modules(model), **adapter.options}))
    layers = {name: module for name, module in wrapped.named_modules() if hasattr(module, "lora_A")}
    deviations: dict[str, list[float]] = {}
    for name, layer in layers.items():
        deviations.setdefault(name.split(".")[-1], []).append(layer.get_base_layer().weight.std().item())
    recipes = {}
    for name, layer in layers.items():
        # Even steps within a spread have a third of its square as their variance.
        gain = layer.scaling["default"] * math.sqrt(layer.r["default"]) * SPREAD_OF_A / 3
        spread_of_b = float(f"{adapter.strength * statistics.median(deviations[name.split('.')[-1]]) / gain:.2g}")
        for side, spread in (("lora_A", SPREAD_OF_A), ("lora_B", spread_of_b)):
            weight, key = getattr(layer, side)["default"].weight, f"{name}.{side}.weight"
            recipes[key] = Recipe("F32", tuple(weight.shape), 0.0, spread)
            weight.data = recipes[key].tensor(key).to(DTYPES[adapter.dtype])
    wrapped.peft_config["default"].base_model_name_or_path = adapter.base
    copies = "auto" if saves_head else False
    wrapped.save_pretrained(folder, safe_serialization=not adapter.is_pickled, save_embedding_layers=copies)
    return recipes


if __name__ == "__main__":
    for own in sys.argv[3:]:
        base = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
        write(base, ADAPTERS[own], Path(sys.argv[2], own), saves_head=True)
