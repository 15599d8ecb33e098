"""Has PEFT write and run the adapters of lora_adapters.py: lora.py MODELS [NAME...]

MODELS is the folder that `tiny-models` wrote. tools/tiny-models/manifests/adapters.json gets what it takes to make each
adapter again, and lora/NAME.jsonl its outputs, in the form that its base's have.
"""

import hashlib
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import encoder_decoders
import pooling
import quantized
import shrunk
import torch
import transformers
from lora_adapters import ADAPTERS, SMOLLM2, write
from peft import PeftModel
from shrunk_configs import MODELS
from shrunk_weights import folded
from texts import NOTICE, SENTENCES

HERE = Path(__file__).parent
MANIFEST = HERE / "../../tools/tiny-models/manifests/adapters.json"
# The second crosses a block of the cache as it decodes, and the third has more rows than one of LoRA's tiles.
PROMPT_LENGTHS = (3, 13, 37)
CLASSES = {
    "encoder-decoders": transformers.AutoModelForSeq2SeqLM,
    "embedders": transformers.AutoModel,
    "rerankers": transformers.AutoModelForSequenceClassification,
    "families/gemma3-vision": transformers.AutoModelForImageTextToText,
}


def load(base: str) -> Any:
    kind, _, name = base.partition("/")
    folder = Path(sys.argv[1], base)
    if kind == "shrunk":
        return shrunk.load(folder, MODELS[name], torch.float32)
    if kind == "quantized":
        return quantized.load(folder)
    loader = CLASSES.get(base, CLASSES.get(kind, transformers.AutoModelForCausalLM))
    return loader.from_pretrained(base if base == SMOLLM2 else folder, dtype=torch.float32)


def sure_continuations(model: Any, base: str) -> Iterator[tuple[list[int], list[int]]]:
    ties, chance = shrunk.watch_routers(model), random.Random(1)
    if base == SMOLLM2:
        for prompt in transformers.AutoTokenizer.from_pretrained(base)([*SENTENCES, NOTICE])["input_ids"]:
            if ids := shrunk.continuation(model, ties, prompt):
                yield prompt, ids
        return
    vocabulary = range(model.config.get_text_config().vocab_size)
    for length in PROMPT_LENGTHS:
        prompt = chance.choices(vocabulary, k=length)
        while (ids := shrunk.continuation(model, ties, prompt)) is None:
            kept = min([*ties, length - 2])
            prompt[kept:] = chance.choices(vocabulary, k=length - kept)
        yield prompt, ids


def outputs(model: Any, base: str) -> Iterator[Any]:
    kind, folder = base.partition("/")[0], Path(sys.argv[1], base)
    if kind == "encoder-decoders":
        runner, chance = encoder_decoders.Model(str(folder)), random.Random(1)
        runner.model = model.get_base_model()
        for settings, words in ((encoder_decoders.GREEDY, 28), ({"num_beams": 2, "max_tokens": 8}, 4)):
            yield encoder_decoders.sure_case(runner, chance, settings, words)
    elif kind in ("embedders", "rerankers"):
        # sentence-transformers takes a folder, so PEFT merges the adapter into a copy.
        with tempfile.TemporaryDirectory() as merged:
            shutil.copytree(folder, merged, dirs_exist_ok=True)
            model.merge_and_unload().save_pretrained(merged)
            yield from (pooling.embeddings if kind == "embedders" else pooling.scores)(merged)
    else:
        for prompt, ids in sure_continuations(model, base):
            scores = [round(score, 3) for score in shrunk.scores(model, prompt + ids).tolist()]
            yield {"prompt_ids": prompt, "ids": ids, "logprobs": scores}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    manifest = json.loads(MANIFEST.read_text()) if sys.argv[2:] else {}
    for name in sys.argv[2:] or ADAPTERS:
        adapter = ADAPTERS[name]
        with tempfile.TemporaryDirectory() as folder:
            recipes = write(load(adapter.base), adapter, Path(folder), saves_head=False)
            cases = outputs(PeftModel.from_pretrained(load(adapter.base), folder), adapter.base)
            lines = [json.dumps(case, separators=(",", ":")) + "\n" for case in cases]
            (HERE / f"lora/{name}.jsonl").write_text("".join(lines))
            if adapter.is_pickled:
                continue
            manifest[name] = {
                "base": adapter.base,
                "dtype": adapter.dtype,
                "sha256": hashlib.sha256(Path(folder, "adapter_model.safetensors").read_bytes()).hexdigest(),
                "config": json.loads(Path(folder, "adapter_config.json").read_text()),
                "tensors": folded(recipes),
            }
        shrunk.write_json(MANIFEST, manifest)


if __name__ == "__main__":
    main()
