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
    forced_path,
)
from triton_ssd.speculation.scoring import Calibration

Step = Callable[[Sequence[tuple[SequenceId, Tokens]]], Sequence[Expansion | None]]  # one pass. None: a row is unusable.
Forced = Callable[[SequenceId, Tokens], Tokens]  # the tokens that must follow a node


class _Entry(NamedTuple):
    """An open node. In a heap, the best comes first."""

    rank: int
    negated_score: float
    sequence: SequenceId
    path: Tokens


def grow(growth: Growth, step: Step, stopped: Callable[[], bool], forced: Forced = lambda *_: ()) -> Grown:
    """The first step is always taken."""
    growing = _Growing(growth, forced)
    budget, steps = growth.budget, 0
    while steps < budget.steps and (entries := _take(growing.heap, growth)):
        if steps and (stopped() or budget.worth(-entry.negated_score for entry in entries) <= budget.step_price):
            break
        if rows := growing.rows(entries):
            for entry, expansion in zip(rows, step([(entry.sequence, entry.path) for entry in rows]), strict=True):
                if expansion:
                    growing.add(entry, expansion)
            steps += 1
    return Grown(growing.grown, steps)


class _Growing:
    """What one call has expanded so far, and the nodes that are open.

    Where tokens are forced, only the last of them is expanded. A grammar tells of them with the node's mask, which
    is otherwise computed during the pass. So only a sequence's best node is asked about before its step.
    """

    def __init__(self, growth: Growth, forced: Forced) -> None:
        self.heap = _heap(growth)
        self.grown: dict[SequenceId, Expansions] = {sequence: {} for sequence in growth.frontiers}
        self._growth, self._forced = growth, forced
        # Prompt lookup gives a node along with its parent.
        self._given = {(entry.sequence, entry.path) for entry in self.heap}

    def rows(self, entries: list[_Entry]) -> list[_Entry]:
        """For a step with these nodes, of which the best come first. Several may lead to the same row."""
        best = {entry.sequence: entry for entry in reversed(entries)}
        rows: dict[tuple[SequenceId, Tokens], _Entry] = {}
        for entry in entries:
            row = self._past_forced(entry) if entry is best[entry.sequence] else entry
            if row.path not in self.grown[row.sequence]:
                rows.setdefault((row.sequence, row.path), row)
        return [rows[node] for node in sorted(rows)]  # Rows that read the same KV run best together.

    def add(self, entry: _Entry, expansion: Expansion) -> None:
        """Open the node's children. If tokens turn out to be forced after it, open the last of those instead."""
        if (further := self._past_forced(entry)) != entry:
            heapq.heappush(self.heap, further)
            return
        rank, negated_score, sequence, path = entry
        self.grown[sequence][path] = expansion
        frontier = self._growth.frontiers[sequence]
        chances = frontier.scoring.chances(expansion.candidates)
        for negated, child in frontier.bounds.children(-negated_score, path, chances):
            if -negated > self._growth.budget.floor and (sequence, child) not in self._given:
                heapq.heappush(self.heap, _Entry(rank, negated, sequence, child))

    def _past_forced(self, entry: _Entry) -> _Entry:
        """Add the tokens that must follow a node, within the bounds, and return the last. It has the node's score."""
        frontier = self._growth.frontiers[entry.sequence]
        if not frontier.fast_forward or (room := frontier.bounds.depth - len(entry.path)) <= 0:
            return entry
        if not (tokens := self._forced(entry.sequence, entry.path)[:room]):
            return entry
        self.grown[entry.sequence] |= forced_path(entry.path, tokens)
        return entry._replace(path=entry.path + tokens)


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
