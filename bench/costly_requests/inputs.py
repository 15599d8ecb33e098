"""Texts and grammars of any size."""

import random

from .setup import Body


def digits_and_punctuation(length: int) -> str:
    """The worst case for a tokenizer: nearly each byte is a word and a token."""
    block = "".join(random.choices("0123456789.,;-!", k=1000))
    return block * (length // len(block))


def salt() -> str:
    """Makes a grammar new to the server, which remembers those that it has tried."""
    return f"{random.getrandbits(24):06x}"


def properties(count: int) -> Body:
    own = salt()
    return {f"{own}{at}": {"type": "string"} for at in range(count)}


def required_properties(count: int) -> Body:
    named = properties(count)
    return {"type": "object", "properties": named, "required": list(named), "additionalProperties": False}


def reference_chain(length: int) -> Body:
    links = {f"d{at}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": salt()}}}


def choices(count: int) -> list[str]:
    return [f"{salt()} {salt()}" for _ in range(count)]
