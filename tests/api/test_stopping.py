"""From a client's stops to where a given text ends: the real tokenizer, request and answer, with no model."""

import asyncio
import json
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import END_TOKEN
from tests.support.schemas import CLOCK, HERMES_TEMPLATE, LLAMA_TEMPLATE, MARKER_TOKENS, write_tool_user
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.stock import own_inputs
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.output import Output
from triton_ssd.pipeline.request import FinishReason, Stats
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.speculation.messages import Outcome
from triton_ssd.text.chat.formats.catalog import HERMES, LLAMA3
from triton_ssd.text.chat.formats.layout import Layout
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind
from triton_ssd.text.chat.stop_strings import AnswerStops
from triton_ssd.text.chat.tokenizer import Tokenizer

CALL = '<tool_call>\n{"name": "get_time", "arguments": {"in": "Question: 1"}}\n</tool_call>'
LLAMA_CALL = '{"name": "get_time", "parameters": {"in": "Question: 1"}}'
THOUGHT = "Question: why?\n\nHm.\n</think>\n\n"
THINKS = {"allow_reasoning": True}
BEGUN = THINKS | {"chat_template_kwargs": b'{"begin_thought": true}'}
TOOLS = {"tools": json.dumps([CLOCK]).encode()}
ANY_JSON = {"guided_decoding_guide_type": b"json"}
LINE_BREAK, COLON, START = 198, 25, 257


def make_maker(folder, template, special=False):
    checkpoint = Checkpoint("tiny", write_tool_user(folder, template, special))
    return RequestMaker(Prompter(Tokenizer(checkpoint), 4096, grammars_for(checkpoint.tokenizer_file)), 270)


@pytest.fixture(scope="module", params=[False, True], ids=["plain markers", "special markers"])
def maker(request, tmp_path_factory):
    return make_maker(tmp_path_factory.mktemp("hermes"), HERMES_TEMPLATE, request.param)


def make(maker, words=(), **values):
    chat = {"messages": b'[{"role": "user", "content": "a"}]', "stop_words": [word.encode() for word in words]}
    with own_inputs(chat | values) as inputs:
        return maker(inputs)


def ending(maker, text, words=(), **values):
    """What is left of a text that the model writes, and whether it was stopped."""
    request = make(maker, words, **values)
    answer = Output(request, frozenset(request.stop_tokens), maker.tokenizer.decode)
    answer.add(Outcome(maker.tokenizer.encode(text)))
    answer.flush()
    return answer._take().text.removeprefix(request.echo), answer.stopped


STOPS = [
    {"words": ["Question:"]},
    {"words": ["\n\n"]},
    {"words": ["\n"]},
    {"stop_token_ids": [LINE_BREAK]},
    {"stop_token_ids": [COLON]},
]


@pytest.mark.parametrize("stops", STOPS, ids=str)
@pytest.mark.parametrize(
    ("values", "text"),
    [
        (BEGUN, f"{THOUGHT}Lima."),
        (THINKS, f"<think>\n{THOUGHT}Lima."),
        (TOOLS, f"{CALL}\n\n{CALL}\n"),
        (TOOLS | {"tool_choice": b"required"}, CALL),
        (TOOLS | BEGUN, THOUGHT + CALL),
        (ANY_JSON | BEGUN, THOUGHT + '{"Question:": 1}'),
    ],
    ids=["begun thought", "own thought", "calls", "required call", "thought and call", "json"],
)
def test_no_stop_counts_in_a_thought_a_call_or_json(maker, values, text, stops):
    assert ending(maker, text, **values, **stops) == (text, False)


@pytest.mark.parametrize("stops", STOPS, ids=str)
def test_a_call_that_is_the_whole_answer_is_not_cut(tmp_path, stops):
    maker = make_maker(tmp_path, LLAMA_TEMPLATE)
    assert ending(maker, LLAMA_CALL, **TOOLS, **stops) == (LLAMA_CALL, False)
    assert ending(maker, "{Question:\n\nb", **TOOLS, **stops)[1]


@pytest.mark.parametrize(
    ("values", "kept", "cut"),
    [
        (BEGUN | {"words": ["Question:"]}, f"{THOUGHT}Lima. ", "Question: and"),
        (BEGUN | {"words": ["Question:"]}, THOUGHT, "Question: and"),
        (BEGUN | {"stop_token_ids": [LINE_BREAK]}, f"{THOUGHT}Lima.", "\nAnd"),
        (BEGUN | {"stop_token_ids": [COLON]}, THOUGHT, ": and"),
        (THINKS | {"words": ["\n"]}, "Lima.", "\n<think>"),
        (TOOLS | {"words": ["\n"]}, "Lima.", "\nAnd"),
        (TOOLS | {"words": ["\n"]}, "Lima.", "\n"),
        (TOOLS | {"words": ["look"]}, "I ", f"look.\n{CALL}"),
        (TOOLS | {"words": ["<tool_call>"]}, "I look.\n", CALL),
        (TOOLS | {"stop_token_ids": [MARKER_TOKENS["<tool_call>"]]}, "I look.\n", CALL),
        (BEGUN | {"words": ["\n</think>"]}, "Hm.", "\n</think>\n\nLima."),
        (BEGUN | {"stop_token_ids": [MARKER_TOKENS["</think>"]]}, "Hm.\n", "</think>\n\nLima."),
        (BEGUN | {"stop_token_ids": [START]}, "Hm.", "<|start|>user"),
        ({"words": ["Hm"]}, "<think>", "Hm.</think>"),  # Without allow_reasoning, it is all one text.
        ({"words": ["<|start|>"]}, "Lima.", "<|start|>user"),
        ({"words": ["\n<|start|>user"]}, "Lima.", "\n<|start|>user"),
    ],
)
def test_a_stop_ends_the_content_or_the_answer_at_a_marker_that_it_names(maker, values, kept, cut):
    assert ending(maker, kept + cut, **values) == (kept, True)


