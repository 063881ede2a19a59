"""The speculation cache: one tree for each sequence, rooted at its last token and kept from round to round.

The best nodes are the proposal. Those just outside it are the predicted outcomes, with their speculation below them.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple, Self

from triton_ssd.sampling.acceptance import Draws
from triton_ssd.speculation.lookup import Match
from triton_ssd.speculation.messages import Bounds, Expansions, Node, Tokens, forced_path
from triton_ssd.speculation.scoring import SPREADS, Calibration, MatchRates, Spread


class Tree(NamedTuple):
    """A value. It holds what the draft said at the expanded nodes, and the other nodes follow from that."""

    expansions: Expansions
    calibration: Calibration = Calibration()
    spread: Spread = Spread.BEST_FIRST
    match: Match = Match()  # from the root
    match_rates: MatchRates = MatchRates()
    misses: int = 0  # in a row

    @property
    def forced(self) -> Tokens:
        """The tokens that must follow the root."""
        path: Tokens = ()
        while (expansion := self.expansions.get(path)) and expansion.forced:
            path += (next(iter(expansion.candidates)),)
        return path

    @property
    def hit(self) -> bool:
        """Whether the draft has run on the root, or on the last of the forced tokens after it."""
        return self.forced in self.expansions

    def force(self, tokens: Tokens) -> Self:
        """They must follow the root, whatever the draft has said or drawn there."""
        return self._replace(expansions=self.expansions | forced_path((), tokens)) if tokens else self

    def add(self, expansions: Expansions) -> Self:
        """A node keeps its first expansion: under the rejection rule, nothing may replace a draw."""
        return self._replace(expansions=expansions | self.expansions) if expansions else self

    def advance(self, tokens: Tokens) -> Self:
        """The outcome's node becomes the root. Its subtree stays, and the rest is dropped."""
        depth, last = len(tokens), tokens[-1]
        kept = {
            path[depth:]: expansion
            for path, expansion in self.expansions.items()
            if len(path) >= depth and path[depth - 1] == last and path[:depth] == tokens  # The quick tests go first.
        }
        calibration, misses = self.calibrate(self.calibration, tokens), 0 if () in kept else self.misses + 1
        return self._replace(expansions=kept, calibration=calibration, match=Match(), misses=misses)

    def best_first(self, bounds: Bounds) -> Iterator[Node]:
        """The root, and then the other nodes. Scores fall along a path, so the first n are always a tree."""
        expansions, scoring, suggested = self.expansions, SPREADS[self.spread](self.calibration), self.match.tokens
        heap: list[tuple[float, Tokens]] = [(-1.0, ())]
        while heap:
            negated, path = heapq.heappop(heap)
            yield Node(-negated, path)
            expansion, depth = expansions.get(path), len(path)
            chances = scoring.chances(expansion.candidates) if expansion else {}
            if expansion and expansion.forced:
                chances = {next(iter(expansion.candidates)): 1.0}
            elif depth < len(suggested) and path == suggested[:depth]:
                chances = self.match_rates.mix(chances, suggested[depth], self.match.length_at(depth))
            if bounds.chain and expansion and expansion.draw:  # How far the chain goes must not depend on the token.
                chances = {expansion.draw.token: scoring.chances(expansion.candidates)[expansion.draw.token]}
            for child in bounds.children(-negated, path, chances):
                heapq.heappush(heap, child)

    def frontier(self, bounds: Bounds) -> Iterator[Node]:
        return (node for node in self.best_first(bounds) if node.path not in self.expansions)

    def draws(self, path: Tokens) -> Draws:
        """Of the root and of each node of the path. Every draw that the text reaches must decide its position."""
        expansions = (self.expansions.get(path[:depth]) for depth in range(len(path) + 1))
        return tuple(expansion.draw if expansion else None for expansion in expansions)

    def calibrate(self, calibration: Calibration, tokens: Tokens) -> Calibration:
        """What an outcome's tokens teach about the draft. A forced one teaches nothing."""
        for depth, token in enumerate(tokens):
            if (expansion := self.expansions.get(tokens[:depth])) and not expansion.forced:
                calibration = calibration.learn(expansion.candidates, token)
        return calibration

    def rate_match(self, rates: MatchRates, tokens: Tokens) -> MatchRates:
        """What they teach about prompt lookup."""
        scoring = SPREADS[self.spread](self.calibration)
        for depth, (suggested, token) in enumerate(zip(self.match.tokens, tokens, strict=False)):
            expansion = self.expansions.get(tokens[:depth])
            if not (expansion and expansion.forced):
                chances = scoring.chances(expansion.candidates) if expansion else {}
                rates = rates.learn(chances, suggested, self.match.length_at(depth), token)
            if token != suggested:
                break
        return rates
