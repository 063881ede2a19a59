"""Requests in the shapes that agents send, from the body to the prompt and back to events, without a server."""

import asyncio
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from types import SimpleNamespace

import anthropic
import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.histories import words
from tests.support.schemas import HERMES_TEMPLATE, record
from tests.support.templates import TEMPLATES
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.settings import Settings
from triton_ssd.serve.gateway import blocks, responding
from triton_ssd.serve.gateway.app import openai_port
from triton_ssd.serve.gateway.completions.answers import CompletionsAnswer
from triton_ssd.serve.gateway.completions.bodies import CompletionBody
from triton_ssd.serve.gateway.errors import ApiError, refusal
from triton_ssd.serve.gateway.messages.answer import MessagesAnswer
from triton_ssd.serve.gateway.messages.body import MessagesBody
from triton_ssd.serve.gateway.responses.answer import ResponsesAnswer
from triton_ssd.serve.gateway.responses.body import ResponsesBody
from triton_ssd.serve.gateway.responses.memory import ItemMemory
from triton_ssd.serve.gateway.translation import Translation
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd.serve.health import Health, State
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Call, Completion, Logprob, Text

ASK = {"role": "user", "content": "Qask"}
PATH = record(path={"type": "string"})
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "Qgrammar"'}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Qsearch", "parameters": PATH}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "Qpixels"}}
# It writes all system messages at the top, as DeepSeek-V3's does.
GATHERING = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}\n{% endfor %}"
    "{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant\n"
)
# It takes one system message, and only as the first, as Qwen3.5's does.
ONE_RULE = "{{ raise_exception('first only') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
# It also keeps only the thoughts since the user last spoke.
RECENT_THOUGHTS = (
    ONE_RULE
    + "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}\n"
    + "{{ m.reasoning_content if not messages[loop.index :] | selectattr('role', 'eq', 'user') | list }}"
    + "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    + '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    + "\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    + "<|start|>assistant\n"
)
AGENT_TEMPLATES = {
    **{name: TEMPLATES[name] for name in ("plain", "qwen", "llama", "gemma", "gpt-oss")},
    "gathering": GATHERING,
    "one rule": ONE_RULE + HERMES_TEMPLATE,
}


def function(name, **rest):
    return {"type": "function", "name": name, "description": f"Q{name}", "parameters": PATH, **rest}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Q{name}", "tools": list(tools)}


def tool(name, **rest):
    return {"name": name, "description": f"Q{name}", "input_schema": PATH, **rest}


def said(role, *content, **rest):
    return {"role": role, "content": list(content), **rest}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def use(key, name, *result):
    """A call and its result, in Messages."""
    call = {"type": "tool_use", "id": key, "name": name, "input": {"path": f"Qcall{key}"}}
    return [said("assistant", call), said("user", {"type": "tool_result", "tool_use_id": key, "content": list(result)})]


def body_of(fields):
    kind = ResponsesBody if "input" in fields else MessagesBody
    return kind.parse(json.dumps(fields if "input" in fields else {"max_tokens": 9} | fields).encode())


def request_of(fields):
    """The messages and the options that the public model gets."""
    body = body_of(fields)
    chat = body.translated({}.get) if "input" in fields else body.translated()
    generation = chat.generation()
    return generation.prompts[0]["messages"], generation.inputs


def callable_names(fields):
    return [each["function"]["name"] for each in request_of(fields)[1]["tools"]]


@pytest.fixture(scope="module")
def prompt(tiny):
    checkpoint = Checkpoint("tiny", tiny())

    @cache
    def prompter(template):
        return Prompter(Tokenizer(checkpoint, template), 2**16)

    def write(fields, template=HERMES_TEMPLATE):
        messages, options = request_of(fields)
        values = {"messages": json.dumps(messages), "tools": json.dumps(options["tools"]), "max_tokens": 0}
        return prompter(template).tokenizer.decode(prompter(template)(Inputs.parse(values)).tokens, with_special=True)

    return write


