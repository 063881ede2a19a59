"""What the checks of the target and of the draft share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from triton_ssd.engines.conformance.trial import (
    GREEDY,
    TooSmallError,
    Trial,
    require,
)
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.paths import Tokens

FLOAT_ERROR = 1e-3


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
    require(not (held := trial.engine.usage().in_use), f"it holds {held} tokens of KV with no sequence open")


def all_processors(trial: Trial[Any], prompt: Tokens) -> ProcessorSettings:
    """Every kind at once. A bad word of several tokens has a check of its own."""
    end, liked, banned = trial.tokens(3, 4, 5)
    return ProcessorSettings(1.3, 0.5, 0.2, ((end, 4.0), (liked, 4.0)), ((banned,),), 9, (end,), len(prompt))


def spoiled(trial: Trial[Any], tokens: Tokens, index: int, by: int = 1) -> Tokens:
    """With another token at `index`."""
    return tuple((token + by * (place == index)) % trial.terms.vocab_size for place, token in enumerate(tokens))


def varied_samplings(trial: Trial[Any], prompt: Tokens) -> Iterator[Sampling]:
    yield GREEDY
    # Rounding can carry a token across a cut, and the tokens that then differ need not be close.
    yield Sampling(0.9, seed=5) if trial.terms.rounding else Sampling(0.9, 30, 0.95, 5, 0.01)
    yield Sampling(processors=all_processors(trial, prompt))


def cold(salt: str) -> Sampling:
    """Greedy, and with nothing cached by other checks."""
    return replace(GREEDY, cache_salt=salt)


def prefill_chunk(trial: Trial[Any]) -> int:
    if (chunk := trial.terms.capacity.prefill_chunk) is None:
        raise TooSmallError("the engine reads every prompt at once")
    return chunk
