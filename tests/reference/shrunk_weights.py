"""Weights that follow from a tensor's name, and the manifest from which tools/tiny-models makes them again."""

import hashlib
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy
import torch

# The middle and the spread of a tensor's values, by the first pattern that its name has.
RANGES = {
    # Some heads forget within a few tokens, and some remember a whole prompt.
    "A_log": (-2.0, 2.0),
    "dt_bias": (-1.0, 1.0),
    "sinks": (2.0, 2.0),
    "e_score_correction_bias": (0.0, 0.2),
    "conv1d": (0.0, 0.5),
    "bias$": (0.0, 0.5),
    "embed_tokens|embeddings": (0.0, 1.0),
    r"o_proj|out_proj|down_proj|\.w2\.": (0.0, 0.125),
}
# Any other matrix. This makes attention peaked, so that masks and RoPE matter.
MATRIX = (0.0, 0.25)
NORM_SPREAD = 0.5


class Recipe(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    middle: float
    spread: float

    def tensor(self, name: str) -> Any:
        """SplitMix64, seeded by the name's SHA-256, picks one of 65 even steps for each value."""
        seed = numpy.frombuffer(hashlib.sha256(name.encode()).digest(), "<u8")[0]
        bits = seed + numpy.arange(1, numpy.prod(self.shape) + 1, dtype="u8") * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        steps = ((bits ^ bits >> 31) % 65).astype("f4") / 32 - 1
        values = torch.from_numpy(self.middle + self.spread * steps).reshape(self.shape)
        return values if self.dtype == "F32" else values.bfloat16()


def value_range(name: str, initial: Any, own: dict[str, tuple[float, float]]) -> tuple[float, float]:
    for pattern, found in [*own.items(), *RANGES.items()]:
        if re.search(pattern, name):
            return found
    # A norm starts as ones, or as zeros if the model adds one to it.
    return MATRIX if initial.dim() > 1 else (round(initial.mean().item()), NORM_SPREAD)


def digest(tensors: dict[str, Any]) -> str:
    """The SHA-256 of each tensor's name, shape and values in float32, in the order of the names."""
    state = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name}{list(tensor.shape)}".encode() + tensor.float().numpy().tobytes())
    return state.hexdigest()


def folded(recipes: dict[str, Recipe]) -> dict[str, Recipe]:
    """Joins names that differ only in their numbers, as a shell would spell them: `layers.{0,2}.experts.{0,1}.w1`."""
    number = re.compile(r"(?<=\.)\d+(?=\.)")
    groups: dict[tuple[str, Recipe], list[list[str]]] = defaultdict(list)
    for name, recipe in recipes.items():
        groups[number.sub("%s", name), recipe].append(number.findall(name))
    joined = {}
    for (pattern, recipe), members in groups.items():
        places = [sorted(set(numbers), key=int) for numbers in zip(*members)]
        assert numpy.prod([len(numbers) for numbers in places]) == len(members), pattern
        spelt = (numbers[0] if len(numbers) == 1 else "{" + ",".join(numbers) + "}" for numbers in places)
        joined[pattern % tuple(spelt)] = recipe
    return dict(sorted(joined.items()))
