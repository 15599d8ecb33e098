"""Times the contenders of one case in turn, and compares their outputs."""

import sys
import time
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from statistics import mean, median
from typing import Any

import numpy as np
from comparison.costs import Finding

from .cases import TARGET, Case, Generation
from .contender import Contender, load_tokenizer

PAUSE_SECONDS = 0.3
"""A thread pool spins for a while after its work, which would slow whoever runs next."""
MAX_DISTANCE = 0.02
MIN_SIMILARITY = {False: 0.9, True: 0.4}
"""By whether the weights are int8, which each side rounds in its own way. One near tie changes the rest of a text,
and a summary then picks other sentences."""


@dataclass
class Result:
    title: str
    rates: list[float] = field(default_factory=list)
    """One for each round, in the case's `unit`."""
    outputs: list[Any] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return median(self.rates)


def unit(case: Case) -> str:
    return "tokens/s" if isinstance(case, Generation) else "sentences/s"


def run(name: str, case: Case, contenders: list[Contender], rounds: int) -> list[Result]:
    tokenizer = load_tokenizer(case.repo)

    def work(output: Any) -> int:
        """Tokens are counted from the texts, special ones included, so that both sides are counted alike."""
        if isinstance(case, Generation):
            return sum(len(tokenizer.encode(text.strip())) for text in output)
        return len(output)

    for contender in contenders:
        contender.run()
    results = [Result(contender.title) for contender in contenders]
    order = list(zip(contenders, results, strict=True))
    for number in range(1, rounds + 1):
        for contender, result in order:
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            output = contender.run()
            seconds = time.perf_counter() - start
            result.rates.append(work(output) / seconds)
            result.outputs.append(output)
        rates = "; ".join(f"{result.title}: {result.rates[-1]:.1f}" for result in results)
        print(f"round {number} of {rounds}, {name}: {rates} {unit(case)}", file=sys.stderr)
        order.reverse()  # so that a steady drift favours nobody
    return results


def speedup(case: Case, ours: Result, peers: list[Result]) -> Finding:
    fastest = max(peers, key=lambda peer: peer.speed)
    ratios = [rate / others for rate, others in zip(ours.rates, fastest.rates, strict=True)]
    measured = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return Finding(f"{case.title}: {ours.title} over {fastest.title}", measured, f"{TARGET}×", median(ratios) >= TARGET)


def agreement(case: Case, first: Result, second: Result) -> Finding:
    """In the round where they agree least."""
    subject = f"{case.title}: outputs of {first.title} and {second.title}"
    rounds = list(zip(first.outputs, second.outputs, strict=True))
    if isinstance(case, Generation):
        similarity, equal = min(compare_texts(*outputs) for outputs in rounds)
        measured = f"{equal} of {len(case.inputs)} equal, {similarity:.0%} of words"
        wanted = MIN_SIMILARITY[case.is_int8]
        return Finding(subject, measured, f"{wanted:.0%} of words", similarity >= wanted)
    distance = float(np.max([np.linalg.norm(one - other, axis=1) for one, other in rounds]))
    return Finding(subject, f"at most {distance:.4f} apart", str(MAX_DISTANCE), distance <= MAX_DISTANCE)


def compare_texts(first: list[str], second: list[str]) -> tuple[float, int]:
    """The mean share of words that two texts have in common, in order, and the number of equal texts."""
    pairs = zip(first, second, strict=True)
    shares = [SequenceMatcher(None, one.split(), other.split(), autojunk=False).ratio() for one, other in pairs]
    return mean(shares), shares.count(1.0)
