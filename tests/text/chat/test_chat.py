"""From a chat with tools or a schema to its prompt and its grammar."""

import json
from queue import LifoQueue

import pytest

from tests.support.models import CHAT_TEMPLATE, END_TOKEN
from tests.support.schemas import (
    CLOCK,
    DIGIT,
    ENDLESS,
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    WEATHER,
    record,
    tool,
    write_tool_user,
)
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError, StartupError
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.masks import GrammarMatcher
from triton_ssd.text.chat.formats.catalog import HERMES
from triton_ssd.text.chat.formats.grammar import Form, Function, write_grammar
from triton_ssd.text.chat.formats.layout import Layout
from triton_ssd.text.chat.templates.files import read_template
from triton_ssd.text.chat.tokenizer import Tokenizer

ASK = [{"role": "user", "content": "Hi"}]
HEAD, ARGUMENTS = '{"name": "get_weather", ', '{"city": "Lima", "days": 2}'
CALL = f'<tool_call>\n{HEAD}"arguments": {ARGUMENTS}}}\n</tool_call>'
CLOCK_CALL = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
LLAMA_CALL = f'{HEAD}"parameters": {ARGUMENTS}}}'
TOOLS = {"tools": [WEATHER, CLOCK]}
JSON = {"guided_decoding_guide": record(a=DIGIT)}
THINKING = {"allow_reasoning": True}
BEGUN = THINKING | {"chat_template_kwargs": {"begin_thought": True}}


class Chat:
    def __init__(self, folder, template=None, tool_format="auto"):
        checkpoint = Checkpoint("tiny", folder)
        self.tokenizer = Tokenizer(checkpoint, template, tool_format=tool_format)
        self.format, self.grammars = self.tokenizer.format, grammars_for(checkpoint.tokenizer_file)
        self._prompter = Prompter(self.tokenizer, 4096, self.grammars)

    def __call__(self, **inputs):
        inputs = {"messages": ASK} | inputs
        values = {name: json.dumps(value) if ALL_INPUTS[name].json else value for name, value in inputs.items()}
        return self._prompter(Inputs.parse(values))

    def spelt(self, **inputs):
        return b"".join(map(self.tokenizer.spell, self(**inputs).tokens)).decode()

    def allows(self, answer, **inputs):
        guide = GrammarMatcher(self.grammars, self(**inputs).grammar, (END_TOKEN,), self.tokenizer.size)
        tokens = (*self.tokenizer.encode(answer), END_TOKEN)
        return all(guide.allowed(tokens[:at])[token] for at, token in enumerate(tokens))


@pytest.fixture(scope="module")
def chats(tmp_path_factory, tiny):
    def chat(template, special=False):
        return Chat(write_tool_user(tmp_path_factory.mktemp("tools"), template, special))

    return {
        "hermes": chat(HERMES_TEMPLATE),
        "special": chat(HERMES_TEMPLATE, special=True),
        "spelt": Chat(tiny(), HERMES_TEMPLATE),
        "llama3": chat(LLAMA_TEMPLATE),
        "prompted": Chat(tiny()),
    }


def test_the_template_tells_the_format(chats, tiny):
    formats = {name: (chat.format.name, bool(chat.format.thought)) for name, chat in chats.items()}
    assert formats["hermes"] == formats["spelt"] == ("hermes", True)
    assert (formats["llama3"], formats["prompted"]) == (("llama3", False), ("prompted", False))
    assert Chat(tiny(), HERMES_TEMPLATE.replace('{"name": "', "<function=")).format.name == "prompted"


