"""The inputs, which were written for this benchmark. The article is fiction."""

import random

SENTENCES = [
    "The train to the coast leaves at seven.",
    "Please close the window before you go to bed.",
    "My sister has worked at the same hospital for eleven years.",
    "We could not find the key, so we waited in the garden until the neighbours came home.",
    "The committee will publish its report on the new bridge next month.",
    "How much does a room with a view of the lake cost?",
    "Heavy rain is expected in the north of the country, while the south will stay dry and warm.",
    "The children planted twenty apple trees behind the school.",
    "If the price of energy keeps rising, many small bakeries will have to close before the end of the year.",
    "I have never seen so many people in the library.",
    "The museum is closed on Mondays, but the park around it is open every day.",
    "Our company is looking for an engineer who speaks French and is willing to travel.",
    "She read the letter twice and put it back on the table.",
    "The government wants to build more houses near the stations so that fewer people need a car to get to work.",
    "Thank you for your help.",
    "After a long discussion, the members agreed to meet again in the spring and to invite two independent experts.",
]

ARTICLE = (
    "The town of Eastmere reopened its harbour on Saturday, three years after a winter storm tore away the sea wall "
    "and sank a third of the fishing fleet. About four thousand people lined the quay to watch the first boats return, "
    "and the mayor, Helen Okafor, cut a ribbon that had been knotted together from old nets. The repairs cost 46 "
    "million pounds, nearly twice the first estimate, and were finished fourteen months late. Engineers blamed the "
    "delay on the seabed, which turned out to be soft clay where the old charts showed rock. They had to drive more "
    "than six hundred steel piles to carry the new wall, which is two metres higher than the one that it replaces. "
    "The national government paid for most of the work, but the town borrowed 9 million pounds and will raise mooring "
    "fees by a fifth to repay the loan. That decision has angered some of the crews. During the closure they landed "
    "their catch at a port thirty miles to the north, and many spent their savings on fuel. Of the 52 boats that were "
    "based in Eastmere before the storm, only 31 have applied for a berth. Tom Varga, who has fished for crab there "
    "since he left school, said that he was glad to be home but doubted that his sons would follow him into the trade. "
    "Shops and hotels are more hopeful. The number of visitors fell by almost half while the waterfront was a building "
    "site, and eleven businesses on the main street closed. The council expects a new ferry to the islands, which "
    "starts in May, to bring sixty thousand passengers a year. A covered fish market and a training centre for "
    "offshore wind technicians are due to open in the autumn. Scientists have warned that the wall will not protect "
    "the town for ever. A study by the regional university found that storms as strong as the last one, which used to "
    "come once in a century, could strike every twenty years by 2070. Its authors urged the council to stop building "
    "homes on the low ground behind the harbour and to restore the salt marsh to the south, which would absorb some "
    "of the force of the waves. The mayor said that the council would vote on both proposals in June."
)


def of_mixed_length(count: int) -> list[str]:
    """Different passages of the texts above, of 4 to 64 words. Short ones are the more common, as in a search index."""
    words = " ".join([*SENTENCES, ARTICLE]).split()
    generator = random.Random(0)
    passages: dict[str, None] = {}
    while len(passages) < count:
        length = round(2 ** generator.uniform(2, 6))
        start = generator.randrange(len(words) - length)
        passages[" ".join(words[start : start + length])] = None
    return list(passages)
