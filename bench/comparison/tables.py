"""The results as Markdown."""

from collections.abc import Iterable
from statistics import median, mode

from .costs import Finding
from .roofline import DONE, Share
from .servers import OURS, RIVALS, TITLES
from .speed import SHARDED_TARGET, Standing

VERDICTS = {True: "met", False: "**missed**", None: ""}


def markdown(caption: str, standings: list[Standing], findings: list[Finding]) -> str:
    sections = [caption]
    if standings:
        sections += ["Tokens per second, over whole requests:", speeds(standings)]
        sections += ["Milliseconds, p50 / p99:", latencies(standings)]
    if shares := [share for standing in standings for rounds in standing.shares.values() for share in rounds]:
        sections += ["The machine's limits, measured around each of our loads:", limits(shares)]
    if rows := ratios(standings) + findings:
        cells = ([row.subject, row.measured, row.target, VERDICTS[row.met]] for row in rows)
        sections += ["Against the targets:", table(["", "measured", "target", ""], cells)]
    return "\n\n".join(sections) + "\n"


def speeds(standings: list[Standing]) -> str:
    rows = ([TITLES[name], *(f"{standing.speed(name):.1f}" for standing in standings)] for name in standings[0].rounds)
    return table(["", *(standing.race.title for standing in standings)], rows)


def latencies(standings: list[Standing]) -> str:
    def cell(standing: Standing, server: str, figure: str) -> str:
        rounds = [report[figure] for report in standing.rounds[server]]
        return " / ".join(f"{median(times[rank] for times in rounds):.0f}" for rank in ("p50", "p99"))

    columns = [
        (f"{standing.race.title.partition(':')[0]}, {words}", standing, figure)
        for standing in standings
        for figure, words in (("timeToFirstTokenMs", "to first token"), ("timeBetweenTokensMs", "between tokens"))
        if all(report[figure] for reports in standing.rounds.values() for report in reports)
    ]
    rows = (
        [TITLES[name], *(cell(standing, name, figure) for _, standing, figure in columns)]
        for name in standings[0].rounds
    )
    return table(["", *(title for title, _, _ in columns)], rows)


def limits(shares: list[Share]) -> str:
    def row(limit: str) -> list[str]:
        rates = [share.peaks[limit] / 1e9 for share in shares]
        title = "Reading memory, in GB/s" if limit == "bandwidth" else f"{limit}, in 10⁹ multiply-adds/s"
        return [title, f"{median(rates):.0f}", f"{min(rates):.0f} to {max(rates):.0f}"]

    return table(["", "median", "range"], map(row, shares[0].peaks))


def ratios(standings: list[Standing]) -> list[Finding]:
    def finding(subject: str, rounds: list[float], target: float, shares: list[Share] | None = None) -> Finding:
        measured = f"{median(rounds):.2f}× ({min(rounds):.2f} to {max(rounds):.2f})"
        if not shares:
            return Finding(subject, measured, f"{target}×", median(rounds) >= target)
        share, limit = median(each.share for each in shares), mode(each.limit for each in shares)
        measured += f"; {share:.0%} of the {limit}{'' if limit == 'bandwidth' else ' peak'}"
        return Finding(subject, measured, f"{target}×, or {DONE:.0%}", median(rounds) >= target or share >= DONE)

    over_peers = [
        finding(
            f"{standing.race.title}, {'16 bits' if ours == OURS else ours} over {TITLES[peer]}",
            rounds,
            target,
            standing.shares.get(ours),
        )
        for ours in RIVALS
        for standing in standings
        if (target := standing.race.target if ours == OURS else (standing.race.quantized_targets or {}).get(ours))
        and (peer := standing.best_rival(ours))
        and (rounds := standing.ratios(ours, peer))
    ]
    return over_peers + [
        finding(f"{standing.race.title}, 2 shards over 1", rounds, SHARDED_TARGET)
        for standing in standings
        if (rounds := standing.sharded_over_whole())
    ]


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])
