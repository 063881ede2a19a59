"""Writes a text and calls as a model of a format would, for a template that does not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triton_ssd.text.chat.formats.declaration import JSON_TYPES, Calls, Format, Tags
from triton_ssd.text.chat.formats.spellings import ID, KEY, NAME, TYPE, filled

_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    number: int = 0  # for a format that writes an id


def write_calls(syntax: Calls, calls: Sequence[Call]) -> str:
    separator = syntax.separator[0] if syntax.separator else "\n"
    written = separator.join(_call(syntax, call) for call in calls)
    return f"{syntax.earlier or syntax.section.opening[0]}{written}{syntax.section.closing[0]}"


def write_preamble(chat_format: Format, text: str) -> str:
    """A text that calls follow, with all that stands between."""
    frame, separators = chat_format.required_frame, chat_format.calls.separator
    if not text:
        return ""
    if frame:
        return f"{frame.preamble or frame.opening[0]}{text}{min(frame.closing, key=len)}"
    return f"{text}\n" if not separators or separators[0].isspace() else text


def dumps(value: object) -> str:
    """Writes JSON as a template's `tojson` does."""
    return json.dumps(value, ensure_ascii=False)


def _call(syntax: Calls, call: Call) -> str:
    slots = {NAME: call.name, ID: str(call.number)}
    if tags := syntax.tags:
        arguments = "".join(_tagged(tags, key, value) for key, value in call.arguments.items())
    else:
        arguments = _quoted(syntax.quote, call.arguments) if syntax.quote else dumps(call.arguments)
    return filled(syntax.each.opening[0], slots) + arguments + filled(syntax.each.closing[0], slots)


def _tagged(tags: Tags, key: str, value: object) -> str:
    words = dict(zip(JSON_TYPES, tags.types, strict=False))
    opening = filled(tags.opening[0], {KEY: key, TYPE: words.get(_TYPE_OF.get(type(value), "null"), "")})
    return opening + (value if isinstance(value, str) else dumps(value)) + tags.closing[0]


def _quoted(quote: str, value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_quoted(quote, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(quote, item) for item in value) + "]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else dumps(value)