def session_in_responses():
    """Each turn's request, of an agent that has its tools in an item and finds more on the way."""
    patch = {"type": "custom", "name": "patch", "description": "Qpatch", "format": GRAMMAR}
    own = [namespace("functions", patch), namespace("notes", function("read")), SEARCH, {"type": "web_search"}]
    found = [namespace("mail", function("send", defer_loading=True))]
    turns = [
        [
            {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": own},
            said("developer", text("Qrule", "input_text"), type="message", id="msg_1"),
            said("developer", text("Qsecond", "input_text")),
            ASK,
        ],
        [
            {"type": "function_call", "call_id": "1", "namespace": "notes", "name": "read", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": "Qpixels"}],
            },
        ],
        [
            {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "Qhosted"}},
            {"type": "custom_tool_call", "call_id": "2", "name": "patch", "namespace": "functions", "input": "Qdiff"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "Qpatched"},
            said("developer", text("Qlate", "input_text")),
        ],
        [
            {"type": "tool_search_call", "call_id": "3", "execution": "client", "arguments": {"path": "Qquery"}},
            {"type": "tool_search_output", "call_id": "3", "execution": "client", "tools": found},
        ],
        [
            said("assistant", text("Qreply", "output_text"), phase="final_answer"),
            {"type": "additional_tools", "role": "developer", "tools": [function("print")]},
            {"type": "configuration_update", "reasoning": {"effort": "high"}},
            {
                "type": "agent_message",
                "author": "/a",
                "recipient": "/b",
                "content": [text("Qfrom", "input_text"), {"type": "encrypted_content", "encrypted_content": "Qtask"}],
            },
        ],
    ]
    for count in range(1, len(turns) + 1):
        unasked = {"client_metadata": {"turn": str(count)}, "prompt_cache_key": str(count), "truncation": "auto"}
        options = {"include": ["reasoning.encrypted_content"], "reasoning": {"effort": "low", "context": "all_turns"}}
        yield {"input": [item for turn in turns[:count] for item in turn], "store": False, **unasked, **options}


def session_in_messages():
    """The same of an agent that sends a line for billing, and a deferred tool only once it has been found."""
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("print")}}
    turns = [
        [ASK, said("system", text("Qplace"), output_config={"effort": "low"})],
        use("1", "read", text("Qshot"), PICTURE),
        [*use("2", "find", {"type": "tool_reference", "tool_name": "mail"}), said("system", text("Qlate"))],
        [*use("3", "mail", text("Qsent")), {"role": "system", "output_config": {"effort": "high"}}],
        [said("assistant", text("Qreply")), said("user", text("Qmore")), said("system", added)],
    ]
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    own = [tool("read", input_examples=[{"path": "Qexample"}]), tool("unused", defer_loading=True), hosted]
    for count in range(1, len(turns) + 1):
        yield {
            "system": [text(f"x-anthropic-billing-header: cch=Qhash{count};"), text("Qrule")],
            "messages": [message for turn in turns[:count] for message in turn],
            "tools": [tool("find"), *([tool("mail", defer_loading=True)] if count > 2 else []), *own],
            "safeguards": [{"type": "dangerous_tool_use"}],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "metadata": {"user_id": str(count)},
        }


@pytest.mark.parametrize("template", AGENT_TEMPLATES)
@pytest.mark.parametrize("session", [session_in_responses, session_in_messages])
def test_each_turn_of_a_session_starts_with_the_prompt_of_the_turn_before(prompt, session, template):
    prompts = [prompt(fields, AGENT_TEMPLATES[template]) for fields in session()]
    for before, after in pairwise(prompts):
        assert after.startswith(before)


@pytest.mark.parametrize("as_system", [True, False])
def test_a_reminder_after_each_result_costs_neither_the_thoughts_nor_the_prefix(prompt, as_system):
    messages, prompts = [ASK, said("system", text("Qplace"))], []
    for key in "123":
        call, result = use(key, "read", text(f"Qresult{key}"))
        thought = {"type": "thinking", "thinking": f"Qthought{key}", "signature": "x"}
        reminder = text(f"<system-reminder>\nQleft{key}\n</system-reminder>\n")
        beside = said("user", *result["content"], text("Tool loaded."), reminder)
        messages += [said("assistant", thought, *call["content"])]
        messages += [result, said("system", reminder)] if as_system else [beside]
        prompts.append(prompt({"system": "Qrule", "messages": messages, "tools": [tool("read")]}, RECENT_THOUGHTS))
    steps = [f"Q{word}{key}" for key in "123" for word in ("thought", "call", "result", "left")]
    assert words(prompts[-1]) == ["Qread", "Qrule", "Qask", "Qplace", *steps]
    assert all(after.startswith(before) for before, after in pairwise(prompts))


