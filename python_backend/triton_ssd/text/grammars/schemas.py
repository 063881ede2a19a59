"""Reads a JSON schema of any draft: checks its keywords, follows its references and multiplies out its alternatives."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from itertools import chain, product
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# The keys within these keywords are names, and not keywords themselves.
BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_LITERAL = ("const", "enum", "default", "examples")  # These hold values, which may look like schemas.
_UNREACHED = 2**24  # No answer has so many characters, items or keys.


class Strictness(StrEnum):
    STRICT = "strict"  # A constraint that cannot be enforced is refused.
    CHECKED = "checked"  # It is left out, and the finished answer is checked against it.
    LENIENT = "lenient"  # It is left out. So is one that contradicts the others, where zod writes such schemas.
    FORGIVING = "forgiving"  # A constraint that is malformed, or that nothing satisfies, is left out too.

    @property
    def promises_validity(self) -> bool:
        return self in (Strictness.STRICT, Strictness.CHECKED)


class SchemaError(ValueError):
    pass


@dataclass(frozen=True)
class Part:
    """A schema within the whole. Its path identifies it."""

    path: str
    body: Any = field(compare=False)
    base: str = field(default="", compare=False)  # the address that its references start from
    flat: bool = False  # It stands for its own keywords alone, without the schemas that it combines.

    def at(self, *keys: str | int) -> "Part":
        body, base, path = self.body, self.base, self.path
        for key in keys:
            body = body[key]
            path += "/" + str(key).replace("~", "~0").replace("/", "~1")
            base = _base_of(body, base)
        return Part(path, body, base)

    def each(self, keyword: str) -> list["Part"]:
        return [self.at(keyword, index) for index in range(len(self.body.get(keyword, ())))]

    def synthetic(self, purpose: str, body: Any) -> "Part":
        """A schema of our own. Its path is no client's, since a JSON pointer has no bare ~."""
        return Part(f"{self.path}/~{purpose}", body, self.base)


Node = tuple[Part, ...]  # A value must satisfy all of these.


def values_of(parts: Node, keyword: str) -> list[Any]:
    return [part.body[keyword] for part in parts if keyword in part.body]


def count_range(parts: Node, counted: str) -> tuple[int, int | None]:
    """The least and the most. A maximum that cannot be reached is none, and such a minimum leaves no room."""
    least = max(values_of(parts, f"min{counted}"), default=0)
    most = min(values_of(parts, f"max{counted}"), default=_UNREACHED)
    if least > _UNREACHED:
        return 1, 0
    return int(least), int(most) if most < _UNREACHED else None


def first_with(parts: Node, keyword: str) -> Part:
    return next(part for part in parts if keyword in part.body)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


_COUNTS = [end + counted for end in ("min", "max") for counted in ("Length", "Items", "Properties")]
_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: isinstance(value, list) and all(each in TYPES for each in value),
    "required": lambda value: isinstance(value, list) and all(isinstance(each, str) for each in value),
    "multipleOf": lambda value: is_number(value) and value > 0,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), is_number),
    **dict.fromkeys(_COUNTS, lambda value: is_number(value) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(("$ref", "pattern", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), lambda value: isinstance(value, list)),
    **dict.fromkeys(("properties", "patternProperties"), lambda value: isinstance(value, dict)),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), lambda value: isinstance(value, dict | bool)),
}
_DEPENDENT = ("dependentSchemas", "dependentRequired", "dependencies")
_UNENFORCED: dict[str, Any] = {  # each with the value that asks for nothing
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef")),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), True),
    **{keyword: {} for keyword in _DEPENDENT},
    **dict.fromkeys(("not", "uniqueItems"), False),
}


