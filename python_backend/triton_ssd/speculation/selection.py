"""What a round spends time on. All sequences compete for the same rows and the same draft steps.

Time has a price in tokens: the `throughput` says how many the batch would get in that time. Two inequalities compare
what the time would bring with that price. Both sides of each are in tokens.

    A row in the verification pays if     score  >  throughput * row_seconds
    A wait for a draft step pays if       gain   >  throughput * (step_seconds + call_seconds)

    score         The probability that the text passes through the node, and so the tokens that its row adds.
    gain          The tokens that the step should add to the proposals. The function `gain` derives it.
    throughput    The tokens a second that the batch has lately got.
    row_seconds   What one more row adds to a verification.
    step_seconds  What a draft step takes without its rows. The gain is net of those.
    call_seconds  What a wait usually takes beyond its steps, for each of them.

Even a tree that the draft has not run on has nodes, which guesses and lookup suggest. Its root has the score 1.

`Prices` has the measured quantities. The user's controls come in only through each sequence's `Limits`. So a round
waits for the draft in just two cases: the limits of some sequence demand it, or they allow it and the wait pays.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice, repeat
from math import ceil
from statistics import fmean
from typing import NamedTuple, Self

from triton_ssd.speculation.limits import Limits
from triton_ssd.speculation.messages import Budget, DraftRequest, DraftResult, Frontier, SequenceId
from triton_ssd.speculation.paths import Bounds, Node, Proposal, Tokens, leaves
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.tree import ROOT, Tree

MAX_NODES = 256  # The proposals of one round have at most so many, which bounds the target's buffers.

# Where rows are free, a node's other candidates and the guesses below them add this share to what its first candidate
# does. In `benchmarks/rounds/sweep.py`, `sd` on a GPU gains 9% between 0.2 and 1, and no other speed moves by over 3%.
_FURTHER_NODES = 0.8
_LEAST_FRONTIER = 24  # Narrow steps need nodes for more than the first. This is the paper's count of outcomes.


class RoundState(NamedTuple):
    """One sequence in one round."""

    tree: Tree
    limits: Limits
    decoding: bool  # Otherwise it is in its prefill, and has no proposal.

    def add(self, result: DraftResult, sequence: SequenceId) -> Self:
        return self._replace(tree=self.tree.add(result.expansions.get(sequence, {})))


RoundStates = dict[SequenceId, RoundState]


class Selection(NamedTuple):
    nodes: dict[SequenceId, list[Node]]  # These are the proposals, without their roots.
    cutoff: float  # This is the best score that was left out. Its moving average is `Prices.cutoff`.

    @property
    def rows(self) -> int:
        return sum(len(nodes) + 1 for nodes in self.nodes.values())

    @property
    def depth(self) -> float:
        """The mean of the proposals' depths."""
        return fmean(max((len(node.path) for node in nodes), default=0) for nodes in self.nodes.values())

    def proposal(self, sequence: SequenceId) -> Proposal:
        return leaves(node.path for node in self.nodes[sequence])


def select(states: RoundStates, prices: Prices, most: int) -> Selection:
    """The first inequality: the best nodes of all trees, as many as pay for their rows, and no more than `most`."""
    rankings = {name: islice(each.tree.best_first(each.limits.proposal), 1, None) for name, each in states.items()}
    # A sequence whose rows are free uses up its ranking here, so the loop is only for the others.
    nodes = {name: list(rankings[name]) if each.limits.free_rows else [] for name, each in states.items()}
    taken = sum(map(len, nodes.values()))
    for sequence, node in _merged(rankings):
        row_seconds = prices.verification.slope(len(states) + taken)
        # A forced node has the score 1. It always pays, since its token needs a row in this round or a later one.
        pays = node.score >= min(prices.throughput * row_seconds, 1.0)
        if not pays or taken >= min(most, MAX_NODES):
            return Selection(nodes, node.score)
        nodes[sequence].append(node)
        taken += 1
    return Selection(nodes, 0.0)


