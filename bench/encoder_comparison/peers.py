"""The peers, in this process. Each is imported when it is needed, because that takes seconds."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from comparison.servers import THREADS

from .cases import BEAMS, Case, Embedding, Generation
from .contender import Contender, download, load_tokenizer

BATCH_SIZES = (4, 8, 16, 32, 64, 128, 256)
TRIALS = 3


def load(case: Case, converted_models: Path) -> list[Contender]:
    if isinstance(case, Generation):
        return [load_ctranslate2(case, converted_models)]
    return [load_sentence_transformers(case), load_onnx_runtime(case)]


def convert(repo: str, converted_models: Path) -> Path:
    """The model in CTranslate2's format, in float32. CTranslate2 quantises it while it loads, as we do."""
    import ctranslate2

    source = download(repo)
    folder = converted_models / f"{repo.partition('/')[2]}-{source.name[:7]}-{ctranslate2.__version__}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        ctranslate2.converters.TransformersConverter(str(source)).convert(str(partial), force=True)
        partial.rename(folder)
    return folder


def load_ctranslate2(case: Generation, converted_models: Path) -> Contender:
    import ctranslate2

    precision = "int8" if case.is_int8 else "float32"
    folder = str(convert(case.repo, converted_models))
    translator = ctranslate2.Translator(folder, compute_type=precision, inter_threads=1, intra_threads=THREADS)
    tokenizer = load_tokenizer(case.repo)
    prefixes = [[case.forced_first_token]] * len(case.inputs) if case.forced_first_token else None

    def run() -> Any:
        results = translator.translate_batch(
            [encoding.tokens for encoding in tokenizer.encode_batch(case.inputs)],
            target_prefix=prefixes,
            beam_size=BEAMS,
            max_decoding_length=case.max_tokens,
            min_decoding_length=case.min_tokens,
            length_penalty=case.length_penalty,
            no_repeat_ngram_size=case.no_repeat_ngram_size,
        )
        return tokenizer.decode_batch([list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results])

    return Contender(f"CTranslate2 {precision}", run)


def load_sentence_transformers(case: Embedding) -> Contender:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    model = SentenceTransformer(str(download(case.repo)), device="cpu")
    # `encode` sorts by length itself.
    return at_best_batch_size("sentence-transformers", lambda size: model.encode(case.inputs, batch_size=size))


def load_onnx_runtime(case: Embedding) -> Contender:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    file = "onnx/model.onnx"
    session = onnxruntime.InferenceSession(download(case.onnx_repo, (file,)) / file, options, ["CPUExecutionProvider"])
    tokenizer = load_tokenizer(case.repo)
    tokenizer.enable_truncation(case.max_tokens)

    def embed_batch(inputs: list[list[int]]) -> Any:
        ids, mask = np.zeros((2, len(inputs), max(map(len, inputs))), np.int64)
        for row, tokens in enumerate(inputs):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        hidden = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
        # Once it is normalised, the sum over the tokens equals their mean.
        sums = (mask[:, None, :].astype(np.float32) @ hidden)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(size: int) -> Any:
        inputs = [encoding.ids for encoding in tokenizer.encode_batch_fast(case.inputs)]
        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index]))
        batches = ([inputs[index] for index in order[start : start + size]] for start in range(0, len(order), size))
        return np.concatenate([embed_batch(batch) for batch in batches])[np.argsort(order)]

    return at_best_batch_size("ONNX Runtime float32", embed)


def at_best_batch_size(title: str, embed: Callable[[int], Any]) -> Contender:
    def seconds(size: int) -> float:
        start = time.perf_counter()
        embed(size)
        return time.perf_counter() - start

    _, best = min((seconds(size), size) for _ in range(TRIALS) for size in BATCH_SIZES)
    return Contender(f"{title}, batches of {best}", lambda: embed(best))
