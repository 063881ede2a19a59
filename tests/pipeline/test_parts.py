"""From an answer's tokens to its public parts and its count of reasoning tokens, in every format."""

import asyncio
import json
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.answers import NAME, written_answer
from tests.support.markov import count, counting
from tests.support.simulation import Simulation
from triton_ssd.api.outputs import public_outputs
from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.output import Output
from triton_ssd.pipeline.request import FinishReason, Request, Stats
from triton_ssd.speculation.messages import Outcome
from triton_ssd.text.chat.formats.catalog import FORMATS, HERMES
from triton_ssd.text.chat.formats.declaration import Span
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.parser import AnswerParser
from triton_ssd_client import Call, Completion, Text
from triton_ssd_client.conversion import from_outputs

formats = st.sampled_from(list(FORMATS.values()))
prose = st.text("ab é🦜\n", min_size=1, max_size=8).map(lambda text: f"x{text}🦜")


def cut(data, whole):
    """Into tokens that end anywhere, also within a character."""
    sizes = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=8))
    ends = [end for end in accumulate(sizes * len(whole)) if end < len(whole)]
    return [whole[start:end] for start, end in pairwise([0, *ends, len(whole)]) if end]


def output_of(tokens, layout, **fields):
    """A token's id is its place among the tokens."""

    def decode(ids):
        return b"".join(tokens[each] for each in ids).decode(errors="replace")

    request = Request((), layout=layout, return_parts=True, **fields)
    return Output(request, frozenset(request.stop_tokens), decode)


def responses(tokens, layout, step, **fields):
    """As the client gets them, with so many tokens in each."""
    output, chunks = output_of(tokens, layout, **fields), []
    for start in range(0, len(tokens), step):
        output.add(Outcome(tuple(range(len(tokens))[start : start + step])))
        chunks.append(output._take())
    output.flush()
    chunks.append(output._take(FinishReason.STOP, Stats(reasoning_tokens=output.reasoning_tokens)))
    return [
        from_outputs({name: [*map(plain, array.flat)] for name, array in outputs.items()})
        for chunk in chunks
        for outputs in public_outputs(chunk, 0.0)
    ]


def plain(value):
    return value.decode() if isinstance(value, bytes) else value


def layout_of(own):
    return Layout(own.thought, own.frame, own.calls)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(own=formats, thought=prose, content=prose, values=st.lists(prose, max_size=3), data=st.data())
def test_joined_pieces_are_the_whole_answer(own, thought, content, values, data):
    values = values if own.calls.separator else values[:1]
    content = content if own.calls.in_text or own.frame or not values else ""
    text = written_answer(own, thought, content, values)
    tokens = cut(data, text.encode())
    pieces = responses(tokens, layout_of(own), data.draw(st.integers(1, 40)))
    answer = Completion.join(pieces)
    assert (answer.text, answer.thought, answer.content) == (text, thought, content)
    assert [(call.index, call.name, json.loads(call.arguments), call.complete) for call in answer.calls] == [
        (index, NAME, {"in": value}, True) for index, value in enumerate(values)
    ]
    assert [call.index for piece in pieces for call in piece.calls if call.complete] == [*range(len(values))]
    assert answer.parts == Completion.join(responses(tokens, layout_of(own), len(tokens))).parts


def test_a_call_that_is_cut_short_is_not_complete():
    text = written_answer(HERMES, "Hm.", "", ["a", "bc"]).rpartition('c"')[0]
    assert Completion.join(responses([text.encode()], layout_of(HERMES), 1)).parts == (
        Text("thought", "Hm."),
        Call(0, NAME, '{"in": "a"}', True),
        Call(1, NAME, '{"in": "b', False),
    )


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    own=formats,
    thought=st.lists(st.sampled_from([b"a", b" ", b"\n", "é".encode(), "🦜".encode(), b"\xe2"]), max_size=6).map(
        b"".join
    ),
    is_begun=st.booleans(),
    is_closed=st.booleans(),
    data=st.data(),
)
def test_a_reasoning_token_is_one_with_a_byte_between_the_markers(own, thought, is_begun, is_closed, data):
    opening = b"" if is_begun else own.thought.opening[0].encode()
    rest = f"{own.thought.closing[0]}é🦜".encode() if is_closed else b""
    tokens = cut(data, opening + thought + rest)
    within = set(range(len(opening), len(opening + thought)))
    expected = sum(not within.isdisjoint(range(*ends)) for ends in pairwise([0, *accumulate(map(len, tokens))]))
    layout = replace(layout_of(own), start=Start.IN_THOUGHT if is_begun else Start.BEFORE_THOUGHT)
    assert responses(tokens, layout, 3)[-1].stats.reasoning_tokens == expected


@pytest.mark.parametrize(
    ("tokens", "fields", "expected"),
    [
        ("|<think>||a||</think>||b", {}, 3),  # Tokens without text count only within the thought.
        ("<think>|a|b|</think>|c", {"stop_words": ("</think>",)}, 2),
        ("<think>|a|b|</|think>|c", {"stop_words": ("</think>",), "keeps_stop": True}, 2),
        ("<think>|a|b|.", {"stop_tokens": (3,), "keeps_stop": True}, 2),
        ("<think>||a|</think>|b", {"stop_words": ("<s>c",), "special_in_stop_words": ((1, "<s>"),)}, 2),
    ],
)
def test_neither_a_marker_nor_a_stop_is_a_reasoning_token(tokens, fields, expected):
    last = responses(tokens.encode().split(b"|"), layout_of(HERMES), 1, **fields)[-1]
    assert last.stats.reasoning_tokens == expected


@pytest.mark.parametrize("own", [each for each in FORMATS.values() if each.frame], ids=lambda each: each.name)
@pytest.mark.parametrize("text", ['{"a": 1}', " b \n"])
def test_a_text_with_a_form_comes_without_its_frame(own, text):
    layout = Layout(frame=own.frame, free_text=False)
    for closing in ("", *own.frame.closing):
        framed = own.frame.opening[0] + text + closing if layout.is_framed else text
        answer = Completion.join(responses([each.encode() for each in framed], layout, 1))
        assert (answer.text, answer.content) == (text, text)


def test_a_schema_is_checked_against_the_text_within_its_frame():
    frame = FORMATS["harmony"].frame

    async def finish(text):
        layout = Layout(frame=frame, free_text=False)
        output = output_of([(frame.opening[0] + text).encode()], layout, schema_to_check='{"uniqueItems": true}')
        output.add(Outcome((0,)))
        output.flush()
        output.stopped = True
        output.close((FinishReason.STOP, Stats()))
        return [chunk.text async for chunk in output.chunks(lambda: None)]

    assert asyncio.run(finish("[1, 2]")) == ["[1, 2]"]
    with pytest.raises(GenerationError, match="uniqueItems"):
        asyncio.run(finish("[1, 1]"))


@pytest.mark.parametrize("fails_at", ["", "24, ", "the end"])
def test_a_parser_that_fails_ends_only_its_request(monkeypatch, fails_at):
    read, doomed = AnswerParser.read, Layout(Span(("<",), (">",)))

    def failing(parser, text, last):
        if parser._layout == doomed and fails_at == ("the end" if last else text):
            raise ZeroDivisionError("no parts")
        return read(parser, text, last)

    monkeypatch.setattr(AnswerParser, "read", failing)
    simulation = Simulation(counting(), counting())
    sound, failed = simulation.run(*map(simulation.answer, (Request((0,), 20), Request((20,), 9, layout=doomed))))
    assert (sound.tokens, "no parts" in str(failed)) == (count(1, 20), True)
