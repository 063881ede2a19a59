"""What the alternatives of a schema allow, type by type, and whether any value is left."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from triton_ssd.text.grammars import numbers
from triton_ssd.text.grammars.objects import Object, Objects
from triton_ssd.text.grammars.rules import Rules
from triton_ssd.text.grammars.schemas import TYPES, Node, Reader, Strictness, count_range, values_of
from triton_ssd.text.grammars.strings import String, Strings


@dataclass(frozen=True)
class Scalar:
    symbol: str
    type: str


@dataclass(frozen=True)
class Array:
    first: tuple[Node, ...]
    rest: Node
    least: int
    most: int | None
    type = "array"


Shape = Scalar | String | Array | Object


class Shapes:
    def __init__(self, reader: Reader, rules: Rules, escapes: bool, relaxed: bool = False) -> None:
        """With `escapes`, strings are spelt as in JSON. `relaxed` is for a schema that nothing satisfies as it is."""
        self._reader, self._rules, self._relaxed = reader, rules, relaxed
        self.strings = Strings(reader, rules, escapes)
        self._objects = Objects(reader, rules, self.strings, merging=relaxed)
        self._forgiving = relaxed and reader.strictness is Strictness.FORGIVING
        self._of_alternative = cache(lambda parts: list(self._shapes(parts)))
        self._alternatives = cache(reader.alternatives)
        self._possible: set[Node] = set()

    def unescaped(self) -> "Shapes":
        return Shapes(self._reader, self._rules, escapes=False, relaxed=self._relaxed)

    def of(self, node: Node) -> list[Shape]:
        """The shapes that some value has."""
        found = []
        for parts in self._alternatives(node):
            for shape in filter(self._has_value, self._of_alternative(parts)):
                self._check_one_of(parts, shape)
                found.append(shape)
        return found

    def is_possible(self, node: Node, trail: frozenset[Node] = frozenset()) -> bool:
        """A value cannot hold itself, so a way back to a node on the trail leads to none."""
        if node not in self._possible and node not in trail:
            shapes = (shape for parts in self._alternatives(node) for shape in self._of_alternative(parts))
            if any(self._has_value(shape, trail | {node}) for shape in shapes):
                self._possible.add(node)
        return node in self._possible

    def _has_value(self, shape: Shape, trail: frozenset[Node] = frozenset()) -> bool:
        if isinstance(shape, Array):
            fits = shape.most is None or shape.least <= shape.most
            return fits and all(self.is_possible(each, trail) for each in (*shape.first, shape.rest)[: shape.least])
        if not isinstance(shape, Object):
            return True
        if shape.most is not None and max(shape.least, len(shape.required)) > shape.most:
            return False
        needed = tuple(node for name, node in shape.named.items() if name in shape.required)
        if not self._forgiving and not all(self.is_possible(each, trail) for each in needed):
            return False
        return (
            shape.least <= len(needed)
            or any(self.is_possible(node, trail) for _, node in shape.additional)
            or shape.least <= sum(self.is_possible(node, trail) for node in shape.named.values())
        )

    def _check_one_of(self, parts: Node, shape: Shape) -> None:
        """`oneOf` is read as `anyOf`, which is right if nothing that this shape allows satisfies another branch."""
        for part in parts:
            if not (branches := part.each("oneOf")):
                continue
            # The proof can take long, and only a refusal needs it.
            if self._reader.strictness is not Strictness.STRICT:
                self._reader.leave_out("oneOf", part)
                return
            narrowed = parts
            if isinstance(shape, Object) and not shape.additional:
                keys = {"properties": dict.fromkeys(shape.named, True), "additionalProperties": False}
                narrowed += (part.synthetic(json.dumps(list(shape.named)), {"type": "object", **keys}),)
            if sum(self.is_possible((*narrowed, branch)) for branch in branches) > 1:
                self._reader.leave_out("oneOf", part, "a value may satisfy two of its branches")

    def _shapes(self, parts: Node) -> Iterator[Shape]:
        types = set(TYPES)
        for allowed in values_of(parts, "type"):
            types &= {*allowed, "integer"} if "number" in allowed else set(allowed)
        values = _enum_values(parts)
        for value, kind in ((None, "null"), (True, "boolean"), (False, "boolean")):
            if kind in types and (values is None or any(each is value for each in values)):
                yield Scalar(json.dumps(json.dumps(value)), kind)
        kind = "number" if "number" in types else "integer"
        if kind in types and (terminal := numbers.of(self._reader, self._rules, parts, values, kind == "integer")):
            yield Scalar(terminal, kind)
        if "string" in types and (text := self.strings.of(parts, values)):
            yield text
        if "array" in types and values is None:
            yield _array(parts)
        if "object" in types and values is None:
            names = tuple(part.at("propertyNames") for part in parts if "propertyNames" in part.body)
            keys = self.of((*names, self._reader.root.synthetic("key", {"type": "string"})))
            yield self._objects.of(parts, [key for key in keys if isinstance(key, String)])


def _array(parts: Node) -> Array:
    def items(index: int) -> Node:
        return tuple(
            part.at("prefixItems", index) if index < len(part.body.get("prefixItems", ())) else part.at("items")
            for part in parts
            if index < len(part.body.get("prefixItems", ())) or "items" in part.body
        )

    length = max(map(len, values_of(parts, "prefixItems")), default=0)
    return Array(tuple(map(items, range(length))), items(length), *count_range(parts, "Items"))


def _enum_values(parts: Node) -> list[Any] | None:
    """The values that every `enum` has. Each is paired with whether it is a bool, because in Python True == 1."""
    if not (enums := values_of(parts, "enum")):
        return None
    common = set.intersection(*({(isinstance(value, bool), value) for value in each} for each in enums))
    return [value for value in enums[0] if (isinstance(value, bool), value) in common]
