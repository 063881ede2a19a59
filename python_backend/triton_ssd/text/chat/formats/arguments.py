"""Reads a call's arguments as its format spells them, and writes them as JSON as they come.

The grammar has held them to their syntax, so nothing is checked here.
"""

import json
import re
from collections.abc import Collection

import regex

from triton_ssd.text.chat.formats.declaration import JSON_TYPES, Calls, Tags
from triton_ssd.text.chat.formats.layout import ANY_STRING, ArgumentTypes
from triton_ssd.text.chat.formats.scanner import Emit, Reading, Scanner
from triton_ssd.text.chat.formats.spellings import KEY, Spellings, joined

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# How a value that is no string looks, by its type. Of an array or an object, this knows only the start.
BARE_VALUES = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
CONTAINERS = {"[": "array", "{": "object"}
_JSON_MARKS = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_VALUE_STARTS = (*"{[-0123456789", "true", "false", "null", *PYTHON_WORDS)
_MAX_LOOKAHEAD = 64  # If so many characters do not show that a value is a string, only its end does.


def read_arguments(scanner: Scanner, calls: Calls, types: ArgumentTypes, emit: Emit) -> Reading[bool]:
    """Emit the arguments as JSON, and return whether they are complete."""
    if calls.tags:
        return _TaggedArguments(scanner, calls, types, emit).read()
    return _quoted_json(scanner, calls.quote, emit) if calls.quote else _json(scanner, emit)


def string_endings(quote: str) -> Spellings:
    """What ends a string between such quotes. Before any other text, a quote is a part of the string."""
    return joined(quote, tuple(",}]"))


def _json(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Reads an object or an array, up to its closing bracket."""
    depth, in_string = 0, False
    while True:
        length = len(scanner.text)
        for mark in _JSON_MARKS.finditer(scanner.text):
            if mark[0] == "\\" and not scanner.ended:  # What it escapes has not come yet.
                length = mark.start()
            elif mark[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if mark[0] in "{[" else -1
                if depth <= 0:
                    emit(scanner.take(mark.end()))
                    return True
        emit(scanner.take(length))
        if scanner.ended:
            return False
        yield


def _quoted_json(scanner: Scanner, quote: str, emit: Emit) -> Reading[bool]:
    """Reads JSON with bare keys and with `quote` around its strings, as Gemma 4 writes it."""
    marks = (quote, *"{}[],")
    brackets = []  # those that are open
    while (yield from _scalar(scanner, marks, emit)):
        if scanner.text.startswith(quote):
            scanner.take(len(quote))
            if not (yield from _string(scanner, string_endings(quote), emit)):
                return False
            scanner.take(len(quote))
            continue
        mark = scanner.take(1)
        emit(", " if mark == "," else mark)
        if mark in "{[":
            brackets.append(mark)
        elif mark in "}]":
            del brackets[-1:]
        if not brackets:
            return True
        if mark in "{," and brackets[-1] == "{":
            yield from _bare_key(scanner, quote, emit)
    return False


def _bare_key(scanner: Scanner, quote: str, emit: Emit) -> Reading[None]:
    """A key may have a colon of its own, as `xml:lang` has."""
    if (yield from scanner.has_more()) and scanner.text[0] != "}":
        found = yield from _string(scanner, joined(":", (quote, *_VALUE_STARTS)), emit)
        if found:
            scanner.take(1)
            emit(": ")


def _string(scanner: Scanner, endings: Spellings, emit: Emit) -> Reading[bool]:
    emit('"')
    if found := (yield from scanner.until(endings, lambda text: emit(_escaped(text)))):
        emit('"')
    return found


def _scalar(scanner: Scanner, endings: Spellings, emit: Emit) -> Reading[bool]:
    pieces: list[str] = []
    found = yield from scanner.until(endings, pieces.append)
    word = "".join(pieces)
    emit(PYTHON_WORDS.get(word, word))
    return found


class _TaggedArguments:
    def __init__(self, scanner: Scanner, calls: Calls, types: ArgumentTypes, emit: Emit) -> None:
        assert calls.tags
        self._scanner, self._types, self._emit = scanner, types, emit
        self._tags: Tags = calls.tags
        self._next, self._end = calls.tag_followers
        self._after_key = tuple(each.partition(KEY)[2] for each in self._tags.opening)
        self._endings = joined(self._tags.closing, calls.tag_followers)

    def read(self) -> Reading[bool]:
        separator = ""
        self._emit("{")
        while (yield from self._scanner.accept((self._next,))):
            if not (yield from self._argument(separator)):
                return False
            separator = ", "
        if is_complete := (yield from self._scanner.until((self._end,), lambda _: None)):
            self._emit("}")
        return is_complete

    def _argument(self, separator: str) -> Reading[bool]:
        pieces: list[str] = []
        yield from self._scanner.until(self._after_key, pieces.append)
        if not (opening := (yield from self._scanner.accept(self._after_key))):
            return False
        key = "".join(pieces)
        self._emit(f'{separator}"{_escaped(key)}": ')
        if self._tags.types:
            types = [name for name, word in zip(JSON_TYPES, self._tags.types, strict=True) if word == opening["type"]]
        else:
            types = list(self._types.named.get(key, self._types.others))
        return bool((yield from self._value(types)) and (yield from self._scanner.accept(self._tags.closing)))

    def _value(self, types: Collection[str]) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.has_more()
        if CONTAINERS.get(scanner.text[:1]) in types and ANY_STRING not in types:
            return (yield from _json(scanner, self._emit))
        if "string" not in types:
            return (yield from _scalar(scanner, self._endings, self._emit))
        value = _StringOrOther(types, self._emit)
        found = yield from scanner.until(self._endings, value.add)
        value.end(found)
        return found


class _StringOrOther:
    """A value is a string, unless it spells one of the other types that it may have. It is held back while it could."""

    def __init__(self, types: Collection[str], emit: Emit) -> None:
        ways = [pattern for name, pattern in BARE_VALUES.items() if name in types]
        self._others, self._emit = regex.compile("|".join(ways)), emit
        self._held: list[str] | None = []  # None once it is known to be a string
        self._start = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._emit(_escaped(text))
            return
        self._held.append(text)
        self._start = (self._start + text)[:_MAX_LOOKAHEAD]
        if not self._others.fullmatch(self._start, partial=True):
            self._begin_string()

    def end(self, is_complete: bool) -> None:
        text = "".join(self._held or ())
        if is_complete and text and self._others.fullmatch(text) and _is_json(text):
            self._emit(PYTHON_WORDS.get(text, text))
            return
        if self._held is not None:
            self._begin_string()
        if is_complete:
            self._emit('"')

    def _begin_string(self) -> None:
        self._emit('"' + _escaped("".join(self._held or ())))
        self._held = None


def _is_json(text: str) -> bool:
    """Whether a text that fits BARE_VALUES is valid. Those patterns do not look inside arrays and objects."""
    if text[0] not in CONTAINERS:
        return True
    try:
        json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return False
    return True


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
