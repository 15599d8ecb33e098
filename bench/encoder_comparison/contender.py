"""What our server and the peers have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Contender:
    title: str
    run: Callable[[], Any]
    """From all of a case's inputs, as text, to a list of texts or a matrix of embeddings. Each call is timed whole."""


def download(repo: str, files: tuple[str, ...] = ("*.json", "*.txt", "*.model", "model.safetensors")) -> Path:
    """The model's folder in the hub's cache."""
    return Path(snapshot_download(repo, allow_patterns=list(files)))


def load_tokenizer(repo: str) -> Any:
    tokenizer = Tokenizer.from_file(str(download(repo) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
