"""The terms of the algorithm.

root        A sequence's last token. Below it is a tree of tokens that may follow.
node        One such token. It is named by its *path*, the tokens after the root up to and with itself.
score       The probability that the text passes through a node: the product of the probabilities along its path.
expanded    The draft has run on the node, so its likeliest children are known.
forced      The request allows no other token there, as within a grammar's fixed text. Its parent counts as expanded.
frontier    The first unexpanded node on each path.
proposal    The best nodes, which the target verifies in one *round*. Each takes a *row* of that pass.
outcome     The path that the target accepts, and then the *bonus* token that it picks itself.
hit, miss   Whether the outcome's node is expanded already.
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
Proposal = tuple[Tokens, ...]  # the path to each leaf, sorted. A chain has one leaf.


class Node(NamedTuple):
    score: float
    path: Tokens


class Bounds(NamedTuple):
    """Which nodes a walk of the tree visits."""

    depth: int
    least_score: float = 0.0
    end_tokens: frozenset[int] = frozenset()  # These need no row, since nothing follows them.
    chain: bool = False  # whether to visit only the likeliest child of each node


def shared_length(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def leaves(paths: Iterable[Tokens]) -> Proposal:
    """The paths that no other extends. In sorted order, a path comes right before its extensions."""
    return tuple(path for path, after in pairwise([*sorted(paths), ()]) if after[: len(path)] != path)


def count_nodes(proposal: Proposal) -> int:
    return len({path[: depth + 1] for path in proposal for depth in range(len(path))})


def chain(proposal: Proposal) -> Tokens:
    return proposal[0] if proposal else ()