class Reader:
    def __init__(self, schema: Mapping[str, Any], strictness: Strictness) -> None:
        self.strictness = strictness
        self.left_out = False  # whether it has left out a constraint that cannot be enforced
        self.root = Part("#", schema, _base_of(schema, ""))
        self._addressed = cache(lambda: {self.root.base: self.root} | dict(_addresses(self.root)))
        self._checked = cache(self._check)

    def leave_out(self, keyword: str, part: Part, reason: object = "") -> None:
        if self.strictness is Strictness.STRICT:
            because = f": {reason}" if reason else ""
            raise SchemaError(f"{keyword} at {part.path:.200} cannot be enforced, as strict demands{because}")
        self.left_out = True

    def alternatives(self, node: Node, trail: Node = ()) -> list[Node]:
        """A value satisfies the node if it satisfies one of these, whose parts are all flat."""
        return _combined([self._expand(part, trail) for part in node])

    def named_on_condition(self, part: Part) -> list[str]:
        """The keys that an object may have by its conditions, and by any branch that refines its own properties."""
        schemas = [part.at(keyword) for keyword in ("if", "then", "else") if keyword in part.body]
        for keyword in _DEPENDENT:
            if isinstance(part.body.get(keyword), dict):
                schemas += [part.at(keyword, name) for name in part.body[keyword]]
        schemas += part.each("anyOf") if part.body.get("properties") else []
        return [name for schema in schemas for name in self._names(schema)]

    def _names(self, schema: Part) -> list[str]:
        if _WELL_FORMED["required"](schema.body):
            return list(schema.body)
        parts = chain(*self.alternatives((schema,))) if isinstance(schema.body, dict) else ()
        return [name for each in parts for key in ("properties", "required") for name in each.body.get(key, ())]

    def _expand(self, part: Part, trail: Node) -> list[Node]:
        """The parts of an alternative are in the schema's order."""
        if part.flat:
            return [(part,)]
        part = self._checked(part)
        if part.body is False or part in trail:
            return []
        trail = (*trail, part)
        own: list[Node] = [(replace(part, flat=True),)]
        factors: list[list[Node]] = [] if "properties" in part.body else [own]
        for keyword in part.body:
            if keyword == "properties":
                factors.append(own)
            elif keyword == "$ref":
                factors.append(self.alternatives(self._target(part), trail))
            elif keyword in ("allOf", "~allOf"):
                factors += [self._expand(each, trail) for each in part.each(keyword)]
            elif keyword in ("anyOf", "oneOf"):
                factors.append([way for each in part.each(keyword) for way in self._expand(each, trail)])
        return _combined(factors)

    def _check(self, part: Part) -> Part:
        if not isinstance(part.body, dict | bool):
            self._malformed(f"{part.path:.200} is no schema")
        if not isinstance(part.body, dict):
            return part if part.body is False else replace(part, body={})
        if part.body.get("not") in ({}, True):
            return replace(part, body=False)
        body = in_latest_draft(part.body)
        for keyword, value in list(body.items()):
            if keyword in _WELL_FORMED and not _WELL_FORMED[keyword](value):
                self._malformed(f"{keyword} at {part.path:.200} cannot be {part.body.get(keyword, value)!r:.100}")
                del body[keyword]
            elif keyword in _UNENFORCED and value != _UNENFORCED[keyword]:
                self.leave_out(keyword, part)
        return replace(part, body=_with_scalar_enum(body))

    def _target(self, part: Part) -> Node:
        """The library `referencing` fails if any part of a schema is malformed or in another draft."""
        reference = part.body["$ref"]
        try:
            address, fragment = urldefrag(urljoin(part.base, reference))
            address = part.base if reference.startswith("#") else address
            if fragment and not fragment.startswith("/"):
                return (self._addressed()[f"{address}#{fragment}"],)
            target = self.root if address == self.root.base else self._addressed()[address]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.at(int(key) if isinstance(target.body, list) else key)
        except (LookupError, TypeError, ValueError):
            self._malformed(f"$ref at {part.path:.200} leads to nothing within the schema: {reference:.200}")
            return ()
        return (target,)

    def _malformed(self, message: str) -> None:
        if self.strictness is not Strictness.FORGIVING:
            raise SchemaError(message)


def _combined(factors: list[list[Node]]) -> list[Node]:
    return list(dict.fromkeys(tuple(dict.fromkeys(chain(*choice))) for choice in product(*factors)))


def in_latest_draft(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Translates older drafts, and OpenAPI's dialect, in which a `discriminator` names a key that must be there."""
    body = {keyword: value for keyword, value in schema.items() if keyword != "~allOf"}
    if isinstance(body.get("type"), str):
        body["type"] = [body["type"], "null"] if body.get("nullable") is True else [body["type"]]
    if isinstance(body.get("items"), list):
        body["prefixItems"], body["items"] = body["items"], body.get("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(body.get(exclusive), bool) and body.pop(exclusive) and inclusive in body:
            body[exclusive] = body.pop(inclusive)
    if isinstance(tag := body.get("discriminator"), dict) and isinstance(tag.get("propertyName"), str):
        body.setdefault("required", [tag["propertyName"]])
    return body


def _with_scalar_enum(body: dict[str, Any]) -> dict[str, Any]:
    """A `const` becomes an `enum`, and an array or an object in one becomes the schema that only it satisfies."""
    further: list[Any] = [{"enum": [body.pop("const")]}] if "const" in body else []
    if any(isinstance(value, list | dict) for value in body.get("enum", ())):
        further.append({"anyOf": list(map(_only, body.pop("enum")))})
    return {**body, "~allOf": further}


def _only(value: Any) -> Mapping[str, Any]:
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_only, value)), "minItems": len(value), "items": False}
    if isinstance(value, dict):
        properties = {name: _only(each) for name, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    return {"enum": [value]}


def _base_of(body: Any, base: str) -> str:
    own = body.get("$id") if isinstance(body, dict) else None
    try:
        return (urldefrag(urljoin(base, own)).url or base) if isinstance(own, str) else base
    except ValueError:
        return base


def _addresses(part: Part) -> Iterator[tuple[str, Part]]:
    """The schemas that have an `$id` or an `$anchor`."""
    if isinstance(part.body, dict):
        if isinstance(own := part.body.get("$id"), str):
            yield (part.base + own if own.startswith("#") else part.base), part
        if isinstance(anchor := part.body.get("$anchor"), str):
            yield f"{part.base}#{anchor}", part
    if isinstance(part.body, dict | list):
        for key in part.body if isinstance(part.body, dict) else range(len(part.body)):
            if key not in _LITERAL or part.path.rpartition("/")[2] in BY_NAME:
                yield from _addresses(part.at(key))
