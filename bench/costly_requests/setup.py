"""The two models under test, and a client that takes any status."""

import http.client
import json
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.servers import TIMEOUT_SECONDS, Failure, Server, Setup

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 131072,
}
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
MIB = 1 << 20

Body = dict[str, Any]


@dataclass(frozen=True)
class Models:
    setup: Setup
    real: Path
    small: Path
    """The real tokenizer and template on one small layer of random weights, so that the load is on the server."""

    @staticmethod
    def prepare(programs: Path, scratch: Path) -> "Models":
        fetch = subprocess.run([programs / "fetch-model", REPO], stdout=subprocess.PIPE, text=True)
        if fetch.returncode != 0:
            raise Failure(f"cannot download {REPO}")
        real, small = Path(fetch.stdout.strip()), scratch / "small"
        small.mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (small / name).symlink_to(real / name)
        (small / "config.json").write_text(json.dumps(json.loads((real / "config.json").read_text()) | SMALL))
        return Models(Setup(programs / "shardwright", scratch, scratch), real, small)

    def serve(self, model: Path, flags: str = "", prefix: Sequence[str] = ()) -> AbstractContextManager[Server]:
        words = ["--device", "cpu", *flags.split(), *(["--random-weights"] if model == self.small else [])]
        return self.setup.serve("server", [*prefix, self.setup.shardwright, "serve", model, *words])


def encode(body: Body) -> bytes:
    return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def send(server: Server, path: str, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    connection.request("POST", path, body)
    return connection


def status_of(connection: http.client.HTTPConnection) -> int:
    """Reads the whole reply, and keeps none of it."""
    response = connection.getresponse()
    while response.read(MIB):
        pass
    connection.close()
    return response.status
