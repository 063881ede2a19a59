"""Between the callers' values and the public model's tensors, each of which is a flat list here."""

import json
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any

from triton_ssd_client.errors import InvalidRequestError
from triton_ssd_client.schema import INPUTS, Options
from triton_ssd_client.tensors import checked
from triton_ssd_client.values import Call, Completion, Event, Logprob, Part, Prompt, Stats, Text

Tensors = dict[str, list[Any]]

_NEVER_EMPTY = ("guided_choice", "allowed_token_ids")  # Any other list counts as left out if it is empty.


def to_inputs(prompt: Prompt, options: Options, stream: bool) -> Tensors:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    return to_tensors({_input_for(prompt): prompt, **options, "stream": stream})


def to_tensors(values: Mapping[str, Any]) -> Tensors:
    inputs = {}
    for name, value in values.items():
        if value is None:
            continue
        if elements := _elements(name, value):
            inputs[name] = [checked(name, INPUTS[name].datatype, each) for each in elements]
        elif name in _NEVER_EMPTY:
            raise InvalidRequestError(f"{name}: expected at least one item, since an empty list allows no answer")
    return inputs


def _input_for(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return "text_input"
    is_ids = isinstance(prompt, Collection) and isinstance(next(iter(prompt), None), Integral)
    return "input_ids" if is_ids else "messages"


def from_outputs(outputs: Tensors) -> Completion:
    stats = json.loads(outputs["stats"][0] or "null")
    return Completion(
        text=outputs["text_output"][0],
        token_ids=tuple(outputs["output_ids"]),
        prompt_tokens=outputs["num_input_tokens"][0],
        finish_reason=outputs["finish_reason"][0] or None,
        stats=_stats(stats) if stats else None,
        logprobs=_logprobs(outputs["logprobs"][0]),
        # A model repository that an earlier release exported may lack these outputs.
        prompt_ids=tuple(outputs.get("prompt_ids", ())),
        prompt_logprobs=_logprobs(outputs.get("prompt_logprobs", [""])[0]),
        parts=tuple(map(_part, json.loads(outputs.get("parts", [""])[0] or "[]"))),
    )


def _part(fields: dict[str, Any]) -> Part:
    if fields["type"] == "call":
        return Call(fields["index"], fields["name"], fields["arguments"], fields["complete"])
    return Text(fields["type"], fields["text"])


def _logprobs(text: str) -> tuple[Logprob, ...]:
    return tuple(map(_logprob, json.loads(text or "[]")))


def _stats(fields: dict[str, Any]) -> Stats:
    known = {name: fields[name] for name in fields.keys() & Stats.__dataclass_fields__.keys()}
    known["timeline"] = tuple(Event(**event) for event in fields.get("timeline", ()))
    return Stats(**known)


def _logprob(entry: dict[str, Any]) -> Logprob:
    top = tuple(map(_logprob, entry.get("top_logprobs", ())))
    return Logprob(entry["id"], entry["token"], bytes(entry["bytes"]), entry["logprob"], top)


def _elements(name: str, value: Any) -> list[Any]:
    if INPUTS[name].json:
        return [_as_json(name, value)]
    several = INPUTS[name].is_list and isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return list(value) if several else [value]


def _as_json(name: str, value: Any) -> str:
    try:
        plain = {str(key): value[key] for key in value} if isinstance(value, Mapping) else list(value)
        return json.dumps(plain, ensure_ascii=False, default=float)  # for numpy's numbers
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name}: cannot be written as JSON: {error}") from error
