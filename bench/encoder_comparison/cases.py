"""What is measured: a model, its inputs, and the settings that both sides get."""

from dataclasses import dataclass

from . import texts

BEAMS = 4
TARGET = 1.2
"""Our speed over the fastest peer's."""


@dataclass(frozen=True)
class Generation:
    title: str
    repo: str
    inputs: list[str]
    is_int8: bool
    max_tokens: int
    min_tokens: int = 0
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    forced_first_token: str | None = None
    """The checkpoint's, which we read from its generation config and CTranslate2 must be given."""


@dataclass(frozen=True)
class Embedding:
    title: str
    repo: str
    inputs: list[str]
    onnx_repo: str
    max_tokens: int


Case = Generation | Embedding


def translation(is_int8: bool) -> Generation:
    prompts = [f"translate English to German: {sentence}" for sentence in texts.SENTENCES]
    return Generation(f"t5-small, {len(prompts)} sentences", "google-t5/t5-small", prompts, is_int8, max_tokens=64)


def summary(is_int8: bool) -> Generation:
    """With the settings of the checkpoint's generation config."""
    return Generation(
        "bart-large-cnn, one article",
        "facebook/bart-large-cnn",
        [texts.ARTICLE],
        is_int8,
        max_tokens=141,
        min_tokens=55,
        length_penalty=2.0,
        no_repeat_ngram_size=3,
        forced_first_token="<s>",
    )


CASES: dict[str, Case] = {
    "t5": translation(is_int8=False),
    "t5-int8": translation(is_int8=True),
    "bart": summary(is_int8=False),
    "bart-int8": summary(is_int8=True),
    "embed": Embedding(
        "all-MiniLM-L6-v2, 256 sentences",
        "sentence-transformers/all-MiniLM-L6-v2",
        texts.of_mixed_length(256),
        onnx_repo="Xenova/all-MiniLM-L6-v2",
        max_tokens=256,
    ),
}
