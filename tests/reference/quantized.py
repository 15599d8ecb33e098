"""Writes the references of the small quantised checkpoints: quantized.py FOLDER...

Each format's own library turns the packed tensors into floats, and transformers runs the result. For each folder,
quantized/NAME.jsonl gets the greedy output.
"""

import importlib.util
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.utils.match import is_match
from families import continuation
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

PROMPT_LENGTHS = (2, 9, 17, 30, 45, 70)
SCALES = (".scales", ".weight_scale", ".weight_scale_inv")

Tensors = dict[str, torch.Tensor]


def module_of(package: str, file: str) -> Any:
    """One file of a package whose other files no longer import."""
    found = importlib.util.find_spec(package)
    if not (found and found.origin):
        sys.exit(f"{package} is not installed")
    spec = importlib.util.spec_from_file_location(package, Path(found.origin).parent / file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


AUTOAWQ = module_of("awq", "utils/packing_utils.py")
AUTOGPTQ = module_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda_old.py")
# ModelOpt's import needs a decorator that torch no longer has. Without it, a function runs as plain Python.
vars(torch.jit).setdefault("script", lambda function: function)
MODELOPT: Any = importlib.import_module("modelopt.torch.quantization.qtensor")


def from_gptq(parts: Tensors, config: dict[str, Any]) -> torch.Tensor:
    bits, columns, rows = config["bits"], len(parts["g_idx"]), parts["scales"].shape[1]
    if config.get("checkpoint_format") == "gptq_v2":
        # GPTQModel converts between the versions by this sum.
        parts["qzeros"] -= 0x11111111 if bits == 4 else 0x01010101
    layer = AUTOGPTQ.QuantLinear(bits, config["group_size"], columns, rows, True, weight_dtype=torch.float32)
    layer.load_state_dict(parts)
    return layer(torch.eye(columns)).T


def from_modelopt(parts: Tensors) -> torch.Tensor:
    codes, scales = parts["weight"], parts["weight_scale"]
    rows, columns = codes.shape
    if codes.dtype == torch.uint8:
        packed = MODELOPT.NVFP4QTensor(torch.Size((rows, 2 * columns)), torch.float32, codes)
        return packed.dequantize(scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})
    matrix = MODELOPT.FP8QTensor(codes.shape, torch.float32, codes)
    if scales.dim() == 4:
        return matrix.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return matrix.dequantize(scale=scales.reshape(-1, 1))


def from_compressed_tensors(module: str, parts: Tensors, config: dict[str, Any]) -> torch.Tensor:
    linear = torch.nn.Linear(1, 1)
    [group] = [group for group in config["config_groups"].values() if is_match(module, linear, group["targets"])]
    compressor = BaseCompressor.get_value_from_registry(group.get("format", config["format"]))
    return compressor.decompress(parts, QuantizationScheme(**group))["weight"].float()


def dequantize(module: str, parts: Tensors, config: dict[str, Any]) -> torch.Tensor:
    match config["quant_method"]:
        case "modelopt":
            return from_modelopt(parts)
        case "fbgemm_fp8":
            # FBGEMM's product needs a GPU. Transformers has this one in its place on other devices.
            codes, ones = parts["weight"], torch.ones(parts["weight"].shape[1], 1)
            identity = torch.eye(len(ones)).to(codes.dtype)
            return torch._scaled_mm(identity, codes.T, ones, parts["weight_scale"].T, out_dtype=torch.float32).T
        case "awq":
            stored = [parts[name] for name in ("qweight", "qzeros", "scales")]
            return AUTOAWQ.dequantize_gemm(*stored, 4, config["group_size"]).T
        case "gptq":
            return from_gptq(parts, config)
        case "fp8":
            scales = parts.get("weight_scale_inv", parts.get("weight_scale"))
            return Fp8Dequantize(None)._dequantize_one(parts["weight"], scales)
        case _:
            return from_compressed_tensors(module, parts, config)


def load(folder: Path) -> Any:
    config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    quantization = config.pop("quantization_config", {"quant_method": "modelopt"})
    tensors = {name: value.float() if value.dtype == torch.float16 else value for name, value in stored.items()}
    for module in [name.rpartition(".")[0] + "." for name in tensors if name.endswith(SCALES)]:
        own = [name for name in tensors if name.startswith(module)]
        # GPTQ's biases here are zeros, for models that have none.
        own = [name for name in own if not name.endswith("bias") or quantization["quant_method"] == "gptq"]
        parts = {name.removeprefix(module): tensors.pop(name) for name in own}
        tensors[module + "weight"] = dequantize(module.rstrip("."), parts, quantization).contiguous()
    for matrix in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(matrix + "_blocks"), tensors.pop(matrix + "_scales")
        tensors[matrix] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(plain, "model.safetensors"))
        model, report = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{folder} is not what transformers expects: {report}")
    return model


def sure_case(model: Any, length: int, chance: random.Random) -> dict[str, Any]:
    """Draws prompts until one's continuation has no near tie."""
    tokens = range(model.config.vocab_size)
    while (case := continuation(model, [], chance.choices(tokens, k=length))) is None:
        pass
    return case


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        model, chance = load(folder), random.Random(1)
        lines = [json.dumps(sure_case(model, length, chance)) + "\n" for length in PROMPT_LENGTHS]
        Path(__file__).with_name("quantized").joinpath(f"{folder.name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    with torch.no_grad():
        main()
