"""Drives an engine for the checks, and judges what it says against plain decoding.

Plain decoding is the same model going one token at a time. Passes of other shapes round differently, so where two
tokens nearly tie, a sound engine may pick either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from triton_ssd.engines.interface import DraftEngine, Engine, Prefilling, Result, TargetEngine
from triton_ssd.engines.planning.capacity import Capacity
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.messages import Budget, DraftRequest, DraftResult, Frontier, Logprobs, Outcome, SequenceId
from triton_ssd.speculation.paths import MAX_DEPTH, Bounds, Node, Proposal, Tokens, leaves, shared_length

GREEDY = Sampling()
_ROOM = 64  # No check adds more tokens than this to a sequence, with its proposals or branches.

EngineT = TypeVar("EngineT", bound=Engine)
FLOAT_ERROR = 1e-3


class NonconformanceError(Exception):
    """The engine broke the interface's contract."""


class TooSmallError(Exception):
    """The engine was not set up to hold what a check needs."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NonconformanceError(otherwise)


@dataclass(frozen=True)
class Terms:
    vocab_size: int
    capacity: Capacity  # Its context is the model's, if that is less.
    lookahead: int = 4
    rounding: float = 0.0  # how far rounding may move a logit. At 0, every token must be the very same.
    own_loop: bool = False  # It prefills on a schedule of its own, so any round may find it prefilling.


class Trial(ABC, Generic[EngineT]):
    judge: "TargetTrial | None" = None  # For a draft, the same model as a target is a stricter reference than itself.

    def __init__(self, engine: EngineT, terms: Terms, on_call: Callable[[], None] = lambda: None) -> None:
        self.engine, self.terms, self._on_call = engine, terms, on_call
        self.prompt = self.tokens(*range(10, 31))
        self.compared = self.near_ties = 0  # counts of the tokens that `expect` has seen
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
            reference = self.judge or self
            self._texts[prompt, sampling] = reference.decode(prompt, count, replace(sampling, cache_salt="plain"))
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
        """Decodes one token at a time, with no other sequence open."""

    def _nearly_wins(self, before: Tokens, token: int, sampling: Sampling) -> bool:
        """Whether a bias as small as rounding gets it picked. Unlike logprobs, that sees noise and penalties too."""
        biases = dict(sampling.processors.logit_bias)
        biases[token] = biases.get(token, 0.0) + self.terms.rounding
        processors = replace(sampling.processors, logit_bias=tuple(biases.items()))
        return self.plain(before, 1, replace(sampling, processors=processors)) == (token,)

    @property
    def may_be_prefilling(self) -> bool:
        return self.terms.own_loop or self.terms.capacity.prefill_chunk is not None

    @property
    def patience(self) -> range:
        """Enough calls to prefill the open sequences, at one token in each."""
        return range(_ROOM + sum(self._max_lengths.values()))


class TargetTrial(Trial[TargetEngine]):
    def verify(self, chains: Mapping[SequenceId, Tokens]) -> Mapping[SequenceId, Result]:
        return self.verify_trees({sequence: leaves([path]) for sequence, path in chains.items()})

    def verify_trees(self, proposals: Mapping[SequenceId, Proposal]) -> Mapping[SequenceId, Result]:
        self._on_call()
        results = self.engine.verify(proposals)
        require(results.keys() == proposals.keys(), f"it answered for {sorted(results)}, not {sorted(proposals)}")
        return results

    def committed(self, result: Result, *paths: Tokens) -> Tokens:
        """The tokens that a round added, after a proposal of these paths."""
        if isinstance(result, Prefilling):
            require(self.may_be_prefilling, "it sat a round out, with nothing left to prefill")
            return ()
        if not isinstance(result, Outcome):
            raise NonconformanceError(f"a sound sequence failed: {result}")
        shared = max((shared_length(path, result.tokens) for path in paths), default=0)
        require(shared >= result.accepted >= 0, f"it accepted {result.tokens[:-1]}, which was not drafted")
        require(shared == result.accepted, f"it rejected the drafted token {result.bonus}, and then picked it")
        return result.tokens

    def outcome(self, sequence: SequenceId, *paths: Tokens) -> Outcome:
        """Verifies the paths for the only open sequence, once its prefill is done."""
        for _ in self.patience:
            result = self.verify_trees({sequence: leaves(paths)})[sequence]
            if self.committed(result, *paths) and isinstance(result, Outcome):
                return result
        raise NonconformanceError("it never finished prefilling a prompt")

    def outcomes(self, prompt: Tokens, count: int, sampling: Sampling) -> list[Outcome]:
        self.close_all()
        self.open("alone", prompt, sampling, room=count)
        outcomes = [self.outcome("alone") for _ in range(count)]
        self.close("alone")
        return outcomes

    def decode(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        return tuple(outcome.bonus for outcome in self.outcomes(prompt, count, sampling))


def chains(paths: Mapping[SequenceId, Sequence[Tokens]], steps: int) -> DraftRequest:
    """Asks the draft to go on from each path by its own picks."""
    bounds = Bounds(MAX_DEPTH - 1, chain=True)
    nodes = {sequence: tuple(Node(1.0, path) for path in own) for sequence, own in paths.items()}
    return DraftRequest(
        {sequence: Frontier(own, bounds, by_rank=(0.9,)) for sequence, own in nodes.items()}, Budget(steps)
    )


def picks(result: DraftResult, sequence: SequenceId, path: Tokens = ()) -> Tokens:
    """The draft's first choices after the path, as far as it has expanded them."""
    expansions = result.expansions.get(sequence, {})
    picked: Tokens = ()
    while expansion := expansions.get(path + picked):
        picked += (next(iter(expansion.candidates)),)
    return picked


