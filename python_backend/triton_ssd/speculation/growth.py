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
from triton_ssd.speculation.sources import Calibration
from triton_ssd.speculation.tree import Tree

Step = Callable[[Sequence[tuple[SequenceId, Tokens]]], Sequence[Expansion | None]]  # It gives None for an unusable row.
Forced = Callable[[SequenceId, Tokens], Tokens]  # It gives the tokens that must follow a node.
Rows = dict[SequenceId, list[Node]]  # Each sequence's best node comes first.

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
    """Each call of `step` is one pass. The first is taken even if the call is `stopped`."""
    trees = {name: _Growing(name, frontier, guesses.get(name), forced) for name, frontier in request.frontiers.items()}
    budget, steps = request.budget, 0
    while steps < budget.steps and not (steps and stopped()):
        rows = _take(trees, budget, steps)
        if not rows or (steps and not is_due(rows, request, steps)):
            break
        # Rows that read the same KV run best together.
        nodes = sorted((name, node.path) for name, own in rows.items() for node in own)
        said = dict(zip(nodes, step(nodes), strict=True))
        for name, own in rows.items():
            trees[name].add({node.path: said[name, node.path] for node in own})
        steps += 1
    return DraftResult({name: each.tree.expansions for name, each in trees.items()}, steps)


def first_step(request: DraftRequest, guesses: Mapping[SequenceId, Guesses] = _NO_GUESSES) -> Rows:
    """The rows that `grow` starts with, for a draft that chooses its further rows in another way."""
    frontiers = request.frontiers.items()
    trees = {name: _Growing(name, frontier, guesses.get(name), _nothing_forced) for name, frontier in frontiers}
    return _take(trees, request.budget, step=0)


def likely_steps(rows: Rows, request: DraftRequest) -> int:
    """How many steps `grow` would take from these rows, for a draft that cannot stop between its steps."""
    steps, acceptance = 1, Calibration().acceptance.rate
    while steps < request.budget.steps:
        rows = {name: [Node(score * acceptance, path) for score, path in own] for name, own in rows.items()}
        if not is_due(rows, request, steps):
            break
        steps += 1
    return steps


def expand_once(paths: Mapping[SequenceId, Iterable[Tokens]]) -> DraftRequest:
    """Asks for just these nodes, in one step."""
    nodes = {sequence: tuple(Node(1.0, path) for path in own) for sequence, own in paths.items()}
    return DraftRequest({name: Frontier(own, Bounds(MAX_DEPTH)) for name, own in nodes.items()}, Budget(steps=1))


class _Growing:
    """One sequence's tree during a call. It has only the nodes below the frontier that the call came with."""

    def __init__(self, name: SequenceId, frontier: Frontier, guesses: Guesses | None, forced: Forced) -> None:
        guesses = guesses if frontier.guesses else None
        self.tree = Tree({}, frontier.calibration, frontier.by_rank, guesses, frontier.lookup)
        self._name, self._frontier, self._forced = name, frontier, forced
        self._open = list(frontier.nodes)
        self._ran: Collection[Tokens] = ()  # These nodes had rows in the latest step.

    def ranking(self, floor: float, step: int) -> Iterator[tuple[int, float, Tokens, SequenceId]]:
        """The nodes that it wants rows for. In the order of these tuples, the better node comes first."""
        frontier = self._frontier
        if self._ran:  # This waits until now, since after the last step it would only hold up the reply.
            self._reopen()
            self._open = sorted((node for node in self._open if node.path not in self._ran), reverse=True)
        # A grammar tells of forced tokens with a node's mask, which is otherwise computed during the pass. So only
        # the best node is asked about before its step.
        if self._open and self._skip_forced(self._open[0].path):
            self._reopen()
            self._open.sort(reverse=True)
        nodes = self.tree.best_first(frontier.bounds, self._open[: frontier.width])
        unexpanded = (node for node in nodes if node.path not in self.tree.expansions)
        for count, (score, path) in enumerate(islice(unexpanded, frontier.width)):
            owed = count == 0 and step < frontier.least_steps
            if score <= floor and not owed:
                return
            yield frontier.age, -score, path, self._name

    def add(self, said: Mapping[Tokens, Expansion | None]) -> None:
        """Take a step's results, of which the best comes first."""
        usable = {path: expansion for path, expansion in said.items() if expansion}
        for path in usable:
            if path not in self.tree.expansions:
                self._skip_forced(path)
        self.tree = self.tree.add(dict(reversed(usable.items())))  # Guesses remember the likeliest node's last.
        self._ran = said.keys()

    def _reopen(self) -> None:
        """Replace each open node that is now expanded by the frontier below it."""
        expansions = self.tree.expansions
        expanded = [node for node in self._open if node.path in expansions]
        self._open = [node for node in self._open if node.path not in expansions]
        self._open += self.tree.frontier(self._frontier.bounds, expanded)

    def _skip_forced(self, path: Tokens) -> bool:
        """Add the tokens that must follow a node, if any. Only the last of them then needs a row."""
        room = self._frontier.bounds.depth - len(path)
        if not self._frontier.fast_forward or room <= 0:
            return False
        tokens = self._forced(self._name, path)[:room]
        self.tree = self.tree.force(tokens, path)
        return bool(tokens)


def _take(trees: Mapping[SequenceId, _Growing], budget: Budget, step: int) -> Rows:
    scores: dict[SequenceId, dict[Tokens, float]] = {}
    ranked = heapq.merge(*(each.ranking(budget.floor, step) for each in trees.values()))
    for _, negated, path, name in islice(ranked, budget.width):
        scores.setdefault(name, {}).setdefault(path, -negated)  # A given node may also lie below another one.
    return {name: [Node(score, path) for path, score in own.items()] for name, own in scores.items()}


def is_due(rows: Rows, request: DraftRequest, step: int) -> bool:
    """Whether a further step is free, is owed to a sequence, or pays."""
    budget, frontiers = request.budget, request.frontiers
    if not budget.step_price or any(step < frontiers[name].least_steps for name in rows):
        return True
    gains = (gain(own, frontiers[name], budget.floor) for name, own in rows.items())
    return sum(gains) > budget.step_price
