"""A model that knows tools gets its own template's prompt, and a loop of calls stays in its own format."""

import json
import re
from collections import Counter
from functools import cache
from itertools import product

import pytest
from transformers import AutoTokenizer

from tests.support.histories import (
    ASK,
    HISTORIES,
    MORE,
    ONE_CALL,
    RULE,
    TOOLS,
    TWO_CALLS,
    assistant,
    call,
    result,
    words,
)
from tests.support.real_templates import FAMILIES, Family, Vocabulary, real_template, template_names, write_tokenizer
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download, find_model
from triton_ssd.errors import RequestError
from triton_ssd.serve.gateway.completions.bodies import ChatBody
from triton_ssd.serve.gateway.messages.body import CountBody
from triton_ssd.serve.gateway.responses.body import ResponsesBody
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind
from triton_ssd.text.chat.formats.writer import Call, write_calls, write_preamble
from triton_ssd.text.chat.tokenizer import Tokenizer

pytestmark = pytest.mark.real_models

OWN = [name for name, family in FAMILIES.items() if family.format != "prompted"]
THINKERS = ["qwen3", "smollm3", "glm-4.7", "gemma-4", "gpt-oss", "ministral-3", "deepseek-v4", "kimi-k3"]
# A thought is no word that must come through, since the template decides on it.
LOOP = [
    *(RULE, ASK, assistant("Qtext", call("a"), call("b"), reasoning_content="First."), result("a"), result("b")),
    *(assistant("", call("c"), reasoning_content="Second."), result("c")),
]
ANSWERED = [*LOOP, assistant("Qreply", reasoning_content="Third."), MORE]
# One is in the order of a client that sorts its keys, and leaves out all that it may.
ODD_TOOLS = [
    {"function": {"description": "Qlook", "name": "look", "parameters": {"properties": {}}}, "type": "function"},
    {"type": "function", "function": {"name": "wait"}},
]


class Target:
    def __init__(self, checkpoint, template=None, stock=None):
        self.tokenizer, self._template = Tokenizer(checkpoint, template), template
        self.format, self._stock = self.tokenizer.format, stock or AutoTokenizer.from_pretrained(checkpoint.folder)

    def prompt(self, messages, **inputs):
        inputs = {"messages": messages, "tools": TOOLS, "max_tokens": 0, "allow_reasoning": True} | inputs
        values = {name: json.dumps(value) if ALL_INPUTS[name].json else value for name, value in inputs.items()}
        return Prompter(self.tokenizer, 2**16)(Inputs.parse(values))

    def tokens(self, messages, **inputs):
        return list(self.prompt(messages, **inputs).tokens)

    def text(self, messages, **inputs):
        return self._stock.decode(self.tokens(messages, **inputs))

    def from_transformers(self, messages, tools=TOOLS, **variables):
        """Its tokens, or None if it fails or loses a word however the messages are shaped."""
        options = {"chat_template": self._template, "add_generation_prompt": True, "tokenize": False}
        texts = []
        for key, arguments in product(("reasoning_content", "thinking", "parts"), (json.loads, str)):
            shaped = [shape(message, key, arguments) for message in messages]
            try:
                texts.append(self._stock.apply_chat_template(shaped, tools, **options, **variables))
            except Exception:  # A template may raise anything.
                continue
        whole = [text for text in texts if {*words(text)} >= {*words([messages, tools])} and "'thinking':" not in text]
        best = max(whole, key=lambda text: len(re.findall(r"First\.|Second\.|Third\.", text)), default=None)
        return best and self._stock.encode(best, add_special_tokens=False)


def shape(message, thought_key, arguments):
    message = json.loads(json.dumps(message))
    for each in message.get("tool_calls", ()):
        each["function"]["arguments"] = arguments(each["function"]["arguments"])
    if not (thought := message.pop("reasoning_content", None)):
        return message
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
    return message | ({"content": parts} if thought_key == "parts" else {thought_key: thought})


def with_ids(history, **ids):
    return json.loads(re.sub(r"call_([a-c])", lambda found: ids[found[1]], json.dumps(history)))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    @cache
    def of(family, kind=None):
        return Target(Checkpoint("real", write_tokenizer(tmp_path_factory.mktemp("family"), family, kind)))

    return of


