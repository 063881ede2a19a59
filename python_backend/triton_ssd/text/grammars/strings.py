"""The strings that a schema allows, as terminals for what stands between their quotes."""

import json
import re
from dataclasses import dataclass
from typing import Any

from triton_ssd.text.grammars.characters import EVERYTHING, json_character, raw_character
from triton_ssd.text.grammars.formats import FORMATS
from triton_ssd.text.grammars.patterns import searching
from triton_ssd.text.grammars.rules import Rules, UnenforceableError, repeated
from triton_ssd.text.grammars.schemas import Node, Part, Reader, count_range

_NEVER_ESCAPED = re.compile("([a-zA-Z0-9_. -]+)|(.)", re.DOTALL)


@dataclass(frozen=True)
class String:
    content: str  # the terminal
    values: tuple[str, ...] = ()  # all that it can be, if the schema lists them
    is_free: bool = False  # whether the schema prescribes nothing but perhaps its length
    type = "string"


class Strings:
    def __init__(self, reader: Reader, rules: Rules, escapes: bool) -> None:
        self._reader, self._rules, self._escapes = reader, rules, escapes
        self._spelling = json_character if escapes else raw_character
        self._character = rules.terminal(self._spelling(EVERYTHING))
        self.anything = rules.terminal(f"{self._character}*")

    def of(self, parts: Node, values: list[Any] | None) -> String | None:
        if not (content := self._content(parts)):
            return None
        if values is None:
            is_free = not any("pattern" in part.body or part.body.get("format") in FORMATS for part in parts)
            return String(content, is_free=is_free)
        kept = tuple(each for each in values if isinstance(each, str) and self.holds(content, each))
        return String(self._rules.any_of(map(self.literal, kept)), kept) if kept else None

    def literal(self, text: str, escape_all: bool = False) -> str:
        """No encoder escapes an ASCII letter or digit. Unless `escape_all`, they stand as they are, which leaves a
        model that has not seen the schema no choice within a name, and makes a long enum cheap.
        """
        terminal = self._rules.terminal
        if not (self._escapes and text):
            return terminal(json.dumps(text, ensure_ascii=False))
        found = [("", each) for each in text] if escape_all else _NEVER_ESCAPED.findall(text)
        pieces = [json.dumps(run) if run else terminal(json_character(((ord(one), ord(one)),))) for run, one in found]
        return terminal(" ".join(pieces))

    def holds(self, content: str, text: str) -> bool:
        return content == self.anything or self._rules.matches_any(self._rules.all_of([self.literal(text), content]))

    def narrowed(self, content: str, pattern: str, part: Part, keyword: str) -> str | None:
        """The texts that also match the pattern. It is "" if there are none, and None if the pattern is left out."""
        try:
            matching = self._rules.once(searching, pattern, self._spelling)
            narrower = matching if content == self.anything else self._rules.all_of([content, matching])
            return narrower if self._rules.matches_any(narrower) else ""
        except UnenforceableError as error:
            self._reader.leave_out(keyword, part, error)
            return None

    def _content(self, parts: Node) -> str:
        least, most = count_range(parts, "Length")
        if most is not None and least > most:
            return ""
        content = self.anything
        if least or most is not None:
            content = self._rules.terminal(repeated(self._character, least, most))
        for part in parts:
            if content and "pattern" in part.body:
                narrower = self.narrowed(content, part.body["pattern"], part, "pattern")
                content = content if narrower is None else narrower
        for part in parts:
            if content and part.body.get("format") in FORMATS:
                narrower = self.narrowed(content, FORMATS[part.body["format"]], part, "format")
                # At best effort, a format gives way to a pattern that leaves it no value: zod's for a time has no zone.
                if narrower is not None and (narrower or self._reader.strictness.promises_validity):
                    content = narrower
        return content
