"""What the checks of the target and of the draft share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_ssd.engines.conformance.trial import GREEDY, TooSmallError, Trial, require
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.messages import Logprobs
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
    held = trial.engine.usage().in_use
    require(not held, f"it holds {held} tokens of KV with no sequence open")


def all_processors(trial: Trial[Any], prompt: Tokens) -> ProcessorSettings:
    """Settings with every kind of processor at once. A bad word of several tokens has a check of its own."""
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
    """The tokens with another one at `index`, if they are that long."""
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
