"""Which experts a row chooses, and where its input and result for each of them lie.

Each choice gets a *sorted row* of the buffers. Those of one expert are adjacent, so a pass reads each expert that any
row chose once, and no other. Which sorted row a choice gets depends on the others, but what is computed in it does not.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.jit import Floats, Ints, ceil_div, kernel
from triton_ssd.engines.native.cpu.matrix import EXPERT, FIRST_ROW, ROWS, SmallMatrix
from triton_ssd.engines.native.cpu.memory import zeros
from triton_ssd.engines.native.cpu.tile import TILE_ROWS
from triton_ssd.engines.native.cpu.vectors import WIDTH


class Router(NamedTuple):
    norm: Floats
    matrix: SmallMatrix
    scales: Floats  # [expert]
    renormalizes: bool


class Routing(NamedTuple):
    """What the router of the current branch has chosen. A row's choices are in the order of their scores."""

    scores: Floats  # [live row, padded expert]
    experts: Ints  # [live row, choice]
    shares: Floats  # [live row, choice]
    sorted_rows: NDArray[np.int64]  # [live row, choice]
    groups: Ints  # for `project`: one for each chosen expert, and then empty ones
    counts: Ints  # [expert]: scratch


def new_routing(rows: int, experts: int, choices: int) -> Routing:
    """Until a router changes it, each row has the first expert, with a share of 1 and at its own index."""
    return Routing(
        scores=zeros((rows, round_up(experts, WIDTH)), np.float32),
        experts=zeros((rows, choices), np.int32),
        shares=np.ones((rows, choices), np.float32),
        sorted_rows=np.arange(rows * choices, dtype=np.int64).reshape(rows, choices),
        groups=zeros((experts, 3), np.int32),
        counts=zeros((experts,), np.int32),
    )


def count_sorted_rows(rows: int, experts: int, choices: int) -> int:
    """Each chosen expert's rows start at a tile."""
    return rows * choices + min(experts, rows * choices) * (TILE_ROWS - 1)


@kernel
def choose_experts(router: Router, routing: Routing, row: int) -> None:
    """Choose the experts with the best scores, and give them their shares of a softmax."""
    scores = routing.scores[row][: len(router.scales)]
    experts, shares = routing.experts[row], routing.shares[row]
    if len(scores) == 1:
        shares[0] = router.scales[0] / (1 + np.exp(-scores[0]))
        return
    peak = scores[_best(scores)]
    of_all = of_chosen = np.float32(0)
    for expert in range(len(scores)):
        scores[expert] = np.exp(scores[expert] - peak)
        of_all += scores[expert]
    for choice in range(len(experts)):
        experts[choice] = best = _best(scores)
        shares[choice] = scores[best]
        scores[best] = -1
        of_chosen += shares[choice]
    divisor = of_chosen if router.renormalizes else of_all
    for choice in range(len(shares)):
        shares[choice] = shares[choice] / divisor * router.scales[experts[choice]]


@kernel
def _best(scores: Floats) -> int:
    """The index of the best score. A NaN counts as the best, so that a spoiled row still chooses different experts."""
    best = 0
    for index in range(1, len(scores)):
        if not scores[index] <= scores[best]:
            best = index
    return best


@kernel
def sort_choices(routing: Routing, rows: int) -> None:
    """Once all rows have chosen, list the groups and give each choice its sorted row."""
    counts, groups, choices = routing.counts, routing.groups, routing.experts.shape[1]
    for expert in range(len(counts)):
        counts[expert] = groups[expert, ROWS] = 0
    for index in range(rows * choices):
        counts[routing.experts[index // choices, index % choices]] += 1
    used = first = 0
    for expert in range(len(counts)):
        count = counts[expert]
        if count:
            groups[used, EXPERT], groups[used, FIRST_ROW], groups[used, ROWS] = expert, first, count
            counts[expert] = first  # From here on it is the expert's next free row.
            used += 1
            first += ceil_div(count, TILE_ROWS) * TILE_ROWS
    for index in range(rows * choices):
        row, choice = divmod(index, choices)
        routing.sorted_rows[row, choice] = counts[routing.experts[row, choice]]
        counts[routing.experts[row, choice]] += 1
