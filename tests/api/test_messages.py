"""Each key of a message or a tool is acted on, harmless or refused by name, on the OpenAI port and on Triton's."""

import json
import re

import pytest
from openai.types.chat import ParsedChatCompletionMessage

from tests.support.histories import ASK, TOOLS, assistant, call, result, system, user
from triton_ssd.api.inputs import Inputs
from triton_ssd.errors import RequestError
from triton_ssd.serve.gateway.completions.bodies import ChatBody
from triton_ssd.serve.gateway.errors import ApiError

TOOL = TOOLS[0]
NOTE = "[A part of the type {} is left out here, because this model reads only text.]"
THOUGHT = assistant("A", reasoning_content="Hm")


def on_triton(messages=(ASK,), tools=()):
    inputs = Inputs.parse({"messages": json.dumps(messages), "tools": json.dumps(tools)})
    return inputs.messages, inputs.tools


def on_openai(messages=(ASK,), **fields):
    body = ChatBody.parse(json.dumps({"messages": messages, **fields}).encode())
    return on_triton(body.prompts[0]["messages"], body.generation().inputs["tools"])


def part(text, kind="text", **rest):
    return {"type": kind, "text": text, **rest}


def with_function(outer, **rest):
    return outer | {"function": outer["function"] | rest}


def as_the_openai_package_dumps_it():
    called = with_function(call("a"), parsed_arguments={"city": "Qcalla"}) | {"index": 0}
    return ParsedChatCompletionMessage[dict](role="assistant", tool_calls=[called], parsed={"a": 1}).model_dump()


@pytest.mark.parametrize("port", [on_triton, on_openai])
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (as_the_openai_package_dumps_it(), assistant("", call("a"))),
        ({"role": "developer", "content": [part("A", cache_control={"type": "x"}), "B"]}, system("A\nB")),
        (user([part("A", "input_text")], id="1", timestamp=5, _key=1, images=[], tool_calls=[]), user("A")),
        (assistant(None, refusal="No."), assistant("No.")),
        (assistant([part("A", "output_text"), {"type": "refusal", "refusal": "No."}]), assistant("A\nNo.")),
        (assistant("A", prefix=False, provider_specific_fields={"a": 1}, annotations=[{"a": 1}]), assistant("A")),
        (assistant("", call("a") | {"extra_content": {"google": {}}}), assistant("", call("a"))),
        (assistant("", call("a", {"city": "Qcalla"})), assistant("", call("a"))),
        (assistant("A", partial=True), assistant("A", prefix=True)),
        (assistant("A", thinking="Hm"), THOUGHT),
        (THOUGHT | {"reasoning": "Hm", "reasoning_details": [part("Hm", "reasoning.text")]}, THOUGHT),
        (assistant("A", reasoning_details=[{"data": "x"}, part("Hm", "reasoning.text", format="x")]), THOUGHT),
        (assistant("A", thinking_blocks=[{"type": "thinking", "thinking": "Hm", "signature": "x"}]), THOUGHT),
        (assistant([{"type": "thinking", "thinking": [part("Hm")], "closed": True}, part("A")]), THOUGHT),
        (result("a") | {"content": None, "tool_name": "look"}, result("a") | {"content": "", "name": "look"}),
        (result("a") | {"is_error": True}, result("a") | {"content": "Error: Qresulta"}),
        (system([part("x-anthropic-billing-header: cch=1;"), part("A")]), system("A")),
        (system("x-anthropic-billing-header: cc_version=2.1.a; cch=1;You are A; B."), system("You are A; B.")),
        (user("x-anthropic-billing-header: A"), user("x-anthropic-billing-header: A")),
        (
            result("a") | {"content": [part("A"), {"type": "image_url", "image_url": {"url": "x"}}]},
            result("a") | {"content": f"A\n{NOTE.format('image_url')}"},
        ),
        (
            user([part("Attached media from tool result:"), {"type": "image_url", "image_url": {"url": "x"}}]),
            user(f"Attached media from tool result:\n{NOTE.format('image_url')}"),
        ),
    ],
    ids=range(21),
)
def test_a_message_as_clients_send_it_means_the_plain_one(port, sent, meant):
    assert port([sent])[0] == [meant]


@pytest.mark.parametrize("port", [on_triton, on_openai])
def test_a_tool_as_clients_send_it_means_the_plain_one(port):
    tools = [TOOL | {"cache_control": {"type": "x"}, "strict": True}, with_function(TOOLS[1], strict=None)]
    assert port(tools=tools)[1] == [with_function(TOOL, strict=True), TOOLS[1]]


@pytest.mark.parametrize("port", [on_triton, on_openai])
@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"messages": [user("A", images=["x"])]}, "messages.0.images"),
        ({"messages": [user("A", prefix=True)]}, "messages.0.prefix"),
        ({"messages": [user("A", tool_calls=[call("a")])]}, "messages.0.tool_calls"),
        ({"messages": [system("A", tools=[TOOL])]}, "messages.0.tools"),
        ({"messages": [user([part("A", image_url="x")])]}, "messages.0.content.0.image_url"),
        ({"messages": [user([{"type": "file"}])]}, "messages.0.content"),
        ({"messages": [user([part("Hm", "thinking")])]}, "messages.0.content"),
        ({"messages": [assistant("A", tool_call_id="a")]}, "messages.0.tool_call_id"),
        ({"messages": [assistant("A", audio={"id": "a"})]}, "messages.0.audio"),
        ({"messages": [assistant("A", function_call=call("a")["function"])]}, "messages.0.function_call"),
        ({"messages": [assistant("A", reasoning={"effort": "high"})]}, "messages.0.reasoning"),
        ({"messages": [assistant("", call("a") | {"result": "x"})]}, "messages.0.tool_calls.0.result"),
        ({"messages": [assistant("", with_function(call("a"), args="1"))]}, "messages.0.tool_calls.0.function.args"),
        ({"tools": [TOOL | {"server_url": "x"}]}, "tools.0.server_url"),
        ({"tools": [with_function(TOOL, required=["city"])]}, "tools.0.function.required"),
        ({"tools": [with_function(TOOL, input_schema={"type": "object"})]}, "tools.0.function.input_schema"),
    ],
    ids=range(16),
)
def test_any_other_key_is_refused_by_its_place(port, fields, place):
    with pytest.raises(RequestError if port is on_triton else ApiError, match=f"^{re.escape(place)}: "):
        port(**fields)


@pytest.mark.parametrize(
    ("choice", "param"),
    [
        ({"type": "function", "function": {"name": "look", "arguments": "{}"}}, "tool_choice.function.arguments"),
        ({"type": "function", "function": {"name": "look"}, "mode": "auto"}, "tool_choice.mode"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}, "tool_choice.type"),
    ],
)
def test_a_tool_choice_says_nothing_but_a_name(choice, param):
    assert on_openai(tools=TOOLS, tool_choice=TOOL)[1] == TOOLS
    with pytest.raises(ApiError) as caught:
        on_openai(tools=TOOLS, tool_choice=choice)
    assert caught.value.param == param


@pytest.mark.parametrize("value", ['"\\ud800"', "[" * 500 + "]" * 500], ids=["surrogate", "deep"])
def test_arguments_that_no_prompt_can_hold_are_refused(value):
    sent = json.dumps([assistant("", call("a", {"a": "VALUE"}))]).replace('"VALUE"', value)
    with pytest.raises(RequestError, match=r"^messages\.0\.tool_calls\.0\.function\.arguments"):
        Inputs.parse({"messages": sent})
