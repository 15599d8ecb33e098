"""Measures what costly requests take from a server, and from its other clients. Prints Markdown."""

import argparse
import sys
import tempfile
from pathlib import Path

from comparison.servers import Failure

from .neighbours import neighbours
from .scaling import scaling
from .setup import Models
from .soak import soak

PARTS = {"scaling": scaling, "neighbours": neighbours, "soak": soak}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/limits", description=__doc__)
    parser.add_argument("programs", type=Path, metavar="BIN_DIR", help="the folder with shardwright and fetch-model")
    parser.add_argument("--only", choices=PARTS, help="run one part; the soak needs root, for its cgroup")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            models = Models.prepare(arguments.programs, Path(scratch))
            for name in [arguments.only] if arguments.only else PARTS:
                print(PARTS[name](models), end="\n\n", flush=True)
        except Failure as failure:
            sys.exit(f"bench/limits: {failure}")


main()
