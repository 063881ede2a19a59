"""What clients written for TensorRT-LLM's stock ensemble send and expect. The pipeline sees none of it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, get_args

from numpy.typing import NDArray

from triton_ssd.api.declaration import FLAG, INTEGER, JSON_OBJECT, REAL, Declared, declare, flag, integer, parse
from triton_ssd.api.inputs import GRAMMAR_INPUTS, Inputs
from triton_ssd.api.values import NullsLeftOut, Number
from triton_ssd.errors import RequestError
from triton_ssd.ranges import NATURAL, NATURAL_OR_OFF, POSITIVE
from triton_ssd.sampling.settings import SEED_RANGE

_NO_END = -1
_SamplingParameter = Literal[
    "max_tokens",
    "min_tokens",
    "ignore_eos",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
]


class StockInputs(Declared):
    random_seed: Number | None = integer(None, SEED_RANGE, "The old name of `seed`.")
    min_length: Number | None = integer(None, NATURAL, "The old name of `min_tokens`.")
    end_id: Number | None = integer(
        None, NATURAL_OR_OFF, "Replaces the model's end tokens, or with a schema joins them. -1 is none."
    )
    max_completion_tokens: Number | None = integer(
        None, POSITIVE, "Overrides `max_tokens`, which LiteLLM always sends."
    )
    sampling_parameters: Annotated[dict[_SamplingParameter, bool | int | float | str], NullsLeftOut] = declare(
        JSON_OBJECT,
        {},
        f"a JSON object with any of {', '.join(get_args(_SamplingParameter))}",
        "As in Triton's vLLM backend. A number may be a string.",
    )
    beam_width: Literal[1] = declare(INTEGER, 1, "1", "There is no beam search.")
    num_return_sequences: Literal[1] = declare(INTEGER, 1, "1", "Send a request for each sequence.")
    length_penalty: Literal[0, 1] = declare(REAL, 1, "0 or 1", "No effect: it ranks beams.")
    pad_id: Number | None = integer(None, NATURAL_OR_OFF, "No effect: nothing is padded.")
    return_num_input_tokens: bool = flag(True, "No effect: every response has `num_input_tokens`.")
    return_num_output_tokens: bool = flag(True, "No effect: every response has `num_output_tokens`.")
    return_context_logits: Literal[False] = declare(FLAG, False, "false", "Logits never leave the target.")
    return_generation_logits: Literal[False] = declare(FLAG, False, "false", "See `top_logprobs`.")
    return_perf_metrics: Literal[False] = declare(FLAG, False, "false", "See `stats`.")

    def translations(self, guided: bool) -> Iterator[tuple[str, str, object]]:
        """The name that was sent, our name for it, and the value."""
        yield "random_seed", "seed", self.random_seed
        yield "min_length", "min_tokens", self.min_length
        yield "max_completion_tokens", "max_tokens", self.max_completion_tokens
        for name, value in self.sampling_parameters.items():
            yield f"sampling_parameters.{name}", name, value
        if self.end_id == _NO_END or (self.end_id is not None and not guided):
            yield "end_id", "ignore_eos", True
        if self.end_id not in (None, _NO_END):
            yield "end_id", "stop_token_ids", [self.end_id]


def is_stock(values: Mapping[str, object]) -> bool:
    return not StockInputs.model_fields.keys().isdisjoint(values)


@contextmanager
def own_inputs(values: Mapping[str, object]) -> Iterator[Inputs]:
    """The inputs by our names. A refusal, of these or within the block, names the input as it was sent."""
    if not is_stock(values):
        yield Inputs.parse(values)
        return
    own, sent_as = _translate(values)
    try:
        inputs = Inputs.parse(own)
        # The stock ensemble never streams the prompt, and its scripts count on that.
        yield inputs.model_copy(update={"exclude_input_in_output": True}) if inputs.stream else inputs
    except RequestError as error:
        error.args = (re.sub(r"^\w+", lambda name: sent_as.get(name[0], name[0]), str(error)),)
        raise


def in_stock_shapes(outputs: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """In the stock ensemble the text has no batch axis, and clients decode `text_output[0]`."""
    return outputs | {"text_output": outputs["text_output"][0]}


def _translate(values: Mapping[str, object]) -> tuple[dict[str, object], dict[str, str]]:
    stock = parse(StockInputs, {name: value for name, value in values.items() if name in StockInputs.model_fields})
    own = {name: value for name, value in values.items() if name not in StockInputs.model_fields}
    if stock.max_completion_tokens:
        own.pop("max_tokens", None)
    sent_as: dict[str, str] = {}
    for sent, name, value in stock.translations(guided=any(map(own.get, GRAMMAR_INPUTS))):
        if value is not None:
            if own.setdefault(name, value) != value:
                raise RequestError(f"{sent}: disagrees with {sent_as.get(name, name)}; give one of the two")
            sent_as[name] = sent
    return own, sent_as
