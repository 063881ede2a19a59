"""What pydantic and zod write for ordinary types is served, and allows the values of those types."""

import datetime as dt
import enum
import ipaddress
import json
import random
import re
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support.json_grammar import Grammar, oracle
from tests.support.schemas import record
from triton_ssd.errors import RequestError
from triton_ssd.text.grammars.schemas import Strictness

ID = "123e4567-e89b-42d3-a456-426614174000"


class Colour(enum.Enum):
    RED, GREEN = "red", "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    name: str


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str


class Tree(BaseModel, extra="allow"):
    children: list["Tree"] = []
    parent: "Tree | None" = Field(None, description="A reference with a sibling")


class Point(NamedTuple):
    x: float
    y: float = 0


PYDANTIC = [
    (str, "München/東京 🦜"),
    (Annotated[str, Field(min_length=1, max_length=10**6, pattern=r"^\p{L}+$")], "Åse"),
    (bytes, "abc"),
    (pydantic.Base64Str, "YWI="),
    (pydantic.SecretStr, "secret"),
    (Path, "/tmp/a b"),
    (re.Pattern, "a+"),
    (UUID, ID),
    (pydantic.UUID4, ID),
    (pydantic.HttpUrl, "https://example.com/a?b=c"),
    (pydantic.PostgresDsn, "postgres://u:p@host:5432/db"),
    (pydantic.IPvAnyAddress, "::1"),
    (ipaddress.IPv6Address, "::ffff:1.2.3.4"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (dt.date, "2024-02-29"),
    (dt.time, "08:30:00Z"),
    (dt.datetime, "2024-01-01T08:30:00.123+01:00"),
    (dt.timedelta, "P3DT15S"),
    (pydantic.ByteSize, "1.5 GB"),
    (pydantic.Json[list[int]], "[1]"),
    (Decimal, "-1.50"),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "123.45"),
    (Fraction, "1/3"),
    (complex, "1+2j"),
    (pydantic.PositiveFloat, 1e-7),
    (Annotated[float, Field(ge=-1.797e308, le=1.797e308)], 6.02e23),
    (Annotated[int, Field(ge=-(2**63), lt=2**64, multiple_of=5)], -15),
    (Colour, "grün"),
    (Literal[1, "a", None], None),
    (Any, {"a": [1]}),
    (pydantic.JsonValue, [None]),
    (dict[str, int], {"b": 1, "a": 2}),
    (dict[int, str], {"1": "a"}),
    (dict[Colour, int], {"grün": 1, "red": 2}),
    (dict[UUID, int], {ID: 1}),
    (dict[Annotated[str, Field(pattern="^x", max_length=3)], int], {"xy": 1}),
    (Annotated[dict[str, int], Field(min_length=1, max_length=3)], {"a": 1}),
    (Annotated[list[int], Field(min_length=1, max_length=10**5)], [1] * 50),
    (tuple[int, str], [1, "a"]),
    (tuple[()], []),
    (deque[int], [1]),
    (Point, [1.5]),
    (Cat | Dog | None, {"name": "Rex"}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "name": "Rex"}),
    (Tree, {"children": [{"parent": {}}], "more": 1}),
]

_INTEGER = {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}
_STRING = {"type": "string"}
ZOD = [  # The shapes are zod's, and the patterns are like its own.
    (_INTEGER, -5),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, -1e-300),
    (_STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.'+-]+@([a-z0-9-]+\.)+[a-z]{2,}$"}, "o'b.c@d.org"),
    (_STRING | {"format": "duration", "pattern": r"^P(?!$)(\d+D)?(T(?=\d)(\d+H)?(\d+([.,]\d+)?S)?)?$"}, "PT15S"),
    (_STRING | {"format": "hostname", "pattern": r"^(?=.{1,253}$)[a-z]{1,63}(\.[a-z]{1,63})*$"}, "a.example"),
    (_STRING | {"format": "emoji", "pattern": r"^\p{Extended_Pictographic}+$"}, "🦜"),
    (_STRING | {"format": "base64", "contentEncoding": "base64", "pattern": r"^$|^([\w+/]{4})*[\w+/=]{4}$"}, "YWI="),
    (_STRING | {"allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}, "a/z"),
    ({"type": "object", "propertyNames": _STRING, "additionalProperties": _INTEGER}, {"b": 1, "a": 2}),
    ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {}, "required": ["a", "b"]}, {"b": 1, "a": 2}),
    ({"type": "array", "items": [_STRING], "additionalItems": _INTEGER}, ["a", 1, 2]),
    ({"type": "array", "items": {"anyOf": [{"not": {}}, _STRING]}}, ["a"]),
    ({"oneOf": [record(kind={"const": "a"}, x=_INTEGER), record(kind={"const": "b"})]}, {"kind": "b"}),
    ({"type": "array", "items": {"$ref": "#"}}, [{"v": []}]),
]


def assert_served(schema, value, strictness=Strictness.STRICT):
    grammar = Grammar(schema, strictness, ordered=True)
    texts = [json.dumps({"v": value}, ensure_ascii=False), json.dumps({"v": value}, indent=2)]
    assert grammar.allowed(*texts, "{}") == texts
    rng = random.Random(0)
    return list(filter(None, (grammar.sample(rng) for _ in range(5))))


@pytest.mark.parametrize(("kind", "value"), PYDANTIC, ids=range(len(PYDANTIC)))
def test_pydantic(kind, value):
    model = pydantic.create_model("Answer", v=(kind, ...))
    model.model_validate_json(json.dumps({"v": value}))
    samples = assert_served(schema := model.model_json_schema(), value)
    assert r"\\p" in json.dumps(schema) or all(map(oracle(schema), samples))  # Python's `re` has no \p.


@pytest.mark.parametrize(("schema", "value"), ZOD, ids=range(len(ZOD)))
def test_zod(schema, value):
    assert_served({"$schema": "https://json-schema.org/draft/2020-12/schema", **record(v=schema)}, value)


def test_a_time_without_a_zone_is_served_as_zod_means_it_unless_strict():
    schema = record(v=_STRING | {"format": "time", "pattern": r"^[0-2]\d:[0-5]\d(:[0-5]\d)?$"})
    assert_served(schema, "10:15", Strictness.LENIENT)
    with pytest.raises(RequestError, match="no JSON value satisfies it"):
        Grammar(schema)


def test_a_set_is_served_unless_strict():
    schema = pydantic.create_model("Answer", v=(set[Colour], ...)).model_json_schema()
    assert_served(schema, ["red", "grün"], Strictness.LENIENT)
    with pytest.raises(RequestError, match="uniqueItems at #/properties/v"):
        Grammar(schema)


def test_an_intersection_of_closed_objects_is_served_as_zod_means_it_unless_strict():
    schema = record(v={"allOf": [record(a=_INTEGER), record(b=_STRING)]})
    for strictness in (Strictness.LENIENT, Strictness.FORGIVING):
        texts = ['{"v": {"a": 1, "b": ""}}', '{"v": {"a": 1, "b": 2}}', '{"v": {"a": 1}}']
        assert Grammar(schema, strictness).allowed(*texts) == texts[:1]
    with pytest.raises(RequestError, match="no JSON value satisfies it"):
        Grammar(schema)