def draft_while_waiting(states: RoundStates, selection: Selection, prices: Prices) -> DraftRequest | None:
    """The second inequality: the call that the target waits for, or None if it does not wait.

    This judges the first step. The draft judges each further one in the same way, by the prices in its `Budget`. The
    call is paid for by then.
    """
    allowed = {name: state for name, state in states.items() if state.limits.most_wait}
    unexpanded = {name: _unexpanded(state.tree, selection.nodes[name]) for name, state in allowed.items()}
    frontiers = {name: _wait_frontier(allowed[name], nodes) for name, nodes in unexpanded.items()}
    frontiers = {name: frontier for name, frontier in frontiers.items() if frontier.nodes}
    if not frontiers:
        return None

    floor = _floor(frontiers.values(), prices)
    step_gain = sum(gain(unexpanded[name], frontier, floor) for name, frontier in frontiers.items())
    step_price = prices.throughput * prices.step(rows=0)
    call_price = prices.throughput * prices.call_seconds
    demanded = any(frontier.least_steps for frontier in frontiers.values())
    if step_gain <= step_price + call_price and not demanded:
        return None
    steps = max(allowed[name].limits.most_wait for name in frontiers)
    return DraftRequest(frontiers, Budget(steps, prices.step_width, floor, step_price))


def gain(nodes: Iterable[Node], frontier: Frontier, floor: float) -> float:
    """The tokens that a draft step should add to a proposal by expanding these of its nodes.

    The draft's first candidate at a node should score the node's score times the acceptance rate. It takes the place of
    the children that were suggested there, or else it must pay for a row, as it just does at the `floor`.
    The draft's other candidates add more, wherever the round would otherwise end at the node.
    """
    scores: dict[Tokens, float] = {}
    suggested = defaultdict[Tokens, float](float)  # It has the sum of the scores of each node's children.
    for score, path in nodes:
        if len(path) <= frontier.bounds.depth:
            scores[path] = score
        if path:
            suggested[path[:-1]] += score

    acceptance, total = frontier.calibration.acceptance.rate, 0.0
    for path, score in scores.items():
        first = acceptance * score - max(suggested[path], acceptance * floor)
        further = acceptance * (score - suggested[path] - 2 * floor)  # They score about half as much as the first.
        total += max(0.0, first) + _FURTHER_NODES * max(0.0, further)
    return total


def draft_ahead(states: RoundStates, rows: int, prices: Prices) -> DraftRequest:
    """The call that runs during a verification of so many rows. Its time is free, so it only has to fit."""
    steps, width = prices.steps_within(prices.verification(rows), batch=len(states))
    # A wide first step takes the nodes that are sent, and the later ones mostly their children. A sequence sends as
    # many as that step could take if it got twice its share.
    in_all = max(width, _LEAST_FRONTIER)
    most = min(in_all, ceil(2 * in_all / len(states)))
    frontiers = {}
    for name, state in states.items():
        limits = state.limits
        if limits.drafts_ahead:
            frontiers[name] = _frontier(state, islice(state.tree.frontier(limits.ahead), most), limits.ahead)
        elif limits.draft_prefills:
            frontiers[name] = _frontier(state, (), limits.ahead)
    return DraftRequest(frontiers, Budget(steps, width))


def _floor(frontiers: Collection[Frontier], prices: Prices) -> float:
    """The score at which expanding a node just pays.

    The node takes a row in the step, and its new child displaces the worst proposed node, whose score is usually
    `prices.cutoff`. That child's score, which is the node's times the acceptance rate, must make up for both.
    """
    child_price = prices.throughput * prices.step.slope(len(frontiers)) + prices.cutoff
    acceptance = max(frontier.calibration.acceptance.rate for frontier in frontiers)
    return child_price / acceptance if child_price < acceptance else 1.0


def _unexpanded(tree: Tree, proposed: list[Node]) -> list[Node]:
    """The best comes first. After a miss that is the root."""
    return [node for node in (ROOT, *proposed) if node.path not in tree.expansions]


def _wait_frontier(state: RoundState, unexpanded: list[Node]) -> Frontier:
    """It has the first unexpanded node on each of the proposal's paths. The draft finds those below them itself."""
    tree, limits, _ = state
    firsts = [node for node in unexpanded if not node.path or node.path[:-1] in tree.expansions]
    allowed = [node for node in firsts if len(node.path) <= limits.wait.depth]
    return _frontier(state, allowed, limits.wait, limits.least_wait)


def _frontier(state: RoundState, nodes: Iterable[Node], bounds: Bounds, least_steps: int = 0) -> Frontier:
    tree, limits, _ = state
    sources = tree.calibration, tree.by_rank, tree.lookup, tree.guesses is not None
    return Frontier(tuple(nodes), bounds, *sources, limits.width, least_steps, limits.age, limits.fast_forward)


def _merged(rankings: Mapping[SequenceId, Iterator[Node]]) -> Iterator[tuple[SequenceId, Node]]:
    named = (zip(repeat(sequence), nodes, strict=False) for sequence, nodes in rankings.items())
    return heapq.merge(*named, key=lambda entry: -entry[1].score)
