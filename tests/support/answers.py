"""An answer as a model writes it, and as its parser reads it."""

import json
from typing import NamedTuple

from triton_ssd.text.chat.formats.parser import AnswerParser, Kind

NAME = "look"


class Answer(NamedTuple):
    thought: str
    content: str
    calls: list  # of a name and its arguments as JSON
    has_called: bool


def read_answer(layout, pieces):
    parser = AnswerParser(layout)
    parts = [part for at, piece in enumerate(pieces) for part in parser.read(piece, last=at == len(pieces) - 1)]
    assert "".join(part.source for part in parts) == "".join(pieces)
    calls = []
    for kind, text, _ in parts:
        if kind is Kind.CALL:
            calls.append((text, ""))
        elif kind is Kind.ARGUMENTS:
            calls[-1] = calls[-1][0], calls[-1][1] + text
    thought, content = (
        "".join(part.text for part in parts if part.kind is kind) for kind in (Kind.THOUGHT, Kind.CONTENT)
    )
    return Answer(thought, content, calls, parser.has_called)


def written_answer(own, thought, content, values, before_calls=""):
    """In a format's usual spellings. Each of the values is the string `in` of one call."""
    text = own.thought.opening[0] + thought + own.thought.closing[0] if thought else ""
    if content and own.frame and (thought or not own.frame.optional):
        ends_open = not values and own.frame.closing == own.thought.closing  # That closing begins the next message.
        content = own.frame.opening[0] + content + ("" if ends_open else own.frame.closing[-1])
    calls, written = own.calls, [_written_call(own.calls, value) for value in values]
    between = "".join(calls.separator[:1])
    section = calls.section.opening[0] + between.join(written) + calls.section.closing[0] if values else ""
    return text + content + before_calls + section


def _written_call(calls, value):
    if tags := calls.tags:
        opening = tags.opening[0].replace("$key", "in").replace("$type", "".join(tags.types[:1]))
        arguments = opening + value + tags.closing[0]
    elif calls.quote:
        arguments = f"{{in:{calls.quote}{value}{calls.quote}}}"
    else:
        arguments = json.dumps({"in": value}, ensure_ascii=False)
    return calls.each.opening[0].replace("$name", NAME).replace("$id", "1") + arguments + calls.each.closing[0]
