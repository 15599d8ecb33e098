"""Measures SmolLM2-360M on the CPU with 8 LoRA adapters of rank 16, beside a server that has no room for any."""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from comparison import speed
from comparison.servers import THREADS, Failure, Load, Setup, describe_machine
from comparison.speed import RACES, Race, Standing

from . import counts, files

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The simulator interprets every instruction, so it gets a smaller one.
SIMULATED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = [f"adapter-{number}" for number in range(8)]
PLAIN, BASE, ADAPTERS = "plain", "base", "adapters"
LOADS = {
    "batch": Race(RACES["batch"].title, RACES["batch"].load, "outputTokensPerSecond", 0.85, None),
    "long batch": Race("16 streams: 8 tokens in, 128 out", Load(16, 8, 128), "outputTokensPerSecond", 0.85, None),
    "prefill": replace(RACES["prefill"], target=0),
    "decode": replace(RACES["decode"], target=0),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/lora", description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the folder that holds `shardwright`, such as target/release")
    parser.add_argument("--rounds", type=int, default=5, help="of each load on each server (default: 5)")
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=list(LOADS), help="(default: all)")
    parser.add_argument("--simulator", type=Path, help="the folder of `make gpusim`, to count a GPU's work too")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def with_adapters(bin_dir: Path, repo: str) -> tuple[Setup, str]:
    """Also gives the flags that serve them."""
    model = Path(subprocess.check_output([bin_dir / "fetch-model", repo], text=True).strip())
    output = bin_dir.parent / "bench/lora" / Path(repo).name
    for name in NAMES:
        files.write(model, output / name)
    modules = " ".join(f"{name}={output / name}" for name in NAMES)
    setup = Setup(bin_dir / "shardwright", model.parent, output, model.name)
    return setup, f"--served-model-name={BASE} --lora-modules {modules}"


def report(standings: dict[str, Standing]) -> None:
    print(f"On {describe_machine()}, in tokens/s. A ratio is the median of the rounds, with their range.\n")
    print("| load | no room for adapters | the base, beside them | the adapters | target |\n| --- |" + " --- |" * 4)
    for each in standings.values():
        cells = [f"{each.speed(PLAIN):.1f}"]
        for name in (BASE, ADAPTERS):
            ratios = each.ratios(name, PLAIN)
            cells.append(f"{each.speed(name):.1f}, {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        print(f"| {each.race.title} | {' | '.join(cells)} | {each.race.target or ''} |")


def measure(arguments: argparse.Namespace) -> None:
    (setup, flags), threads = with_adapters(arguments.bin_dir, MODEL), f"--threads {THREADS}"
    with (
        setup.serve(PLAIN, setup.our_command(threads)) as plain,
        setup.serve(ADAPTERS, setup.our_command(f"{threads} {flags}")) as server,
    ):
        servers = {PLAIN: plain, BASE: server, ADAPTERS: replace(server, models=NAMES)}
        for each in servers.values():
            each.load(Load(len(NAMES), 8, 2))
        report(speed.run({name: LOADS[name] for name in arguments.loads}, servers, arguments.rounds))


def main() -> None:
    arguments = parse_arguments()
    if arguments.loads:
        measure(arguments)
    if arguments.simulator:
        setup, flags = with_adapters(arguments.bin_dir, SIMULATED_MODEL)
        cases = {"the base": [BASE], "1 adapter": NAMES[:1], "8 adapters": NAMES}
        counts.report(setup, arguments.simulator, flags, cases)


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"bench/lora: {failure}")
