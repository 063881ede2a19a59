"""What callers pass in and get back, and how it maps to the public model's tensors."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypedDict

from triton_ssd_client.errors import InvalidRequestError
from triton_ssd_client.tensors import INPUTS


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[Message]  # plain text, or a chat for the model's template


class Options(TypedDict, total=False):
    """Whatever is left out, or None, gets the server's default."""

    max_tokens: int | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    mode: str | None  # "ar", "sd" or "ssd"
    num_draft_tokens: int | None


@dataclass(frozen=True)
class Stats:
    rounds: int
    drafted: int
    accepted: int
    cache_hits: int
    cache_misses: int
    bubble_ratio: float
    prefill_seconds: float
    decode_seconds: float

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def hit_rate(self) -> float | None:
        lookups = self.cache_hits + self.cache_misses
        return self.cache_hits / lookups if lookups else None


@dataclass(frozen=True)
class Completion:
    """A whole answer or, from `stream`, what is new in it. The last piece has the finish reason and the stats."""

    text: str
    token_ids: tuple[int, ...]
    prompt_tokens: int
    finish_reason: str | None
    stats: Stats | None

    @classmethod
    def join(cls, pieces: Iterable[Self]) -> Self:
        pieces = list(pieces)
        token_ids = tuple(token for piece in pieces for token in piece.token_ids)
        return replace(pieces[-1], text="".join(piece.text for piece in pieces), token_ids=token_ids)


def to_inputs(prompt: Prompt, options: Options, stream: bool) -> dict[str, Any]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    text = {"text_input": prompt} if isinstance(prompt, str) else {"messages": json.dumps(list(prompt))}
    inputs = {**text, **options, "stream": stream}
    return {name: _checked(name, value) for name, value in inputs.items() if value is not None}


def from_outputs(outputs: Mapping[str, list[Any]]) -> Completion:
    stats = json.loads(outputs["stats"][0] or "null")
    return Completion(
        text=outputs["text_output"][0],
        token_ids=tuple(outputs["output_ids"]),
        prompt_tokens=outputs["num_input_tokens"][0],
        finish_reason=outputs["finish_reason"][0] or None,
        stats=stats and Stats(**{field.name: stats[field.name] for field in fields(Stats)}),
    )


_INTEGER_RANGES = {"INT32": (-(2**31), 2**31 - 1), "UINT64": (0, 2**64 - 1)}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {"BYTES": (str,), "BOOL": (bool,), "FP32": (float, int)}


def _checked(name: str, value: Any) -> Any:
    """Refuse what the tensor cannot hold, which one protocol or the other would round, wrap or garble."""
    datatype = INPUTS[name].datatype
    if datatype in _INTEGER_RANGES:
        low, high = _INTEGER_RANGES[datatype]
        if not (isinstance(value, int) and low <= value <= high):
            raise InvalidRequestError(f"{name}: expected an integer from {low} to {high}, not {value!r}")
    elif not isinstance(value, _PYTHON_TYPES[datatype]):
        raise InvalidRequestError(f"{name}: expected {_PYTHON_TYPES[datatype][0].__name__}, not {value!r}")
    elif isinstance(value, float) and not abs(value) < 1e38:
        raise InvalidRequestError(f"{name}: expected a finite number, not {value!r}")
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{name}: not valid Unicode at character {error.start}") from error
    return value
