"""The words of the algorithm.

Each sequence has a tree of tokens that may follow it, whose *root* is its last token. A *node* is named by its *path*,
the tokens from the root to it, and its *score* is the probability that the text passes through it. A node is
*expanded* once the draft has run on it. It counts as that too where a grammar has *forced* its one child.
A *round* verifies a *proposal*, which is the best nodes, and ends in an *outcome*.
"""

import operator
from collections.abc import Iterable
from itertools import pairwise, takewhile
from typing import NamedTuple

from triton_ssd.sampling.acceptance import Expansion

MAX_LOOKAHEAD = 32
MAX_DEPTH = 2 * (MAX_LOOKAHEAD + 1)  # A tree holds this round's tokens, and the next round's.
MAX_BRANCHES = 256

Tokens = tuple[int, ...]
Expansions = dict[Tokens, Expansion]  # by path
Proposal = tuple[Tokens, ...]  # It has the path to each leaf, in order. A chain has one.


class Node(NamedTuple):
    score: float
    path: Tokens


class Bounds(NamedTuple):
    """Which nodes of a tree count."""

    depth: int
    least_score: float = 0.0
    end_tokens: frozenset[int] = frozenset()  # The target picks one as its bonus token, and nothing follows it.
    chain: bool = False  # Only the likeliest child of each node counts.


def shared_length(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def leaves(paths: Iterable[Tokens]) -> Proposal:
    """In sorted order, a path comes right before those that go on from it."""
    return tuple(path for path, after in pairwise([*sorted(paths), ()]) if after[: len(path)] != path)


def count_nodes(proposal: Proposal) -> int:
    return len({path[: depth + 1] for path in proposal for depth in range(len(path))})


def chain(proposal: Proposal) -> Tokens:
    """What a target verifies that cannot verify trees."""
    return proposal[0] if proposal else ()


def forced_path(start: Tokens, tokens: Tokens) -> Expansions:
    """The expansions by which the tokens must follow the node at `start`."""
    return {start + tokens[:depth]: Expansion({token: 1.0}, forced=True) for depth, token in enumerate(tokens)}
