"""From what tensors hold to checked inputs. Each refusal starts with the input's name and says what is allowed."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from triton_ssd.backend.fields import MAX_INPUT_BYTES, Declared
from triton_ssd.deploy.tensors import ALL_JSON_INPUTS, no_such_input, without_repeats
from triton_ssd.errors import RequestError, TooLongError

MAX_SCHEMA_BYTES = 2**19

_FREE_JSON_INPUTS = ("tools", "guided_decoding_guide", "chat_template_kwargs")  # They may hold any JSON somewhere.
_PROMPTS = ("text_input", "messages")
_LIMITS = dict.fromkeys(_FREE_JSON_INPUTS, MAX_SCHEMA_BYTES)

Parsed = TypeVar("Parsed", bound=Declared)


def parse(kind: type[Parsed], values: Mapping[str, object]) -> Parsed:
    decoded = {name: _decoded(name, value) for name, value in values.items()}
    try:
        return kind.model_validate({name: value for name, value in decoded.items() if value is not None})
    except ValidationError as error:
        raise RequestError(_explain(error.errors()[0], kind.model_fields)) from error


def _decoded(name: str, value: object) -> object:
    """Text for bytes, and what it holds for JSON. None for JSON that is left blank."""
    if isinstance(value, list):
        return [_decoded(name, element) for element in value]
    if isinstance(value, str):  # a request parameter
        value = value.encode(errors="surrogatepass")
    if not isinstance(value, bytes):
        return value
    if len(value) > (limit := _LIMITS.get(name, MAX_INPUT_BYTES)):
        refusal = TooLongError if name in _PROMPTS else RequestError
        raise refusal(f"{name}: {len(value)} bytes is over the limit of {limit}")
    try:
        text = value.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"{name}: not valid UTF-8 at byte {error.start}") from error
    return _from_json(name, text) if name in ALL_JSON_INPUTS else text


def _from_json(name: str, text: str) -> object:
    try:
        text = text.removeprefix("\N{BYTE ORDER MARK}") or "null"
        if name in _FREE_JSON_INPUTS:
            from_json(text, allow_inf_nan=False)  # which refuses what no field would: NaN, lone surrogates, great depth
        return json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError as error:
        raise RequestError(f"{name}: invalid JSON: it is nested too deeply") from error
    except ValueError as error:
        raise RequestError(f"{name}: invalid JSON: {error}") from error


def _explain(problem: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> str:
    name, *within = problem["loc"]
    place = ".".join(f"{part!r:.60}".strip("'") for part in problem["loc"] if part != "[key]")
    if name not in fields:
        return no_such_input(name, fields)
    expected = f"expected {fields[name].title}"
    if within and problem["type"] in ("missing", "extra_forbidden"):
        return f"{place}: {'missing' if problem['type'] == 'missing' else 'unknown'}; {expected}"
    found = problem["input"]
    return f"{place}: {expected}, not {f'{len(found)} items' if isinstance(found, list | dict) else _short(found)}"


def _short(value: object) -> str:
    if isinstance(value, str) and len(value) > 40:
        return f"{value[:40]!r}... ({len(value)} characters)"
    return f"{value:.7g}" if isinstance(value, float) else f"{value!r:.60}"
