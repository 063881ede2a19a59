"""Checks a finished value against its whole schema, which is read as the grammar reads it."""

import json
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft7Validator, Draft201909Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from triton_ssd.text.grammars.formats import FORMATS
from triton_ssd.text.grammars.patterns import finds
from triton_ssd.text.grammars.schemas import BY_NAME, in_latest_draft, is_number

Errors = Iterator[ValidationError]


def broken_constraint(schema: str, text: str) -> str:
    """The keyword and its place, or "". It quotes none of the value, because the log gets it too."""
    body = _in_one_draft(json.loads(schema))
    validator = _Validator(body, registry=Registry())  # With a registry of its own, it fetches no address.
    if not (error := next(validator.iter_errors(json.loads(text)), None)):
        return ""
    place = "/".join(map(str, ["#", *error.absolute_schema_path][:-1]))
    return f"{error.validator or 'false'} at {place or '#':.200}"


def _in_one_draft(schema: Any) -> Any:
    """Drops `$schema`, which would switch to that draft's validator, and rewrites the anchors of older drafts."""
    if isinstance(schema, list):
        return [*map(_in_one_draft, schema)]
    if not isinstance(schema, dict):
        return schema
    body: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in BY_NAME and isinstance(value, dict):
            body[keyword] = {name: _in_one_draft(inner) for name, inner in value.items()}
        elif keyword == "$id" and isinstance(value, str) and value.startswith("#"):
            body.setdefault("$anchor", value[1:])
        elif keyword != "$schema":
            body[keyword] = value if keyword in ("const", "enum") else _in_one_draft(value)
    return body


def _constraints(schema: Any) -> Iterable[tuple[str, Any]]:
    return in_latest_draft(schema).items()


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    yield from Draft202012Validator.VALIDATORS["items"](validator, items, value, in_latest_draft(schema))


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not finds(pattern, value):
        yield ValidationError("no match")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Errors:
    for key, member in value.items() if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if finds(pattern, key):
                yield from validator.descend(member, inner, schema_path=pattern)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Errors:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        unmatched = {key: member for key, member in value.items() if not any(finds(each, key) for each in patterns)}
        listing = {"properties": schema.get("properties", {})}
        yield from Draft202012Validator.VALIDATORS["additionalProperties"](validator, inner, unmatched, listing)


def _format(validator: Any, name: str, value: Any, schema: Any) -> Errors:
    if name in FORMATS:
        yield from _pattern(validator, FORMATS[name], value, schema)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Errors:
    """It divides in decimal, so that 0.3 is a multiple of 0.1."""
    if is_number(value) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("no multiple")


_Validator = validators.create(
    Draft202012Validator.META_SCHEMA,
    {
        **Draft202012Validator.VALIDATORS,
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
        "$recursiveRef": Draft201909Validator.VALIDATORS["$recursiveRef"],
        "items": _items,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "format": _format,
        "multipleOf": _multiple_of,
    },
    type_checker=Draft202012Validator.TYPE_CHECKER,
    applicable_validators=_constraints,
)
