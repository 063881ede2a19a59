"""The one rule: a further row, or a further draft step for which the target waits, is taken if the tokens that it is
expected to add are more than the price of its time. All sequences compete for the same rows and steps.
"""

import heapq
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import NamedTuple, Self

from triton_ssd.speculation.config import Eviction, Mode, SpeculationConfig
from triton_ssd.speculation.growth import expected_gains
from triton_ssd.speculation.messages import (
    MAX_BRANCHES,
    MAX_LOOKAHEAD,
    Bounds,
    Budget,
    Frontier,
    Grown,
    Growth,
    Node,
    Proposal,
    SequenceId,
    leaves,
)
from triton_ssd.speculation.policy import Plan
from triton_ssd.speculation.scoring import SPREADS
from triton_ssd.speculation.tree import Tree

MAX_NODES = 256  # in the proposals of one round
LEAST_PROPOSED = 0.01  # A node with a lower score does not pay even for the host's work on it.
_LEAST_EXPANDED = 0.001
_ROW_MARGIN = 1.15  # A row that barely pays only lets an easy request run ahead, and leaves the batch smaller later.
_FRONTIER_STEPS = 3  # The draft is sent the nodes for so many steps, and finds the others as it goes.
_AHEAD_SHARE = 0.92  # of a verification. Times vary, and a late draft costs more than its last step gains.
_AHEAD_DISCOUNT = 0.8  # In `ssd`, what a wait drafts would soon be drafted for nothing.


class RoundState(NamedTuple):
    """One sequence in one round."""

    tree: Tree
    config: SpeculationConfig
    mode: Mode  # never `auto`
    bounds: Bounds  # of its proposal. In its prefill, there is none.
    decoding: bool
    expansion_depth: int  # the greatest depth at which a node is worth expanding

    def frontier(self, nodes: list[Node], bounds: Bounds, rank: int = 0) -> Frontier:
        scoring = SPREADS[self.tree.spread](self.tree.calibration)
        width = self.config.branches or MAX_BRANCHES
        return Frontier(tuple(nodes), scoring, bounds, width, rank, self.config.fast_forwards)

    def add(self, grown: Grown, sequence: SequenceId) -> Self:
        return self._replace(tree=self.tree.add(grown.expansions.get(sequence, {})))


RoundStates = dict[SequenceId, RoundState]


class Selection(NamedTuple):
    nodes: dict[SequenceId, list[Node]]  # without the roots
    cutoff: float  # the best score that was left out

    @property
    def rows(self) -> int:
        return sum(len(nodes) + 1 for nodes in self.nodes.values())

    def proposal(self, sequence: SequenceId) -> Proposal:
        return leaves(node.path for node in self.nodes[sequence])


def select(states: RoundStates, plan: Plan, most: int) -> Selection:
    """The best nodes of all trees, as many as pay for their rows, and no more than `most`.

    A forced node always pays, since its token needs a row in this round or a later one.
    """
    rankings = {name: islice(each.tree.best_first(each.bounds), 1, None) for name, each in states.items()}
    nodes = {name: list(rankings[name]) if each.config.classical else [] for name, each in states.items()}
    most, price = min(most, MAX_NODES), _ROW_MARGIN * plan.speed
    for taken, (sequence, node) in enumerate(_merged(rankings), start=sum(map(len, nodes.values()))):
        row_price = price * plan.verification.slope(len(states) + taken)
        if taken >= most or node.score < min(row_price, 1.0):
            return Selection(nodes, node.score)
        nodes[sequence].append(node)
    return Selection(nodes, 0.0)


def growth_while_waiting(states: RoundStates, selection: Selection, plan: Plan, capacity: int) -> Growth | None:
    """A call that deepens this round's proposals, if one pays or the user has asked for one."""
    frontiers, fixed_steps = {}, 0
    for sequence, state in states.items():
        fixed = state.config.fixed_wait(state.mode, missed=not state.tree.hit)
        if fixed != 0 and (nodes := _open_nodes(state, selection.nodes[sequence])):
            forced = len(state.tree.forced)
            steps = min(fixed or MAX_LOOKAHEAD, state.bounds.depth - forced)
            frontiers[sequence] = state.frontier(nodes, state.bounds._replace(depth=forced + steps - 1))
            fixed_steps = max(fixed_steps, steps if fixed else 0)
    if not frontiers:
        return None
    waiting = [states[sequence] for sequence in frontiers]
    acceptance = max(LEAST_PROPOSED, *(each.tree.calibration.acceptance for each in waiting))
    # An expanded node adds a child, which gains what its score has above that of the node that it displaces.
    price = plan.speed / acceptance / (_AHEAD_DISCOUNT if plan.mode == Mode.SSD else 1)
    floor = max(plan.cutoff, LEAST_PROPOSED) / acceptance + price * plan.step.slope(len(waiting))
    width = min(capacity, max(plan.estimate.width, len(waiting)))
    if fixed_steps:
        return Growth(frontiers, Budget(fixed_steps, width, 0 if all(each.bounds.chain for each in waiting) else floor))
    budget = Budget(max(each.bounds.depth for each in waiting), width, floor, price * plan.step(1))
    gains = expected_gains([node.score for each in frontiers.values() for node in each.nodes], budget, acceptance)
    takes_turns = any(each.config.mode == Mode.SD and not each.tree.hit for each in waiting)
    return Growth(frontiers, budget) if takes_turns or sum(gains) > price * plan.call_seconds else None


def growth_ahead(states: RoundStates, rows: int, plan: Plan, eviction: Eviction) -> Growth:
    """A call that lasts as long as a verification of so many rows. In a prefill, the draft reads along."""
    width, frontiers = plan.estimate.width, {}
    for sequence, state in states.items():
        tree, ahead = state.tree, state.mode == Mode.SSD and (state.decoding or not state.tree.hit)
        if state.expansion_depth >= 0 and (ahead or (state.mode != Mode.AR and not state.decoding)):
            bounds = Bounds(state.expansion_depth, _LEAST_EXPANDED, state.bounds.end_tokens)
            most = ahead * _FRONTIER_STEPS * min(state.config.branches or width, -(-width // len(states)))
            rank = tree.misses if eviction == Eviction.LRU else 0
            frontiers[sequence] = state.frontier(list(islice(tree.frontier(bounds), most)), bounds, rank)
    steps = round((_AHEAD_SHARE * plan.verification(rows) - plan.call_seconds) / plan.step_ahead(width))
    return Growth(frontiers, Budget(min(max(steps, 2), MAX_LOOKAHEAD), width))


def _open_nodes(state: RoundState, proposed: list[Node]) -> list[Node]:
    """The proposal's unexpanded nodes, each with the part of its score that prompt lookup does not cover."""
    expansions, depth = state.tree.expansions, state.bounds.depth
    scores = {path: score for score, path in [Node(1.0, ()), *proposed] if path not in expansions and len(path) < depth}
    for score, path in proposed:
        if path[:-1] in scores:
            scores[path[:-1]] -= score
    return sorted((Node(score, path) for path, score in scores.items() if score > 0), reverse=True)


def _merged(rankings: Mapping[SequenceId, Iterator[Node]]) -> Iterator[tuple[SequenceId, Node]]:
    named = (zip(repeat(sequence), nodes, strict=False) for sequence, nodes in rankings.items())
    return heapq.merge(*named, key=lambda entry: -entry[1].score)
