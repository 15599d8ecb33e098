"""Writes a checkpoint of about a billion random parameters, in the shape of a family that has no model so small.

usage: random_model.py hybrid|experts TOKENIZER_FOLDER OUT_FOLDER

Each product keeps the size of its input. So a token's hidden state stays its own through the layers, and the routers
spread the tokens over the experts, as training makes them do.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

COMMON = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    # With tied random embeddings, a model would only repeat its last token.
    "tie_word_embeddings": False,
}
CONFIGS: dict[str, Config] = {
    # The layers and heads of Qwen3.5-0.8B. It is wider, to make up for the smaller vocabulary.
    "hybrid": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 1536,
        "intermediate_size": 4608,
        "num_hidden_layers": 24,
        "layer_types": 6 * (3 * ["linear_attention"] + ["full_attention"]),
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    # The routing of Qwen3-30B-A3B, with fewer and narrower layers.
    "experts": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 5,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
        "rope_theta": 1_000_000,
    },
}


def attention(config: Config) -> Shapes:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    # A hybrid's queries come with the output's gate.
    yield "self_attn.q_proj.weight", (2 * queries if "layer_types" in config else queries, hidden)
    yield "self_attn.k_proj.weight", (keys, hidden)
    yield "self_attn.v_proj.weight", (keys, hidden)
    yield "self_attn.o_proj.weight", (hidden, queries)
    yield "self_attn.q_norm.weight", (size,)
    yield "self_attn.k_norm.weight", (size,)


def gated_delta_net(config: Config) -> Shapes:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    yield "linear_attn.in_proj_qkv.weight", (channels, hidden)
    yield "linear_attn.in_proj_z.weight", (heads * size, hidden)
    yield "linear_attn.in_proj_b.weight", (heads, hidden)
    yield "linear_attn.in_proj_a.weight", (heads, hidden)
    yield "linear_attn.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
    yield "linear_attn.A_log", (heads,)
    yield "linear_attn.dt_bias", (heads,)
    yield "linear_attn.norm.weight", (size,)
    yield "linear_attn.out_proj.weight", (hidden, heads * size)


def mlp(prefix: str, hidden: int, width: int) -> Shapes:
    yield f"{prefix}.gate_proj.weight", (width, hidden)
    yield f"{prefix}.up_proj.weight", (width, hidden)
    yield f"{prefix}.down_proj.weight", (hidden, width)


def layer(config: Config, index: int) -> Shapes:
    hidden, is_recurrent = config["hidden_size"], config.get("layer_types", [])[index:][:1] == ["linear_attention"]
    yield "input_layernorm.weight", (hidden,)
    yield from gated_delta_net(config) if is_recurrent else attention(config)
    yield "post_attention_layernorm.weight", (hidden,)
    if "num_experts" not in config:
        yield from mlp("mlp", hidden, config["intermediate_size"])
        return
    yield "mlp.gate.weight", (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        yield from mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])


def model(config: Config) -> Shapes:
    yield "model.embed_tokens.weight", (config["vocab_size"], config["hidden_size"])
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer(config, index))
    yield "model.norm.weight", (config["hidden_size"],)
    yield "lm_head.weight", (config["vocab_size"], config["hidden_size"])


def mean_and_deviation(config: Config, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    if name.endswith("norm.weight"):
        adds_one = config["model_type"] == "qwen3_5_text" and "linear_attn" not in name
        return 0.0 if adds_one else 1.0, 0.1
    if name.endswith("dt_bias"):  # so that a state lasts for tens of tokens
        return -4.0, 1.0
    return 0.0, 1.0 if "embed_tokens" in name else shape[-1] ** -0.5


def write(shape_name: str, tokenizer: Path, folder: Path) -> None:
    theirs = json.loads((tokenizer / "config.json").read_text())
    config = CONFIGS[shape_name] | COMMON | {key: theirs[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    random, weights = np.random.default_rng(0), {}
    for name, shape in model(config):
        mean, deviation = mean_and_deviation(config, name, shape)
        weights[name] = (mean + deviation * random.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in CONFIGS:
        sys.exit(__doc__)
    write(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
