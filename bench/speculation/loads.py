"""The prompts, which change from round to round."""

from collections.abc import Callable
from dataclasses import dataclass

SUBJECTS = [
    "why the sky is blue",
    "how bread is made",
    "the history of the bicycle",
    "how bees live through the winter",
    "why people enjoy travelling",
    "how a river shapes its valley",
    "what makes a good teacher",
    "how a lighthouse works",
    "the uses of glass",
    "why we sleep",
    "how a city gets its water",
    "the life of an oak tree",
    "how maps were drawn before satellites",
    "why the seasons change",
    "how an orchestra rehearses",
    "what a librarian does all day",
    "how tides come about",
]

TEXTS = [
    (
        "Tuesday",
        "Thursday",
        "The town library will close on Tuesday so that its roof can be repaired. Books that are due on that day may "
        "be returned through the slot beside the front door, and no fines will be charged. The reading group, which "
        "usually meets in the upper room, will gather in the hall of the primary school instead. Visitors who need a "
        "computer or a printer can find both at the post office across the square. The builders expect to finish "
        "before dark, but some scaffolding will stay along the north wall for another week. We are sorry for the "
        "trouble, and we thank everyone who gave money to the roof fund last spring.",
    ),
    (
        "butter",
        "oil",
        "To make the soup, melt the butter in a large pot and cook two chopped onions until they are soft. Add four "
        "carrots, a stick of celery and a clove of garlic, and stir for a few minutes more. Pour in a litre of stock, "
        "bring it to the boil, and then let it simmer under a lid for half an hour. When the vegetables fall apart "
        "at the touch of a fork, take the pot off the heat and blend everything until it is smooth. Season it with "
        "salt, pepper and a little lemon juice. The soup keeps for three days in the fridge, and it tastes even "
        "better on the second.",
    ),
    (
        "Maria",
        "Helen",
        "Maria left the harbour at dawn, when the water was still grey and the gulls were asleep on the pier. She "
        "steered past the red buoy, raised the sail, and turned towards the islands in the west. By noon the wind had "
        "dropped, so she ate her lunch and mended a net while the boat drifted. A seal followed her for an hour and "
        "then lost interest. In the evening a breeze came up from the south and carried her into a small bay, where "
        "she dropped the anchor, lit the lamp, and wrote three lines in her notebook before she fell asleep.",
    ),
]


@dataclass(frozen=True)
class Load:
    title: str
    prompts: Callable[[int], list[str]]
    """Those of a round, which are all sent at once."""
    output_tokens: int
    targets: dict[str, float]
    """For each method, as a multiple of our plain decoding."""


def chat(message: str) -> str:
    """In SmolLM2's template, so that both programs get the same tokens."""
    return f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"


def edit(number: int) -> list[str]:
    old, new, text = TEXTS[number % len(TEXTS)]
    return [chat(f'Repeat this text exactly, but with "{new}" in place of "{old}".\n\n{text}')]


def prose(number: int, streams: int) -> list[str]:
    subjects = [SUBJECTS[(number + stream) % len(SUBJECTS)] for stream in range(streams)]
    return [chat(f"Write a long essay about {subject}.") for subject in subjects]


LOADS = {
    "edit": Load("Repeating a text with a small edit", edit, 112, {"ngram": 2.5}),
    "prose": Load("Free prose", lambda number: prose(number, 1), 160, {"ngram": 0.95, "draft": 1.2}),
    "batch": Load("16 streams of prose", lambda number: prose(number, 16), 64, {"ngram": 0.95, "draft": 0.95}),
}
