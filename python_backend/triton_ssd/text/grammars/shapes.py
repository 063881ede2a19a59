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
from triton_ssd.text.grammars.schemas import TYPES, Node, Reader, Strictness, counts, given, is_number
from triton_ssd.text.grammars.texts import Text, Texts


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


Shape = Scalar | Text | Array | Object


class Shapes:
    def __init__(self, reader: Reader, rules: Rules, escapes: bool, relaxed: bool = False) -> None:
        """With `escapes`, strings are spelt as in JSON. `relaxed` is for a schema that nothing satisfies as it is."""
        self._reader, self._rules, self._relaxed = reader, rules, relaxed
        self.texts = Texts(reader, rules, escapes)
        self._objects = Objects(reader, rules, self.texts, merging=relaxed)
        self._forgiving = relaxed and reader.strictness is Strictness.FORGIVING
        self._of_alternative = cache(lambda parts: list(self._shapes(parts)))
        self._alternatives = cache(reader.alternatives)
        self._possible: set[Node] = set()

    def unescaped(self) -> "Shapes":
        return Shapes(self._reader, self._rules, escapes=False, relaxed=self._relaxed)

    def of(self, node: Node) -> list[Shape]:
        """Those that some value has."""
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
            or any(self.is_possible(node, trail) for _, node in shape.others)
            or shape.least <= sum(self.is_possible(node, trail) for node in shape.named.values())
        )

    def _check_one_of(self, parts: Node, shape: Shape) -> None:
        """It is read as `anyOf`, which is right if nothing that this shape allows satisfies another branch."""
        for part in parts:
            if not (branches := part.each("oneOf")):
                continue
            # The proof can take long, and only a refusal needs it.
            if self._reader.strictness is not Strictness.STRICT:
                self._reader.leave_out("oneOf", part)
                return
            narrowed = parts
            if isinstance(shape, Object) and not shape.others:
                keys = {"properties": dict.fromkeys(shape.named, True), "additionalProperties": False}
                narrowed += (part.made(json.dumps(list(shape.named)), {"type": "object", **keys}),)
            if sum(self.is_possible((*narrowed, branch)) for branch in branches) > 1:
                self._reader.leave_out("oneOf", part, "a value may satisfy two of its branches")

    def _shapes(self, parts: Node) -> Iterator[Shape]:
        types = set(TYPES)
        for allowed in given(parts, "type"):
            types &= {*allowed, *["integer"] * ("number" in allowed)}
        values = _listed(parts)
        for value, kind in ((None, "null"), (True, "boolean"), (False, "boolean")):
            if kind in types and (values is None or any(each is value for each in values)):
                yield Scalar(json.dumps(json.dumps(value)), kind)
        if "integer" in types and (terminal := self._numbers(parts, values, whole="number" not in types)):
            yield Scalar(terminal, "number" if "number" in types else "integer")
        if "string" in types and (text := self.texts.of(parts, values)):
            yield text
        if "array" in types and values is None:
            yield _array(parts)
        if "object" in types and values is None:
            yield self._objects.of(parts, self._keys(parts))

    def _numbers(self, parts: Node, values: list[Any] | None, whole: bool) -> str:
        lows = [*map(numbers.exact, given(parts, "minimum"))]
        lows += [numbers.beyond(bound, 1) for bound in given(parts, "exclusiveMinimum")]
        highs = [*map(numbers.exact, given(parts, "maximum"))]
        highs += [numbers.beyond(bound, -1) for bound in given(parts, "exclusiveMaximum")]
        steps = [Fraction(numbers.exact(step)) for step in given(parts, "multipleOf") + [1] * whole]
        step = reduce(_common_multiple, steps) if steps else None
        interval = numbers.Interval(max(lows, default=None), min(highs, default=None), step)
        if values is not None:
            kept = list(filter(interval.holds, map(numbers.exact, filter(is_number, values))))
            return self._rules.any_of(map(numbers.equal_to, kept)) if kept else ""
        try:
            return self._rules.once(numbers.within, interval)
        except UnenforceableError as error:
            self._reader.leave_out("multipleOf", next(each for each in parts if "multipleOf" in each.body), error)
            return self._rules.once(numbers.within, interval._replace(step=Fraction(1) if whole else None))

    def _keys(self, parts: Node) -> list[Text]:
        node = tuple(part.at("propertyNames") for part in parts if "propertyNames" in part.body)
        shapes = self.of((*node, self._reader.root.made("key", {"type": "string"})))
        return [shape for shape in shapes if isinstance(shape, Text)]


def _array(parts: Node) -> Array:
    def items(index: int) -> Node:
        return tuple(
            part.at("prefixItems", index) if index < len(part.body.get("prefixItems", ())) else part.at("items")
            for part in parts
            if index < len(part.body.get("prefixItems", ())) or "items" in part.body
        )

    length = max(map(len, given(parts, "prefixItems")), default=0)
    return Array(tuple(map(items, range(length))), items(length), *counts(parts, "Items"))


def _listed(parts: Node) -> list[Any] | None:
    """The values that every `enum` has. In Python true equals 1."""
    if not (enums := given(parts, "enum")):
        return None
    common = set.intersection(*({(isinstance(value, bool), value) for value in each} for each in enums))
    return [value for value in enums[0] if (isinstance(value, bool), value) in common]


def _fit(least: int, most: int | None) -> bool:
    return most is None or least <= most


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))
