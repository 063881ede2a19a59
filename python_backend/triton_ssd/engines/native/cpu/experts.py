"""Which experts a row chooses, and where its input and result for each of them lie.

The choices of one expert get adjacent *places* among the rows of the buffers, so a pass reads each expert that any row
chose once, and no other. A place depends on the other rows, but what is computed in it does not.
"""

from typing import NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.jit import Floats, Ints, kernel
from triton_ssd.engines.native.cpu.matrix import EXPERT, FIRST_ROW, ROWS
from triton_ssd.engines.native.cpu.memory import zeros
from triton_ssd.engines.native.cpu.tile import TILE_ROWS
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, load, splat, total


class Router(NamedTuple):
    weights: Floats  # [layer, expert, padded hidden]
    renormalizes: bool


class Routing(NamedTuple):
    """Of the current layer. A row's choices are in the order of their scores."""

    scores: Floats  # [row, expert]
    experts: Ints  # [row, choice]
    shares: Floats  # [row, choice]
    places: Ints  # [row, choice]
    groups: Ints  # for `project`: one for each chosen expert, and then empty ones
    counts: Ints  # [thread, expert]: scratch


def new_routing(rows: int, experts: int, choices: int, threads: int) -> Routing:
    return Routing(
        scores=zeros((rows, experts), np.float32),
        experts=zeros((rows, choices), np.int32),
        shares=zeros((rows, choices), np.float32),
        places=zeros((rows, choices), np.int32),
        groups=zeros((experts, 3), np.int32),
        counts=zeros((threads, experts + WIDTH), np.int32),  # a cache line apart
    )


def count_places(rows: int, experts: int, choices: int) -> int:
    """Each expert's start at a tile."""
    return rows * choices + experts * TILE_ROWS


@kernel
def route(router: Router, layer: int, normed: Floats, routing: Routing, row: int) -> None:
    """The best experts, and their shares of a softmax. It is in float32, since a near tie would swap a whole expert."""
    scores, experts, shares = routing.scores[row], routing.experts[row], routing.shares[row]
    for expert in range(len(scores)):
        sums = splat(0.0)
        for index in range(0, len(normed), WIDTH):
            sums = fma(load(normed, index), load(router.weights[layer, expert], index), sums)
        scores[expert] = total(sums)
    peak, of_all, of_chosen = scores[_best(scores)], np.float32(0), np.float32(0)
    for expert in range(len(scores)):
        scores[expert] = np.exp(scores[expert] - peak)
        of_all += scores[expert]
    for choice in range(len(experts)):
        experts[choice] = best = _best(scores)
        shares[choice], scores[best] = scores[best], -1
        of_chosen += shares[choice]
    for choice in range(len(shares)):
        shares[choice] /= of_chosen if router.renormalizes else of_all


@kernel
def _best(scores: Floats) -> int:
    """The first of the largest. A NaN counts as such, so that a spoiled row still chooses different experts."""
    best = 0
    for index in range(1, len(scores)):
        if not scores[index] <= scores[best]:
            best = index
    return best


@kernel
def find_place(routing: Routing, rows: int, row: int, choice: int, thread: int) -> int:
    """Once all rows are routed. Whoever asks for the very first choice also lists the groups."""
    counts, own, place = routing.counts[thread][: len(routing.groups)], routing.experts[row, choice], 0
    for expert in range(len(counts)):
        counts[expert] = 0
    for other in range(rows):
        for expert in routing.experts[other]:
            counts[expert] += 1
            place += other < row and expert == own
    for expert in range(own):
        place += _in_tiles(counts[expert])
    routing.places[row, choice] = place
    if row == choice == 0:
        _list_groups(counts, routing.groups)
    return place


@kernel
def _list_groups(counts: Ints, groups: Ints) -> None:
    used = first = 0
    for expert in range(len(counts)):
        groups[expert, ROWS] = 0
        if counts[expert]:
            groups[used, EXPERT], groups[used, FIRST_ROW], groups[used, ROWS] = expert, first, counts[expert]
            used, first = used + 1, first + _in_tiles(counts[expert])


@kernel
def _in_tiles(rows: int) -> int:
    return -(-rows // TILE_ROWS) * TILE_ROWS
