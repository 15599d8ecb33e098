"""Writes SmolLM2, or a model of `random_model.py`, as GGUF, so that llama.cpp serves the same weights as we do.

usage: to_gguf.py MODEL_FOLDER F16|BF16 OUT.gguf
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

FORMATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}
Weights = dict[str, Any]


def add_shape(out: Any, config: dict[str, Any]) -> None:
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if "head_dim" in config:
        out.add_key_length(config["head_dim"])
        out.add_value_length(config["head_dim"])


def add_tokenizer(out: Any, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocab = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(vocab)
    out.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in vocab])
    out.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)


def llama(_: Any, config: dict[str, Any], weights: Weights) -> None:
    """llama.cpp rotates adjacent pairs, not halves."""
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in weights.items():
        if heads := rotated_heads.get(name.split(".")[-2]):
            weights[name] = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)


def qwen3_moe(out: Any, config: dict[str, Any], weights: Weights) -> None:
    """llama.cpp takes a layer's experts as one tensor."""
    out.add_expert_count(config["num_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_expert_feed_forward_length(config["moe_intermediate_size"])
    for name in [name for name in weights if ".experts.0." in name]:
        experts = [weights.pop(name.replace("experts.0", f"experts.{index}")) for index in range(config["num_experts"])]
        weights[name.replace("experts.0", "experts")] = np.stack(experts)


def qwen3_5(out: Any, config: dict[str, Any], weights: Weights) -> None:
    """With as many key heads as value heads, so that the heads need no reordering."""
    rope, heads = config["rope_parameters"], config["linear_num_value_heads"]
    out.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    out.add_rope_dimension_sections([*rope["mrope_section"], 0])
    out.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    out.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    out.add_ssm_state_size(config["linear_key_head_dim"])
    out.add_ssm_group_count(heads)
    out.add_ssm_time_step_rank(heads)
    out.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    for name in weights:
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weights[name] = weights[name].astype(np.float32) + 1
    for index in (index for index, kind in enumerate(config["layer_types"]) if kind == "linear_attention"):
        old, new = f"model.layers.{index}.linear_attn", f"blk.{index}"
        weights[f"{new}.ssm_a"] = -np.exp(weights.pop(f"{old}.A_log").astype(np.float32))
        weights[f"{new}.ssm_dt.bias"] = weights.pop(f"{old}.dt_bias")
        weights[f"{new}.ssm_conv1d.weight"] = weights.pop(f"{old}.conv1d.weight").squeeze()
        # Its own converter joins these too, which saves it two products.
        for joined, parts in (("attn_qkv_gate", ("qkv", "z")), ("ssm_beta_alpha", ("b", "a"))):
            weights[f"{new}.{joined}.weight"] = np.vstack([weights.pop(f"{old}.in_proj_{it}.weight") for it in parts])


FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, llama),
    "qwen3_moe": (gguf.MODEL_ARCH.QWEN3MOE, qwen3_moe),
    "qwen3_5_text": (gguf.MODEL_ARCH.QWEN35, qwen3_5),
}
"""For each `model_type`, llama.cpp's architecture, and what adds its settings and rearranges its weights."""


def add_weights(out: Any, names: Any, weights: Weights, matrix_format: str) -> None:
    for name in list(weights):
        tensor = weights.pop(name)
        gguf_name = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1 or "ffn_gate_inp" in gguf_name or "ssm_conv1d" in gguf_name:
            out.add_tensor(gguf_name, tensor.astype(np.float32))
        else:
            raw = tensor.astype(FORMATS[matrix_format]).view(np.uint8)
            out.add_tensor(gguf_name, raw, raw_dtype=gguf.GGMLQuantizationType[matrix_format])


def convert(folder: Path, matrix_format: str, target: str) -> None:
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    architecture, adapt = FAMILIES[config["model_type"]]
    out = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    add_shape(out, config)
    add_tokenizer(out, config, json.loads((folder / "tokenizer.json").read_text()))
    adapt(out, config, weights)
    add_weights(out, gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), weights, matrix_format)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in FORMATS:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
