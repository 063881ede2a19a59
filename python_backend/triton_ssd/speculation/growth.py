"""The draft's side of a call: each step expands the best nodes of all sequences, whose children then join the rest."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice, takewhile
from typing import NamedTuple

from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.speculation.messages import (
    MAX_DEPTH,
    Bounds,
    Budget,
    Expansions,
    Frontier,
    Grown,
    Growth,
    Node,
    Scoring,
    SequenceId,
    Tokens,
)
from triton_ssd.speculation.scoring import Calibration

Step = Callable[[Sequence[tuple[SequenceId, Tokens]]], Sequence[Expansion | None]]  # one pass. None: a row is unusable.


class _Entry(NamedTuple):
    """The best sort first."""

    rank: int
    negated_score: float
    sequence: SequenceId
    path: Tokens


def grow(growth: Growth, step: Step, stopped: Callable[[], bool]) -> Grown:
    """The first step is always taken."""
    budget, steps = growth.budget, 0
    grown: dict[SequenceId, Expansions] = {sequence: {} for sequence in growth.frontiers}
    heap = _heap(growth)
    given = {(entry.sequence, entry.path) for entry in heap}  # Prompt lookup gives a node along with its parent.
    while steps < budget.steps and (entries := _take(heap, growth)):
        if steps and (stopped() or budget.worth(-entry.negated_score for entry in entries) <= budget.step_price):
            break
        entries.sort(key=lambda entry: (entry.sequence, entry.path))  # Rows that read the same KV run best together.
        expansions = step([(entry.sequence, entry.path) for entry in entries])
        steps += 1
        for (rank, negated_score, sequence, path), expansion in zip(entries, expansions, strict=True):
            if expansion:
                grown[sequence][path], frontier = expansion, growth.frontiers[sequence]
                chances = frontier.scoring.chances(expansion.candidates)
                for negated, child in frontier.bounds.children(-negated_score, path, chances):
                    if -negated > budget.floor and (sequence, child) not in given:
                        heapq.heappush(heap, _Entry(rank, negated, sequence, child))
    return Grown(grown, steps)


def expand_once(paths: Mapping[SequenceId, Iterable[Tokens]]) -> Growth:
    """Asks for just these nodes, in one step."""
    nodes = {sequence: tuple(Node(1.0, path) for path in own) for sequence, own in paths.items()}
    return Growth({name: Frontier(own, Scoring((), ()), Bounds(MAX_DEPTH)) for name, own in nodes.items()}, Budget(1))


def first_step(growth: Growth) -> list[tuple[SequenceId, Node]]:
    """The nodes that `grow` starts with, the best first."""
    return [(entry.sequence, Node(-entry.negated_score, entry.path)) for entry in _take(_heap(growth), growth)]


def expected_gains(scores: list[float], budget: Budget, acceptance: float) -> Iterator[float]:
    """What each step from such nodes should be worth beyond its price, for as long as that is anything."""
    gains = (budget.worth(score * acceptance**step for score in scores) - budget.step_price for step in count())
    return takewhile(lambda gain: gain > 0, islice(gains, budget.steps))


def likely_steps(scores: list[float], budget: Budget) -> int:
    """For a draft that cannot stop between steps."""
    return max(1, len([*expected_gains(scores, budget, Calibration().acceptance)]))


def _heap(growth: Growth) -> list[_Entry]:
    return sorted(
        _Entry(frontier.rank, -node.score, sequence, node.path)
        for sequence, frontier in growth.frontiers.items()
        for node in frontier.nodes
    )


def _take(heap: list[_Entry], growth: Growth) -> list[_Entry]:
    """The nodes for one step."""
    taken: list[_Entry] = []
    passed: list[_Entry] = []
    counts = Counter[SequenceId]()
    most = min(growth.budget.width, sum(frontier.width for frontier in growth.frontiers.values()))
    while heap and len(taken) < most:
        entry = heapq.heappop(heap)
        counts[entry.sequence] += 1
        (taken if counts[entry.sequence] <= growth.frontiers[entry.sequence].width else passed).append(entry)
    for entry in passed:
        heapq.heappush(heap, entry)
    return taken
