"""What the alternatives of a schema allow, type by type, and whether any value is left."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import Any

from triton_ssd.text.grammars import numbers
from triton_ssd.text.grammars.objects import Object, Objects
from triton_ssd.text.grammars.rules import Rules, UnenforceableError
from triton_ssd.text.grammars.schemas import (
    TYPES,
    Node,
    Reader,
    Strictness,
    count_range,
    first_with,
    is_number,
    values_of,
)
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
            needed = (*shape.first, shape.rest)[: shape.least]
            return _fit(shape.least, shape.most) and all(self.is_possible(each, trail) for each in needed)
        if not isinstance(shape, Object):
            return True
        if not _fit(max(shape.least, len(shape.required)), shape.most):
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
        if "integer" in types and (terminal := self._numbers(parts, values, whole="number" not in types)):
            yield Scalar(terminal, "number" if "number" in types else "integer")
        if "string" in types and (text := self.strings.of(parts, values)):
            yield text
        if "array" in types and values is None:
            yield _array(parts)
        if "object" in types and values is None:
            yield self._objects.of(parts, self._keys(parts))

    def _numbers(self, parts: Node, values: list[Any] | None, whole: bool) -> str:
        lows = [*map(numbers.exact, values_of(parts, "minimum"))]
        lows += [numbers.beyond(bound, 1) for bound in values_of(parts, "exclusiveMinimum")]
        highs = [*map(numbers.exact, values_of(parts, "maximum"))]
        highs += [numbers.beyond(bound, -1) for bound in values_of(parts, "exclusiveMaximum")]
        steps = [Fraction(numbers.exact(step)) for step in values_of(parts, "multipleOf")]
        if whole:
            steps.append(Fraction(1))
        step = reduce(_common_multiple, steps) if steps else None
        interval = numbers.Interval(max(lows, default=None), min(highs, default=None), step)
        if values is not None:
            listed = [numbers.exact(value) for value in values if is_number(value)]
            return self._rules.any_of(numbers.equal_to(value) for value in listed if interval.holds(value))
        try:
            return self._rules.once(numbers.within, interval)
        except UnenforceableError as error:
            self._reader.leave_out("multipleOf", first_with(parts, "multipleOf"), error)
            return self._rules.once(numbers.within, interval._replace(step=Fraction(1) if whole else None))

    def _keys(self, parts: Node) -> list[String]:
        node = tuple(part.at("propertyNames") for part in parts if "propertyNames" in part.body)
        shapes = self.of((*node, self._reader.root.synthetic("key", {"type": "string"})))
        return [shape for shape in shapes if isinstance(shape, String)]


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


def _fit(least: int, most: int | None) -> bool:
    return most is None or least <= most


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))