@pytest.mark.parametrize("kind", ["hermes", "special", "spelt"])
@pytest.mark.parametrize(
    ("inputs", "allowed", "refused"),
    [
        (
            TOOLS,
            ["", "Just <b>text</b>.", CALL, f"I look.\n{CALL}\n{CLOCK_CALL}"],
            ["<tool_call> no", CALL.replace("Lima", "Rome"), CALL.replace("get_", "set_"), CALL[:-3], f"{CALL} and"],
        ),
        (TOOLS | {"parallel_tool_calls": False}, [CALL], [f"{CALL}\n{CALL}"]),
        (TOOLS | {"tool_choice": "required"}, [CLOCK_CALL], ["text", "", CLOCK_CALL.replace("{}", '{"a": 1}')]),
        (TOOLS | {"forced_tool": "get_weather"}, [CALL], [CLOCK_CALL, f"{CALL}\n{CALL}"]),
        (TOOLS | JSON, ['{"a": 1}', CALL], ["text", '{"b": 1}']),
        (TOOLS | THINKING, [f"<think>\nHm.\n</think>\n\n{CALL}", "<think>a</think>\n\nNo."], []),
        (JSON, ['{"a": 1}', '{"a":\n1}'], ['<think></think>{"a": 1}', '{"a": 1} ']),
        (JSON | THINKING, ['{"a": 1}', '<think>\nHm {\n</think>\n\n{"a": 1}'], ["<think>Hm", "<think></think>no"]),
        (JSON | BEGUN, ['Hm.</think>\n{"a": 1}'], ['{"a": 1}']),
        (
            JSON | THINKING | {"chat_template_kwargs": {"enable_thinking": False}},
            ['{"a": 1}'],
            ['<think></think>{"a": 1}'],
        ),
        ({"guided_decoding_guide_type": "json"}, ['{"any": [1, {}]}'], ["[1]", "{"]),
    ],
)
def test_a_grammar_allows_just_what_was_asked_for(chats, kind, inputs, allowed, refused):
    assert [answer for answer in allowed + refused if chats[kind].allows(answer, **inputs)] == allowed


def test_a_llama_call_is_the_whole_answer(chats):
    allowed = ["Text", '{"a": 1}', f"See {LLAMA_CALL}", LLAMA_CALL, f"<|python_tag|>{LLAMA_CALL}"]
    allowed.append('{"type": "function", ' + LLAMA_CALL[1:])
    refused = ['{"name": "other"}', LLAMA_CALL.replace("2", "22"), f"{LLAMA_CALL} and", "<|python_tag|>print()"]
    assert [answer for answer in allowed + refused if chats["llama3"].allows(answer, **TOOLS)] == allowed
    assert not chats["llama3"].allows("Text", **TOOLS, tool_choice="required")
    with pytest.raises(RequestError, match=r"^tool_choice: "):
        chats["llama3"](**TOOLS, **JSON)


def test_a_thought_that_the_template_began_opens_the_answer(chats):
    assert [chats["hermes"](**inputs).opening for inputs in (BEGUN, THINKING)] == ["<think>", ""]


def test_markers_are_text_even_where_they_are_special(chats):
    tokenizer = chats["special"].tokenizer
    assert tokenizer.decode(tokenizer.encode(f"<think>a</think><|start|>{CALL}<|end|>")) == f"<think>a</think>{CALL}"


@pytest.mark.parametrize(("kind", "call"), [("hermes", CALL), ("llama3", LLAMA_CALL), ("prompted", CALL)])
def test_the_prompt_has_the_tools_the_calls_and_their_results(chats, kind, call):
    called = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": "", "tool_calls": [called]},
        {"role": "tool", "content": "19 degrees", "tool_call_id": "1"},
    ]
    prompt = chats[kind].spelt(messages=messages, **TOOLS)
    assert all(part in prompt for part in ("Be brief.", "The forecast.", "get_time", call, "19 degrees"))
    assert "get_time" not in chats[kind].spelt(messages=messages, tool_choice="none", **TOOLS)


def test_a_template_finds_every_part_of_a_tool(tiny):
    template = (
        "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.properties | tojson }}{% endfor %}"
    )
    assert Chat(tiny(), template + HERMES_TEMPLATE).spelt(tools=[CLOCK]).startswith("{}")


def test_a_template_made_only_for_tools_need_not_cope_without_them(tiny):
    template = "{% for t in tools %}{{ t.function.name }}{% endfor %}"
    assert Chat(tiny(), template + HERMES_TEMPLATE).spelt(tools=[CLOCK]).startswith("get_time")


def test_tools_that_a_template_drops_are_described_by_us_in_the_formats_syntax(chats, tiny):
    assert Chat(tiny(), tool_format="hermes")(tools=[WEATHER]) == chats["prompted"](tools=[WEATHER])
    prompt = Chat(tiny(), tool_format="llama3").spelt(tools=[WEATHER])
    assert "The forecast." in prompt and '\n{"name": "function_name", "parameters": {' in prompt
    with pytest.raises(RequestError, match=r"^tools\.0: the chat template leaves it out"):
        Chat(tiny(), "{{ (messages[-1].content | string)[-30:] }}")(tools=[WEATHER])


