"""An answer as its parser reads it."""

from typing import NamedTuple

from triton_ssd.text.formats.parser import AnswerParser, Kind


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