def test_the_users_own_words_beside_a_result_stay_a_turn_of_the_users():
    call, result = use("1", "read", text("Qresult"))
    beside = said("user", *result["content"], text("<system-reminder>Qleft</system-reminder>"), text("Qstop"))
    messages, _ = request_of({"messages": [ASK, call, beside]})
    assert [(each["role"], words(each["content"])) for each in messages[2:]] == [
        ("tool", ["Qresult"]),
        ("user", ["Qleft", "Qstop"]),
    ]


def test_the_model_sees_all_that_it_can_use_of_a_session_in_responses(prompt):
    *_, last = session_in_responses()
    tools = "Qpatch Qfunctions Qgrammar Qread Qnotes Qsearch"
    turns = "Qrule Qsecond Qask Qdiff Qpatched Qlate Qquery Qsend Qmail Qreply Qprint Qfrom Qtask"
    assert words(prompt(last)) == f"{tools} {turns}".split()
    assert "input_image is left out" in prompt(last)
    assert callable_names(last) == ["patch", "notes.read", "tool_search", "mail.send", "print"]
    assert request_of(last)[1]["reasoning_effort"] == "high"


def test_the_model_sees_all_that_it_can_use_of_a_session_in_messages(prompt):
    *_, last = session_in_messages()
    turns = "Qrule Qask Qplace Qcall1 Qshot Qcall2 Qmail Qlate Qcall3 Qsent Qreply Qmore Qprint"
    assert words(prompt(last)) == f"Qfind Qread Qexample {turns}".split()
    assert "image is left out" in prompt(last)
    assert {"mail", "print"} < set(callable_names(last))
    assert request_of(last)[1]["reasoning_effort"] == "high"


DEFERRED_FUNCTIONS = [function("a"), function("b", defer_loading=True)]
DEFERRED_TOOLS = [tool("a"), tool("b", defer_loading=True)]


@pytest.mark.parametrize(
    "fields",
    [
        {"input": [ASK], "tools": [*DEFERRED_FUNCTIONS, {"type": "tool_search"}]},
        {"input": [ASK], "tools": [*DEFERRED_FUNCTIONS, SEARCH], "tool_choice": {"type": "function", "name": "b"}},
        {"messages": [ASK], "tools": [*DEFERRED_TOOLS, {"type": "tool_search_tool_regex_20251119", "name": "s"}]},
        {"messages": [ASK], "tools": DEFERRED_TOOLS, "tool_choice": {"type": "tool", "name": "b"}},
        {"messages": [ASK], "tools": DEFERRED_TOOLS[1:]},
    ],
)
def test_a_deferred_tool_that_the_model_could_not_find_or_must_call_is_listed(prompt, fields):
    assert "Qb" in words(prompt(fields))


def test_a_deferred_tool_stays_out_if_the_search_for_it_came_in_another_list(prompt):
    later = {"type": "additional_tools", "tools": DEFERRED_FUNCTIONS}
    assert words(prompt({"input": [later, ASK], "tools": [SEARCH]})) == ["Qsearch", "Qa", "Qask"]


def test_a_reminder_for_one_turn_is_gone_after_it_and_text_in_a_result_stays(prompt):
    reminder = said("system", text("Qonce"), clear_at="next_user_message")
    document = {"type": "document", "source": {"type": "text", "data": "Qdocument"}}
    found = {"type": "search_result", "source": "Qsource", "title": "Qtitle", "content": [text("Qfound")]}
    assert words(prompt({"messages": [ASK, reminder]})) == ["Qask", "Qonce"]
    later = words(prompt({"messages": [ASK, reminder, *use("1", "read", document, found)]}))
    assert later == ["Qask", "Qcall1", "Qdocument", "Qsource", "Qtitle", "Qfound"]


def test_a_hosted_search_for_tools_is_left_out_of_the_history():
    tools = [{"type": "tool_search"}, function("read", defer_loading=True)]
    search = [
        {"type": "tool_search_call", "call_id": None, "execution": "server", "arguments": {"paths": ["read"]}},
        {"type": "tool_search_output", "call_id": None, "execution": "server", "tools": tools[1:]},
    ]
    assert request_of({"input": [ASK, *search], "tools": tools}) == request_of({"input": [ASK], "tools": tools})


