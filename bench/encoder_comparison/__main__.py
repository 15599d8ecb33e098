"""Measures Shardwright on the CPU, over HTTP, beside CTranslate2, sentence-transformers and ONNX Runtime in process.

Writes encoders.json and encoders.md, and fails if the outputs disagree.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from comparison.costs import Finding
from comparison.servers import THREADS, Failure, Setup, describe_machine
from comparison.tables import VERDICTS, table
from huggingface_hub.utils import disable_progress_bars

from . import ours, peers, race
from .cases import BEAMS, CASES, Generation
from .race import Result

REPO = Path(__file__).resolve().parents[2]
SIDES = ["ours", "peers"]


def parse_arguments() -> argparse.Namespace:
    target = Path(os.environ.get("CARGO_TARGET_DIR", REPO / "target"))
    parser = argparse.ArgumentParser(prog="bench/compare-encoders", description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the folder that holds `shardwright`, such as target/release")
    parser.add_argument("--rounds", type=int, default=5, help="of each case on each side (default: 5)")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="what to measure (default: all)")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="whom to run (default: both)")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more for our server, as --flags='--shards 2'")
    parser.add_argument("--output", type=Path, default=target / "bench", help="a folder (default: target/bench)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "ours" in arguments.sides and not os.access(arguments.bin_dir / "shardwright", os.X_OK):
        parser.error(f"there is no program `shardwright` in {arguments.bin_dir}")
    return arguments


def measure(setup: Setup, name: str, arguments: argparse.Namespace) -> list[Result]:
    """Ours comes first, if it runs."""
    case, contenders = CASES[name], []
    with ExitStack() as running:
        if "ours" in arguments.sides:
            contenders.append(running.enter_context(ours.serve(setup, name, case, arguments.flags)))
        if "peers" in arguments.sides:
            contenders += peers.load(case, setup.tools)
        return race.run(name, case, contenders, arguments.rounds)


def write(folder: Path, rounds: int, results: dict[str, list[Result]], findings: list[Finding]) -> str:
    """Returns the Markdown."""
    machine = describe_machine()
    rows = [(name, CASES[name], result) for name, of_case in results.items() for result in of_case]
    speeds = ([case.title, result.title, f"{result.speed:.1f} {race.unit(case)}"] for _, case, result in rows)
    sections = [
        f"{THREADS} threads and {BEAMS} beams, on {machine}. Speeds are medians; rounds: {rounds}.",
        table(["", "", "speed"], speeds),
    ]
    if findings:
        cells = ([row.subject, row.measured, row.target, VERDICTS[row.met]] for row in findings)
        sections += ["Against the targets:", table(["", "measured", "target", ""], cells)]
    markdown = "\n\n".join(sections) + "\n"
    runs = [
        {"case": name, "contender": result.title, "unit": race.unit(case), "rounds": result.rates}
        | ({"texts": result.outputs[-1]} if isinstance(case, Generation) else {})
        for name, case, result in rows
    ]
    document = {"threads": THREADS, "machine": machine, "targets": list(map(asdict, findings)), "runs": runs}
    (folder / "encoders.json").write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    (folder / "encoders.md").write_text(markdown, encoding="utf-8")
    return markdown


def main() -> None:
    arguments = parse_arguments()
    # As an exception, so that the server is stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    disable_progress_bars()
    os.environ["RAYON_NUM_THREADS"] = str(THREADS)  # the tokenizers' threads
    arguments.output.mkdir(parents=True, exist_ok=True)
    tools = Path(subprocess.check_output([REPO / "scripts/install-tools", "path"], text=True).strip())
    setup = Setup(arguments.bin_dir.resolve() / "shardwright", tools / "ctranslate2-models", arguments.output)

    results = {name: measure(setup, name, arguments) for name in dict.fromkeys(arguments.cases)}
    speedups, agreements = [], []
    for name, (first, *others) in results.items():
        if others and "ours" in arguments.sides:
            speedups.append(race.speedup(CASES[name], first, others))
        agreements += [race.agreement(CASES[name], first, other) for other in others]
    print(write(setup.output, arguments.rounds, results, speedups + agreements))
    print(f"The results, the texts and the servers' logs are in {setup.output}", file=sys.stderr)
    if not all(finding.met for finding in agreements):
        raise Failure("the outputs disagree, so the speeds cannot be compared")


try:
    main()
except (Failure, OSError) as error:
    sys.exit(f"bench/compare-encoders: {error}")
except KeyboardInterrupt:
    sys.exit("bench/compare-encoders: interrupted")