@pytest.mark.parametrize(
    ("values", "kept", "cut"),
    [
        ({"words": ["ma"]}, "Lima", ". And"),
        ({"stop_token_ids": [COLON]}, "Lima:", " and"),
        ({"stop_token_ids": [START], "skip_special_tokens": False}, "Lima<|start|>", "user"),
        (BEGUN | {"words": ["Question:"]}, f"{THOUGHT}Question:", " and"),
        (BEGUN | {"words": ["</think>"]}, "Hm.</think>", "Lima."),
    ],
)
def test_the_stop_may_stay_in_the_text(maker, values, kept, cut):
    assert ending(maker, kept + cut, include_stop_str_in_output=True, **values) == (kept, True)


A_SET = {"guided_decoding_guide": b'{"type": "array", "uniqueItems": true}'}


def finished(maker, text, **values):
    request = make(maker, **values)
    answer = Output(request, frozenset({END_TOKEN}), maker.tokenizer.decode)
    answer.add(Outcome(maker.tokenizer.encode(text)))
    answer.close((FinishReason.STOP if answer.stopped else FinishReason.LENGTH, Stats()))

    async def read():
        return [chunk async for chunk in answer.chunks(lambda: None)]

    return asyncio.run(read())[-1].finish_reason


@pytest.mark.parametrize(("values", "before"), [({}, ""), (BEGUN, THOUGHT), (TOOLS | {"stream": True}, "")])
def test_an_answer_that_breaks_what_the_mask_left_out_ends_in_an_error(maker, values, before):
    assert finished(maker, f"{before}[1, 2]<|end|>", **A_SET, **values) == "stop"
    with pytest.raises(GenerationError, match="breaks its schema's uniqueItems at #"):
        finished(maker, f"{before}[1, 1]<|end|>", **A_SET, **values)


def test_no_answer_is_checked_that_is_cut_short_or_a_call_or_at_best_effort(maker):
    assert finished(maker, "[1, 1", **A_SET) == "length"
    assert finished(maker, f"{CALL}<|end|>", **A_SET, **TOOLS) == "stop"
    assert finished(maker, "[1, 1]<|end|>", **A_SET, guided_decoding_strict=False) == "stop"
    assert not make(maker, guided_decoding_guide=b'{"type": "array"}').schema_to_check


def test_the_space_before_a_call_is_no_content(maker):
    assert ending(maker, f"I look.\n\n{CALL}", ["\n"], **TOOLS) == (f"I look.\n\n{CALL}", False)


def test_a_special_token_in_a_stop_string_stays_out_of_the_text(maker):
    assert ending(maker, "a<|start|>tool<|start|>", ["<|start|>user"]) == ("atool", False)


def test_a_grammar_may_end_with_a_special_token_that_is_named_and_does_not_ban_a_plain_one(maker):
    assert make(maker, ["<|start|>"], stop_token_ids=[COLON], **ANY_JSON).stop_tokens == (START,)


@pytest.mark.parametrize("stops", [{"words": ["</tool_call>"]}, {"stop_token_ids": [MARKER_TOKENS["</tool_call>"]]}])
def test_a_stop_at_the_end_of_a_call_allows_one_whole_call(maker, stops):
    assert make(maker, **TOOLS, **stops).sampling == make(maker, **TOOLS, parallel_tool_calls=False).sampling
    assert ending(maker, CALL, **TOOLS, **stops) == (CALL, False)


def test_a_stock_end_id_goes_with_tools(maker):
    assert make(maker, end_id=END_TOKEN, **TOOLS).stop_tokens == (END_TOKEN,)


@settings(max_examples=400)
@given(
    calls=st.sampled_from([None, HERMES.calls, LLAMA3.calls]),
    fragments=st.lists(st.sampled_from(["<think>", "</think>", "<", "\n", " ", "a", "b", "{", CALL, LLAMA_CALL])),
    word=st.text('ab\n <{"', min_size=1, max_size=3),
    size=st.integers(1, 9),
)
def test_the_content_ends_before_its_first_match_however_the_text_is_cut(calls, fragments, word, size):
    text, layout = "".join(fragments), Layout(HERMES.thought, calls=calls)
    stops, sent = AnswerStops((word,), layout), []
    for start in range(0, len(text), size):
        sent += [] if stops.matched else stops.add(text[start : start + size], may_stop=True)
    sent += stops.flush("", may_stop=True)
    whole = AnswerParser(layout).read(text, last=True)
    content = "".join(part.text for part in whole if part.kind is Kind.CONTENT)
    before = "".join(part.source for part in takewhile(lambda part: part.kind is not Kind.CONTENT, whole))
    assert stops.matched == (word in content)
    assert "".join(part.source for part in sent) == (before + content[: content.index(word)] if stops.matched else text)


def test_a_chat_ends_where_a_template_without_special_tokens_begins_the_next_turn(tmp_path):
    turns = "{% for each in messages %}### {{ each.role }}: {{ each.content }}\n{% endfor %}"
    maker = make_maker(tmp_path, turns + "{% if add_generation_prompt %}### assistant:{% endif %}")
    text = " Lima.\n### user: And Chile?"
    assert ending(maker, text) == (" Lima.", True)
    assert ending(maker, text, [str(number) for number in range(64)]) == (" Lima.", True)
    assert ending(maker, text, ignore_eos=True) == (text, False)
