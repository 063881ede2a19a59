"""The strings that a schema allows, as terminals for what stands between their quotes."""

import json
from dataclasses import dataclass
from typing import Any

from triton_ssd.text.grammars import strings
from triton_ssd.text.grammars.formats import FORMATS
from triton_ssd.text.grammars.patterns import searching
from triton_ssd.text.grammars.rules import Rules, UnenforceableError, repeated
from triton_ssd.text.grammars.schemas import Node, Part, Reader, counts


@dataclass(frozen=True)
class Text:
    inside: str
    values: tuple[str, ...] = ()  # all that it can be, if the schema lists them
    is_free: bool = False  # Nothing is prescribed but perhaps its length.


class Texts:
    def __init__(self, reader: Reader, rules: Rules, escapes: bool) -> None:
        self._reader, self._rules, self._escapes = reader, rules, escapes
        self._spelling = strings.character if escapes else strings.unescaped_character
        self._character = rules.terminal(self._spelling(strings.EVERYTHING))
        self.anything = rules.terminal(f"{self._character}*")

    def of(self, parts: Node, values: list[Any] | None) -> Text | None:
        if not (inside := self._inside(parts)):
            return None
        if values is None:
            is_free = not any("pattern" in part.body or part.body.get("format") in FORMATS for part in parts)
            return Text(inside, is_free=is_free)
        kept = tuple(each for each in values if isinstance(each, str) and self.holds(inside, each))
        return Text(self._rules.any_of(map(self.literal, kept)), kept) if kept else None

    def literal(self, text: str, fully: bool = False) -> str:
        pieces = strings.pieces(text, fully) if self._escapes else [json.dumps(text, ensure_ascii=False)]
        return self._rules.terminal(" ".join(each if each[0] == '"' else self._rules.terminal(each) for each in pieces))

    def holds(self, inside: str, text: str) -> bool:
        return inside == self.anything or self._rules.matches_any(self._rules.all_of([self.literal(text), inside]))

    def narrowed(self, inside: str, pattern: str, part: Part, keyword: str) -> str | None:
        """Empty if no text is left, and None if the pattern is left out."""
        try:
            matching = self._rules.once(searching, pattern, self._spelling)
            narrower = matching if inside == self.anything else self._rules.all_of([inside, matching])
            return narrower if self._rules.matches_any(narrower) else ""
        except UnenforceableError as error:
            self._reader.leave_out(keyword, part, error)
            return None

    def _inside(self, parts: Node) -> str:
        least, most = counts(parts, "Length")
        if most is not None and least > most:
            return ""
        inside = self._rules.terminal(repeated(self._character, least, most)) if least or most is not None else ""
        inside = inside or self.anything
        for part in parts:
            if inside and "pattern" in part.body:
                narrower = self.narrowed(inside, part.body["pattern"], part, "pattern")
                inside = inside if narrower is None else narrower
        for part in parts:
            if inside and part.body.get("format") in FORMATS:
                narrower = self.narrowed(inside, FORMATS[part.body["format"]], part, "format")
                # At best effort, a format gives way to a pattern that leaves it no value: zod's for a time has no zone.
                gives_way = narrower is None or not (narrower or self._reader.strictness.promises_validity)
                inside = inside if gives_way else narrower or ""
        return inside
