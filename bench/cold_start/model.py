"""Writes a Llama checkpoint of random weights, with only Python's own library."""

import json
import math
import random
import struct
from pathlib import Path

HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, VOCABULARY = 2048, 5632, 16, 4, 32000
BF16_BYTES = 2


def shapes(layers: int) -> dict[str, list[int]]:
    keys = HIDDEN // HEADS * KV_HEADS
    layer = {
        "input_layernorm": [HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [keys, HIDDEN],
        "self_attn.v_proj": [keys, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "mlp.gate_proj": [INTERMEDIATE, HIDDEN],
        "mlp.up_proj": [INTERMEDIATE, HIDDEN],
        "mlp.down_proj": [HIDDEN, INTERMEDIATE],
    }
    modules = {"model.embed_tokens": [VOCABULARY, HIDDEN]}
    modules |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    modules |= {"model.norm": [HIDDEN], "lm_head": [VOCABULARY, HIDDEN]}
    return {f"{name}.weight": shape for name, shape in modules.items()}


def write_safetensors(path: Path, tensors: dict[str, list[int]], seed: int) -> None:
    """As the safetensors library does, it sorts the tensors by name, which is not the order of the layers."""
    header, end = {}, 0
    for name, shape in sorted(tensors.items()):
        start, end = end, end + math.prod(shape) * BF16_BYTES
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text, generator = json.dumps(header).encode(), random.Random(seed)
    values = b"".join(struct.pack("<f", generator.uniform(-0.03, 0.03))[2:] for _ in range(100_003))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for start in range(0, end, len(values)):
            file.write(values[: end - start])


def tokenizer() -> dict[str, object]:
    """GPT-2's 256 characters for bytes, and no merges."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    characters = [*printable, *range(256, 512 - len(printable))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {chr(code): index for index, code in enumerate(characters)}, "merges": []}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def write(folder: Path, layers: int, files: int) -> int:
    """Returns the bytes of its weights' files."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()))

    tensors = shapes(layers)
    names = [f"model-{index}.safetensors" for index in range(files)] if files > 1 else ["model.safetensors"]
    file_of = {tensor: names[index * files // len(tensors)] for index, tensor in enumerate(tensors)}
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    for seed, name in enumerate(names):
        own = {tensor: shape for tensor, shape in tensors.items() if file_of[tensor] == name}
        write_safetensors(folder / name, own, seed)
    return sum((folder / name).stat().st_size for name in names)
