"""The server under test, which tests/network/clients.rs starts on SmolLM2-135M-Instruct."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

URL, KEY, MODEL = os.environ["SERVER_URL"], os.environ["SERVER_KEY"], "org/smol"
REPOSITORY = Path(__file__).parents[2]
REFERENCE: list[dict[str, Any]] = [
    json.loads(line) for line in (REPOSITORY / "tests/reference/smollm2-135m-instruct.jsonl").read_text().splitlines()
]

COUNTING = "1, 2, 3, 4, 5, 6,"
QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
CITY: Any = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS: Any = [{"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": CITY}}]


def fetch(path: str, body: Any = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(URL + path, data, {"Authorization": f"Bearer {KEY}"})) as response:
        return str(response.read().decode())


def call(path: str, body: Any = None) -> Any:
    return json.loads(fetch(path, body))
