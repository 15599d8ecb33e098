"""Tokens per second under the three loads.

A shared machine's speed drifts, so each round runs a load on every server in turn, and servers are compared only
within a round.
"""

import sys
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from .roofline import Roofline, Share
from .servers import OURS, RIVALS, SHARDED, Load, Server


@dataclass(frozen=True)
class Race:
    title: str
    load: Load
    rate: str
    """The figure of `shardwright bench` that counts."""
    target: float
    """Our speed over llama.cpp's, at 16 bits."""
    quantized_targets: dict[str, float] | None
    """The same for `int8` and `int4`."""


RACES = {
    "decode": Race(
        "Decode: 8 tokens in, 96 out", Load(1, 8, 96), "outputTokensPerSecond", 1.6, {"int8": 1.5, "int4": 1.5}
    ),
    "prefill": Race("Prefill: 512 tokens", Load(1, 512, 1), "promptTokensPerSecond", 1.6, {"int8": 2.0, "int4": 1.6}),
    "batch": Race("16 streams: 32 tokens in, 48 out", Load(16, 32, 48), "outputTokensPerSecond", 1.8, None),
}
RANDOM_MODELS_RACES = {
    name: replace(race, target=1.2, quantized_targets={"int8": 1.2, "int4": 1.2}) for name, race in RACES.items()
}
SHARDED_TARGET = 0.9
WARM_UP = Load(2, 32, 4)


@dataclass
class Standing:
    race: Race
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For each server, what `shardwright bench` reported in each round."""
    shares: dict[str, list[Share]] = field(default_factory=dict)
    """For each of ours, how near it came to the machine's limits in each round."""

    def rates(self, server: str) -> list[float]:
        return [report[self.race.rate] for report in self.rounds[server]]

    def speed(self, server: str) -> float:
        return median(self.rates(server))

    def best_rival(self, ours: str) -> str | None:
        return max((peer for peer in RIVALS[ours] if peer in self.rounds), key=self.speed, default=None)

    def ratios(self, server: str, other: str | None) -> list[float]:
        """One for each round, or none if either did not run."""
        if server not in self.rounds or other not in self.rounds:
            return []
        return [rate / others for rate, others in zip(self.rates(server), self.rates(other), strict=True)]

    def sharded_over_whole(self) -> list[float]:
        return self.ratios(SHARDED, OURS)


def run(
    races: dict[str, Race], servers: dict[str, Server], rounds: int, roofline: Roofline | None = None
) -> dict[str, Standing]:
    standings = {name: Standing(race, {server: [] for server in servers}) for name, race in races.items()}
    order = list(servers)
    for number in range(1, rounds + 1):
        for name, standing in standings.items():
            for server in order:
                if roofline and server in RIVALS:
                    report, share = roofline.load(server, servers[server], standing.race.load)
                    standing.shares.setdefault(server, []).append(share)
                else:
                    report = servers[server].load(standing.race.load)
                standing.rounds[server].append(report)
            rates = ", ".join(f"{server} {standing.rates(server)[-1]:.1f}" for server in servers)
            print(f"round {number} of {rounds}, {name}: {rates} tokens/s", file=sys.stderr)
        order.reverse()  # so that a steady drift favours nobody
    return standings
