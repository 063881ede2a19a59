"""A decoder whose exact distribution can be written down: the logits depend on the last token alone."""

from weakref import WeakSet

import numpy as np

from triton_ssd.speculation.messages import KvUsage


class _Context:
    def __init__(self, tokens):
        self.tokens = list(tokens)
        self.stored = 0

    def commit(self, tokens):
        self.tokens += tokens

    def reuse(self, upcoming):
        return 0

    def prune(self):
        pass

    def close(self):
        self.stored = 0


class MarkovDecoder:
    max_context = 256
    runs_trees = True
    kv_tokens = 4096
    pass_seconds = 0.0

    def __init__(self, table):
        self.table = np.asarray(table, np.float32)  # [last token, next token]
        self.vocab_size = len(self.table)
        self._contexts = WeakSet()

    def open(self, tokens, salt=""):
        self._contexts.add(context := _Context(tokens))
        return context

    def usage(self):
        return KvUsage(self.kv_tokens, sum(context.stored for context in self._contexts))

    def logits(self, queries):
        for query in queries:
            query.context.stored = len(query.context.tokens)
        return [self.table[query.tokens_from(query.length - query.count)] for query in queries]


def counting(vocab_size=100, step=1):
    """Always goes on from n to n + step. Its second choice is n + 1."""
    identity = np.eye(vocab_size)
    return MarkovDecoder(10 * np.roll(identity, step, axis=1) + 8 * np.roll(identity, 1, axis=1))


def never_close():
    """As a draft for `counting`, none of its candidates is ever right."""
    return MarkovDecoder(30 * np.roll(np.eye(100), 50, axis=1))


def count(first, length):
    return tuple(range(first, first + length))
