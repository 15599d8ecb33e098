"""Runs a script if its packages work. A package that is absent is no failure, and one that is broken is.

usage: launch.py PACKAGE[,PACKAGE] SCRIPT DEVICE [ARGUMENT...]
"""

import importlib
import importlib.util
import runpy
import sys
import traceback
from typing import NoReturn

# Each package's title, and a name to take from it, as transformers imports its models only when they are asked for.
PACKAGES = {"torch": ("PyTorch", "Tensor"), "transformers": ("transformers", "LlamaForCausalLM")}


def not_run(reason: str) -> NoReturn:
    print(f"not run: {reason}")
    sys.exit(0)


def fail(what: str, error: BaseException) -> NoReturn:
    traceback.print_exc()
    while error.__cause__:
        error = error.__cause__
    sys.exit(f"error: {what}: {type(error).__name__}: {' '.join(str(error).split())}")


def load(package: str) -> None:
    title, name = PACKAGES[package]
    if importlib.util.find_spec(package) is None:
        not_run(f"{title} is absent")
    # If the import crashes or hangs, this is the line that the report quotes.
    print(f"{title} is present, and is being imported", flush=True)
    try:
        module = importlib.import_module(package)
        getattr(module, name)
    except (Exception, SystemExit) as error:
        fail(f"{title} is present but fails to import", error)
    print(f"{title} {module.__version__}")


def try_device(device: str) -> None:
    torch = importlib.import_module("torch")
    if device == "cuda" and torch.version.cuda is None:
        not_run(f"PyTorch {torch.__version__} was built without CUDA")
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        fail(f"PyTorch imports, but cannot use the device {device}", error)


def main() -> None:
    packages, script, device = sys.argv[1:4]
    for package in packages.split(","):
        load(package)
    try_device(device)
    sys.argv = sys.argv[2:]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
