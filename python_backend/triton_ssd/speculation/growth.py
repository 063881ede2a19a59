"""The draft's side of a call. Each step expands the best unexpanded nodes of all sequences.

Those include the children that guesses and lookup suggest for nodes of the same step, so a step can add several levels.
"""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType

from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import Budget, DraftRequest, DraftResult, Frontier, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, Bounds, Node, Tokens
from triton_ssd.speculation.selection import gain
from triton_ssd.speculation.sources import AcceptanceRate
from triton_ssd.speculation.tree import Tree

# A pass of the draft, which expands each of the nodes. It gives None for a row that is unusable, as with a NaN.
Step = Callable[[Sequence[tuple[SequenceId, Tokens]]], Sequence[Expansion | None]]
Forced = Callable[[SequenceId, Tokens], Tokens]  # gives the tokens that must follow a node
Rows = dict[SequenceId, list[Node]]  # the nodes of one step, each sequence's best first

_NO_GUESSES: Mapping[SequenceId, Guesses] = MappingProxyType({})


def _nothing_forced(sequence: SequenceId, path: Tokens) -> Tokens:
    return ()


def grow(
    request: DraftRequest,
    step: Step,
    stopped: Callable[[], bool],
    guesses: Mapping[SequenceId, Guesses] = _NO_GUESSES,
    forced: Forced = _nothing_forced,
) -> DraftResult:
    """Take a first step, and more until the budget is spent, a step no longer pays, or the call is `stopped`."""
    trees = [_GrowingTree(name, each, guesses.get(name), forced) for name, each in request.frontiers.items()]
    steps = 0
    while steps < request.budget.steps and (steps == 0 or not stopped()):
        rows = _choose_rows(trees, request.budget, steps)
        if not rows or (steps > 0 and not is_due(rows, request, steps)):
            break
        # Sorting puts rows that read the same KV side by side, where they run fastest.
        nodes = sorted((sequence, node.path) for sequence, own in rows.items() for node in own)
        results = dict(zip(nodes, step(nodes), strict=True))
        for each in trees:
            if own := rows.get(each.sequence):
                each.add({node.path: results[each.sequence, node.path] for node in own})
        steps += 1
    return DraftResult({each.sequence: each.tree.expansions for each in trees}, steps)


def is_due(rows: Rows, request: DraftRequest, step: int) -> bool:
    """Whether a further step is free, is demanded by a sequence's limits, or pays."""
    budget, frontiers = request.budget, request.frontiers
    if not budget.step_price or any(step < frontiers[sequence].least_steps for sequence in rows):
        return True
    gains = (gain(own, frontiers[sequence], budget.floor) for sequence, own in rows.items())
    return sum(gains) > budget.step_price


def first_step(request: DraftRequest, guesses: Mapping[SequenceId, Guesses] = _NO_GUESSES) -> Rows:
    """The rows that `grow` starts with, for a draft that chooses its further rows in another way."""
    trees = [_GrowingTree(name, each, guesses.get(name), _nothing_forced) for name, each in request.frontiers.items()]
    return _choose_rows(trees, request.budget, step=0)


def likely_steps(rows: Rows, request: DraftRequest) -> int:
    """How many steps `grow` would take from these rows, for a draft that cannot stop between its steps."""
    acceptance = AcceptanceRate().rate
    steps = 1
    while steps < request.budget.steps:
        rows = {sequence: [Node(score * acceptance, path) for score, path in own] for sequence, own in rows.items()}
        if not is_due(rows, request, steps):
            break
        steps += 1
    return steps


def expand_once(paths: Mapping[SequenceId, Iterable[Tokens]]) -> DraftRequest:
    frontiers = {}
    for sequence, own in paths.items():
        frontiers[sequence] = Frontier(tuple(Node(1.0, path) for path in own), Bounds(MAX_DEPTH))
    return DraftRequest(frontiers, Budget(steps=1))


class _GrowingTree:
    """One sequence's tree during a call. It has only the nodes below the frontier that the call came with."""

    def __init__(self, sequence: SequenceId, frontier: Frontier, guesses: Guesses | None, forced: Forced) -> None:
        guesses = guesses if frontier.guesses else None
        self.tree = Tree({}, frontier.calibration, frontier.by_rank, guesses, frontier.lookup)
        self.sequence, self._frontier, self._forced = sequence, frontier, forced
        self._open = list(frontier.nodes)  # the frontier as it stands now, the best first
        self._latest_rows: Collection[Tokens] = ()

    def ranking(self, floor: float, step: int) -> Iterator[tuple[int, float, Tokens, SequenceId]]:
        """The nodes that should get a row in this step, as tuples that sort the best first."""
        frontier = self._frontier
        if self._latest_rows:  # `add` leaves this undone, since after the last step it would only delay the reply.
            self._advance_frontier()
            self._open = [node for node in self._open if node.path not in self._latest_rows]  # Those were unusable.
        # Forced tokens come with a node's grammar mask, which is otherwise computed during the pass. So only the best
        # node is checked for them before its step.
        if self._open and self._skip_forced(self._open[0].path):
            self._advance_frontier()
        nodes = self.tree.best_first(frontier.bounds, self._open[: frontier.width])
        unexpanded = (node for node in nodes if node.path not in self.tree.expansions)
        for index, (score, path) in enumerate(islice(unexpanded, frontier.width)):
            demanded = index == 0 and step < frontier.least_steps
            if score <= floor and not demanded:
                return
            yield frontier.age, -score, path, self.sequence

    def add(self, results: Mapping[Tokens, Expansion | None]) -> None:
        """Add a step's results, of which the best node's comes first."""
        usable = {path: expansion for path, expansion in results.items() if expansion}
        for path in usable:
            if path not in self.tree.expansions:
                self._skip_forced(path)
        self.tree = self.tree.add(dict(reversed(usable.items())))  # Among guesses with one key, the last one wins.
        self._latest_rows = results.keys()

    def _advance_frontier(self) -> None:
        """Replace each open node that is now expanded by the frontier below it."""
        expansions = self.tree.expansions
        expanded = [node for node in self._open if node.path in expansions]
        self._open = [node for node in self._open if node.path not in expansions]
        self._open += self.tree.frontier(self._frontier.bounds, expanded)
        self._open.sort(reverse=True)

    def _skip_forced(self, path: Tokens) -> bool:
        """Add the tokens that must follow a node, if any. Only the last of them then needs a row."""
        room = self._frontier.bounds.depth - len(path)
        if not self._frontier.fast_forward or room <= 0:
            return False
        tokens = self._forced(self.sequence, path)[:room]
        self.tree = self.tree.force(tokens, path)
        return bool(tokens)


def _choose_rows(trees: list[_GrowingTree], budget: Budget, step: int) -> Rows:
    scores: dict[SequenceId, dict[Tokens, float]] = {}
    ranking = heapq.merge(*(tree.ranking(budget.floor, step) for tree in trees))
    for _, negated, path, sequence in islice(ranking, budget.width):
        # A node comes twice if the call's frontier has both it and a node above it.
        scores.setdefault(sequence, {}).setdefault(path, -negated)
    return {sequence: [Node(score, path) for path, score in own.items()] for sequence, own in scores.items()}
