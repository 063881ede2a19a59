"""What lookup costs a round as the context and the store grow, and how long a step of its indexing holds the loop.

    python -m benchmarks.rounds.lookups

Each case fills the store and indexes a prompt, and then searches once in each of 300 rounds. The texts are random, or
as repetitive as can be, which gives the longest hash chains. All times are the thread's own CPU time.
"""

import argparse
import random
import time
from itertools import accumulate, cycle, islice

import numpy as np

from triton_ssd.speculation.lookup.answers import DEFAULT_MEMORY, AnswerStore
from triton_ssd.speculation.lookup.search import Search

ROUNDS, TOKENS_A_ROUND, LOOKAHEAD = 300, 3, 16
rng = random.Random(0)
ZIPF = list(accumulate(1 / rank for rank in range(1, 50_000)))
TEXTS = {
    "Zipf's law": lambda length: rng.choices(range(len(ZIPF)), cum_weights=ZIPF, k=length),
    "one token": lambda length: [7] * length,
    "two tokens": lambda length: rng.choices((7, 8), k=length),
    "a loop": lambda length: list(islice(cycle(range(50)), length)),
}
# The prompt's tokens, the salts, and the answers of each salt with their tokens.
CASES = {
    "empty store": (1000, 0, 0, 0),
    "5,000 tokens stored": (1000, 1, 10, 500),
    "full store": (1000, 1, 9, 100_000),
    "10,000 salts": (1000, 10_000, 1, 20),
    "context of 100,000": (100_000, 0, 0, 0),
}


def microseconds(steps):
    """The CPU time of each step of a generator."""
    moments = [time.thread_time(), *(time.thread_time() for _ in steps)]
    return list(np.diff(moments) * 1e6)


def measure(write, context, salts, answers, length):
    store, steps = AnswerStore(DEFAULT_MEMORY), []
    for salt in reversed(range(salts)):
        for _ in range(answers):
            steps += microseconds(store.add("", str(salt), write(length)))
    text = write(context + ROUNDS * TOKENS_A_ROUND)
    search = Search(tokens := text[:context], context, len(text))
    steps += microseconds(search.indexing())

    def rounds():
        for start in range(context, len(text), TOKENS_A_ROUND):
            tokens.extend(text[start : start + TOKENS_A_ROUND])
            yield search.lookup(LOOKAHEAD, 1, (), store.segments("", "0"))

    return microseconds(rounds()), steps


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print("Microseconds: a round's search (median, 99th percentile), and a step of indexing (median, longest)")
    for name, write in TEXTS.items():
        for case, sizes in CASES.items():
            rounds, steps = measure(write, *sizes)
            figures = (*np.percentile(rounds, (50, 99)), np.median(steps), max(steps))
            print(f"{name:12}{case:22}", *(f"{each:7.0f}" for each in figures), flush=True)


if __name__ == "__main__":
    main()
