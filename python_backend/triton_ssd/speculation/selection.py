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
    call_seconds  The overhead of a call to the draft, per step.

`Prices` has the measured quantities. The user's controls come in only through each sequence's `Limits`. So a round
waits for the draft in just two cases: the limits of some sequence demand it, or they allow it and the wait pays.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import islice, repeat
from math import ceil
from statistics import fmean
from typing import NamedTuple

from triton_ssd.speculation.limits import Limits
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier, SequenceId
from triton_ssd.speculation.paths import Bounds, Node, Proposal, Tokens, leaves
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.tree import ROOT, Tree

MAX_NODES = 256  # in all proposals of one round, which bounds the target's buffers

# Where rows are free, a node's other candidates and the guesses below them add this share to the gain from its first.
# In `benchmarks/rounds/sweep.py`, `sd` on a GPU gains 9% between 0.2 and 1, and no other speed moves by over 3%.
_FURTHER_NODES = 0.8
# Even a narrow step is sent this many nodes, to leave some for later steps. The paper predicts as many outcomes.
_LEAST_FRONTIER = 24


class RoundState(NamedTuple):
    tree: Tree
    limits: Limits
    decoding: bool  # Otherwise it is in its prefill, and has no proposal.


RoundStates = dict[SequenceId, RoundState]


class Selection(NamedTuple):
    nodes: dict[SequenceId, list[Node]]  # each sequence's proposal, without its root
    cutoff: float  # the best score that was left out. `Prices.cutoff` is its moving average.

    @property
    def rows(self) -> int:
        return sum(len(nodes) + 1 for nodes in self.nodes.values())

    @property
    def depth(self) -> float:
        return fmean(max((len(node.path) for node in nodes), default=0) for nodes in self.nodes.values())

    def proposal(self, sequence: SequenceId) -> Proposal:
        return leaves(node.path for node in self.nodes[sequence])


def select(states: RoundStates, prices: Prices, most: int) -> Selection:
    """The first inequality: the best nodes of all trees, as many as pay for their rows, and no more than `most`."""
    nodes: dict[SequenceId, list[Node]] = {sequence: [] for sequence in states}
    rankings = []
    for sequence, (tree, limits, _) in states.items():
        ranking = islice(tree.best_first(limits.proposal), 1, None)  # The root has a row anyway.
        if limits.free_rows:
            nodes[sequence] += ranking
        else:
            rankings.append(zip(repeat(sequence), ranking))

    taken = sum(map(len, nodes.values()))
    for sequence, node in heapq.merge(*rankings, key=lambda entry: -entry[1].score):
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

    This judges the first step. The draft judges each further one in the same way, by the prices in its `Budget`, but
    without the call's overhead, which is spent by then.
    """
    unexpanded: dict[SequenceId, list[Node]] = {}
    frontiers: dict[SequenceId, Frontier] = {}
    for sequence, state in states.items():
        if state.limits.most_wait:
            proposed = ROOT, *selection.nodes[sequence]  # After a miss, even the root is unexpanded.
            unexpanded[sequence] = [node for node in proposed if node.path not in state.tree.expansions]
            if starts := _starts(state, unexpanded[sequence]):
                frontiers[sequence] = _frontier(state, starts, state.limits.wait, state.limits.least_wait)
    if not frontiers:
        return None

    floor = _floor(frontiers.values(), prices)
    step_gain = sum(gain(unexpanded[sequence], frontier, floor) for sequence, frontier in frontiers.items())
    step_price = prices.throughput * prices.step(rows=0)
    call_price = prices.throughput * prices.call_seconds
    demanded = any(frontier.least_steps for frontier in frontiers.values())
    if step_gain <= step_price + call_price and not demanded:
        return None
    steps = max(states[sequence].limits.most_wait for sequence in frontiers)
    return DraftRequest(frontiers, Budget(steps, prices.step_width, floor, step_price))


def gain(nodes: Iterable[Node], frontier: Frontier, floor: float) -> float:
    """The tokens that a draft step should add to a proposal by expanding these of its nodes.

    The draft's first candidate at a node should score the node's score times the acceptance rate. It replaces the
    children that other sources suggested there, or else it has to pay for a new row, as it just does at a node whose
    score is the `floor`. The draft's further candidates catch some of the rounds that would otherwise end at the node.
    """
    scores: dict[Tokens, float] = {}
    suggested = defaultdict[Tokens, float](float)  # by node: the total score of its children
    for score, path in nodes:
        if len(path) <= frontier.bounds.depth:
            scores[path] = score
        if path:
            suggested[path[:-1]] += score

    acceptance = frontier.calibration.acceptance.rate
    total = 0.0
    for path, score in scores.items():
        first = acceptance * score - max(suggested[path], acceptance * floor)
        further = acceptance * (score - suggested[path] - 2 * floor)  # They score about half as much as the first.
        total += max(0.0, first) + _FURTHER_NODES * max(0.0, further)
    return total


def draft_ahead(states: RoundStates, rows: int, prices: Prices) -> DraftRequest:
    """The call that runs while the target verifies `rows` rows. Its time is free, so it only has to fit."""
    steps, width = prices.steps_within(prices.verification(rows), batch=len(states))
    # The first step expands the nodes that are sent, and later steps mostly their children. So each sequence sends
    # just enough for twice an equal share of that step.
    total = max(width, _LEAST_FRONTIER)
    per_sequence = min(total, ceil(2 * total / len(states)))
    frontiers = {}
    for sequence, state in states.items():
        tree, limits, _ = state
        if limits.drafts_ahead:
            frontiers[sequence] = _frontier(state, islice(tree.frontier(limits.ahead), per_sequence), limits.ahead)
        elif limits.draft_prefills:
            frontiers[sequence] = _frontier(state, (), limits.ahead)
    return DraftRequest(frontiers, Budget(steps, width))


def _floor(frontiers: Collection[Frontier], prices: Prices) -> float:
    """The score at which expanding a node just pays.

    The node takes a row in the step, and its new child displaces the worst proposed node, whose score is usually
    `prices.cutoff`. That child's score, which is the node's times the acceptance rate, must make up for both.
    """
    child_price = prices.throughput * prices.step.slope(len(frontiers)) + prices.cutoff
    acceptance = max(frontier.calibration.acceptance.rate for frontier in frontiers)
    return child_price / acceptance if child_price < acceptance else 1.0


def _starts(state: RoundState, unexpanded: list[Node]) -> list[Node]:
    """The first unexpanded node on each path, if the target may wait for it. The draft finds those below by itself."""
    tree, limits, _ = state
    firsts = (node for node in unexpanded if not node.path or node.path[:-1] in tree.expansions)
    return [node for node in firsts if len(node.path) <= limits.wait.depth]


def _frontier(state: RoundState, nodes: Iterable[Node], bounds: Bounds, least_steps: int = 0) -> Frontier:
    tree, limits, _ = state
    sources = tree.calibration, tree.by_rank, tree.lookup, tree.guesses is not None
    return Frontier(tuple(nodes), bounds, *sources, limits.width, least_steps, limits.age, limits.fast_forward)
