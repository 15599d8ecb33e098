"""Writes adapters of random weights in PEFT's format, for every linear layer of a Llama but its head."""

import json
import random
import struct
from pathlib import Path

RANK = 16
# The upper byte of a bf16 keeps its sign, and gets an exponent that makes it about 0.003.
SMALL = bytes(byte & 0x80 | 0x3B for byte in range(256))


def shapes(model: Path) -> dict[str, tuple[int, int]]:
    config = json.loads((model / "config.json").read_text())
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    modules = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (keys, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (mlp, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, mlp),
    }
    return {
        f"base_model.model.model.layers.{layer}.{module}.{side}.weight": shape
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in modules.items()
        for side, shape in (("lora_A", (RANK, inputs)), ("lora_B", (outputs, RANK)))
    }


def write(model: Path, folder: Path) -> None:
    header, end = {}, 0
    for name, (rows, columns) in shapes(model).items():
        header[name] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [end, end + 2 * rows * columns]}
        end += 2 * rows * columns
    values, text = bytearray(random.Random(folder.name).randbytes(end)), json.dumps(header).encode()
    values[1::2] = values[1::2].translate(SMALL)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
