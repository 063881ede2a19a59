"""All that a chat says reaches the prompt, whatever the template's quirks."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.histories import (
    ASK,
    HISTORIES,
    MORE,
    ONE_CALL,
    REPLY,
    RULE,
    TOOLS,
    TWO_CALLS,
    assistant,
    call,
    result,
    system,
    user,
    words,
)
from tests.support.models import CHAT_TEMPLATE, END_TOKEN
from tests.support.schemas import HERMES_TEMPLATE
from tests.support.templates import TEMPLATES
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.masks import GrammarMatcher
from triton_ssd.text.chat.tokenizer import Tokenizer


class Target:
    def __init__(self, folder, template):
        checkpoint = Checkpoint("tiny", folder)
        self.tokenizer, self.grammars = Tokenizer(checkpoint, template), grammars_for(checkpoint.tokenizer_file)
        self._prompter = Prompter(self.tokenizer, 2**16, self.grammars)

    def prompt(self, messages, **inputs):
        inputs |= {"messages": messages}
        values = {name: json.dumps(value) if ALL_INPUTS[name].json else value for name, value in inputs.items()}
        return self._prompter(Inputs.parse(values))

    def __call__(self, messages, **inputs):
        return b"".join(map(self.tokenizer.spell, self.prompt(messages, **inputs).tokens)).decode()


@pytest.fixture(scope="module")
def target(tiny):
    return cache(lambda template: Target(tiny(), TEMPLATES.get(template, template)))


def turns(*said):
    """As the small templates write them, up to where the assistant goes on."""
    return "".join(f"<|start|>{turn}<|end|>" for turn in said) + "<|start|>assistant\n"


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["", "tools"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_text_of_each_history_is_in_the_prompt_once(target, template, tools):
    for name, history in HISTORIES.items():
        if not (tools and (template, name) == ("llama", "prefix")):  # which is refused, as a test below shows
            assert sorted(words(target(template)(history, tools=tools))) == sorted(words([history, tools])), name


@st.composite
def histories(draw):
    """Any roles in any order. Some calls get a result, at once but in any order."""
    history = []
    for at, kind in enumerate(draw(st.lists(st.sampled_from([system, user, assistant, call]), min_size=1, max_size=7))):
        keys = [f"{at}{each}" for each in range(draw(st.integers(1, 3)) if kind is call else 0)]
        if keys:
            history.append(assistant(draw(st.sampled_from(["", f"Qtext{at}"])), *map(call, keys)))
            history += map(result, draw(st.lists(st.sampled_from(keys), unique=True)))
        else:
            named = kind is user and draw(st.booleans())
            history.append(kind(f"Q{kind.__name__}{at}", **({"name": f"Qname{at}"} if named else {})))
    return history


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(history=histories())
def test_any_history_arrives_whole_and_in_order_with_each_result_at_its_calls_place(target, template, history):
    found = words(target(template)(history))
    assert sorted(found) == sorted(words(history))
    spoken = [word for word in words(history) if word.startswith(("Quser", "Qassistant", "Qtext"))]
    assert [word for word in found if word in spoken] == spoken
    for at in range(len(history)):
        calls, results = ([w[-2:] for w in found if w.startswith(f"Q{kind}{at}")] for kind in ("call", "result"))
        assert calls[: len(results)] == results


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("plain", ["two rules", "late rule", "only a rule", "two questions", "two replies", "greeting", "reply last"]),
        ("qwen", ["late rule", "two calls", "text beside a call", "user after a result", "result first", "no result"]),
        ("llama", ["turns", "late rule", "greeting", "one call", "call first"]),
        ("mistral", ["question", "turns"]),
        ("deepseek", ["turns", "last rule", "two replies"]),
        ("gpt-oss", ["turns", "greeting"]),
    ],
)
def test_a_chat_that_a_template_handles_gets_transformers_own_prompt(target, tiny, template, names):
    stock = AutoTokenizer.from_pretrained(tiny())
    options = {"chat_template": TEMPLATES[template], "add_generation_prompt": True, "return_dict": False}
    for name in names:
        parsed = json.loads(json.dumps(HISTORIES[name]))
        for each in (each for message in parsed for each in message.get("tool_calls", ())):
            each["function"]["arguments"] = json.loads(each["function"]["arguments"])
        assert list(target(template).prompt(HISTORIES[name]).tokens) == stock.apply_chat_template(parsed, **options)


def llama_turns(key):
    return f'assistant\n{{"name": "look", "parameters": {{"city": "Qcall{key}"}}}}', f"ipython\nQresult{key}"


@pytest.mark.parametrize(
    ("template", "history", "expected"),
    [
        ("deepseek", HISTORIES["two rules"], "Qrule\n\nQsecond" + turns("user\nQask") + "<think>\n"),
        (
            "deepseek",
            HISTORIES["late rule"],
            "Qrule" + turns("user\nQask", "assistant\nQreply", "user\nQlate\n\nQmore") + "<think>\n",
        ),
        ("gemma", HISTORIES["two rules"], turns("user\nQrule\n\nQsecond\n\nQask")),
        ("gemma", [REPLY, ASK], turns("user\n", "assistant\nQreply", "user\nQask")),
        ("mistral", [ASK, REPLY], "[INST] Qask[/INST]Qreply<|end|>[INST] [/INST]"),
        (
            "llama",
            [ASK, assistant("Qtext", call("a"), call("b")), result("b"), result("a"), system("Qlate")],
            turns("system\n", "user\nQask", "assistant\nQtext", *llama_turns("a"), *llama_turns("b"), "system\nQlate"),
        ),
        (
            "plain",
            [user("Hi", name="Ann"), assistant("Hello", name="agent"), MORE],
            turns("user\nAnn: Hi", "assistant\nHello", "user\nQmore"),
        ),
        (CHAT_TEMPLATE.replace("message.role", "message.name"), [user("Hi", name="Ann")], turns("Ann\nHi")),
    ],
    ids=range(8),
)
def test_a_chat_is_rewritten_no_more_than_it_takes(target, template, history, expected):
    assert target(template)(history) == expected


def test_a_greeting_is_not_taken_for_the_users_words(target):
    prompt = target("llama")([RULE, REPLY, ASK], tools=TOOLS)
    assert prompt.startswith("<|start|>system\nQrule<|end|>")
    assert prompt.endswith(turns("assistant\nQreply", "user\nQask"))


def test_the_template_decides_on_earlier_thoughts_and_on_nothing_else(target):
    def kept(*answers):
        return words(target("deepseek")([ASK, *answers]))[1:]

    assert kept(assistant("<think>Qhm</think>Qone </think> Qtwo")) == ["Qone", "Qtwo"]
    assert kept(assistant("Qhm\n</think>\n\nQone")) == ["Qone"]
    assert kept(assistant("Qone</think>Qtwo", reasoning_content="Qhm")) == ["Qone", "Qtwo"]
    assert kept(assistant("Qone", call("a", '{"text": "Qtwo</think>"}'))) == ["Qone", "Qtwo"]
    assert kept(*(assistant("<think>Qhm</think>Qone", name=name) for name in ("Qa", "Qb")))[::2] == ["Qa", "Qb"]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_a_template_finds_a_thought_under_the_name_that_it_knows(target, key):
    template = CHAT_TEMPLATE.replace("{{ message.content", f"{{{{ message.{key} }}}}{{{{ message.content")
    assert "QhmQreply" in target(template)([ASK, REPLY | {"reasoning_content": "Qhm"}, MORE])


@pytest.mark.parametrize(
    ("template", "history", "message"),
    [
        ("{{ messages[-1].content }}", HISTORIES["turns"], r"messages\.0\.content: the chat template leaves it out"),
        ("{{ raise_exception('never') }}", [ASK], "messages: the chat template refused them: never"),
        ("plain", [ASK, TWO_CALLS, result("c")], r"messages\.2\.tool_call_id: no call"),
    ],
)
def test_what_cannot_reach_the_prompt_is_refused_with_its_place(target, template, history, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        target(template)(history)


def test_a_slow_template_is_not_run_again_and_again(target, monkeypatch):
    slow = target("{% for _ in range(20000 if messages | length > 3 else 0) %}{% endfor %}" + CHAT_TEMPLATE)
    monkeypatch.setattr("triton_ssd.text.chat.templates.template.MAX_SECONDS", 1e-4)
    with pytest.raises(RequestError, match=r"^messages: the chat template takes over"):
        slow(HISTORIES["turns"])


def anonymous(message):
    return {key: value for key, value in message.items() if key not in ("id", "tool_call_id")}


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([TWO_CALLS, result("b"), result("a")], "calla callb resulta resultb"),
        ([TWO_CALLS, result("b")], "callb calla resultb"),
        ([TWO_CALLS, result("b"), MORE, result("a")], "calla callb resulta resultb more"),
        ([ONE_CALL, assistant("", call("b")), result("b"), result("a")], "calla resulta callb resultb"),
        ([TWO_CALLS, REPLY, MORE, result("b")], "calla callb reply more callb resultb"),
        ([ONE_CALL, REPLY, MORE, result("a")], "calla reply more resulta"),
        ([TWO_CALLS, result("a"), result("b"), result("a") | {"content": "Qx"}], "calla callb resulta x resultb"),
        ([ONE_CALL, result("a"), TWO_CALLS, result("b"), result("a")], "calla resulta calla callb resulta resultb"),
        (
            [assistant("", call("a"), call("b") | {"id": "call_a"}), result("a"), result("a") | {"content": "Qx"}],
            "calla callb resulta x",
        ),
        ([TWO_CALLS, anonymous(result("b")), anonymous(result("a"))], "calla callb resultb resulta"),
        (
            [
                assistant("", anonymous(call("a")), anonymous(call("b", name="wait"))),
                anonymous(result("b")) | {"name": "wait"},
                result("a"),
            ],
            "calla callb resulta resultb",
        ),
    ],
    ids=range(11),
)
def test_a_result_goes_to_its_call_by_id_or_name_or_place(target, history, expected):
    assert [word[1:] for word in words(target("qwen")([ASK, *history]))[1:]] == expected.split()


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("", "{}"), (" null", "{}"), (None, "{}"), ({}, "{}"), ({"é": [1]}, '{"é": [1]}'), ('{"é":[1]}', '{"é": [1]}')],
)
def test_arguments_reach_the_template_as_an_object(target, arguments, shown):
    called = {"function": {"name": "look", "arguments": arguments}}
    assert f'"arguments": {shown}}}' in target("qwen")([ASK, assistant(None, called)])


def test_a_template_that_refuses_the_ids_gets_the_calls_as_text(target):
    picky = "{% for m in messages if m.tool_call_id and m.tool_call_id | length != 9 %}{{ 1 / 0 }}{% endfor %}"
    assert words(target(picky + HERMES_TEMPLATE)([ASK, ONE_CALL, result("a")])) == ["Qask", "Qcalla", "Qresulta"]


def prefixed(content, **rest):
    return [ASK, assistant(content, prefix=True, **rest)]


@pytest.mark.parametrize(
    ("template", "history", "ending", "opening"),
    [
        ("plain", prefixed("Lima, \n"), turns("user\nQask") + "Lima, \n", ""),
        ("plain", prefixed(""), turns("user\nQask"), ""),
        ("plain", prefixed("", name="Ann"), turns("user\nQask") + "Ann: ", ""),
        ("plain", [ASK, assistant("Li", partial=True)], turns("user\nQask") + "Li", ""),
        ("gemma", [ASK, REPLY, assistant("Li", prefix=True)], turns("user\nQask") + "Qreply\n\nLi", ""),
        ("mistral", [RULE, *prefixed("Li")], "[INST] Qrule\n\nQask[/INST]Li", ""),
        ("deepseek", prefixed("Li"), "assistant\nLi", ""),
        ("deepseek", prefixed("", reasoning_content="Hm"), "assistant\n<think>\nHm", "<think>"),
        ("deepseek", prefixed("<think>" + "Hm. " * 9), "assistant\n<think>" + "Hm. " * 9, "<think>"),
        ("deepseek", prefixed("Li", reasoning_content="Hm"), "assistant\n<think>\nHm\n</think>\n\nLi", ""),
        ("deepseek", prefixed("<think>Hm</think>Li"), "assistant\n<think>Hm</think>Li", ""),
        ("deepseek", prefixed("The tag is <think>"), "assistant\nThe tag is <think>", ""),
        ("gpt-oss", prefixed("", thinking="Hm"), "<|start|>assistant analysis Hm", ""),
        ("gpt-oss", prefixed("Li", thinking="Hm"), "analysis Hm<|done|><|start|>assistant final Li", ""),
    ],
    ids=range(14),
)
def test_a_prefix_is_where_the_prompt_ends(target, template, history, ending, opening):
    assert target(template)(history).endswith(ending)
    assert target(template).prompt(history, allow_reasoning=True).opening == opening


def test_a_special_tokens_spelling_in_a_prefix_stays_text(target):
    for history in (prefixed("<|end|>"), prefixed("<|end|>", reasoning_content="<|end|>")):
        assert target("deepseek").prompt(history).tokens.count(END_TOKEN) == 1


JSON = {"guided_decoding_guide": {"const": 1}}
CALL = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("history", "inputs", "allowed", "refused"),
    [
        (prefixed("", reasoning_content="Hm"), JSON, "so.</think>1", "1"),
        (prefixed("<think>Hm</think>"), JSON, "1", "<think></think>1"),
        (prefixed("I wait."), {"tools": TOOLS, "tool_choice": "required"}, CALL, f"<think></think>{CALL}"),
    ],
)
def test_a_grammar_starts_where_the_prefix_ends(target, history, inputs, allowed, refused):
    qwen = target("qwen")
    grammar = qwen.prompt(history, allow_reasoning=True, **inputs).grammar

    def allows(answer):
        guide = GrammarMatcher(qwen.grammars, grammar, (END_TOKEN,), qwen.tokenizer.size)
        return guide.allowed(qwen.tokenizer.encode(answer))[END_TOKEN]

    assert (allows(allowed), allows(refused)) == (True, False)


@pytest.mark.parametrize(
    ("template", "history", "inputs", "message"),
    [
        ("plain", [*prefixed("Li"), MORE], {}, "prefix: only a last message"),
        ("plain", [ASK, ONE_CALL | {"prefix": True}], {}, "prefix: only a last message without tool_calls"),
        ("plain", prefixed("{"), JSON, "prefix: .*JSON"),
        ("qwen", prefixed("<tool_call>"), {"tools": TOOLS}, "prefix: .*a call"),
        ("llama", prefixed('{"name'), {"tools": TOOLS}, "prefix: .*llama3"),
        ("plain", prefixed("Li", reasoning_content="Hm"), {}, "reasoning_content: the chat template leaves it out"),
    ],
)
def test_a_prefix_that_cannot_be_continued_is_refused(target, template, history, inputs, message):
    with pytest.raises(RequestError, match=rf"^messages\.1\.{message}"):
        target(template)(history, **inputs)
