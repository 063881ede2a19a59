"""Exact distributions: that of a Markov target, and that of a run, found by taking it down every path."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise
from unittest.mock import patch

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from triton_ssd.sampling import rules


def step_probabilities(table, sampling):
    """[last token, next token], by Transformers' own cuts."""
    scores = torch.tensor(table, dtype=torch.float32).double() / sampling.temperature
    top_k = sampling.top_k or len(table)
    for warper in TopKLogitsWarper(top_k), TopPLogitsWarper(sampling.top_p), MinPLogitsWarper(sampling.min_p):
        scores = warper(None, scores)
    return scores.softmax(-1).numpy()


class _Path:
    """A key names one uniform number, and each choice narrows its interval. So a reused key has its real effect."""

    def __init__(self, turns):
        self.turns, self.forks, self.intervals = turns, [], {}

    def choose(self, weights, key):
        low, high = self.intervals.get(key, (0, 1))
        edges = [min(max(edge, low), high) for edge in accumulate((weights / weights.sum()).tolist(), initial=0)]
        ways = [(index, interval) for index, interval in enumerate(pairwise(edges)) if interval[0] < interval[1]]
        if len(self.forks) == len(self.turns):
            self.turns.append(0)
        index, self.intervals[key] = ways[self.turns[len(self.forks)]]
        self.forks.append(len(ways))
        return index

    def next(self):
        while self.turns and self.turns[-1] + 1 == self.forks[len(self.turns) - 1]:
            self.turns.pop()
        return _Path([*self.turns[:-1], self.turns[-1] + 1]) if self.turns else None


def distribution(run):
    """Of what `run` returns, if its only randomness is `rules.choose`."""
    probs, path = defaultdict(float), _Path([])
    with patch.object(rules, "choose", lambda weights, key: path.choose(weights, key)):
        while path:
            result = run()
            probs[result] += math.prod(high - low for low, high in path.intervals.values())
            path = path.next()
    return dict(probs)
