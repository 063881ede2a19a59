"""What the server writes in a format, that format's parser reads back."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_ssd.text.chat.formats.catalog import FORMATS
from triton_ssd.text.chat.formats.layout import ArgumentTypes, Layout
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind
from triton_ssd.text.chat.formats.writer import Call, write_calls, write_preamble

TEXTS, KEYS = st.text(' \n"\\{}é1a', max_size=6), st.text("ab_", min_size=1, max_size=3)
SCALARS = st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, -1e-9]) | TEXTS
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=2)
TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    text=st.sampled_from(["", "I look."]),
    sent=st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=2),
)
def test_the_parser_reads_back_a_text_and_its_calls(name, text, sent):
    chat_format, syntax = FORMATS[name], FORMATS[name].calls
    text = text if syntax.in_text or chat_format.frame else ""
    calls = [Call(f"f{at}", arguments, at) for at, arguments in enumerate(sent if syntax.separator else sent[:1])]
    types = {
        call.name: ArgumentTypes({key: (TYPES.get(type(value), "null"),) for key, value in call.arguments.items()})
        for call in calls
    }
    parser = AnswerParser(Layout(frame=chat_format.frame, calls=syntax, types=types))
    content, read = "", {}
    for part in parser.read(write_preamble(chat_format, text) + write_calls(syntax, calls), last=True):
        if part.kind is Kind.CONTENT:
            content += part.text
        elif part.kind is Kind.CALL:
            read[part.text] = []
        elif part.kind is Kind.ARGUMENTS:
            [*read.values()][-1].append(part.text)
    assert parser.has_called and content == text
    assert [(name, json.loads("".join(pieces))) for name, pieces in read.items()] == [call[:2] for call in calls]
