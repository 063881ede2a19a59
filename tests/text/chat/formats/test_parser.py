import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.answers import NAME, read_answer, written_answer
from triton_ssd.text.chat.formats import catalog
from triton_ssd.text.chat.formats.declaration import THINK
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.parser import AnswerParser

HERMES, LLAMA3 = catalog.HERMES.calls, catalog.LLAMA3.calls
ARGUMENTS = r'{"code": "}\n</tool_call> {\"name\": \"x\", \"arguments\": ", "more": {"a": {}}}'
CALL = f'<tool_call>\n{{"name": "run", "arguments": {ARGUMENTS}}}\n</tool_call>'
OTHER = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "run", "parameters": {ARGUMENTS}}}'
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|><|start|>assistant"
CASES = [
    (None, " plain <tool_call> text\n", ("", " plain <tool_call> text\n", [], False)),
    (None, "<think>\nHm <b>.\n</think>\n\nYes <think>", ("Hm <b>.", "Yes <think>", [], False)),
    (None, "<think>\n\n</think>\n\nYes", ("", "Yes", [], False)),
    (None, "<think>cut </thi", ("cut </thi", "", [], False)),
    (None, "<thin", ("", "<thin", [], False)),
    (HERMES, "a < b, <tool \n", ("", "a < b, <tool \n", [], False)),
    (HERMES, CALL, ("", "", [("run", ARGUMENTS)], True)),
    (HERMES, f"I look.\n\n{CALL}\n{OTHER}\n", ("", "I look.", [("run", ARGUMENTS), ("wait", "{}")], True)),
    (HERMES, f"<think>Use <tool_call>?</think>\n\n{OTHER}", ("Use <tool_call>?", "", [("wait", "{}")], True)),
    (HERMES, CALL[:50], ("", "", [("run", ARGUMENTS[:9])], False)),
    (HERMES, f"{OTHER}\n<tool_call>\n{{", ("", "", [("wait", "{}")], True)),
    (LLAMA3, LLAMA_CALL, ("", "", [("run", ARGUMENTS)], True)),
    (LLAMA3, '{"type": "function", ' + LLAMA_CALL[1:], ("", "", [("run", ARGUMENTS)], True)),
    (LLAMA3, LLAMA_CALL[:36], ("", "", [("run", ARGUMENTS[:6])], False)),
    (LLAMA3, '{"names": 1}', ("", '{"names": 1}', [], False)),
    (LLAMA3, f"See {LLAMA_CALL}", ("", f"See {LLAMA_CALL}", [], False)),
]


def read(syntax, pieces, thinks=True):
    return read_answer(Layout(THINK if thinks else None, calls=syntax), pieces)


@pytest.mark.parametrize(("syntax", "text", "expected"), CASES)
def test_the_parts_are_the_same_wherever_the_text_is_cut(syntax, text, expected):
    cuts = [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]
    assert [read(syntax, pieces) for pieces in cuts] == [expected] * len(cuts)


@given(
    st.sampled_from([None, HERMES, LLAMA3]),
    st.lists(st.sampled_from(["<think>", "</think>", "<", "\n", " ", "a", "}", OTHER, LLAMA_CALL, "<tool_call"])),
)
def test_any_text_reads_the_same_whole_and_by_character(syntax, fragments):
    text = "".join(fragments)
    assert read(syntax, [*text, ""]) == read(syntax, [text])


@pytest.mark.parametrize("own", catalog.FORMATS.values(), ids=catalog.FORMATS)
def test_a_call_that_is_cut_short_has_its_whole_name_and_adds_no_text(own):
    layout, text = Layout(own.thought, own.frame, own.calls), written_answer(own, "Hm.", "", ["Lima"])
    for length in range(text.index(NAME), len(text) + 1):
        answer = read_answer(layout, [text[:length]])
        assert (answer.thought, answer.content) == ("Hm.", "")
        assert [name for name, _ in answer.calls] in ([], [NAME])


def test_text_and_arguments_come_before_the_answer_ends():
    reader = AnswerParser(Layout(THINK, calls=HERMES))
    assert [part.text for part in reader.read("Sure, I", last=False)] == ["Sure, I"]
    assert [part.text for part in reader.read(CALL[:50], last=False)] == ["run", ARGUMENTS[:9]]


def test_a_thought_stays_in_the_content_unless_it_is_to_be_kept_apart():
    assert read(None, ["<think>a</think>b"], thinks=False) == ("", "<think>a</think>b", [], False)


@pytest.mark.parametrize(
    ("name", "start", "text", "thought", "content"),
    [
        ("glm", Start.BEFORE_TEXT, "\n  Lima.", "", "  Lima."),
        ("glm", Start.BEFORE_TEXT, "\n<think>Hm.</think>\nLima.", "Hm.", "Lima."),
        ("hermes", Start.BEFORE_THOUGHT, "<think>Hm.</think>\n</think>\nIt is </think>", "Hm.", "It is </think>"),
        ("hermes", Start.IN_THOUGHT, "Hm.</think>\n</think> ends it.", "Hm.", "</think> ends it."),
        ("hermes", Start.IN_THOUGHT, "Hm.</think>\n</think>", "Hm.", "</think>"),
        ("glm", Start.IN_TEXT, "\n<think>Hm.", "", "\n<think>Hm."),
        ("granite", Start.BEFORE_THOUGHT, "<think>Hm.</think><response>Lima.</response>", "Hm.", "Lima."),
        ("granite", Start.BEFORE_THOUGHT, "<response>Lima.</response>", "", "<response>Lima.</response>"),
        ("granite", Start.IN_THOUGHT, "Hm.</think><response>a</response> b</response>", "Hm.", "a</response> b"),
        ("harmony", Start.BEFORE_THOUGHT, f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", "a\n\nb", "c"),
        ("harmony", Start.BEFORE_THOUGHT, f"<|channel|>commentary<|message|>a{NEXT}{FINAL}b", "", "a\n\nb"),
        ("harmony", Start.IN_THOUGHT, "a<|end|>", "a", ""),
        ("harmony", Start.IN_THOUGHT, f"a{NEXT}<|channel|>fin", "a", ""),
        ("harmony", Start.IN_THOUGHT, f"a{NEXT}<|channel|>new<|message|>b", "a", "<|channel|>new<|message|>b"),
        ("harmony", Start.IN_TEXT, f"a{NEXT}<|channel|>new<|message|>b", "", f"a{NEXT}<|channel|>new<|message|>b"),
    ],
)
def test_known_markers_go_and_others_stay(name, start, text, thought, content):
    layout = Layout(catalog.FORMATS[name].thought, catalog.FORMATS[name].frame, start=start)
    for pieces in ([text], [*text, ""]):
        assert read_answer(layout, pieces) == (thought, content, [], False)


@pytest.mark.parametrize("opening", ["<|tool_call|>", "<tool_call>"])
def test_granite_opens_its_calls_in_two_ways(opening):
    text = opening + '[{"name": "wait", "arguments": {}}]'
    assert read(catalog.GRANITE.calls, [*text, ""]) == ("", "", [("wait", "{}")], True)