NAMED = re.compile("qwen|qwq|gpt-?oss|gemma-?4|mistral|granite|smollm3|glm|deepseek|kimi|hermes|llama-?3", re.I)
TWO_ROUNDS = [ASK, ONE_CALL, result("a"), assistant("", call("c"), reasoning_content="Second."), result("c")]
CHATS = {"first turn": [RULE, ASK], "two rounds": TWO_ROUNDS, "loop": LOOP, "answered": ANSWERED}
# Where Transformers fails or loses a word, by format. All other chats must be compared.
LOSSY = {"llama3": {"loop", "answered"}, "harmony": {"loop", "answered"}, "mistral-json": {"loop", "answered"}}
NO_CALLS = re.compile("smollm3|granite-3|Kimi-K2-|deepseekv3_v3|R1-Distill-Llama|r1_distill")
NO_TEXT = re.compile(r"Hermes|Small-3\.2|trl-deepseekv3$|llama-cpp-deepseek")


def test_every_template_of_the_families_gives_transformers_own_tokens(tmp_path):
    vocabularies = [family.vocabulary for family in FAMILIES.values()]
    tokens = {token: None for each in vocabularies for token in f"{each.turns} {each.markers}".split()}
    folder = write_tokenizer(tmp_path, Family("trl-qwen3", "", Vocabulary(" ".join(tokens), bos="<s>")))
    stock, compared = AutoTokenizer.from_pretrained(folder), Counter()
    for name in filter(NAMED.search, template_names()):
        real = Target(Checkpoint("real", folder), real_template(name), stock)
        if real.format.prompted:
            continue
        # These DeepSeek templates list no tools, so a user of Transformers sends none.
        tools = [] if real.format.name in ("deepseek-v3", "deepseek-v3.1") else TOOLS
        ids = {key: f"functions.look:{at}" if real.format.calls.id else key * 9 for at, key in enumerate("abc")}
        if name == "moonshotai-Kimi-K2":  # It numbers the calls of each turn anew.
            ids["c"] = ids["a"]
        lossy = (
            {*CHATS} - {"first turn"} if NO_CALLS.search(name) else {"loop", "answered"} if NO_TEXT.search(name) else ()
        )
        for chat, history in CHATS.items():
            history = with_ids(history, **ids)
            if expected := real.from_transformers(history, tools or None):
                assert real.tokens(history, tools=tools) == expected, (name, chat)
                compared[real.format.name] += 1
            else:
                assert chat in {*lossy, *LOSSY.get(real.format.name, ())}, (name, chat)
                assert {*words(real.text(history, tools=tools))} == {*words([history, tools])}, (name, chat)
    assert compared.keys() == {FAMILIES[name].format for name in OWN}


@pytest.mark.parametrize("family", ["qwen3", "smollm3", "qwen3-coder", "gemma-4", "mistral-nemo", "granite-3.3"])
def test_a_tool_reaches_the_template_as_it_was_sent(target, family):
    assert target(family).tokens([ASK], tools=ODD_TOOLS) == target(family).from_transformers([ASK], ODD_TOOLS)


def test_a_tool_is_filled_in_for_a_template_that_needs_it(target):
    assert target("gpt-oss").from_transformers([ASK], ODD_TOOLS) is None
    assert "type wait = () => any;" in target("gpt-oss").text([ASK], tools=ODD_TOOLS)


