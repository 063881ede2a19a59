"""What stops do to the parts of an answer in each family's format, under its real template and with no model."""

import json
from functools import cache

import pytest

from tests.support.answers import NAME, written_answer
from tests.support.real_templates import FAMILIES, write_tokenizer
from tests.support.schemas import record, tool
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.pipeline.output import Output
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.speculation.messages import Outcome
from triton_ssd.text.chat.formats.layout import Start
from triton_ssd.text.chat.formats.spellings import markers_in
from triton_ssd.text.chat.tokenizer import Tokenizer

ONE_OF_EACH = {family.format: name for name, family in reversed(FAMILIES.items())}
TOOLS = json.dumps([tool(NAME, record(**{"in": {"type": "string"}}))])
TEXT = "Question: a\n\nb"
OFF = {"reasoning_effort": "none"}

pytestmark = pytest.mark.real_models


class Speaker:
    """Stands in for a model, which writes a given answer and then its end token."""

    def __init__(self, folder):
        checkpoint = Checkpoint("family", folder)
        self.tokenizer = tokenizer = Tokenizer(checkpoint)
        self.format, self.end = tokenizer.format, min(tokenizer.end_tokens)
        self._make = RequestMaker(Prompter(tokenizer, 2**14, grammars_for(checkpoint.tokenizer_file)), tokenizer.size)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def request(self, **values):
        chat = {"messages": '[{"role": "user", "content": "a"}]', "tools": TOOLS}
        return self._make(Inputs.parse(chat | {"allow_reasoning": True, "return_parts": True} | values))

    def say(self, thought, content, arguments, before_calls="", **values):
        """The one chunk of the answer, and the stop string that has ended it."""
        request = self.request(**values)
        text = written_answer(self.format, self.format.thought and thought, content, arguments, before_calls)
        if request.layout.start is Start.IN_THOUGHT:
            text = text.removeprefix(self.format.thought.opening[0])
        elif request.layout.start is Start.IN_TEXT and self.format.frame:
            text = text.removeprefix(self.format.frame.opening[0])
        output = Output(request, self.tokenizer.end_tokens | set(request.stop_tokens), self.tokenizer.decode)
        output.add(Outcome((*self.tokens(text), self.end)))
        output.flush()
        return output._take(), output.stop_word

    def thought(self, text):
        return (thought_part(text),) if self.format.thought else ()


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    return cache(lambda name: Speaker(write_tokenizer(tmp_path_factory.mktemp("family"), ONE_OF_EACH[name])))


@pytest.fixture(params=ONE_OF_EACH)
def speaker(request, speakers):
    return speakers(request.param)


def thought_part(text):
    return {"type": "thought", "text": text}


def content_part(text):
    return {"type": "content", "text": text}


def call(value):
    return {"type": "call", "index": 0, "name": NAME, "arguments": json.dumps({"in": value}), "complete": True}


def test_a_stop_counts_only_in_the_content(speaker):
    words = [{"stop_words": [word]} for word in ("Question", "\n", "a", '"', "<", "in")]
    for stops in [*words, *({"stop_token_ids": [*speaker.tokens(text)]} for text in (":", "\n", "final", '{"'))]:
        assert speaker.say(TEXT, "", [TEXT], **stops)[0].parts == (*speaker.thought(TEXT), call(TEXT)), stops
    for stops in ({"stop_words": [": "]}, {"stop_token_ids": [*speaker.tokens(":")]}):
        assert speaker.say(TEXT, TEXT, [], **stops)[0].parts == (*speaker.thought(TEXT), content_part("Question")), (
            stops
        )


def test_a_stop_at_the_closing_of_a_thought_ends_the_answer_before_it(speaker):
    for closing in speaker.format.thought.closing if speaker.format.thought else ():
        marker = markers_in(closing)[0]
        by_id = [{"stop_token_ids": [*ids]} for ids in [speaker.tokens(marker)] if len(ids) == 1]
        for stops in ({"stop_words": [closing]}, {"stop_words": [marker]}, *by_id):
            chunk, _ = speaker.say("Hm.", "Lima.", [], **stops)
            assert (chunk.parts, chunk.text.endswith("Hm.")) == ((thought_part("Hm."),), True), stops
            chunk, _ = speaker.say("Hm.", "Lima.", [], include_stop_str_in_output=True, **stops)
            assert (chunk.parts, marker in chunk.text.partition("Hm.")[2]) == ((thought_part("Hm."),), True), stops


