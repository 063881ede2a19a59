"""Lists what the sources of one call say, as the arrays that the kernels of `sources.py` read."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, device_temperature
from triton_ssd.engines.native.cuda.sources import AGREEMENTS, LANES, NO_LINK, Sources
from triton_ssd.sampling.acceptance import CHILDREN, Expansion
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.guesses import KINDS, LONGEST_KEY, PRIORS
from triton_ssd.speculation.messages import Frontier
from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.sources import Drafted, Source, Suggestion, Weights

Links = dict[Tokens, int]  # by path

_MOST_LINKS = 128  # The host lists them while the first step runs. So a sequence has only so many, the nearest.


def list_sources(
    frontiers: Sequence[Frontier], samplings: Sequence[Sampling], tables: Sequence[torch.Tensor | None]
) -> tuple[Sources, list[Links]]:
    weights = np.zeros((len(frontiers), 1 + LONGEST_KEY, len(Weights._fields)), np.float32)
    by_rank = np.zeros((len(frontiers), LANES.value), np.float32)
    for index, frontier in enumerate(frontiers):
        weights[index, 0] = _weights(frontier, _drafted(frontier, token=0))
        for length in PRIORS:
            weights[index, length] = _weights(frontier, _guessed(token=0, length=length))
        probabilities = frontier.by_rank[:CHILDREN] or (-1,) * CHILDREN
        by_rank[index, : len(probabilities)] = probabilities
    lookups = _Lookups(len(frontiers))
    links = [lookups.add(frontier, frontier.lookup) if frontier.lookup else {} for frontier in frontiers]
    sources = Sources(
        weights=weights,
        by_rank=by_rank,
        chains=np.array([frontier.bounds.chain for frontier in frontiers], np.int32),
        tables=np.array([0 if table is None else table.data_ptr() for table in tables], np.int64),
        temperatures=np.array([device_temperature(sampling) for sampling in samplings], np.float32),
        seeds=np.array([sampling.seed for sampling in samplings], np.uint64).view(np.int64),
        lookup_tokens=lookups.tokens[: lookups.count],
        lookup_shares=lookups.shares[: lookups.count],
        lookup_links=lookups.links[: lookups.count],
        lookup_weights=lookups.weights[: lookups.count],
    )
    return sources, links


class _Lookups:
    """The nodes at which lookup suggests children, from the frontiers down."""

    def __init__(self, sequences: int) -> None:
        self.count = 1 + NO_LINK
        size = self.count + sequences * _MOST_LINKS
        self.tokens, self.links = np.zeros((2, size, LANES.value), np.int32)
        self.shares = np.zeros((size, LANES.value), np.float32)
        self.weights = np.zeros((size, AGREEMENTS.value, len(Weights._fields)), np.float32)

    def add(self, frontier: Frontier, lookup: Source) -> Links:
        links: Links = {}
        weights: dict[str, NDArray[np.float32]] = {}  # by the kind of the suggestion when it is alone
        waiting = [(node.path, NO_LINK, 0) for node in frontier.nodes]  # with the parent's link, and the lane there
        for path, parent, own_lane in waiting:  # The list grows meanwhile.
            if len(links) == _MOST_LINKS:
                break
            if len(path) >= frontier.bounds.depth or not (alone := lookup.suggest(path, None)):
                continue
            link = links[path] = self.count
            self.count += 1
            if parent != NO_LINK:
                self.links[parent, own_lane] = link
            if alone.kind not in weights:
                weights[alone.kind] = _weights_by_agreement(frontier, lookup, path, alone)
            self.weights[link] = weights[alone.kind]
            for lane, (token, share) in enumerate(islice(alone.candidates.items(), CHILDREN), CHILDREN):
                self.tokens[link, lane], self.shares[link, lane] = token, share
                waiting.append(((*path, token), link, lane))
        return links


def _weights_by_agreement(frontier: Frontier, lookup: Source, path: Tokens, alone: Suggestion) -> NDArray[np.float32]:
    """What an earlier source says changes only the kind of lookup's suggestion, and not its candidates."""
    same, other = next(iter(alone.candidates)), NO_TOKEN
    earlier = _drafted(frontier, same), _drafted(frontier, other), _guessed(same), _guessed(other)
    suggestions = alone, *(lookup.suggest(path, each) for each in earlier)
    return np.array([_weights(frontier, each) for each in suggestions], np.float32)


def _drafted(frontier: Frontier, token: int) -> Suggestion | None:
    return Drafted({(): Expansion({token: 1.0})}, frontier.by_rank).suggest((), None)


def _guessed(token: int, length: int = LONGEST_KEY) -> Suggestion:
    return Suggestion(KINDS[length], {token: 1.0}, PRIORS[length])


def _weights(frontier: Frontier, suggestion: Suggestion | None) -> Weights:
    if suggestion is None:
        return Weights(0.0, 0.0, 0.0)
    return frontier.calibration.weights.get(suggestion.kind, suggestion.prior)
