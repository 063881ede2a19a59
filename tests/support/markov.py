"""A decoder whose exact distribution can be written down: the logits depend on the last token alone."""

import numpy as np


class _Context:
    def __init__(self, tokens):
        self.tokens = list(tokens)

    def commit(self, tokens):
        self.tokens += tokens

    def close(self):
        pass


class MarkovDecoder:
    max_context = 256

    def __init__(self, table):
        self.table = np.asarray(table, np.float32)  # [last token, next token]
        self.vocab_size = len(self.table)

    def open(self, tokens):
        return _Context(tokens)

    def logits(self, queries, borrow):
        return [self.table[query.tokens_from(query.length - query.count)] for query in queries]


def counting(vocab_size=100, step=1):
    """Always goes on from n to n + step. Its second choice is n + 1."""
    identity = np.eye(vocab_size)
    return MarkovDecoder(10 * np.roll(identity, step, axis=1) + 8 * np.roll(identity, 1, axis=1))
