"""Turns a schema's `pattern` into a terminal for the spellings of the strings in which it finds a match.

The syntax is ECMAScript's, with the inline flags and named groups of Python and Rust, in which pydantic's users write.
llguidance cannot take the pattern as it is, since it would match the text with its escapes, and has no lookahead.
"""

import re
from array import array
from collections.abc import Callable
from functools import cache
from typing import TypeGuard

import regex

from triton_ssd.text.grammars.characters import EVERYTHING, Ranges, clipped
from triton_ssd.text.grammars.rules import ANY_BYTES, Rules, UnenforceableError, repeated

# Where a piece stands: True at the start of the string, False after it, and None if that depends on the string.
_AtStart = bool | None
# An assertion needs to know what follows it, so a piece that holds one is a function of that, and any other a terminal.
_Piece = str | Callable[[str, _AtStart], str]

_TOKEN = re.compile(
    r"""(?P<flags> \(\?[isu]+\) )
      | (?P<open> \( (?: \?[=!] | \?[isu]*: | \?P?<\w+> | (?!\?) ) )
      | (?P<repeat> (?: [*+?] | \{\d{1,9}(?:,\d{0,9})?\} ) \?? )
      | (?P<start> \^ | \\A ) | (?P<end> \$ | \\[zZ] ) | (?P<bar> \| ) | (?P<close> \) )
      | (?P<other> \(\? | \\[bBk1-9] )
      | (?P<set> \[ (?: \[:\^?\w+:\] | \\. | [^\]\\] )* \]
               | \\[pPux]\{[^}]*\} | \\[pP]\w | \\u\w{4} | \\x\w\w | \\. | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\[ux]\{([0-9a-fA-F]{1,6})\}|\\(.)", re.DOTALL)
_NAMED_REFERENCE = re.compile(r"\\k<(\w+)>")
_CLASSES = {  # as ECMAScript has them
    "d": "0-9",
    "D": r"\x00-/:-\U0010ffff",
    "w": "0-9A-Z_a-z",
    "W": r"\x00-/:-@\[-^`{-\U0010ffff",
}
_COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}
_EMPTY, _NOTHING = '""', '("a" & "b")'


def searching(rules: Rules, pattern: str, character: Callable[[Ranges], str]) -> str:
    """The terminal for the pattern. `character` spells one character. Raises UnenforceableError."""
    any_character = rules.terminal(character(EVERYTHING))
    anything = rules.terminal(f"{any_character}*")
    piece = _Parser(rules, pattern, anything, character).parse()
    if isinstance(piece, str):
        return rules.terminal(f"{anything} {piece} {anything}")
    first, later = piece(anything, True), piece(anything, False)
    return rules.terminal(first if later == _NOTHING else f"{first} | {any_character}+ {later}")


def finds(pattern: str, text: str) -> bool:
    """Reads the pattern as `searching` does, and also the parts that it cannot enforce. Raises `regex.error`."""

    def translated(token: re.Match[str]) -> str:
        if token.lastgroup == "end":
            return r"\Z"
        if token[0] in (r"\b", r"\B"):
            return f"(?a:{token[0]})"
        return _class_in_python(token[0]) if token.lastgroup == "set" and token[0][0] in "[\\" else token[0]

    return bool(regex.search(_TOKEN.sub(translated, _NAMED_REFERENCE.sub(r"(?P=\1)", pattern)), text))


class _Parser:
    def __init__(self, rules: Rules, pattern: str, anything: str, character: Callable[[Ranges], str]) -> None:
        self._rules, self._anything, self._character = rules, anything, character
        self._tokens = ((each.lastgroup, each[0]) for each in _TOKEN.finditer(pattern))

    def parse(self, flags: str = "", closing: str = "finish") -> _Piece:
        """The alternatives up to a token of the closing kind."""
        rows: list[list[_Piece]] = [[]]
        while (token := next(self._tokens, ("finish", "")))[0] != closing:
            match token:
                case "bar", _:
                    rows.append([])
                case "flags", text:
                    flags += text[2:-1]
                case "repeat", text if rows[-1]:
                    rows[-1].append(self._repeat(rows[-1].pop(), text))
                case "open", text:
                    rows[-1].append(self._opened(text, flags))
                case "set", text:
                    rows[-1].append(self._rules.terminal(self._character(_ranges(text, flags))))
                case "start", _:
                    rows[-1].append(_start)
                case "end", _:
                    rows[-1].append(self._end)
                case "other", _:
                    raise UnenforceableError("it has a lookbehind, a word boundary, a backreference or a flag")
                case _:
                    raise UnenforceableError("it is no regular expression")
        return self._either([self._row(each) for each in rows])

    def _opened(self, opening: str, flags: str) -> _Piece:
        inner = self.parse(flags + (opening[2:-1] if opening.endswith(":") else ""), "close")
        if opening not in ("(?=", "(?!"):
            return inner
        sign = "~" if opening == "(?!" else ""
        return lambda rest, at_start: self._both(rest, sign + self._then(inner, ANY_BYTES, at_start))

    def _repeat(self, piece: _Piece, text: str) -> _Piece:
        counts = _COUNTS.get(text[0], text.strip("{}?")).split(",")
        least, most = int(counts[0]), int(counts[-1]) if counts[-1] else None
        if most is not None and least > most:
            raise UnenforceableError("it is no regular expression")
        if isinstance(piece, str):
            return self._rules.terminal(repeated(piece, least, most))
        if (least, most) != (0, 1):
            raise UnenforceableError("it repeats an anchor or a lookahead")
        return self._either([piece, _EMPTY])

    def _row(self, pieces: list[_Piece]) -> _Piece:
        if _are_terminals(pieces):
            return self._rules.terminal(" ".join(pieces) or _EMPTY)

        def row(rest: str, at_start: _AtStart) -> str:
            for index, piece in reversed(list(enumerate(pieces))):
                is_known = at_start is False or all(each is _start for each in pieces[:index])
                rest = self._then(piece, rest, at_start if is_known else None)
            return rest

        return row

    def _either(self, pieces: list[_Piece]) -> _Piece:
        if _are_terminals(pieces):
            return self._rules.any_of(pieces)

        def either(rest: str, at_start: _AtStart) -> str:
            ways = [self._then(each, rest, at_start) for each in pieces]
            return self._rules.any_of(way for way in ways if way != _NOTHING) or _NOTHING

        return either

    def _then(self, piece: _Piece, rest: str, at_start: _AtStart) -> str:
        if not isinstance(piece, str):
            return piece(rest, at_start)
        return _NOTHING if rest == _NOTHING else self._rules.terminal(f"{piece} {rest}")

    def _both(self, rest: str, condition: str) -> str:
        return _NOTHING if rest == _NOTHING else self._rules.all_of([rest, condition])

    def _end(self, rest: str, at_start: _AtStart) -> str:
        return _EMPTY if rest in (self._anything, ANY_BYTES) else self._both(rest, _EMPTY)


def _are_terminals(pieces: list[_Piece]) -> TypeGuard[list[str]]:
    return all(isinstance(each, str) for each in pieces)


def _start(rest: str, at_start: _AtStart) -> str:
    if at_start is None:
        raise UnenforceableError("it has a ^ that does not come first")
    return rest if at_start else _NOTHING


@cache
def _ranges(text: str, flags: str) -> Ranges:
    """The characters that match one letter, escape or class."""
    if text == "[^]" or (text == "." and "s" in flags):
        return EVERYTHING
    if len(text) == 1 and text not in ".[\\" and "i" not in flags:
        return ((ord(text), ord(text)),)
    spelt = r"[^\n\r\u2028\u2029]" if text == "." else _class_in_python(text)
    try:
        runs = regex.finditer(f"(?:{spelt})+", _all_characters(), regex.IGNORECASE if "i" in flags else 0)
    except regex.error as error:
        raise UnenforceableError("it is no regular expression") from error
    spans = tuple((run.start(), run.end() - 1) for run in runs)
    found = tuple(each for part in EVERYTHING for each in clipped(spans, *part))
    if not found:
        raise UnenforceableError("it has a class with no whole character")
    return found


def _class_in_python(text: str) -> str:
    if text == "[^]":
        return "(?s:.)"
    bracketed = f"[{text}]" if text[0] == "\\" else text
    return _ESCAPE.sub(lambda each: rf"\U{each[1]:0>8}" if each[1] else _CLASSES.get(each[2], each[0]), bracketed)


@cache
def _all_characters() -> str:
    return array("I", range(0x110000)).tobytes().decode("utf-32", "surrogatepass")
