"""What a round spends time on. All sequences compete for the same rows and the same draft steps.

Time has a price in tokens: the `throughput` says how many the batch would get in that time. Two inequalities compare
what the time would bring with that price. Both sides of each are in tokens.

    A row in the verification pays if     score  >  throughput * row_seconds
    A wait for a draft step pays if       gain   >  throughput * (step_seconds + call_seconds / _STEPS_PER_WAIT)

    score         The probability that the text passes through the node, and so the tokens that its row adds.
    gain          The tokens that the step should add to the proposals. The function `gain` derives it.
    throughput    The tokens a second that the batch has lately got.
    row_seconds   What one more row adds to a verification.
    step_seconds  What a draft step takes. The call that carries it takes `call_seconds` more.

`Prices` has the measured quantities. The user's controls come in only through each sequence's `Limits`. So a round
waits for the draft in just two cases: the limits of some sequence demand it, or they allow it and the wait pays.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, repeat
from math import ceil
from statistics import fmean
from typing import NamedTuple, Self

from triton_ssd.speculation.limits import Limits
from triton_ssd.speculation.messages import Budget, DraftRequest, DraftResult, Frontier, SequenceId
from triton_ssd.speculation.paths import MAX_LOOKAHEAD, Bounds, Node, Proposal, Tokens, leaves
from triton_ssd.speculation.prices import Prices
from triton_ssd.speculation.tree import ROOT, Tree

MAX_NODES = 256  # The proposals of one round have at most so many.
_STEPS_PER_WAIT = 3  # A wait usually has about so many steps, which share the cost of the call.
_ROW_MARGIN = 1.0
_GAIN = 1.0
_AHEAD_DISCOUNT = 1.0
_FRONTIER_STEPS = 1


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
    cutoff: float  # This is the best score that was left out.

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
    nodes = {name: list(rankings[name]) if each.limits.free_rows else [] for name, each in states.items()}
    taken = sum(map(len, nodes.values()))
    for sequence, node in _merged(rankings):
        row_seconds = prices.verification.slope(len(states) + taken)
        # A forced node has the score 1. It always pays, since its token needs a row in this round or a later one.
        pays = node.score >= min(_ROW_MARGIN * prices.throughput * row_seconds, 1.0)
        if not pays or taken >= min(most, MAX_NODES):
            return Selection(nodes, node.score)
        nodes[sequence].append(node)
        taken += 1
    return Selection(nodes, 0.0)


def draft_while_waiting(states: RoundStates, selection: Selection, prices: Prices) -> DraftRequest | None:
    """The second inequality: the call that the target waits for, or None if it does not wait.

    This judges the first step. The draft judges each further one in the same way, by the prices in its `Budget`.
    """
    unexpanded = {name: nodes for name, state in states.items() if (nodes := _unexpanded(state, selection.nodes[name]))}
    if not unexpanded:
        return None
    acceptances = {name: states[name].tree.calibration.acceptance for name in unexpanded}

    # A new child displaces the worst proposed node, and its parent takes a row in the step. So the child must score
    # more than both cost together. The floor is the score that its parent needs for that.
    child_price = prices.cutoff + prices.throughput * prices.step.slope(len(unexpanded))
    floor = child_price / max(*acceptances.values(), child_price, 1e-9)

    step_gain = sum(gain(nodes, acceptances[name], floor) for name, nodes in unexpanded.items())
    step_price = prices.throughput * (prices.step(0) + prices.call_seconds / _STEPS_PER_WAIT)
    if any(each.limits.drafts_ahead for each in states.values()):
        step_price /= _AHEAD_DISCOUNT
    demanded = any(states[name].limits.least_wait for name in unexpanded)
    if step_gain <= step_price and not demanded:
        return None

    frontiers = {}
    for name, nodes in unexpanded.items():
        tree, limits, _ = states[name]
        tops = [node for node in nodes if not node.path or node.path[:-1] in tree.expansions]
        frontiers[name] = _frontier(states[name], tops, limits.wait, limits.least_wait)
    steps = max(states[name].limits.most_wait for name in unexpanded)
    return DraftRequest(frontiers, Budget(steps, prices.step_width, floor, step_price))


def gain(nodes: Iterable[Node], acceptance: float, floor: float) -> float:
    """The tokens that a draft step should add to a proposal by expanding these of its nodes.

    The draft's first candidate at a node should score `acceptance` times as much as the node. That is a gain only
    beyond the `floor`, and beyond what the proposal already gets from children that guesses or lookup suggested.
    """
    gains: dict[Tokens, float] = {}
    for score, path in nodes:  # A parent comes before its children.
        gains[path] = _GAIN * acceptance * (score - floor)
        if path and path[:-1] in gains:
            gains[path[:-1]] -= score - acceptance * floor
    return sum(each for each in gains.values() if each > 0)


def draft_ahead(states: RoundStates, rows: int, prices: Prices) -> DraftRequest:
    """The call that runs during a verification of so many rows. Its time is free, so it only has to fit."""
    steps, width = prices.steps_within(prices.verification(rows), len(states))
    frontiers = {}
    for name, state in states.items():
        limits = state.limits
        if limits.drafts_ahead:
            most = ceil(_FRONTIER_STEPS * min(limits.width, width / len(states) * 2, width))
            frontiers[name] = _frontier(state, islice(state.tree.frontier(limits.ahead), most), limits.ahead)
        elif limits.draft_prefills:
            frontiers[name] = _frontier(state, (), limits.ahead)
    return DraftRequest(frontiers, Budget(min(steps, MAX_LOOKAHEAD), width))


def _unexpanded(state: RoundState, proposed: list[Node]) -> list[Node]:
    """The nodes of a proposal that a wait may expand, the best first. After a miss, the root is one of them."""
    if not state.limits.most_wait:
        return []
    expansions, depth = state.tree.expansions, state.limits.wait.depth
    return [node for node in (ROOT, *proposed) if node.path not in expansions and len(node.path) <= depth]


def _frontier(state: RoundState, nodes: Iterable[Node], bounds: Bounds, least_steps: int = 0) -> Frontier:
    tree, limits, _ = state
    sources = tree.calibration, tree.by_rank, tree.lookup, tree.guesses is not None
    return Frontier(tuple(nodes), bounds, *sources, limits.width, least_steps, limits.age, limits.fast_forward)


def _merged(rankings: Mapping[SequenceId, Iterator[Node]]) -> Iterator[tuple[SequenceId, Node]]:
    named = (zip(repeat(sequence), nodes, strict=False) for sequence, nodes in rankings.items())
    return heapq.merge(*named, key=lambda entry: -entry[1].score)
