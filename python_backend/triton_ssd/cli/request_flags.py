"""The flags of `generate` and `chat` that go into each request. Their bounds refuse before a server has started."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from triton_ssd.pipeline.request import DEFAULT_MAX_TOKENS
from triton_ssd.ranges import NATURAL, NATURAL_OR_OFF, POSITIVE, UNIT, Range
from triton_ssd.sampling.settings import (
    BIAS_RANGE,
    LOGPROBS_RANGE,
    PENALTY_RANGE,
    REPETITION_PENALTY_RANGE,
    SEED_RANGE,
    TEMPERATURE_RANGE,
)


def _ranged(limits: Range, text: str, *names: str) -> Any:
    return typer.Option(*names, min=limits.low, max=limits.high, help=text)


def _repeated(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=f"{text} May be repeated.")


REQUEST_FLAGS = {
    "max_tokens": Annotated[
        int | None,
        _ranged(POSITIVE, f"The most tokens in an answer. [default: {DEFAULT_MAX_TOKENS}, unless the model thinks]"),
    ],
    "min_tokens": Annotated[int | None, _ranged(NATURAL, "Let nothing end an answer before this many tokens.")],
    "reasoning_effort": Annotated[
        str | None, typer.Option(metavar="LEVEL", help="How hard the model thinks, such as low or high. none is off.")
    ],
    "thinking_token_budget": Annotated[int | None, _ranged(NATURAL_OR_OFF, "Close a thought after so many tokens.")],
    "ignore_eos": Annotated[bool | None, typer.Option("--ignore-eos", help="Go on past an end token.")],
    "stop_words": Annotated[list[str] | None, _repeated("--stop", "TEXT", "End an answer before this text.")],
    "stop_token_ids": Annotated[list[int] | None, _repeated("--stop-token", "ID", "End an answer at this token.")],
    "temperature": Annotated[
        float | None, typer.Option(min=TEMPERATURE_RANGE.low, help="Greedy without this, --top-k, --top-p and --min-p.")
    ],
    "top_k": Annotated[int | None, _ranged(NATURAL_OR_OFF, "Sample from this many of the likeliest tokens.")],
    "top_p": Annotated[float | None, _ranged(UNIT, "Sample from the likeliest tokens up to this mass.")],
    "min_p": Annotated[float | None, _ranged(UNIT, "Drop tokens below this share of the top probability.")],
    "seed": Annotated[int | None, _ranged(SEED_RANGE, "The same seed gives the same text in every mode.")],
    "repetition_penalty": Annotated[
        float | None, _ranged(REPETITION_PENALTY_RANGE, "Above 1, tokens of prompt and answer get less likely.")
    ],
    "presence_penalty": Annotated[
        float | None, _ranged(PENALTY_RANGE, "Taken off the logit of each token in the answer, once.")
    ],
    "frequency_penalty": Annotated[
        float | None, _ranged(PENALTY_RANGE, "Taken off a token's logit for each use in the answer.")
    ],
    "bad_words": Annotated[list[str] | None, _repeated("--bad-word", "TEXT", "Ban this word's tokens.")],
    "logit_bias": Annotated[list[str] | None, _repeated("--logit-bias", "ID=BIAS", "Add to a token's logit.")],
    "top_logprobs": Annotated[
        int | None, _ranged(LOGPROBS_RANGE, "List each token's logprob, and this many alternatives.", "--logprobs")
    ],
    "cache_salt": Annotated[
        str | None, typer.Option(help="Share KV and earlier answers only with requests that have the same.")
    ],
    "prediction": Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="What much of the answer is expected to be. It comes sooner then."),
    ],
}


def request_options(logit_bias: list[str] | None, **flags: object) -> dict[str, object]:
    """The other flags are the client's options of the same names."""
    return flags | {
        "logit_bias": _biases(logit_bias) if logit_bias else None,
        "return_log_probs": None if flags["top_logprobs"] is None else True,
    }


def _biases(flags: list[str]) -> dict[int, float]:
    biases: dict[int, float] = {}
    for token, bias in map(_bias, flags):
        if token in biases:
            raise typer.BadParameter(f"the token {token} is given twice", param_hint="--logit-bias")
        biases[token] = bias
    return biases


def _bias(flag: str) -> tuple[int, float]:
    token, _, bias = flag.partition("=")
    with suppress(ValueError):
        if BIAS_RANGE.low <= float(bias) <= BIAS_RANGE.high:
            return int(token), float(bias)
    raise typer.BadParameter(
        f"expected a token id and a bias {BIAS_RANGE}, such as 42=-5, not {flag!r}",
        param_hint="--logit-bias",
    )