def test_the_three_apis_send_the_same_loop():
    def inputs(chat):
        generation = chat.generation()
        (prompt,) = generation.prompts
        return Inputs.parse(
            {"messages": json.dumps(prompt["messages"]), "tools": json.dumps(generation.inputs["tools"])}
        )

    blocks, items = [], []
    for message in ANSWERED[1:]:
        text, calls = message["content"], message.get("tool_calls", ())
        if message["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
            blocks.append({"role": "user", "content": [block]})
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": text})
            continue
        blocks.append({"role": message["role"], "content": (content := [])})
        if thought := message.get("reasoning_content"):
            content.append({"type": "thinking", "thinking": thought, "signature": "x"})
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        if text:
            content.append({"type": "text", "text": text})
            items.append({"type": "message", "role": message["role"], "content": text})
        for each in calls:
            function = each["function"]
            content.append(
                {"type": "tool_use", "id": each["id"], "name": "look", "input": json.loads(function["arguments"])}
            )
            items.append({"type": "function_call", "call_id": each["id"], **function})
    functions = [tool["function"] for tool in TOOLS]
    schemas = [
        {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
        for each in functions
    ]
    flat = [{"type": "function", **each} for each in functions]
    nulls = [message | {"content": message["content"] or None} for message in ANSWERED]
    bodies = [
        ChatBody.of({"messages": nulls, "tools": TOOLS}),
        CountBody.of({"system": "Qrule", "messages": blocks, "tools": schemas}).translated(),
        ResponsesBody.of({"instructions": "Qrule", "input": items, "tools": flat}).translated(None),
    ]
    for sent in map(inputs, bodies):
        assert (sent.messages, json.dumps(sent.tools)) == (ANSWERED, json.dumps(TOOLS))


def read_calls(real, text):
    """The cities of the calls in a prompt, as the format's own parser finds them."""
    calls, cities = real.format.calls, []
    starts = "|".join(re.escape(each.partition("$name")[0]) for each in calls.each.opening)
    for found in re.finditer(f"(?:{starts})look", text):
        parts = AnswerParser(Layout(calls=calls)).read(calls.section.opening[0] + text[found.start() :], last=True)
        kinds = [part.kind for part in parts]
        end = kinds.index(Kind.CALL, kinds.index(Kind.CALL) + 1) if kinds.count(Kind.CALL) > 1 else None
        cities += words("".join(part.text for part in parts[:end] if part.kind is Kind.ARGUMENTS))
    return set(cities)


@pytest.mark.parametrize("family", OWN)
def test_any_history_arrives_whole_and_in_the_familys_own_format(target, family):
    real, source = target(family), real_template(FAMILIES[family].template)
    odd = [ASK, assistant("", call("a", '["Qcalla"]')), result("a"), assistant(""), MORE]
    apart = [ASK, assistant("Qtext"), ONE_CALL, result("a"), assistant("Qreply"), MORE]
    for name, history in (HISTORIES | CHATS | {"no object": odd, "text apart": apart}).items():
        if (family, name) == ("llama-3.1", "prefix"):  # which is refused
            continue
        text = real.text(history)
        assert Counter(word for word in words(text) if word in words(history)) == Counter(words(history)), name
        has_tags = "<tool_response>" in source or family == "smollm3"  # Its tokenizer has them, and it needs them.
        assert has_tags or "<tool_response>" not in text, name
        assert ("You can call these functions" in text) == (family in ("deepseek-r1", "deepseek-v3.1")), name
        if name != "no object":
            assert read_calls(real, text) >= {word for word in words(history) if word.startswith("Qcall")}, name


HERMES_CALL = '<tool_call>\n{"name": "look", "arguments": {"city": "Qcall%s"}}\n</tool_call>'
WITH_TEXT = [ASK, assistant("Qtext", call("a"), reasoning_content="First."), result("a")]


@pytest.mark.parametrize(
    ("family", "history", "expected"),
    [
        (
            "smollm3",
            LOOP[:5],
            f"\nQtext\n{HERMES_CALL % 'a'}\n{HERMES_CALL % 'b'}<|im_end|>\n<|im_start|>user\n<tool_response>\nQresulta",
        ),
        ("smollm3", WITH_TEXT, "assistant\n<think>First.</think>\nQtext\n<tool_call>"),
        (
            "granite-3.3",
            [ASK, ONE_CALL, result("a")],
            '<|end_of_role|><tool_call>[{"name": "look", "arguments": {"city": "Qcalla"}}]<|end_of_text|>\n'
            "<|start_of_role|>tool<|end_of_role|>Qresulta",
        ),
        ("mistral-nemo", WITH_TEXT, '[/INST]Qtext[TOOL_CALLS][{"name": "look"'),
        ("ministral-3", WITH_TEXT, '[/INST][THINK]First.[/THINK]Qtext[TOOL_CALLS]look[ARGS]{"city": "Qcalla"}</s>'),
        ("ministral-3", [*WITH_TEXT, MORE], "Qresulta[/TOOL_RESULTS] </s>[INST]Qmore[/INST]"),
        (
            "gpt-oss",
            WITH_TEXT,
            "analysis<|message|>First.<|end|><|start|>assistant<|channel|>commentary<|message|>Qtext<|end|>"
            "<|start|>assistant to=functions.look",
        ),
        ("gpt-oss", [result("a"), ASK], "<|start|>user<|message|>A tool has returned:\nQresulta<|end|>"),
        ("gemma-4", WITH_TEXT, "First.\n<channel|>Qtext<|tool_call>call:look{"),
        (
            "gemma-4",
            [ASK, {**ONE_CALL, "tool_calls": [{"function": call("a")["function"]}]}, result("a")],
            "response:look{",
        ),
        ("deepseek-v3.1", [ASK], "<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>{"),
        (
            "qwen3-coder",
            HISTORIES["arguments cut short"],
            '<parameter=invalid_arguments>\n{"city": "Qcut\n</parameter>',
        ),
    ],
    ids=range(12),
)
def test_what_a_template_cannot_render_is_written_as_the_model_writes_it(target, family, history, expected):
    assert expected in target(family).text(history)


@pytest.mark.parametrize(
    ("family", "pattern"), [("mistral-small-3.2", r"(?<=\])[a-z0-9]{9}(?=\[)"), ("kimi-k2", r"functions\.look:[0-9]")]
)
def test_a_result_has_its_calls_new_id(target, family, pattern):
    first, second, *of_results = re.findall(pattern, target(family).text([ASK, TWO_CALLS, result("b"), result("a")]))
    assert first != second and of_results == [first, second]


def test_kimis_own_template_gets_ids_that_count_through_the_chat(tmp_path):
    """The published one shows each id as it was sent."""
    template = real_template(FAMILIES["kimi-k2"].template).replace("{{ formatted_id }}", "{{ tool_call['id'] }}")
    real = Target(Checkpoint("real", write_tokenizer(tmp_path, "kimi-k2")), template)
    assert re.findall(r"functions\.look:([0-9])", real.text(LOOP)) == [*"010122"]


@pytest.mark.parametrize("family", ["smollm3", "gpt-oss", "ministral-3", "mistral-small-3.2", "granite-3.3", "kimi-k2"])
def test_the_prompt_of_a_round_starts_that_of_the_next(target, family):
    earlier, later = target(family).tokens(LOOP[:5]), target(family).tokens(LOOP)
    assert later[: len(earlier)] == earlier


@pytest.mark.parametrize(
    ("family", "begun", "closed"),
    [
        ("qwen3", "assistant\n<think>\nHm", "\n</think>\n\nLi"),
        ("smollm3", "assistant\n<think>\nHm", "\n</think>\n\nLi"),
        ("glm-4.7", "<|assistant|><think>Hm", "</think>Li"),
        ("gemma-4", "<|turn>model\n<|channel>thought\nHm", "\n<channel|>Li"),
        (
            "gpt-oss",
            "<|end|><|start|>assistant<|channel|>analysis<|message|>Hm",
            "<|end|><|start|>assistant<|channel|>final<|message|>Li",
        ),
        ("ministral-3", "[/INST][THINK]Hm", "[/THINK]Li"),
        ("kimi-k3", '"assistant"<|sep|><|open|>think<|sep|>Hm', "<|close|>think<|sep|><|open|>response<|sep|>Li"),
    ],
)
@pytest.mark.parametrize("effort", ["none", "high"])
def test_a_prefix_goes_on_between_the_targets_own_markers(target, family, begun, closed, effort):
    real = target(family, "special")
    raw = real.format.thought.opening[0] + begun.partition(real.format.thought.opening[0])[2]
    cases = [
        (assistant("", reasoning_content="Hm"), begun, Start.IN_THOUGHT),
        (assistant(raw), begun, Start.IN_THOUGHT),
        (assistant("Li", reasoning_content="Hm"), begun + closed, Start.IN_TEXT),
        (assistant(raw + closed), begun + closed, Start.IN_TEXT),
    ]
    for message, ending, start in cases:
        prompt = real.prompt([ASK, message | {"prefix": True}], reasoning_effort=effort)
        expected = real.tokenizer.encode(ending[ending.index(raw) :], add_special_tokens=False)
        assert (prompt.tokens[-len(expected) :], prompt.layout.start) == (expected, start)
        assert real.tokenizer.decode(prompt.tokens, with_special=True).endswith(ending)


@pytest.mark.parametrize("family", ["gpt-oss", "kimi-k3"])
def test_a_prefix_that_is_a_text_goes_on_within_its_frame(target, family):
    real = target(family)
    framed = real.format.frame.opening[0] + "Li"
    for content in ("Li", framed):
        prompt = real.prompt([ASK, assistant(content, prefix=True)])
        expected = real.tokenizer.encode(framed, add_special_tokens=False)
        assert (prompt.tokens[-len(expected) :], prompt.layout.start) == (expected, Start.IN_TEXT)


def as_written(chat_format, text, *calls):
    """An answer as Triton's ports give it."""
    thought, frame = chat_format.thought, chat_format.required_frame
    start = f"{thought.opening[0]}First.{thought.closing[0]}" if thought else ""
    if calls:
        return start + write_preamble(chat_format, text) + write_calls(chat_format.calls, calls)
    return start + (frame.opening[0] if frame else "") + text


@pytest.mark.parametrize("family", [*THINKERS, "mistral-nemo", "granite-3.1", "qwen3.6", "deepseek-v3.1", "kimi-k2"])
def test_an_answer_sent_back_with_its_markers_is_the_same_as_its_parts(target, granite, family):
    real = granite if family == "granite-3.1" else target(family, "special")
    thought = {"reasoning_content": "First."} if real.format.thought else {}
    done = {"role": "tool", "content": "Qresult"}
    parts = [ASK, assistant("Qtext", {"function": call("a")["function"]}, **thought), done]
    raw = [ASK, assistant(as_written(real.format, "Qtext", Call("look", {"city": "Qcalla"}))), done]
    assert real.tokens(raw) == real.tokens(parts)
    raw += [assistant(as_written(real.format, "Qreply")), MORE]
    assert real.tokens(raw) == real.tokens([*parts, assistant("Qreply", **thought), MORE])


@pytest.mark.parametrize(
    "content",
    [
        "Qone [TOOL_CALLS] Qtwo",
        'Qone[TOOL_CALLS]look[ARGS]{"city": "Qtwo',
        "Qone[TOOL_CALLS]look[ARGS]{} and Qtwo",
        "Qone[TOOL_CALLS]look[ARGS]{Qtwo}",
        "Qone `[/THINK]` Qtwo [TOOL_CALLS]",
    ],
)
def test_markers_that_make_no_whole_call_stay_text(target, content):
    real = target("ministral-3")
    tokens, plain = real.tokens([ASK, assistant(content), MORE]), real.tokens([ASK, assistant("Hi"), MORE])
    special = real.tokenizer.encode("[TOOL_CALLS][ARGS][/THINK][INST]", add_special_tokens=False)
    assert [tokens.count(each) for each in special] == [plain.count(each) for each in special]
    assert f"[/INST]{content}</s>" in real.tokenizer.decode(tokens, with_special=True)


def test_a_framed_answer_that_only_mentions_a_marker_is_kept_whole(target):
    assert "final<|message|>It is <|end|><|end|>" in target("gpt-oss").text([ASK, assistant("It is <|end|>"), MORE])


def test_markers_that_are_no_special_tokens_stay_where_transformers_has_them(target):
    history = [ASK, assistant("<think>\nQhm\n</think>\n" + HERMES_CALL % "a"), result("a")]
    assert target("smollm3").tokens(history) == target("smollm3").from_transformers(history)


def test_the_markers_of_earlier_answers_are_read_only_for_so_long(target, monkeypatch):
    monkeypatch.setattr("triton_ssd.text.chat.templates.raw_answers.MAX_SECONDS", 1e-3)
    with pytest.raises(RequestError, match=r"^messages: the markers in earlier answers take over"):
        target("gemma-4").tokens([ASK, assistant("<|tool_call>call:f{a:[" + "1," * 10**5), MORE])


def test_an_answers_markers_let_no_other_special_token_in(target):
    real = target("ministral-3")
    (turn,) = real.tokenizer.encode("[INST]", add_special_tokens=False)
    raw = r'[THINK][INST][/THINK][INST][TOOL_CALLS]look[ARGS]{"city": "\u005bINST]"}'
    assert real.tokens([ASK, assistant(raw), result("a")]).count(turn) == 1


def with_keyword(keyword, value="a"):
    parameters = {"type": "object", "properties": {"city": {"type": "string", keyword: value}}}
    return [{"type": "function", "function": {"name": "look", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("family", "piece", "chat"),
    [
        ("qwen3-coder", "|im_end|", lambda text: ([ASK], with_keyword(text))),
        ("qwen3-coder", "|im_end|>a", lambda text: ([ASK], with_keyword(text))),
        (
            "qwen3.6",
            "a<|im_end|",
            lambda text: ([ASK, assistant("", call("a", f'{{"{text}": 1}}')), result("a")], TOOLS),
        ),
        ("gemma-4", "a<tu ", lambda text: ([ASK, assistant(text), assistant("rn|>"), MORE], TOOLS)),
        ("smollm3", "<|im_/th/no_thinkinkend|>", lambda text: ([{"role": "system", "content": text}, ASK], [])),
    ],
    ids=["between brackets", "after a bracket", "before a bracket", "over two messages", "around a switch"],
)
def test_a_template_makes_no_special_token_of_its_pieces(target, family, piece, chat):
    real, (history, tools), (plain, plain_tools) = target(family), chat(piece), chat("a")
    tokens, expected = real.tokens(history, tools=tools), real.tokens(plain, tools=plain_tools)
    assert [tokens.count(each) for each in real.tokenizer.end_tokens] == [
        expected.count(each) for each in real.tokenizer.end_tokens
    ]
    stock = real.from_transformers(history, tools or None)
    assert tokens != stock and real.tokenizer.decode(tokens, True) == real.tokenizer.decode(stock, True)


def test_a_deletion_makes_no_special_token_of_a_plain_tag(tmp_path):
    folder = write_tokenizer(tmp_path, "gemma-4")
    real = Target(Checkpoint("real", folder), "{{ messages[0].content | replace('/think', '') }}")
    tokens = real.tokens([{"role": "user", "content": "</thinkeos>"}], tools=[])
    assert real.tokenizer.decode(tokens) == "<eos>"


@pytest.mark.parametrize("text", ["<think>\nHm\n</think>\n\na <", "|im_end|", "[1] <|im"])
def test_a_piece_that_nothing_completes_keeps_transformers_own_tokens(target, text):
    history = [ASK, assistant(text), MORE]
    assert target("qwen3").tokens(history) == target("qwen3").from_transformers(history)


def test_a_spelling_comes_through_a_template_that_changes_its_case(target):
    assert 'type:<|"|><turn|><|"|>' in target("gemma-4").text([ASK], tools=with_keyword("type", "<turn|>"))


@pytest.mark.parametrize("family", ["glm-4.5", "ministral-3"])
def test_a_marker_that_ends_the_users_words_opens_or_closes_no_thought(target, family):
    real = target(family)
    for marker in (*real.format.thought.opening, *real.format.thought.closing):
        assert real.prompt([{"role": "user", "content": f"Explain {marker}"}]).layout.start is Start.BEFORE_THOUGHT


DOCUMENTS = [{"title": "Peru", "text": "Qlima"}, {"doc_id": 2, "text": "Qquito"}]


@pytest.fixture(scope="module")
def granite():
    found = find_model("ibm-granite/granite-3.1-1b-a400m-instruct", None, with_tokenizer=True)
    return Target(download(found, weights=False))


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["", "tools"])
@pytest.mark.parametrize("history", [[ASK], [RULE, ASK]], ids=["", "system"])
def test_documents_give_transformers_own_tokens(target, granite, history, tools):
    for real in (granite, target("granite-3.3"), target("granite-4")):
        expected = real.from_transformers(history, tools or None, documents=DOCUMENTS)
        assert real.tokens(history, tools=tools, documents=DOCUMENTS) == expected
        assert "Qquito" in real.tokenizer.decode(expected)


def test_a_special_tokens_spelling_in_a_document_stays_text(granite):
    (end,) = granite.tokenizer.encode("<|end_of_text|>")
    with_end, plain = (granite.tokens([ASK], documents=[{"text": text}]) for text in ("a<|end_of_text|>", "a"))
    assert with_end.count(end) == plain.count(end) and "a<|end_of_text|><|end_of_text|>" in granite.tokenizer.decode(
        with_end, True
    )


def test_a_document_that_the_template_leaves_out_is_refused(target, granite):
    with pytest.raises(RequestError, match=r"^documents\.1: the chat template leaves it out; write it into a message"):
        granite.tokens([ASK], documents=[{"text": "a"}, {"content": "b"}])
    with pytest.raises(RequestError, match=r"^documents\.0: the chat template leaves it out"):
        target("mistral-nemo").tokens([ASK, MORE], documents=DOCUMENTS)
