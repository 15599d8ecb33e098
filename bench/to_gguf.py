"""Writes a SmolLM2 checkpoint as GGUF, so that llama.cpp serves the same weights as we do.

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


def add_shape(out: Any, config: dict[str, Any]) -> None:
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])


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


def add_weights(out: Any, config: dict[str, Any], weights: dict[str, Any], matrix_format: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in weights.items():
        if heads := rotated_heads.get(name.split(".")[-2]):  # llama.cpp rotates adjacent pairs, not halves
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            out.add_tensor(gguf_name, tensor.astype(np.float32))
        else:
            raw = tensor.astype(FORMATS[matrix_format]).view(np.uint8)
            out.add_tensor(gguf_name, raw, raw_dtype=gguf.GGMLQuantizationType[matrix_format])


def convert(folder: Path, matrix_format: str, target: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    out = gguf.GGUFWriter(target, "llama")
    add_shape(out, config)
    add_tokenizer(out, config, json.loads((folder / "tokenizer.json").read_text()))
    add_weights(out, config, load_file(folder / "model.safetensors"), matrix_format)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in FORMATS:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
