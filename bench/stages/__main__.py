"""Measures SmolLM2-360M on the CPU in two pipeline stages of one thread each, beside one process of one thread."""

import argparse
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import median

from comparison import speed
from comparison.servers import Failure, Load, Server, Setup, describe_machine, free_port
from comparison.speed import RACES, WARM_UP, Race, Standing

from .delay import delayed

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ALONE, STAGED, DELAYED = "alone", "staged", "delayed"
DELAY_SECONDS = 0.001
LOADS = {
    "batch": Race(RACES["batch"].title, RACES["batch"].load, "outputTokensPerSecond", 1.6, None),
    "long batch": Race("16 streams: 8 tokens in, 128 out", Load(16, 8, 128), "outputTokensPerSecond", 1.6, None),
    "prefill": Race("Prefill: 2,048 tokens", Load(1, 2048, 1), "promptTokensPerSecond", 0, None),
    "decode": Race(RACES["decode"].title, RACES["decode"].load, "outputTokensPerSecond", 0, None),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/pipeline", description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the folder that holds `shardwright`, such as target/release")
    parser.add_argument("--rounds", type=int, default=5, help="of each load on each server (default: 5)")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="(default: all)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


@contextmanager
def two_stages(setup: Setup, name: str, delay: float) -> Iterator[Server]:
    """The worker's commands, replies and activations all go through the leader's port, and so through the delay."""
    port, log = free_port(), setup.output / f"{name}-worker.log"
    with delayed(port, delay) if delay else nullcontext(port) as worker_port, log.open("wb") as sink:
        command = setup.our_command(f"--threads 1 --nnodes 2 --node-rank 1 --master-port {worker_port}")
        with subprocess.Popen(command, stdout=sink, stderr=sink) as worker:
            try:
                with setup.serve(name, setup.our_command(f"--threads 1 --nnodes 2 --master-port {port}")) as leader:
                    yield leader
            finally:
                worker.kill()


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report(standings: dict[str, Standing], servers: dict[str, Server]) -> None:
    print(f"On {describe_machine()}, in tokens/s. A ratio is the median of the rounds, with their range.\n")
    print("| load | 1 process | 2 stages | ratio | target |\n| --- | --- | --- | --- | --- |")
    for each in standings.values():
        speeds, ratio = f"{each.speed(ALONE):.1f} | {each.speed(STAGED):.1f}", spread(each.ratios(STAGED, ALONE))
        print(f"| {each.race.title} | {speeds} | {ratio} | {each.race.target or ''} |")
    if decode := standings.get("decode"):
        rates = zip(decode.rates(STAGED), decode.rates(DELAYED), strict=True)
        lost, ratio = [1e3 / slow - 1e3 / fast for fast, slow in rates], spread(decode.ratios(DELAYED, STAGED))
        print(f"\nWith 1 ms more in each direction, one stream keeps {ratio} of its speed.")
        print(f"A token takes {spread(lost)} ms longer.")
    for name in (STAGED, DELAYED):
        print(f"The {name} link's round trip: {servers[name].get('/info')['links'][0]['roundTripSeconds'] * 1e3:.2f} ms.")
    peaks = [servers[name].peak_memory_bytes() / 2**30 for name in (STAGED, ALONE)]
    print(f"The leader's peak RSS is {peaks[0]:.2f} GiB, and that of one process {peaks[1]:.2f} GiB.")


def main() -> None:
    arguments = parse_arguments()
    model = Path(subprocess.check_output([arguments.bin_dir / "fetch-model", MODEL], text=True).strip())
    output = arguments.bin_dir.parent / "bench/pipeline"
    output.mkdir(parents=True, exist_ok=True)
    setup = Setup(arguments.bin_dir / "shardwright", model.parent, output, model.name)
    os.environ["SHARDWRIGHT_GROUP_KEY"] = secrets.token_hex()
    with ExitStack() as running:
        servers = {
            ALONE: running.enter_context(setup.serve(ALONE, setup.our_command("--threads 1"))),
            STAGED: running.enter_context(two_stages(setup, STAGED, 0)),
            DELAYED: running.enter_context(two_stages(setup, DELAYED, DELAY_SECONDS)),
        }
        for server in servers.values():
            server.load(WARM_UP)
        standings: dict[str, Standing] = {}
        for name in arguments.loads:
            racers = {each: server for each, server in servers.items() if each != DELAYED or name == "decode"}
            standings |= speed.run({name: LOADS[name]}, racers, arguments.rounds)
        report(standings, servers)


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"bench/pipeline: {failure}")
