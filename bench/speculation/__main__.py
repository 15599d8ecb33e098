"""Measures SmolLM2-1.7B-Instruct on the CPU with each method of speculation, against plain decoding and llama.cpp."""

import argparse
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from comparison.servers import ISA_TITLES, OURS as OUR_NAME, Failure, Server, Setup, available_isas, describe_machine

from .contenders import METHODS, OURS, PEER, PLAIN, REPO, Contenders, Result, run
from .loads import LOADS, chat

Contender = tuple[str, str]
"""A program and a method."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/speculate", description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the folder that holds `shardwright`, such as target/release")
    parser.add_argument("--rounds", type=int, default=3, help="of each load on each server (default: 3)")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="(default: all)")
    parser.add_argument("--programs", nargs="+", choices=[OURS, PEER], default=[OURS, PEER], help="(default: both)")
    best = next(iter(available_isas()), None)
    parser.add_argument("--isa", choices=available_isas(), default=best, help="for both programs (default: the best)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def race(name: str, servers: dict[Contender, Server], rounds: int) -> dict[Contender, list[Result]]:
    """The servers take turns, since a shared machine's speed drifts."""
    load, order, results = LOADS[name], list(servers), defaultdict(list)
    for number in range(rounds):
        for program, method in order:
            result = run(program, servers[program, method], load.prompts(number), load.output_tokens)
            results[program, method].append(result)
            print(f"{name}, round {number + 1}: {program} {method} {result.tokens_per_second:.1f}", file=sys.stderr)
        order.reverse()
    return results


def cell(results: list[Result], plain: list[Result]) -> str:
    speed = f"{median(result.tokens_per_second for result in results):.1f}"
    if results is plain:
        return speed
    ratios = [own.tokens_per_second / other.tokens_per_second for own, other in zip(results, plain, strict=True)]
    accepted, drafted = sum(result.accepted for result in results), sum(result.drafted for result in results)
    return f"{speed}; {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}); {accepted:.0f} of {drafted:.0f}"


def report(standings: dict[str, dict[Contender, list[Result]]], programs: list[str]) -> None:
    print("Tokens/s; the median ratio to the same program's plain decoding, with its range; draft tokens accepted.\n")
    print(f"| load | method | {' | '.join(programs)} | target |\n|" + " --- |" * (3 + len(programs)))
    for name, results in standings.items():
        for method in METHODS:
            cells = [cell(results[program, method], results[program, PLAIN]) for program in programs]
            title, target = LOADS[name].title if method == PLAIN else "", LOADS[name].targets.get(method)
            print(f"| {title} | {method} | {' | '.join(cells)} | {f'{target}×' if target else ''} |")
    for program in programs:
        same = [
            text == plain_text
            for results in standings.values()
            for method in METHODS[1:]
            for own, plain in zip(results[program, method], results[program, PLAIN], strict=True)
            for text, plain_text in zip(own.texts, plain.texts, strict=True)
        ]
        print(f"\n{program}: {sum(same)} of {len(same)} replies are those of its plain decoding.")


def main() -> None:
    arguments, installer = parse_arguments(), REPO / "scripts/install-tools"
    if PEER in arguments.programs:
        subprocess.run([installer, "bench"], check=True)
    tools = Path(subprocess.check_output([installer, "path"], text=True).strip()) / "bench"
    output = arguments.bin_dir.parent / "bench/speculation"
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        servers = {}
        for program in arguments.programs:
            for method in METHODS:
                (output / method).mkdir(exist_ok=True)
                setup = Setup(arguments.bin_dir / "shardwright", tools, output / method, isa=arguments.isa)
                name, command = OUR_NAME if program == OURS else "f16", Contenders(setup).command(program, method)
                servers[program, method] = server = running.enter_context(setup.serve(name, command))
                setup.check_isa(name, server)
                run(program, server, [chat("Hello.")], 4)
        standings = {name: race(name, servers, arguments.rounds) for name in arguments.loads}
    print(f"On {describe_machine()}" + (f", with {ISA_TITLES[arguments.isa]}." if arguments.isa else "."))
    report(standings, arguments.programs)


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"bench/speculate: {failure}")