class DraftTrial(Trial[DraftEngine]):
    def grow(self, request: DraftRequest, stopped: Callable[[], bool] = lambda: False) -> DraftResult:
        self._on_call()
        result = self.engine.grow(request, stopped)
        strangers = result.expansions.keys() - request.frontiers.keys()
        require(not strangers, f"it grew the trees of {sorted(strangers)}, which it was not asked for")
        for path, expansion in (entry for own in result.expansions.values() for entry in own.items()):
            require(expansion.plausible, f"its candidates after {path} are {expansion.candidates}")
        return result

    def grow_when_ready(self, request: DraftRequest, stopped: Callable[[], bool] = lambda: False) -> DraftResult:
        """Repeats the request until every sequence has been prefilled, and so has grown."""
        for _ in self.patience:
            result = self.grow(request, stopped)
            if all(map(result.expansions.get, request.frontiers)):
                return result
            require(self.may_be_prefilling, "it expanded no node, with nothing left to prefill")
        raise NonconformanceError("it never finished prefilling a prompt")

    def propose(self, paths: Mapping[SequenceId, Sequence[Tokens]], steps: int) -> list[Tokens]:
        result = self.grow_when_ready(chains(paths, steps))
        said = [picks(result, sequence, path)[:steps] for sequence, own in paths.items() for path in own]
        require({*map(len, said)} == {steps}, f"it drafted {said} in {steps} steps")
        return said

    def decode(self, prompt: Tokens, count: int, sampling: Sampling) -> Tokens:
        self.close_all()
        self.open("alone", prompt, sampling, room=count)
        text: Tokens = ()
        for _ in range(count):
            text += self.propose({"alone": [()]}, 1)[0]
            self.engine.extend("alone", text[-1:])
        self.close("alone")
        return text


@dataclass(frozen=True)
class Check:
    function: Callable[[Any], object]
    slow: bool = False  # It fills the context or the KV store, which on a real model takes minutes.

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", " ")

    def __call__(self, trial: Trial[Any]) -> None:
        try:
            self.function(trial)
        finally:
            trial.close_all()


def gives_the_memory_of_a_closed_sequence_back(trial: Trial[Any]) -> None:
    trial.decode(trial.prompt, 2, cold("closed"))
    held = trial.engine.usage().in_use
    require(not held, f"it holds {held} tokens of KV with no sequence open")


def all_processors(trial: Trial[Any], prompt: Tokens) -> ProcessorSettings:
    end, liked, banned = trial.tokens(3, 4, 5)
    return ProcessorSettings(
        repetition_penalty=1.3,
        presence_penalty=0.5,
        frequency_penalty=0.2,
        logit_bias=((end, 4.0), (liked, 4.0)),
        bad_words=((banned,),),
        min_tokens=9,
        end_tokens=(end,),
        prompt_length=len(prompt),
    )


def with_wrong_token(trial: Trial[Any], tokens: Tokens, index: int, by: int = 1) -> Tokens:
    size = trial.terms.vocab_size
    return tuple((token + by) % size if place == index else token for place, token in enumerate(tokens))


def require_same_logprobs(trial: Trial[Any], entry: Logprobs, expected: Logprobs, when: str) -> None:
    values = [value for _, value in entry.top]
    expected_values = [value for _, value in expected.top]
    close = np.allclose(values, expected_values, rtol=0, atol=trial.terms.rounding + FLOAT_ERROR)
    require(close, f"{when}, the likeliest tokens had the logprobs {values}, and not {expected_values}")


def varied_samplings(trial: Trial[Any], prompt: Tokens) -> Iterator[Sampling]:
    yield GREEDY
    # Rounding can carry a token across a cut, and the tokens that then differ need not be close.
    cuts: dict[str, Any] = {} if trial.terms.rounding else {"top_k": 30, "top_p": 0.95, "min_p": 0.01}
    yield Sampling(0.9, seed=5, **cuts)
    yield Sampling(processors=all_processors(trial, prompt))


def cold(salt: str) -> Sampling:
    """Greedy sampling that finds nothing which other checks have cached."""
    return Sampling(cache_salt=salt)


def prefill_chunk(trial: Trial[Any]) -> int:
    if (chunk := trial.terms.capacity.prefill_chunk) is None:
        raise TooSmallError("the engine prefills every prompt at once")
    return chunk
