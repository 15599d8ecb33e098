"""Writes sentence-transformers' embeddings or scores: pooling.py embedders|rerankers MODEL...

A model is the folder of a random checkpoint, or a hub id.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from families import save_config
from sentence_transformers import CrossEncoder, SentenceTransformer
from texts import ARTICLE, NOTICE, QUERIES, SENTENCES, UNUSUAL
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

FLOAT32 = {"dtype": torch.float32}


def check_names(loader: Any, name: str) -> None:
    _, report = loader.from_pretrained(name, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{name} is not what transformers expects: {report}")


def texts(name: str) -> list[str]:
    """The shortest come first, for the simulator. The last is past the model's limit."""
    return [
        SENTENCES[0],
        SENTENCES[3],
        UNUSUAL,
        SENTENCES[6],
        NOTICE,
        ARTICLE[:400] if Path(name).is_dir() else ARTICLE * 3,
    ]


def embeddings(name: str) -> Iterator[dict[str, Any]]:
    check_names(AutoModel, name)
    model = SentenceTransformer(name, device="cpu", model_kwargs=FLOAT32)
    if Path(name).is_dir():
        # For Qwen2, transformers would replace all of tokenizer.json but its vocabulary.
        model[0].processor = PreTrainedTokenizerFast.from_pretrained(name, model_max_length=model.max_seq_length)
    for text in texts(name):
        embedding = [round(value, 4) for value in model.encode(text).tolist()]
        yield {"input": text, "tokens": model.preprocess([text])["input_ids"].numel(), "embedding": embedding}


def scores(name: str) -> Iterator[dict[str, Any]]:
    check_names(AutoModelForSequenceClassification, name)
    model = CrossEncoder(name, device="cpu", model_kwargs=FLOAT32)
    documents = [*texts(name), "The work cost 4.2 million dollars."]
    # With a long query too, both sides of a pair are cut.
    for query, candidates in ((QUERIES[1], documents[:2]), (QUERIES[0], documents), (documents[-2], documents[-3:])):
        pairs = [(query, document) for document in candidates]
        yield {
            "query": query,
            "documents": candidates,
            "tokens": sum(model.preprocess([pair])["input_ids"].numel() for pair in pairs),
            "logits": [round(logit, 4) for logit in model.predict(pairs, activation_fn=torch.nn.Identity()).tolist()],
        }


def main() -> None:
    kind, *names = sys.argv[1:]
    for name in names:
        cases = {"embedders": embeddings, "rerankers": scores}[kind](name)
        target = Path(__file__).with_name(kind) / f"{Path(name).name}.jsonl"
        target.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
        if Path(name).is_dir():
            save_config(Path(name), target)


if __name__ == "__main__":
    main()
