"""How an input is declared and checked. Its tensor, its refusals and its row in the manual come from that declaration.

Each refusal starts with the input's name, and says what is allowed.
"""

from collections.abc import Mapping
from enum import EnumType
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from triton_ssd.api.json_reader import read_json
from triton_ssd.api.values import no_such_input
from triton_ssd.errors import RequestError, TooLongError
from triton_ssd.ranges import MAX_INT, Range
from triton_ssd_client.tensors import Tensor

MAX_INPUT_BYTES = 2**21  # in any one string: about half a million tokens
MAX_SCHEMA_BYTES = 2**19

TEXT, FLAG, INTEGER, REAL = map(Tensor, ("BYTES", "BOOL", "INT32", "FP32"))
JSON_OBJECT, JSON_LIST = Tensor("BYTES", json="object"), Tensor("BYTES", json="list")


class Declared(BaseModel):
    """A field's title completes "expected ...", and its description says what the input does."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


Parsed = TypeVar("Parsed", bound=Declared)


class Traits(NamedTuple):
    """What a declaration says beyond the values that it allows."""

    tensor: Tensor
    openai: bool = False  # The bodies of OpenAI's completions take it too, under the same name.
    is_prompt: bool = False  # Too much of it is a prompt that is too long.
    holds_any_json: bool = False  # Some part of it may be any JSON, which no field checks.
    guides: bool = False  # It gives the answer a grammar.


def declare(tensor: Tensor, default: object, allowed: str, meaning: str, **options: Any) -> Any:
    """`options` are `Traits`, and the checks of pydantic's `Field`."""
    traits = Traits(tensor, **{name: options.pop(name) for name in Traits._fields if name in options})
    field = Field(default, title=allowed, description=meaning, **options)
    cast(FieldInfo, field).metadata.append(traits)
    return field


def integer(default: int | None, limits: Range, meaning: str, **traits: bool) -> Any:
    tensor = INTEGER if limits.high <= MAX_INT else Tensor("UINT64")
    return declare(tensor, default, f"an integer {limits}", meaning, **limits.bounds, **traits)


def real(default: float | None, limits: Range, meaning: str, allowed: str = "", **traits: bool) -> Any:
    return declare(REAL, default, allowed or f"a number {limits}", meaning, **limits.bounds, **traits)


def text(most: int, meaning: str, **traits: bool) -> Any:
    return declare(TEXT, "", f"up to {most} characters", meaning, max_length=most, **traits)


def one_of(kind: Any, default: str | None, meaning: str, **traits: bool) -> Any:
    """`kind` is an enum or a Literal. An empty string among its values means "left out", and is not listed."""
    values: list[Any] = list(kind) if isinstance(kind, EnumType) else list(get_args(kind))
    *others, last = (f"'{value}'" for value in values if value)
    return declare(TEXT, default, f"{', '.join(others)} or {last}", meaning, **traits)


def flag(default: bool | None, meaning: str, **traits: bool) -> Any:
    return declare(FLAG, default, "true or false", meaning, **traits)


def up_to(count: int, element: Tensor, elements: str, meaning: str, **traits: bool) -> Any:
    tensor = element if element.json else element._replace(length=-1)
    return declare(tensor, [], f"up to {count} {elements}", meaning, max_length=count, fail_fast=True, **traits)


def some(count: int, element: Tensor, elements: str, meaning: str, **traits: bool) -> Any:
    """A list of what an answer may have. An empty one would allow nothing, so it does not count as left out."""
    tensor = element._replace(length=-1)
    allowed = f"1 to {count} {elements}"
    return declare(tensor, None, allowed, meaning, min_length=1, max_length=count, fail_fast=True, **traits)


@cache
def traits_of(kind: type[Declared]) -> dict[str, Traits]:
    fields = kind.model_fields.items()
    return {name: each for name, field in fields for each in field.metadata if isinstance(each, Traits)}


def tensors_of(kind: type[Declared]) -> dict[str, Tensor]:
    return {name: traits.tensor for name, traits in traits_of(kind).items()}


def parse(kind: type[Parsed], values: Mapping[str, object]) -> Parsed:
    declared = traits_of(kind)
    decoded = {name: _decoded(name, value, declared.get(name, Traits(TEXT))) for name, value in values.items()}
    try:
        return kind.model_validate({name: value for name, value in decoded.items() if value is not None})
    except ValidationError as error:
        raise RequestError(_explain(error.errors()[0], kind.model_fields)) from error


def _decoded(name: str, value: object, traits: Traits) -> object:
    """Bytes become text, and JSON becomes its value. JSON that is left blank becomes None."""
    if isinstance(value, list):
        return [_decoded(name, element, traits) for element in value]
    if isinstance(value, str):  # a request parameter
        value = value.encode(errors="surrogatepass")
    if not isinstance(value, bytes):
        return value
    if len(value) > (limit := MAX_SCHEMA_BYTES if traits.holds_any_json else MAX_INPUT_BYTES):
        refusal = TooLongError if traits.is_prompt else RequestError
        raise refusal(f"{name}: {len(value)} bytes is over the limit of {limit}")
    try:
        text = value.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"{name}: not valid UTF-8 at byte {error.start}") from error
    if not traits.tensor.json:
        return text
    if text in ("", "\N{BYTE ORDER MARK}"):
        return None
    try:
        return read_json(text, checked_later=not traits.holds_any_json)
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
    return f"{place}: {expected}, not {_short(problem['input'])}"


def _short(value: object) -> str:
    if isinstance(value, list | dict):
        return f"{len(value)} items"
    if isinstance(value, str) and len(value) > 40:
        return f"{value[:40]!r}... ({len(value)} characters)"
    return f"{value:.7g}" if isinstance(value, float) else f"{value!r:.60}"
