"""Measures Shardwright on the CPU, beside llama.cpp. Writes results.json, results.md and results.svg.

A second instruction set gets the speeds and the perplexity alone, in a folder of its name.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from . import agreement, costs, perplexity, plot, speed, tables
from .costs import Finding
from .roofline import Roofline
from .servers import (
    ISA_TITLES,
    MODELS,
    OURS,
    SHARDED,
    SMOLLM2,
    THREADS,
    TITLES,
    Failure,
    Setup,
    available_isas,
    describe_machine,
)
from .speed import RACES, RANDOM_MODELS_RACES, Standing

REPO = Path(__file__).resolve().parents[2]
RANDOM_MODELS_PARTS = ["agreement", *RACES]
PARTS = [*RANDOM_MODELS_PARTS, "context", "queue", "idle", "memory", "ready", "quota", "perplexity"]
PARTS_FOR_EVERY_ISA = {*RACES, "perplexity"}
NEED_OUR_SERVER = {"agreement", "context", "queue", "idle", "memory"}
# All the servers run at once, and each takes up to 2 GB for these.
RANDOM_MODELS_SERVERS = [name for name in TITLES if name not in (SHARDED, "bf16")]


def parse_arguments() -> argparse.Namespace:
    target = Path(os.environ.get("CARGO_TARGET_DIR", REPO / "target"))
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the folder that holds `shardwright`, such as target/release")
    parser.add_argument("--model", choices=MODELS, default=SMOLLM2, help="all but the default have random weights")
    parser.add_argument("--rounds", type=int, default=5, help="of each load on each server (default: 5)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="what to measure (default: all)")
    parser.add_argument("--servers", nargs="+", choices=TITLES, help="whom to load (default: all)")
    parser.add_argument(
        "--isa",
        nargs="+",
        choices=available_isas(),
        help="the instruction sets to cap both programs at (default: all of these; with random weights, the best)",
    )
    parser.add_argument("--output", type=Path, default=target / "bench", help="a folder (default: target/bench)")
    arguments = parser.parse_args()
    parts, servers = (PARTS, [*TITLES]) if arguments.model == SMOLLM2 else (RANDOM_MODELS_PARTS, RANDOM_MODELS_SERVERS)
    arguments.parts, arguments.servers = arguments.parts or parts, arguments.servers or servers
    arguments.isa = arguments.isa or available_isas()[: None if arguments.model == SMOLLM2 else 1] or [None]
    if others := {*arguments.parts, *arguments.servers} - {*parts, *servers}:
        parser.error(f"only --model {SMOLLM2} has {', '.join(sorted(others))}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not os.access(arguments.bin_dir / "shardwright", os.X_OK):
        parser.error(f"there is no program `shardwright` in {arguments.bin_dir}")
    return arguments


def install_tools(model: str) -> Path:
    installer = REPO / "scripts/install-tools"
    if subprocess.run([installer, "bench" if model == SMOLLM2 else "random"]).returncode != 0:
        raise Failure("llama.cpp or the model could not be installed")
    return Path(subprocess.check_output([installer, "path"], text=True).strip()) / "bench"


def measure(setup: Setup, parts: set[str], names: set[str], rounds: int) -> tuple[dict[str, Standing], list[Finding]]:
    is_smollm2 = setup.model_name == MODELS[SMOLLM2]
    all_races = RACES if is_smollm2 else RANDOM_MODELS_RACES
    roofline = Roofline(setup, setup.isa) if is_smollm2 and setup.isa else None
    races = {name: race for name, race in all_races.items() if name in parts}
    racers = [name for name in TITLES if races and name in names]
    findings = []
    with ExitStack() as running:
        others = ([OURS] if parts & NEED_OUR_SERVER else []) + (["f16"] if "agreement" in parts else [])
        wanted = dict.fromkeys(racers + others)
        servers = {name: running.enter_context(setup.serve(name)) for name in wanted}
        for name, server in servers.items():
            setup.check_isa(name, server)
            server.load(speed.WARM_UP)
        if "agreement" in parts:
            findings.append(agreement.greedy_replies(servers[OURS], servers["f16"]))
        standings = speed.run(races, {name: servers[name] for name in racers}, rounds, roofline)
        if "context" in parts:
            findings += costs.growth_with_context(setup, servers[OURS])
        if "queue" in parts:
            findings.append(costs.growth_with_queue(servers[OURS]))
        if "idle" in parts:
            findings.append(costs.idle_cpu(servers[OURS]))
        if "memory" in parts:  # last, so that the peak is that of all the loads
            findings += [costs.peak_memory(servers[name]) for name in (OURS, SHARDED) if name in servers]
    if "ready" in parts:
        findings.append(costs.time_to_ready(setup))
    if "quota" in parts:
        findings.append(costs.threads_under_quota(setup))
    if "perplexity" in parts:
        findings += perplexity.changes(setup)
    return standings, findings


def write(setup: Setup, rounds: int, standings: dict[str, Standing], findings: list[Finding]) -> str:
    """Returns the Markdown."""
    folder, machine, races = setup.output, describe_machine(), list(standings.values())
    title = f"{setup.model_name}, {THREADS} threads, on {machine}" + (f", {ISA_TITLES[setup.isa]}" if setup.isa else "")
    results = {
        "model": setup.model_name,
        "threads": THREADS,
        "machine": machine,
        "isa": setup.isa,
        "targets": [asdict(finding) for finding in tables.ratios(races) + findings],
        "rounds": {name: standing.rounds for name, standing in standings.items()},
        "shares": {name: asdict(standing)["shares"] for name, standing in standings.items()},
    }
    markdown = tables.markdown(f"{title}. Speeds are medians; rounds: {rounds}.", races, findings)
    (folder / "results.json").write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(markdown, encoding="utf-8")
    (folder / "results.svg").write_text(plot.svg(title, races), encoding="utf-8")
    return markdown


def main() -> None:
    arguments = parse_arguments()
    # As an exception, so that the servers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    program, tools = arguments.bin_dir.resolve() / "shardwright", install_tools(arguments.model)
    for index, isa in enumerate(dict.fromkeys(arguments.isa)):
        setup = Setup(program, tools, arguments.output.resolve() / (isa if index else ""), MODELS[arguments.model], isa)
        setup.output.mkdir(parents=True, exist_ok=True)
        parts = {part for part in arguments.parts if index == 0 or part in PARTS_FOR_EVERY_ISA}
        standings, findings = measure(setup, parts, set(arguments.servers), arguments.rounds)
        print(write(setup, arguments.rounds, standings, findings), flush=True)
    print(f"The results and the servers' logs are in {arguments.output}", file=sys.stderr)


try:
    main()
except (Failure, OSError) as error:
    sys.exit(f"bench/compare: {error}")
except KeyboardInterrupt:
    sys.exit("bench/compare: interrupted")