def test_long_names_in_long_namespaces_stay_apart():
    names = callable_names({"input": [ASK], "tools": [namespace(first * 9, function("f" * 128)) for first in "ab"]})
    assert len(set(names)) == 2


TWO_READS = [namespace(name, function("read")) for name in "ab"]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        (
            {"input": [ASK], "tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice.type",
        ),
        ({"input": [ASK], "tools": [{"type": "functon", "name": "f"}]}, "tools.0.type"),
        ({"input": [ASK], "tools": [{"type": "local_shell"}]}, "tools.0.type"),
        ({"input": [ASK], "tools": [namespace("a", function("f"), function("f"))]}, "tools.0.tools.1.name"),
        ({"input": [ASK], "tools": [namespace("a", *(function(f"f{at}") for at in range(600)))]}, "tools.0.tools.512"),
        ({"input": [ASK], "tools": TWO_READS, "tool_choice": {"type": "function", "name": "read"}}, "tool_choice.name"),
        (
            {
                "input": [ASK],
                "tools": TWO_READS,
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "x"}]},
            },
            "tool_choice.tools.0.name",
        ),
        ({"input": [ASK], "text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"input": [ASK], "text": {"format": {"type": "json_schema", "schema": 1}}}, "text.format.schema"),
        ({"input": [ASK, said("user", {"type": "input_image"})]}, "input.1.content"),
        ({"input": [ASK, {"type": "compaction", "encrypted_content": "x"}]}, "input.1.type"),
        ({"input": [ASK, {"type": "configuration_update", "text": {"format": {}}}]}, "input.1.text"),
        ({"input": [ASK, {"type": "item_reference"}]}, "input.1.id"),
        ({"messages": [said("user", text("A"), PICTURE)]}, "messages.0.content.1.type"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [ASK | {"clear_at": "next_user_message"}]}, "messages.0.clear_at"),
        ({"messages": [ASK], "tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        ({"messages": [ASK], "tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"messages": [ASK], "tools": [tool("a"), tool("a")]}, "tools.1.name"),
        (
            {
                "messages": [ASK],
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "tool_choice.name",
        ),
        ({"messages": [ASK], "output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        (
            {"messages": [ASK], "output_config": {"format": {"type": "json_schema", "schema": None}}},
            "output_config.format.schema",
        ),
        (
            {
                "messages": [ASK, *use("1", "find", *[{"type": "tool_reference", "tool_name": "a"}] * 99)],
                "tools": [tool("a", description="a" * 2**15)],
            },
            "tools.0",
        ),
    ],
)
def test_what_was_asked_for_and_cannot_be_done_is_refused_by_its_place(fields, place):
    with pytest.raises(ApiError, match=f"^{re.escape(place)}: ") as caught:
        request_of(fields)
    assert caught.value.param == place


@pytest.mark.parametrize("beside", [{}, {"name": "path"}, {"description": None}])
def test_a_schema_in_messages_is_checked_whatever_stands_beside_it(beside):
    form = {"type": "json_schema", "schema": PATH, **beside}
    _, options = request_of({"messages": [ASK], "output_config": {"format": form}})
    assert (options["guided_decoding_guide"], options.get("guided_decoding_strict")) == (PATH, None)


@dataclass
class Script:
    """Stands in for the upstream. It gives these pieces, raises an error among them, and awaits a function.

    A piece is of the first choice, unless it comes in a pair with an index.
    """

    pieces: list
    tenant: str = ""
    model_name: str = "script"
    defaults: dict = field(default_factory=lambda: {"temperature": 1.0})

    async def stream(self, generation):
        for piece in self.pieces:
            if isinstance(piece, Exception):
                raise piece
            if callable(piece):
                await piece()
            else:
                yield piece if isinstance(piece, tuple) else (0, piece)


def piece(words, finish_reason=None, **rest):
    rest.setdefault("parts", (Text("content", words),) if words else ())
    return Completion(text=words, token_ids=(1,), prompt_tokens=5, finish_reason=finish_reason, stats=None, **rest)


def respond(fields, script, memory=None):
    return json.loads(asyncio.run(ResponsesAnswer(body_of(fields), script, memory or ItemMemory()).whole()))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(raw=st.text())
def test_a_call_of_any_kind_comes_back_as_the_model_wrote_it(raw):
    tools = [namespace("notes", function("read"), {"type": "custom", "name": "patch"}), SEARCH]
    calls = {"notes.read": {"path": raw}, "notes.patch": {"input": raw}, "tool_search": {"path": raw}}
    parts = [Call(at, name, json.dumps(calls[name], ensure_ascii=False), True) for at, name in enumerate(calls)]
    output = respond({"input": [ASK], "tools": tools}, Script([piece("", "stop", parts=parts)]))["output"]
    assert [(item["type"], item.get("namespace"), item.get("name")) for item in output] == [
        ("function_call", "notes", "read"),
        ("custom_tool_call", "notes", "patch"),
        ("tool_search_call", None, None),
    ]
    assert output[1]["input"] == raw
    again = [each["function"] for each in request_of({"input": [ASK, *output], "tools": tools})[0][1]["tool_calls"]]
    assert {each["name"]: json.loads(each["arguments"]) for each in again} == calls


def test_a_tenant_cannot_refer_to_the_item_of_another_nor_to_more_than_a_prompt_holds():
    memory, pieces = ItemMemory(), [piece("a" * 2**15, "stop")]
    (item,) = respond({"input": [ASK]}, Script(pieces, "ann"), memory)["output"]
    reference = {"type": "item_reference", "id": item["id"]}
    assert respond({"input": [ASK, reference]}, Script(pieces, "ann"), memory)["status"] == "completed"
    with pytest.raises(ApiError, match="no such item"):
        respond({"input": [ASK, reference]}, Script(pieces, "bob"), memory)
    with pytest.raises(ApiError, match="over the limit"):
        respond({"input": [reference] * 99}, Script(pieces, "ann"), memory)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(sizes=st.lists(st.integers(0, 12_000), min_size=1, max_size=40))
def test_the_memory_is_bounded_and_a_busy_tenant_cannot_push_out_a_quiet_one(sizes):
    memory = ItemMemory(10_000)
    memory.keep("quiet", {"id": "q", "text": "q" * 2000})
    for index, size in enumerate(sizes):
        memory.keep("busy", {"id": str(index), "text": "b" * size})
    kept = [memory.find("quiet", "q"), *(memory.find("busy", str(index)) for index in range(len(sizes)))]
    assert kept[0] and sum(len(each or b"") for each in kept) <= 10_000
    assert kept[-1] or sizes[-1] > 7000


def test_an_item_that_is_in_use_outlasts_a_newer_one():
    memory = ItemMemory(3000)
    for name in "abc":
        memory.keep("", {"id": name, "text": name * 1000})
        memory.find("", "a")
    assert [bool(memory.find("", name)) for name in "abc"] == [True, False, True]


NAMED_TOOL = {"type": "tool_reference", "tool_name": "a"}
ADDED_TOOL = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}}


