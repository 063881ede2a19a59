"""Picks tokens from a decoder's logits. A decoder whose logits stay on its device is its own sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.local.decoder import Decoder, Query
from triton_ssd.sampling.acceptance import Draws, Expansion
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.rules import Rule
from triton_ssd.sampling.sampler import Logits
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import DraftRequest, DraftResult, Logprobs, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, Tokens


class SampleQuery(NamedTuple):
    """A query, and how to pick from its rows. Each row is a node on its suffix, or the root."""

    query: Query[Any]
    sampling: Sampling
    processor: LogitsProcessor
    draws: Draws = ()  # by depth

    def paths(self) -> list[Tokens]:
        suffix = self.query.suffix
        return [suffix[:depth] for depth in range(len(suffix) + 1 - self.query.count, len(suffix) + 1)]

    def at(self, path: Tokens) -> "SampleQuery":
        return SampleQuery(Query(self.query.context, path), self.sampling, self.processor)


class Picks(Protocol):
    """What was picked from each row of one query. None stands for a row that has a NaN or allows no token."""

    def token(self, row: int, /) -> int | None: ...

    def logprobs(self, row: int, token: int, /) -> Logprobs:
        """This needs a query whose sampling asks for logprobs."""

    def expansion(self, row: int, /) -> Expansion | None:
        """This needs a sample that was taken with `wants_candidates`."""


class Sampler(Protocol):
    def sample(self, queries: Sequence[SampleQuery], wants_candidates: bool = False) -> Sequence[Picks]:
        """Run all the queries in one pass."""

    def score(self, queries: Sequence[Query[Any]], tokens: Sequence[int]) -> NDArray[np.float32]:
        """Run the queries, and score one of the `tokens` in each row. `Logprobs.of_row` reads a row of the result."""


@runtime_checkable
class DeviceDecoder(Sampler, Protocol):
    def grow(
        self,
        roots: Mapping[SequenceId, SampleQuery],
        request: DraftRequest,
        stopped: Callable[[], bool],
        guesses: Mapping[SequenceId, Guesses],
    ) -> DraftResult:
        """`speculation.growth.grow` with no wait for the host between its steps, and so with no logits processors."""


def _packed_logprobs(logits: Logits, tokens: Sequence[int]) -> NDArray[np.float32]:
    import torch  # A process may import this module and load no model.

    from triton_ssd.engines.logprobs import pack_logprobs

    return pack_logprobs(torch.tensor(logits, dtype=torch.float32), torch.tensor(tokens, dtype=torch.long)).numpy()


class _HostPicks(NamedTuple):
    """Picks on demand, since the rows off the accepted path are never needed."""

    of: SampleQuery
    logits: Logits

    def token(self, row: int) -> int | None:
        path, draws = self.of.paths()[row], self.of.draws
        draw = draws[len(path)] if len(path) < len(draws) else None
        position = len(self.of.query.context.tokens) + len(path)
        return Rule(self.of.sampling).verify(self.of.processor.process(self.logits[row], path), position, draw)

    def logprobs(self, row: int, token: int) -> Logprobs:
        from triton_ssd.engines.logprobs import read_logprobs

        return read_logprobs(_packed_logprobs(self.logits[row : row + 1], [token])[0], self.of.sampling.logprobs)

    def expansion(self, row: int) -> Expansion | None:
        node = Query(self.of.query.context, self.of.paths()[row])
        recent = node.tokens_from(max(0, node.length - MAX_DEPTH))
        logits = self.of.processor.process(self.logits[row], node.suffix)
        return Rule(self.of.sampling).draft(logits, node.length, recent)


class HostSampler:
    def __init__(self, decoder: Decoder[Any]) -> None:
        self._decoder = decoder

    def sample(self, queries: Sequence[SampleQuery], wants_candidates: bool = False) -> list[_HostPicks]:
        return list(map(_HostPicks, queries, self._decoder.logits([each.query for each in queries])))

    def score(self, queries: Sequence[Query[Any]], tokens: Sequence[int]) -> NDArray[np.float32]:
        return _packed_logprobs(np.concatenate(self._decoder.logits(queries)), tokens)
