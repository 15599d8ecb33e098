"""The inputs of encoder_decoders.py and pooling.py. A model wrote them for these tests, and the events are made up."""

import random

SENTENCES = (
    "Good morning.",
    "The house is small.",
    "Where is the nearest station?",
    "My sister reads a book every week.",
    "We could not open the window because it was frozen.",
    "The committee will publish its report on the price of bread before the end of the year.",
    "If it rains tomorrow, the children will stay at home and help their grandmother in the kitchen.",
    "Although the bridge was closed for repairs, most people arrived on time, since the city had added two ferries, "
    "which crossed the river every ten minutes.",
)

ARTICLE = (
    "The town of Marlow Creek reopened its public library on Saturday, two years after a flood destroyed the ground "
    "floor and more than 30,000 books. About 800 people queued in the rain to see the new building, which stands on "
    "concrete pillars three metres above the river bank. The work cost 4.2 million dollars. The state paid half of "
    "that, and the rest came from local firms and from a campaign that was run by schoolchildren. "
    '"We lost nearly everything in one night," said the head librarian, Anna Whitfield. "Then boxes of books began '
    'to arrive from all over the country, and they have not stopped." The library now has a reading room for '
    "children, twenty computers and a workshop where residents can borrow tools. A collection of old maps, which "
    "volunteers dried page by page in a school gym, will go on display next month. Not everyone is pleased. Some "
    "council members argued that the library should have moved to higher ground, and warned that the road to it "
    "still floods every spring. The mayor, Daniel Osei, said that a new flood wall would be finished by next autumn. "
    "The library will open six days a week, and all fines for books that were lost in the flood have been cancelled."
)

NOTICE = (
    "A storm closed the port of Eastwick on Monday, and all ferries to the islands were cancelled. Officials said "
    "that nobody was hurt, and that the port should open again on Wednesday."
)

UNUSUAL = "  Naïve CAFÉ owners\tpaid €12.50 — 東京, Привет! <pad> a\n"

QUERIES = ("How much did the new library cost?", "ferry")


def passage(chance: random.Random, most_words: int) -> str:
    """Some consecutive words of the article."""
    words, length = ARTICLE.split(), chance.randint(1, most_words)
    start = chance.randrange(len(words) - length)
    return " ".join(words[start : start + length])