def test_prompted_tools_suit_a_template_with_no_system_role_and_alternating_turns(tiny):
    strict = (
        "{% for m in messages if m.role != loop_roles[messages.index(m) % 2] %}{{ raise_exception('no') }}{% endfor %}"
    )
    chat = Chat(tiny(), "{% set loop_roles = ['user', 'assistant'] %}" + strict + CHAT_TEMPLATE)
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "get_time", "arguments": ""}}]}
    results = [{"role": "tool", "content": text} for text in ("noon", "midday")]
    prompt = chat.spelt(messages=[*ASK, called, *results, {"role": "user", "content": "So?"}], **TOOLS)
    assert all(part in prompt for part in ("The forecast.", "Hi", CLOCK_CALL, "noon", "midday", "So?"))


def test_arguments_come_in_any_order_unless_the_tool_is_strict(chats):
    parameters = record("path", offset=DIGIT, path=DIGIT, limit=DIGIT)

    def allowed(strict):
        texts = ['{"path": 1}', '{"path": 1, "limit": 2, "offset": 3}', '{"limit": 2}', '{"path": 1, "limit": "2"}']
        texts += ['{"path": 1, "limits": 2}', '{"offset": 3, "path": 1}', '{"path": 1, "limit": 2, "limit": 2}']
        tools = [tool("get_time", parameters, strict=strict)]
        return [int(chats["prompted"].allows(CLOCK_CALL.replace("{}", text), tools=tools)) for text in texts]

    assert (allowed(strict=False), allowed(strict=True)) == ([1, 1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, 1, 0])


def test_hundreds_of_tools_compile(chats):
    words = {"type": "string", "description": "Some words. " * 10}
    tools = [tool(f"tool_{index}", record("a", a=words, b=DIGIT, **{f"c{index}": words})) for index in range(250)]
    functions = [Function(**each["function"], strict=False) for each in tools]
    grammar = write_grammar(Form(functions=functions, layout=Layout(calls=HERMES.calls)), {}).text
    assert chats["prompted"].grammars.fault(grammar) == ""


@pytest.mark.parametrize("kind", ["hermes", "prompted"])
def test_special_tokens_stay_text_in_all_that_a_client_sends(chats, kind):
    def ends(text):
        called = {"function": {"name": text, "arguments": json.dumps({text: [text]})}}
        messages = [{"role": "assistant", "content": "", "tool_calls": [called]}, {"role": "tool", "content": text}]
        tools = [tool("f", record(**{text: DIGIT}), description=text)]
        return chats[kind](messages=messages, tools=tools).tokens.count(END_TOKEN)

    assert ends("<|end|>") == ends("harmless")


def test_a_tool_is_held_to_what_can_be_enforced_unless_it_is_strict(chats):
    chat, call = chats["prompted"], CLOCK_CALL.replace("{}", '{"a": [1]}')
    unique = record(a={"type": "array", "uniqueItems": True})
    assert chat.allows(call, tools=[tool("get_time", unique)])
    assert not chat.allows(call.replace("[1]", "1"), tools=[tool("get_time", unique)])
    with pytest.raises(RequestError, match=r"^tools\.1\.function\.parameters: .*uniqueItems"):
        chat(tools=[WEATHER, tool("get_time", unique, strict=True)])


def test_a_trial_that_could_not_run_is_not_held_against_the_schema(chats, monkeypatch):
    inputs = {"guided_decoding_guide": {"const": "tried twice"}}
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("sys.executable", "/absent")
        patch.setattr("triton_ssd.text.grammars.sandbox._idle", LifoQueue())
        chats["prompted"](**inputs)
    assert chats["prompted"].allows('"tried twice"', **inputs)


