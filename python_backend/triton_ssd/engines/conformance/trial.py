"""Drives an engine for the checks, and judges what it says against plain decoding.

Plain decoding is the same model going one token at a time. Passes of other shapes round differently, so where two
tokens nearly tie, a sound engine may pick either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from triton_ssd.engines.interface import Advice, DraftEngine, Engine, Reading, Result, TargetEngine
from triton_ssd.engines.plan import Capacity
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import MAX_BRANCHES, Outcome, Proposal, SequenceId, Stem, Tokens

GREEDY = Sampling()
_ROOM = 64  # No check adds more tokens than this to a sequence, with its proposals or branches.

EngineT = TypeVar("EngineT", bound=Engine)


class NonconformanceError(Exception):
    """The engine broke the interface's contract."""


class TooSmallError(Exception):
    """The engine was not set up to hold what a check needs."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NonconformanceError(otherwise)


def everything() -> Advice:
    return Advice(range(MAX_BRANCHES), borrow=False)


@dataclass(frozen=True)
class Terms:
    """What the checks may ask of one engine."""

    vocab_size: int
    capacity: Capacity  # whose context is the model's, if that is less
    lookahead: int = 4
    rounding: float = 0.0  # how far rounding may move a logit. At 0, every token must be the very same.
    paces_itself: bool = False  # It reads prompts on a schedule of its own, so any round may find it reading.


class Trial(ABC, Generic[EngineT]):
    def __init__(self, engine: EngineT, terms: Terms, on_call: Callable[[], None] = lambda: None) -> None:
        self.engine, self.terms, self._on_call = engine, terms, on_call
        self.prompt = self.tokens(*range(10, 31))
        self.compared = self.near_ties = 0  # tokens, by `expect`
        self._max_lengths: dict[SequenceId, int] = {}
        self._texts: dict[tuple[Tokens, Sampling], Tokens] = {}

    def tokens(self, *numbers: int) -> Tokens:
        """Ids that this model has. A large vocabulary starts with special ones, which may be untrained."""
        size = self.terms.vocab_size
        return tuple((size // 1000 * 10 + number) % size for number in numbers)

    def long_prompt(self, length: int) -> Tokens:
        return (self.prompt[::-1] * length)[:length]

    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling = GREEDY, room: int = _ROOM) -> None:
        capacity, lengths = self.terms.capacity, [*self._max_lengths.values(), len(tokens) + room]
        for needed, most, what in (
            (len(lengths), capacity.sequences, "sequences"),
            (lengths[-1], capacity.context, "tokens of context"),
            (sum(lengths), capacity.kv_tokens, "tokens of KV"),
        ):
            if needed > most:
                raise TooSmallError(f"it takes {needed} {what}, and the engine has {most}")
        self._on_call()
        self.engine.open(sequence, tokens, sampling, lengths[-1])
        self._max_lengths[sequence] = lengths[-1]

    def close(self, sequence: SequenceId) -> None:
        del self._max_lengths[sequence]
        self.engine.close(sequence)

    def close_all(self) -> None:
        for sequence in list(self._max_lengths):
            self.close(sequence)

    def plain(self, prompt: Tokens, count: int, sampling: Sampling = GREEDY) -> Tokens:
        """The reference, which shares no KV with what it judges. It may close every sequence, since none can pause."""
        if len(self._texts.get((prompt, sampling), ())) < count:
            self._texts[prompt, sampling] = self._reference(prompt, count, replace(sampling, cache_salt="plain"))
        return self._texts.get((prompt, sampling), ())[:count]

    def expect(self, prompt: Tokens, said: Tokens, sampling: Sampling = GREEDY) -> None:
        """`said` must be what plain decoding says after the prompt. Past a near-tie, the reference follows it."""
        for index, (token, expected) in enumerate(zip(said, self.plain(prompt, len(said), sampling), strict=True)):
            self.compared += 1
            if token != expected:
                before = prompt + said[:index]
                require(
                    self.terms.rounding
                    and all(self._nearly_wins(before, each, sampling) for each in (token, expected)),
                    f"it picked token {token} at position {len(before)}, where plain decoding picks {expected}",
                )
                self.near_ties += 1
                self.expect((*before, token), said[index + 1 :], sampling)
                return

    @abstractmethod
    def decode(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        """One token at a time, with no other sequence open."""

    def _reference(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        return self.decode(prompt, count, sampling)

    def _nearly_wins(self, before: Tokens, token: int, sampling: Sampling) -> bool:
        """Whether a bias as small as rounding gets it picked. Unlike logprobs, that sees noise and penalties too."""
        biases = dict(sampling.shaping.logit_bias)
        biases[token] = biases.get(token, 0.0) + self.terms.rounding
        shaping = replace(sampling.shaping, logit_bias=tuple(biases.items()))
        return self.plain(before, 1, replace(sampling, shaping=shaping)) == (token,)

    @property
    def may_be_reading(self) -> bool:
        return self.terms.paces_itself or self.terms.capacity.prefill_chunk is not None

    @property
    def patience(self) -> range:
        """Enough calls to read the open sequences, at one token in each."""
        return range(_ROOM + sum(self._max_lengths.values()))


class TargetTrial(Trial[TargetEngine]):
    def verify(self, proposals: Mapping[SequenceId, Tokens], borrow: bool = True) -> Mapping[SequenceId, Result]:
        self._on_call()
        results = self.engine.verify(proposals, borrow)
        require(results.keys() == proposals.keys(), f"it answered for {sorted(results)}, not {sorted(proposals)}")
        return results

    def settled(self, result: Result, proposal: Tokens = ()) -> Tokens:
        """The tokens that a round added."""
        if isinstance(result, Reading):
            require(self.may_be_reading, "it sat a round out, with nothing left to read")
            return ()
        if not isinstance(result, Outcome):
            raise NonconformanceError(f"a sound sequence failed: {result}")
        accepted, bonus = result.accepted, result.bonus
        require(0 <= accepted <= len(proposal), f"it accepted {accepted} of {len(proposal)} drafted tokens")
        require(proposal[accepted:][:1] != (bonus,), f"it rejected the drafted token {bonus}, and then picked it")
        return result.tokens(proposal)

    def outcome(self, sequence: SequenceId, proposal: Tokens = (), borrow: bool = True) -> Outcome:
        """Of the only open sequence, once it has been read."""
        for _ in self.patience:
            result = self.verify({sequence: proposal}, borrow)[sequence]
            if self.settled(result, proposal) and isinstance(result, Outcome):
                return result
        raise NonconformanceError("it never finished reading a prompt")

    def outcomes(self, prompt: Tokens, count: int, sampling: Sampling) -> list[Outcome]:
        self.close_all()
        self.open("alone", prompt, sampling, room=count)
        outcomes = [self.outcome("alone") for _ in range(count)]
        self.close("alone")
        return outcomes

    def decode(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        return tuple(outcome.bonus for outcome in self.outcomes(prompt, count, sampling))


class DraftTrial(Trial[DraftEngine]):
    judge: TargetTrial | None = None  # The same model as a target is a stricter reference than the draft itself.

    def draft(self, stems: Sequence[Stem], advice: Callable[[], Advice] = everything) -> Sequence[Proposal]:
        self._on_call()
        proposals = self.engine.draft(stems, advice)
        require(len(proposals) == len(stems), f"it gave {len(proposals)} proposals for {len(stems)} stems")
        return proposals

    def propose(self, stems: Sequence[Stem]) -> Sequence[Proposal]:
        """Whole proposals, once the sequences have been read."""
        for _ in self.patience:
            proposals = self.draft(stems)
            if all(proposal.tokens for proposal in proposals):
                lengths, steps = [len(each.tokens) for each in proposals], [stem.steps for stem in stems]
                require(lengths == steps, f"it drafted {lengths} tokens for stems that ask for {steps}")
                return proposals
            require(self.may_be_reading, "it gave an empty proposal, with nothing left to read")
        raise NonconformanceError("it never finished reading a prompt")

    def decode(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        self.close_all()
        self.open("alone", prompt, sampling, room=count)
        text: Tokens = ()
        for _ in range(count):
            text += self.propose([Stem("alone", (), 1)])[0].tokens
            self.engine.extend("alone", text[-1:])
        self.close("alone")
        return text

    def _reference(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        return (self.judge or self).decode(prompt, count, sampling)