@pytest.mark.parametrize(
    ("path", "fields", "on_the_loop"),
    [
        ("/v1/responses", {"input": [ASK]}, True),
        ("/v1/responses", {"input": [ASK, {"id": "msg_1"}]}, False),
        ("/v1/messages", {"messages": [ASK, *use("1", "a", text("B"))], "max_tokens": 1}, True),
        ("/v1/messages", {"messages": [ASK, *use("1", "a", NAMED_TOOL)], "max_tokens": 1}, False),
        ("/v1/messages/count_tokens", {"messages": [ASK, said("system", ADDED_TOOL)]}, False),
    ],
)
def test_a_small_body_with_references_is_translated_off_the_event_loop(monkeypatch, path, fields, on_the_loop):
    threads = []

    def note_the_thread(*_, **__):
        threads.append(threading.current_thread())
        raise refusal("model", "the test has seen enough")

    async def post():
        access = SimpleNamespace(failed=lambda *_: None)
        state = {"access": access, "tenant": "", "response_headers": defaultdict(str)}
        transport = httpx2.ASGITransport(lambda scope, *rest: port.app(scope | {"state": state}, *rest))
        async with httpx2.AsyncClient(transport=transport, base_url="http://gateway") as client:
            return await client.post(path, json=fields)

    monkeypatch.setattr(Translation, "__init__", note_the_thread)
    upstream = Upstream(Settings(), None, {}, 9)
    port = openai_port(Settings(), SimpleNamespace(health=lambda: Health(State.READY), upstream=upstream))
    assert asyncio.run(post()).status_code == 400
    assert [each is threading.current_thread() for each in threads] == [on_the_loop]


