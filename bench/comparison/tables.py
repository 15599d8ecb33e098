"""The results as Markdown."""

from collections.abc import Iterable
from statistics import median

from .costs import Finding
from .servers import TITLES
from .speed import SHARDED_TARGET, Standing

VERDICTS = {True: "met", False: "**missed**", None: ""}


def markdown(caption: str, standings: list[Standing], findings: list[Finding]) -> str:
    sections = [caption]
    if standings:
        sections += ["Tokens per second, over whole requests:", speeds(standings)]
        sections += ["Milliseconds, p50 / p99:", latencies(standings)]
    if rows := ratios(standings) + findings:
        cells = ([row.subject, row.measured, row.target, VERDICTS[row.met]] for row in rows)
        sections += ["Against the targets:", table(["", "measured", "target", ""], cells)]
    return "\n\n".join(sections) + "\n"


def speeds(standings: list[Standing]) -> str:
    servers = list(standings[0].rounds)
    rows = ([standing.race.title, *(f"{standing.speed(name):.1f}" for name in servers)] for standing in standings)
    return table(["load", *(TITLES[name] for name in servers)], rows)


def latencies(standings: list[Standing]) -> str:
    servers = list(standings[0].rounds)

    def cell(standing: Standing, server: str, figure: str) -> str:
        rounds = [report[figure] for report in standing.rounds[server]]
        return " / ".join(f"{median(times[rank] for times in rounds):.0f}" for rank in ("p50", "p99"))

    rows = (
        [standing.race.title, words, *(cell(standing, name, figure) for name in servers)]
        for standing in standings
        for figure, words in (("timeToFirstTokenMs", "to first token"), ("timeBetweenTokensMs", "between tokens"))
        if all(report[figure] for reports in standing.rounds.values() for report in reports)
    )
    return table(["load", "time", *(TITLES[name] for name in servers)], rows)


def ratios(standings: list[Standing]) -> list[Finding]:
    def finding(subject: str, rounds: list[float], target: float) -> Finding:
        measured = f"{median(rounds):.2f}× ({min(rounds):.2f} to {max(rounds):.2f})"
        return Finding(subject, measured, f"{target}×", median(rounds) >= target)

    over_peers = [
        finding(f"{standing.race.title}, over {TITLES[peer]}", rounds, standing.race.target)
        for standing in standings
        if (peer := standing.best_peer()) and (rounds := standing.over_llama_cpp())
    ]
    return over_peers + [
        finding(f"{standing.race.title}, 2 shards over 1", rounds, SHARDED_TARGET)
        for standing in standings
        if (rounds := standing.sharded_over_whole())
    ]


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])
