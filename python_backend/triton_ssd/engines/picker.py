"""Picks tokens from a decoder's logits. A decoder whose logits stay on its device is its own picker."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from triton_ssd.engines.decoder import Decoder, Query
from triton_ssd.engines.interface import Advice
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.history import History
from triton_ssd.sampling.rules import Drafted, rule_for
from triton_ssd.sampling.sampler import Logits, log_probabilities
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import MAX_LOOKAHEAD, Logprobs, Proposal, Tokens


class Ask(NamedTuple):
    """A query, and how to pick from its rows."""

    query: Query[Any]
    sampling: Sampling
    history: History
    steps: int = 0  # for a rollout: how many tokens to go on for
    top_n: int = 0
    confidence: float = 0.0  # A rollout may end with the step at which the draft grows less sure than this.
    draws: Draws = ()  # for a verification: those of its first rows

    def rows(self) -> list["Ask"]:
        return [self.row(row) for row in range(self.query.count)]

    def row(self, row: int) -> "Ask":
        """An ask for one row of this one. The rows end within the suffix, or at its start."""
        query = self.query
        suffix = query.suffix[: len(query.suffix) + 1 - query.count + row]
        return Ask(Query(query.context, suffix), self.sampling, self.history)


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

    ask: Ask
    logits: Logits

    def token(self, row: int) -> int | None:
        ask = self.ask
        query, draw = ask.row(row).query, ask.draws[row] if row < len(ask.draws) else None
        return rule_for(ask.sampling).verify(ask.history.shape(self.logits[row], query.suffix), query.length, draw)

    def logprobs(self, row: int, token: int) -> Logprobs:
        return Logprobs(*log_probabilities(self.logits[row], token, self.ask.sampling.logprobs or 0))


class _Rollout:
    """A proposal in the making."""

    def __init__(self, ask: Ask) -> None:
        self.query: Query[Any] | None = ask.query  # for the next step
        self._ask, self._rule, self._origin = ask, rule_for(ask.sampling), _origin(ask.query)
        self._steps: list[Drafted] = []
        self._sureness = 1.0

    def step(self, query: Query[Any], rows: Logits) -> None:
        ask, self.query = self._ask, None
        if not ask.steps:
            return
        logits = ask.history.shape(rows[0], query.suffix)
        if (step := self._rule.draft(logits, query.length, self._origin, ask.top_n)) is None:
            return
        self._steps.append(step)
        self._sureness *= max(step.candidates.values(), default=1.0)
        if len(self._steps) < ask.steps and self._sureness >= ask.confidence:
            self.query = Query(query.context, (*query.suffix, step.token))

    def proposal(self) -> Proposal:
        return Proposal(
            tuple(step.token for step in self._steps),
            tuple(step.candidates for step in self._steps if step.candidates),
            draws=tuple(step.draw for step in self._steps if step.draw),
        )


def _origin(query: Query[Any]) -> Tokens:
    """Where a proposal starts, and after what: a branch that loses leaves the text within one round's tokens."""
    return query.length, *query.tokens_from(max(0, query.length - MAX_LOOKAHEAD - 1))


class HostPicker:
    def __init__(self, decoder: Decoder[Any]) -> None:
        self._decoder = decoder

    def pick(self, asks: Sequence[Ask], borrow: bool) -> list[_HostPicks]:
        return list(map(_HostPicks, asks, self._decoder.logits([ask.query for ask in asks], borrow)))

    def roll_out(self, asks: Sequence[Ask], advice: Callable[[], Advice]) -> list[Proposal]:
        rollouts = [_Rollout(ask) for ask in asks]
        while True:
            wanted, borrow = advice()
            active = [(each, each.query) for index, each in enumerate(rollouts) if each.query and index in wanted]
            if not active:
                return [rollout.proposal() for rollout in rollouts]
            rows = self._decoder.logits([query for _, query in active], borrow)
            for (rollout, query), logits in zip(active, rows, strict=True):
                rollout.step(query, logits)
