"""Picks tokens from a decoder's logits. A decoder whose logits stay on its device is its own picker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from triton_ssd.engines.decoder import Decoder, Query
from triton_ssd.engines.interface import Advice
from triton_ssd.sampling.history import History
from triton_ssd.sampling.sampler import Logits, log_probabilities, pick_token, rank_tokens
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Candidates, Logprobs, Proposal


class Ask(NamedTuple):
    """A query, and how to pick from its rows."""

    query: Query[Any]
    sampling: Sampling
    history: History
    steps: int = 0  # for a rollout: how many tokens to go on for
    top_n: int = 0

    def rows(self) -> list["Ask"]:
        """An ask for each row of this one. The rows end within the suffix, or at its start."""
        context, suffix = self.query.context, self.query.suffix
        lengths = range(len(suffix) + 1 - self.query.count, len(suffix) + 1)
        return [Ask(Query(context, suffix[:length]), self.sampling, self.history) for length in lengths]


class Picks(Protocol):
    """What was picked from each row of one ask."""

    def token(self, row: int, /) -> int | None:
        """None if the row has a NaN or allows no token."""

    def logprobs(self, row: int, token: int, /) -> Logprobs:
        """Only if the ask's sampling wants them."""


@runtime_checkable
class Picker(Protocol):
    def pick(self, asks: Sequence[Ask], borrow: bool) -> Sequence[Picks]:
        """Run all the asks in one pass."""

    def roll_out(self, asks: Sequence[Ask], advice: Callable[[], Advice]) -> list[Proposal]:
        """Go on from each ask by its steps, which fit the context. An ask of no steps and no rows only stores KV."""


class _HostPicks(NamedTuple):
    """Picks on demand, since the rows after a rejection are never needed."""

    rows: list[Ask]
    logits: Logits

    def token(self, row: int) -> int | None:
        query, sampling, history, *_ = self.rows[row]
        return pick_token(history.shape(self.logits[row], query.suffix), sampling, query.length)

    def logprobs(self, row: int, token: int) -> Logprobs:
        return Logprobs(*log_probabilities(self.logits[row], token, self.rows[row].sampling.logprobs or 0))


@dataclass
class _Rollout:
    """A proposal in the making."""

    ask: Ask
    query: Query[Any] | None  # for the next step
    tokens: list[int] = field(default_factory=list)
    candidates: list[Candidates] = field(default_factory=list)

    def step(self, query: Query[Any], rows: Logits) -> None:
        ask, self.query = self.ask, None
        if not ask.steps:
            return
        logits = ask.history.shape(rows[0], query.suffix)
        if (token := pick_token(logits, ask.sampling, query.length)) is None:
            return
        self.tokens.append(token)
        if ask.top_n:
            self.candidates.append(rank_tokens(logits, ask.sampling, query.length, token, ask.top_n))
        if len(self.tokens) < ask.steps:
            self.query = Query(query.context, (*query.suffix, token))


class HostPicker:
    def __init__(self, decoder: Decoder[Any]) -> None:
        self._decoder = decoder

    def pick(self, asks: Sequence[Ask], borrow: bool) -> list[_HostPicks]:
        return list(map(_HostPicks, map(Ask.rows, asks), self._decoder.logits([ask.query for ask in asks], borrow)))

    def roll_out(self, asks: Sequence[Ask], advice: Callable[[], Advice]) -> list[Proposal]:
        rollouts = [_Rollout(ask, ask.query) for ask in asks]
        while True:
            wanted, borrow = advice()
            active = [(each, each.query) for index, each in enumerate(rollouts) if each.query and index in wanted]
            if not active:
                return [Proposal(tuple(rollout.tokens), tuple(rollout.candidates)) for rollout in rollouts]
            rows = self._decoder.logits([query for _, query in active], borrow)
            for (rollout, query), logits in zip(active, rows, strict=True):
                rollout.step(query, logits)