def test_logprobs_past_the_limit_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_LOGPROB_ENTRIES", 5)
    entry = Logprob(1, "a", b"a", -1.0, ())
    pieces = [piece("a", logprobs=(Logprob(1, "a", b"a", -1.0, (entry, entry)),))] * 2
    with pytest.raises(ApiError, match=r"^top_logprobs: "):
        respond({"input": [ASK], "top_logprobs": 2}, Script(pieces))


def streamed(answer_of, pieces, admitted):
    """The body that is sent. Among the pieces, a None is a silence until a ping has come."""
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def silence():
        before = len(sent)
        for _ in range(50):
            if len(sent) == before:
                await asyncio.sleep(responding.PING_SECONDS)

    async def run():
        admission = asyncio.Future()
        if admitted:
            admission.set_result(5)
        answer = answer_of(Script([each or silence for each in pieces]))
        scope = {"state": {"access": SimpleNamespace(failed=lambda *_: None)}}
        await responding.StreamResponse(answer, admission)(scope, None, send)

    asyncio.run(run())
    return b"".join(sent).decode()


ANSWERS = {
    "responses": lambda script: ResponsesAnswer(body_of({"input": [ASK]}), script, ItemMemory()),
    "messages": lambda script: MessagesAnswer(body_of({"messages": [ASK]}), script),
}


@pytest.mark.parametrize(
    ("api", "start", "ping"),
    [("responses", "response.created", "response.in_progress"), ("messages", "message_start", "ping")],
)
def test_each_silence_is_broken_by_an_event_but_only_once_the_request_is_valid(monkeypatch, api, start, ping):
    monkeypatch.setattr(responding, "PING_SECONDS", 0.001)
    body = streamed(ANSWERS[api], [None, piece("a\u2028\x85é"), None, piece("b", "stop")], admitted=True)
    names = [json.loads(line.removeprefix("data: "))["type"] for line in body.splitlines() if line.startswith("data")]
    first, second = (at for at, name in enumerate(names) if name.endswith(("text.delta", "block_delta")))
    assert (names[:2], names.count(start), names[first + 1]) == ([start, ping], 1, ping)
    assert ping not in names[second:]
    late = [None, refusal("messages", "too long")]
    assert "event: error" in streamed(ANSWERS[api], late, admitted=True)
    with pytest.raises(ApiError, match="too long"):
        streamed(ANSWERS[api], late, admitted=False)


def test_a_ping_never_follows_the_end_of_its_choice(monkeypatch):
    monkeypatch.setattr(responding, "PING_SECONDS", 0.001)
    answer_of = partial(CompletionsAnswer, CompletionBody.of({"prompt": ["a", "b"], "stream": True}))
    body = streamed(answer_of, [piece("c", "stop"), None, (1, piece("d", "stop"))], admitted=True)
    choices = [json.loads(data)["choices"][0] for data in re.findall(r"^data: (\{.*)", body, re.MULTILINE)]
    sent = [(each["index"], each["finish_reason"]) for each in choices]
    assert sent[sent.index((0, "stop")) + 1] == (1, None)
    assert dict(sent) == {0: "stop", 1: "stop"}


def test_a_long_silence_in_messages_has_empty_deltas_that_leave_the_answer_as_it_is(monkeypatch):
    monkeypatch.setattr(responding, "PING_SECONDS", 0.001)
    body = streamed(ANSWERS["messages"], [*[None] * 80, piece("a"), None, piece("b", "stop")], admitted=True)
    names = re.findall(r"^event: (.*)", body, re.MULTILINE)
    assert names[:81] == ["message_start", *["ping"] * 79, "message_delta"]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=body))
    claude = anthropic.Anthropic(api_key="unused", http_client=httpx2.Client(transport=transport))
    with claude.messages.stream(model="any", max_tokens=9, messages=[ASK]) as stream:
        final = stream.get_final_message()
    assert ([block.text for block in final.content], final.stop_reason) == (["ab"], "end_turn")
    assert (final.usage.input_tokens, final.usage.output_tokens) == (5, 2)