CHAIN = {str(index): {"items": {"$ref": f"#/$defs/{(index + 1) % 5000}"}} for index in range(5000)}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"guided_decoding_guide": {"type": "strng"}}, "guided_decoding_guide: type at # cannot be 'strng'"),
        ({"guided_decoding_guide": {"$ref": "other.json"}}, "guided_decoding_guide: .*other.json"),
        ({"guided_decoding_guide": {"$ref": "#"}}, "guided_decoding_guide: no JSON value satisfies it"),
        ({"guided_decoding_guide": DIGIT | {"minimum": 10}}, "guided_decoding_guide: no JSON value satisfies it"),
        ({"guided_decoding_guide": ENDLESS}, "guided_decoding_guide: .*too complex"),
        ({"guided_decoding_guide": {"enum": list(range(10**5))}}, "guided_decoding_guide: .* bytes is over the limit"),
        ({"guided_decoding_guide": {"$defs": CHAIN, "$ref": "#/$defs/0"}}, "guided_decoding_guide: .*of stack"),
        ({"guided_decoding_guide": nested(300)}, "guided_decoding_guide: invalid JSON"),
        ({"guided_decoding_guide": {"const": float("nan")}}, "guided_decoding_guide: invalid JSON"),
        ({"guided_decoding_guide": {"const": "\ud800"}}, "guided_decoding_guide: invalid JSON"),
        ({"guided_decoding_guide": [1]}, "guided_decoding_guide: expected a JSON schema"),
        ({"guided_decoding_guide_type": "json_schema"}, "guided_decoding_guide: expected one"),
        ({"guided_decoding_guide_type": "regex"}, "guided_decoding_guide_type: expected"),
        (JSON | {"ignore_eos": True}, "ignore_eos: not with"),
        (TOOLS | {"min_tokens": 3}, "min_tokens: not with"),
        ({"tools": [CLOCK, CLOCK]}, "tools: two are named get_time"),
        ({"tools": [tool('a"b')]}, r"tools\.0\.function\.name: expected"),
        ({"tool_choice": "required"}, "tool_choice: .*no tools"),
        (TOOLS | {"forced_tool": "other"}, "forced_tool: none of the tools"),
        (TOOLS | {"messages": None, "text_input": "Hi"}, "tools: expected messages"),
        ({"documents": [{"text": "a"}], "messages": None, "text_input": "Hi"}, "documents: expected messages"),
        ({"documents": ["a"]}, r"documents\.0: expected up to 1024 objects"),
        ({"documents": [{}]}, r"documents\.0: expected"),
        ({"documents": [{"text": ["a"]}]}, r"documents\.0: expected"),
        ({"documents": [{"text": "\ud800"}]}, r"documents\.0: expected"),
        ({"documents": [{"text": "a"}] * 1025}, "documents: expected up to 1024"),
        ({"documents": [{"text": "a" * 2**21}]}, "documents: .* bytes is over the limit"),
        ({"documents": [{"text": "a"}]}, r"documents\.0: the chat template leaves it out"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs: chat_template cannot"),
        ({"chat_template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs: eos_token cannot"),
    ],
)
def test_a_refusal_names_its_input(chats, inputs, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        chats["prompted"](**inputs)


def test_a_template_file_as_people_save_it_is_the_same(tmp_path):
    (file := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf" + HERMES_TEMPLATE.replace("\n", "\r\n").encode())
    assert read_template(str(file)) == HERMES_TEMPLATE


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "Cannot read"),
        (b"", "never uses"),
        (HERMES_TEMPLATE.encode("utf-16"), "UTF-8"),
        (json.dumps({"chat_template": HERMES_TEMPLATE}).encode(), "is JSON"),
        (b"messages" * 2**18, "over the limit"),
    ],
    ids=range(5),
)
def test_a_wrong_template_file_is_refused_with_the_cause(tmp_path, data, message):
    if data is not None:
        (tmp_path / "chat.jinja").write_bytes(data)
    with pytest.raises(StartupError, match=message):
        read_template(str(tmp_path / "chat.jinja"))


DESCRIBED = record(a={"anyOf": [DIGIT | {"description": "Its <|end|> legs"}]})
SHOWN = f"\n\nAnswer with JSON that follows this schema:\n{json.dumps(DESCRIBED)}"


@pytest.mark.parametrize(
    ("roles", "at"), [("user", 0), ("system user", 0), ("user assistant user", 2), ("user system user", 2)]
)
def test_a_schema_with_a_description_is_shown_to_the_model(chats, roles, at):
    messages = [{"role": role, "content": f"Turn {index}"} for index, role in enumerate(roles.split())]
    shown = [each | {"content": each["content"] + SHOWN * (index == at)} for index, each in enumerate(messages)]
    prompt = chats["hermes"](messages=messages, guided_decoding_guide=DESCRIBED)
    assert prompt.tokens == chats["hermes"](messages=shown).tokens


def test_a_schema_without_a_description_leaves_the_prompt_as_it_is(chats):
    assert chats["hermes"](guided_decoding_guide=record(description=DIGIT)).tokens == chats["hermes"]().tokens
