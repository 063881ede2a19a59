"""The speculation cache: one tree for each sequence, rooted at its last token and kept from round to round.

The best nodes are the proposal. Those just outside it are the predicted outcomes, with their speculation below them.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, Self

from triton_ssd.sampling.acceptance import Draws, Expansion
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.lookup.source import Lookup
from triton_ssd.speculation.paths import Bounds, Expansions, Node, Tokens
from triton_ssd.speculation.sources import Calibration, Drafted, Pick, Source, Suggestion

ROOT = Node(1.0, ())


class Tree(NamedTuple):
    """Only the draft's expansions are stored. A walk of the tree derives all nodes from them and the other sources."""

    expansions: Expansions
    calibration: Calibration = Calibration()
    by_rank: tuple[float, ...] = ()  # See `Drafted`.
    guesses: Guesses | None = None
    lookup: Lookup | None = None

    @property
    def sources(self) -> list[Source]:
        """The sources of nodes, in the order in which they are asked."""
        sources = Drafted(self.expansions, self.by_rank), self.guesses, self.lookup
        return [source for source in sources if source is not None]

    @property
    def forced(self) -> Tokens:
        """The tokens that must follow the root. The target verifies them too, so a wrong one would cost only speed."""
        path: Tokens = ()
        while (expansion := self.expansions.get(path)) and expansion.forced:
            path += (expansion.token,)
        return path

    @property
    def hit(self) -> bool:
        """Whether the draft has run on the root, or on the last of the forced tokens after it."""
        return self.forced in self.expansions

    def force(self, tokens: Tokens, start: Tokens = ()) -> Self:
        """Make the tokens follow the node at `start`, whatever the draft has said or drawn there."""
        forced = {start + tokens[:depth]: Expansion({token: 1.0}, forced=True) for depth, token in enumerate(tokens)}
        return self._replace(expansions=self.expansions | forced) if tokens else self

    def add(self, expansions: Expansions) -> Self:
        """Add the draft's results. A node keeps its first expansion, since under the rejection rule a draw is final."""
        if not expansions:
            return self
        if self.guesses:
            self.guesses.remember(expansions)
        return self._replace(expansions=expansions | self.expansions)

    def advance(self, tokens: Tokens) -> Self:
        """Make the outcome's node the root. Its subtree stays, and the rest is dropped."""
        depth, last = len(tokens), tokens[-1]
        kept = {
            path[depth:]: expansion
            for path, expansion in self.expansions.items()
            if len(path) >= depth and path[depth - 1] == last and path[:depth] == tokens  # The quick tests go first.
        }
        guesses = self.guesses.after(tokens) if self.guesses else None
        return self._replace(expansions=kept, guesses=guesses, lookup=None)

    def best_first(
        self, bounds: Bounds, starts: Iterable[Node] = (ROOT,), *, past_unexpanded: bool = True
    ) -> Iterator[Node]:
        """The starts and all nodes below them, by falling score. So every node comes after its parent."""
        sources, merge, expansions = self.sources, self.calibration.merge, self.expansions  # This loop is hot.
        depth, least_score, end_tokens, chain = bounds
        heap = [(-score, path) for score, path in starts]
        heapq.heapify(heap)
        while heap:
            negated, path = heapq.heappop(heap)
            score = -negated
            yield Node(score, path)
            if len(path) < depth and (past_unexpanded or path in expansions):
                children = merge(_suggestions(sources, path)).items()
                for token, probability in islice(children, 1) if chain else children:
                    if score * probability > least_score and token not in end_tokens:
                        heapq.heappush(heap, (-score * probability, (*path, token)))

    def frontier(self, bounds: Bounds, starts: Iterable[Node] = (ROOT,)) -> Iterator[Node]:
        nodes = self.best_first(bounds, starts, past_unexpanded=False)
        return (node for node in nodes if node.path not in self.expansions)

    def draws(self, path: Tokens) -> Draws:
        """Under the rejection rule, what the draft drew at the root and at each node of the path."""
        expansions = (self.expansions.get(path[:depth]) for depth in range(len(path) + 1))
        return tuple(expansion.draw if expansion else None for expansion in expansions)

    def picks(self, tokens: Tokens) -> list[Pick]:
        """Each token of an outcome, with what the sources had suggested in its place, whether proposed or not."""
        sources, picks = self.sources, []
        for depth, token in enumerate(tokens):
            path = tokens[:depth]
            expansion = self.expansions.get(path)
            drafted = expansion.token if expansion and not expansion.forced else None
            picks.append(Pick(token, _suggestions(sources, path), drafted))
        return picks


def _suggestions(sources: list[Source], path: Tokens) -> list[Suggestion]:
    suggestions, earlier = [], None
    for source in sources:
        if suggestion := source.suggest(path, earlier):
            suggestions.append(suggestion)
            earlier = suggestion
            if suggestion.final:
                break
    return suggestions
