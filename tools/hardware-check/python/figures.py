"""Hands figures to the hardware check, as `figures.rs` does."""

import json
import os


def note(subject: str, fact: str) -> None:
    append({"subject": subject, "fact": fact})


def record(model: str, step: str, op: str, seconds: float) -> None:
    append({"model": model, "step": step, "op": op, "by": "PyTorch", "seconds": seconds})


def append(figure: dict[str, str | float]) -> None:
    with open(os.environ.get("HARDWARE_CHECK_FIGURES", "/dev/stdout"), "a") as file:
        print(json.dumps(figure), file=file)