@pytest.mark.parametrize(
    ("name", "word"),
    [
        *((name, "<tool_call>") for name in ("hermes", "prompted", "qwen-xml", "glm")),
        *((name, "[TOOL_CALLS]") for name in ("mistral", "mistral-json")),
        ("gemma4", "<|tool_call>"),
        ("granite", "<|tool_call|>"),
        ("deepseek-v3.1", "<｜tool▁calls▁begin｜>"),
        ("deepseek-v4", "<｜DSML｜tool_calls>"),
        ("kimi-k2", "<|tool_calls_section_begin|>"),
        ("kimi-k3", "<|open|>tools<|sep|>"),
    ],
)
def test_a_stop_at_the_opening_of_calls_leaves_them_out_and_does_not_count_in_a_thought(speakers, name, word):
    speaker, thought = speakers(name), f"Use {word} now."
    for keep in (False, True):
        chunk, stop = speaker.say(thought, "I look.", ["a"], stop_words=[word], include_stop_str_in_output=keep)
        assert (chunk.parts, stop) == ((*speaker.thought(thought), content_part("I look.")), word)
        assert chunk.text.endswith(word) == keep


def test_a_marker_within_an_argument_is_no_stop(speakers):
    speaker, value = speakers("hermes"), "a <think> b"
    assert speaker.say("", "", [value], stop_words=["<think>"])[0].parts == (call(value),)


@pytest.mark.parametrize(
    ("name", "word", "is_named"),
    [
        ("qwen-xml", "</function>", True),
        ("qwen-xml", "</tool_call>", True),
        ("qwen-xml", "</parameter>", False),
        ("glm", "</tool_call>", True),
        ("gemma4", "<tool_call|>", True),
        ("deepseek-v3", "<｜tool▁call▁end｜>", True),
        ("deepseek-v3", "<｜tool▁calls▁end｜>", False),
        ("deepseek-v4", "</｜DSML｜invoke>", True),
        ("kimi-k2", "<|tool_call_end|>", True),
        ("kimi-k3", "<|close|>call<|sep|>", True),
        ("kimi-k3", "<|close|>tools<|sep|>", False),
        ("granite", "}", False),
    ],
)
def test_a_stop_at_the_closing_of_a_call_allows_one_whole_call(speakers, name, word, is_named):
    speaker = speakers(name)
    assert speaker.request(stop_words=[word]).sampling == speaker.request(parallel_tool_calls=not is_named).sampling
    assert speaker.say("Hm.", "", ["a"], stop_words=[word])[0].parts[-1] == call("a")


def test_without_a_thought_or_tools_an_answer_with_a_form_is_just_that(speaker):
    chunk, _ = speaker.say("", "[1]", [], guided_regex=r"\[1\]", tool_choice="none", allow_reasoning=False, **OFF)
    assert chunk.text == "[1]"


def test_special_tokens_and_a_kept_end_token_spoil_no_part(speaker):
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    end = speaker.tokenizer.decode([speaker.end], with_special=True)
    chunk, _ = speaker.say("Hm.", "", ["a"], before_calls=speaker.format.calls.cue, **shown)
    assert (chunk.parts, chunk.text.endswith(end)) == ((*speaker.thought("Hm."), call("a")), True)
    chunk, _ = speaker.say(
        "Hm.", "[1]", [], guided_regex=r"\[1\]", tool_choice="none", reasoning_effort="high", **shown
    )
    assert (chunk.parts, chunk.text.endswith(end)) == ((*speaker.thought("Hm."), content_part("[1]")), True)
    chunk, _ = speaker.say("Hm.", "Lima.", [], **shown)
    is_closed = speaker.format.name in ("granite", "kimi-k3")  # The end token then stands behind the text's frame.
    assert chunk.parts == (*speaker.thought("Hm."), content_part("Lima." if is_closed else f"Lima.{end}"))
    assert chunk.text.endswith(end)
