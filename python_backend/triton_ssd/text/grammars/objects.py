"""Which keys an object may have, and which schemas hold for the value of each."""

from collections.abc import Collection
from dataclasses import dataclass

from triton_ssd.text.grammars.rules import Rules
from triton_ssd.text.grammars.schemas import Node, Part, Reader, count_range, values_of
from triton_ssd.text.grammars.strings import String, Strings

# The terminal of each of a part's `patternProperties`, with its schema. None if one is left out.
_Patterns = dict[str, Part] | None


@dataclass(frozen=True)
class Object:
    parts: Node
    named: dict[str, Node]
    required: frozenset[str]
    additional: tuple[tuple[str, Node], ...]  # each a terminal for keys that are not named, and their values
    least: int
    most: int | None
    type = "object"


@dataclass(frozen=True)
class Objects:
    reader: Reader
    rules: Rules
    strings: Strings
    merging: bool  # whether a closed part still takes the keys that another lists, as in zod's intersections

    def of(self, parts: Node, keys: list[String]) -> Object:
        """It is closed if the parts list properties and do not mention others. `keys` are from `propertyNames`."""
        listed = [name for properties in values_of(parts, "properties") for name in properties]
        required = [name for names in values_of(parts, "required") for name in names]
        names = [*listed, *required, *(name for part in parts for name in self.reader.named_on_condition(part))]
        least, most = count_range(parts, "Properties")
        closed = bool(listed) and least <= len(set(names)) and not any(map(_speaks_of_others, parts))
        names += [name for key in keys for name in key.values]
        patterns = {part: self._patterns(part) for part in parts}
        named = {name: self._named(name, keys, patterns) for name in dict.fromkeys(names)}
        free = [] if closed or any(map(_takes_no_others, parts)) else [key.content for key in keys if not key.values]
        regions = self._regions(free, named, patterns)
        additional = tuple((key, _value(patterns, matched)) for key, matched in regions)
        return Object(parts, named, frozenset(required), additional, least, most)

    def _patterns(self, part: Part) -> _Patterns:
        found = {}
        for pattern in part.body.get("patternProperties", ()):
            if (terminal := self.strings.narrowed(self.strings.anything, pattern, part, "patternProperties")) is None:
                return None
            if terminal:
                found[terminal] = part.at("patternProperties", pattern)
        return found

    def _named(self, name: str, keys: list[String], patterns: dict[Part, _Patterns]) -> Node:
        if not any(name in key.values if key.values else self.strings.holds(key.content, name) for key in keys):
            return (self.reader.root.synthetic("nothing", False),)
        matched = {
            terminal for own in patterns.values() for terminal in own or () if self.strings.holds(terminal, name)
        }
        if self.merging and any(_lists(part, name) for part in patterns):
            patterns = {part: own for part, own in patterns.items() if _lists(part, name) or not _takes_no_others(part)}
        return _value(patterns, matched, name)

    def _regions(
        self, free: list[str], names: Collection[str], patterns: dict[Part, _Patterns]
    ) -> list[tuple[str, set[str]]]:
        """The additional keys, split by the patterns that they match."""
        if not free:
            return []
        whole = self.rules.any_of(free)
        if taken := self.rules.any_of(self.strings.literal(name, escape_all=True) for name in names):
            whole = self.rules.all_of([whole, f"~{taken}"])
        regions = [(whole, set[str]())] if free == [self.strings.anything] or self.rules.matches_any(whole) else []
        for pattern in dict.fromkeys(terminal for own in patterns.values() for terminal in own or ()):
            halves = [
                (self.rules.all_of([terminal, sign + pattern]), matched if sign else matched | {pattern})
                for terminal, matched in regions
                for sign in ("", "~")
            ]
            regions = [half for half in halves if self.rules.matches_any(half[0])]
        return regions


def _value(patterns: dict[Part, _Patterns], matched: set[str], name: str | None = None) -> Node:
    """The schemas for a key's value. Where a pattern is left out, no key is known to be additional."""
    node: list[Part] = []
    for part, own in patterns.items():
        found = [part.at("properties", name)] if name is not None and _lists(part, name) else []
        found += [schema for terminal, schema in (own or {}).items() if terminal in matched]
        if not found and own is not None and "additionalProperties" in part.body:
            found = [part.at("additionalProperties")]
        node += found
    return tuple(node)


def _lists(part: Part, name: str) -> bool:
    return name in part.body.get("properties", ())


def _speaks_of_others(part: Part) -> bool:
    named = not {"additionalProperties", "patternProperties", "propertyNames"}.isdisjoint(part.body)
    return named or part.body.get("unevaluatedProperties", False) is not False


def _takes_no_others(part: Part) -> bool:
    return part.body.get("additionalProperties") is False and not part.body.get("patternProperties")
