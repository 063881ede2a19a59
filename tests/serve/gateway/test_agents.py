"""Responses, Messages, scoring and vLLM's extras, through the real `openai` and `anthropic` packages."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby, islice

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from scipy.special import log_softmax

from tests.support.commands import TIMEOUT, wait_until
from tests.support.models import END_TOKEN, oracle_logits
from tests.support.schemas import BRIEF, CLOCK, HERMES_TEMPLATE, MARKER_TOKENS, WEATHER, assert_valid, write_tool_user
from tests.support.serving import HTTP
from triton_ssd_client import Completion

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

KEY, ORIGIN, CONTEXT = "sk-agents", "https://chat.example.com", 4096
ASK = [{"role": "user", "content": "Hello"}]
BIAS = {str(token): bias for token, bias in BRIEF.items()}
PLAIN = {"seed": 1, "logit_bias": {str(token): -100 for token in (END_TOKEN, *MARKER_TOKENS.values())}}
CALLING = {"seed": 1, "logit_bias": BIAS | {str(MARKER_TOKENS["<think>"]): -100}}
THINKING = {
    "seed": 1,
    "chat_template_kwargs": {"begin_thought": True},
    "logit_bias": {"64": 20, str(MARKER_TOKENS["</think>"]): 18},
    "temperature": 2,
    "guided_choice": ["done"],
}
AS_IN_CHAT = {"thinking": {"type": "adaptive"}}  # Without it, Messages turns thinking off, which changes the prompt.
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
TOOLS = [
    {"name": each["name"], "description": each.get("description"), "input_schema": each.get("parameters")}
    for each in FUNCTIONS[:1]
]
NAME = FUNCTIONS[0]["name"]
BROKEN = {"strict": True, "parameters": {"properties": {"a": {"$ref": "#/nowhere"}}, "required": ["a"]}}
CALL = {"type": "function_call", "call_id": "a", "name": NAME, "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "Sunny"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": NAME, "input": {}}]}
WRONG_RESULT = {"type": "tool_result", "tool_use_id": "b"}


class Verdict(pydantic.BaseModel):
    agrees: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    opening = "<|start|>assistant\n"
    template = HERMES_TEMPLATE.replace(opening, f"{{{{ {opening!r} if add_generation_prompt }}}}")
    return write_tool_user(tmp_path_factory.mktemp("thinker"), template)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.json"


@pytest.fixture(scope="module")
def server(start, folder, trace):
    settings = {"api_key": KEY, "allowed_origins": f"{ORIGIN.upper()}:443/", "max_context": CONTEXT, "mode": "sd"}
    tracing = (
        f"--trace-config={each}"
        for each in (f"triton,file={trace}", "triton,log-frequency=1", "rate=1", "level=TIMESTAMPS")
    )
    return start("--", *tracing, target=folder, draft="ngram", **settings)


@pytest.fixture(scope="module")
def api(server):
    with server.openai(KEY) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    options = {"timeout": TIMEOUT, "max_retries": 0, "_strict_response_validation": True}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url("openai"), api_key=KEY, http_client=http, **options) as client:
        yield client


def post(server, path, headers=None, **fields):
    return HTTP.post(f"{server.url('openai')}{path}", json=fields, headers={"x-api-key": KEY, **(headers or {})})


def arguments_of(call):
    """As they are streamed."""
    return call.input if call.type == "custom_tool_call" else call.arguments


def response_and_events(api, **fields):
    """The answer whole, after checking that its stream adds up to the same."""
    fields = {"model": "any", "input": "Hello", "max_output_tokens": 200} | fields
    whole, events = api.responses.create(**fields), list(api.responses.create(stream=True, **fields))
    ids = {"__all__": {"id", "call_id"}}
    assert events[-1].response.model_dump(include={"output": True}, exclude={"output": ids}) == whole.model_dump(
        include={"output": True}, exclude={"output": ids}
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, item in enumerate(whole.output):
        deltas = [each.delta for each in events if each.type.endswith(".delta") and each.output_index == index]
        assert "".join(deltas) == (item.content[0].text if hasattr(item, "content") else arguments_of(item))
    return whole, [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)]


def message(claude, **fields):
    """The same for Anthropic's package, which puts the stream together itself."""
    fields = {"model": "any", "messages": ASK, "max_tokens": 200} | fields
    whole = claude.messages.create(**fields)
    with claude.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    said = [
        (
            [block.to_dict(exclude_none=True) | {"id": 0} for block in each.content],
            each.stop_reason,
            each.stop_sequence,
            each.usage.output_tokens,
        )
        for each in (whole, streamed)
    ]
    assert said[0] == said[1]
    return whole


def test_one_conversation_gives_the_same_tokens_through_all_three_apis(api, claude):
    call = {"name": NAME, "arguments": '{"city": "Lima"}'}
    chat = api.chat.completions.create(
        model="any",
        max_tokens=40,
        # A chat keeps the order of a function's keys, and the other two APIs give this one.
        tools=[WEATHER | {"function": {key: FUNCTIONS[0][key] for key in ("name", "description", "parameters")}}],
        extra_body={"seed": 1, "cache_salt": "three"},
        messages=[
            {"role": "system", "content": "Be brief."},
            *ASK,
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "c", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
        ],
    )
    response = api.responses.create(
        model="any",
        max_output_tokens=40,
        tools=FUNCTIONS[:1],
        extra_body={"seed": 1, "cache_salt": "three"},
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Wait.", "annotations": []}],
            },
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
        ],
    )
    earlier = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c", "name": NAME, "input": {"city": "Lima"}},
    ]
    conversation = {
        "model": "any",
        **AS_IN_CHAT,
        "tools": TOOLS,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *ASK,
            {"role": "assistant", "content": earlier},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sunny"}]},
        ],
    }
    said = claude.messages.create(max_tokens=40, extra_body={"seed": 1, "cache_salt": "three"}, **conversation)
    assert chat.choices[0].message.content == response.output_text == said.content[0].text != ""
    length, cached = chat.usage.prompt_tokens, (chat.usage.prompt_tokens - 1) // 16 * 16  # only the same tokens are
    assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (length, cached)
    assert (said.usage.input_tokens, said.usage.cache_read_input_tokens) == (length - cached, cached)
    assert claude.messages.count_tokens(**conversation).input_tokens == length


def test_a_response_that_is_cut_short_is_incomplete(api):
    whole, events = response_and_events(api, max_output_tokens=9, extra_body=PLAIN, top_logprobs=2)
    assert (whole.status, whole.incomplete_details.reason, whole.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        9,
    )
    assert [len(each.top_logprobs) for each in whole.output[0].content[0].logprobs] == [2] * 9
    parts = ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"]
    assert events == ["created", "in_progress", "output_item.added", *parts, "output_item.done", "incomplete"]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_tritons_ports_give_the_same_parts_streamed_and_not(server, protocol):
    options = {**THINKING, "allow_reasoning": True, "return_parts": True}
    with server.client(protocol) as client:
        whole, pieces = client.generate(ASK, **options), list(client.stream(ASK, **options))
        assert client.generate(ASK, **options | {"return_parts": False}).parts == ()
    assert ([part.type for part in whole.parts], whole.content) == (["thought", "content"], "done")
    assert (Completion.join(pieces).parts, len(pieces) > 1) == (whole.parts, True)


def test_every_api_counts_the_same_reasoning_tokens(api, claude):
    ask = partial(
        api.chat.completions.create, model="any", messages=ASK, extra_body=THINKING | {"return_token_ids": True}
    )
    both = ask(n=2)
    counts = [choice.token_ids.index(MARKER_TOKENS["</think>"]) for choice in both.choices]
    assert both.usage.completion_tokens_details.reasoning_tokens == sum(counts) > counts[0] > 0
    *_, last = ask(stream=True, stream_options={"include_usage": True})
    response = api.responses.create(model="any", input=ASK, extra_body=THINKING)
    fields = {"model": "any", "messages": ASK, "max_tokens": 2000, "thinking": {"type": "adaptive"}}
    message = claude.messages.create(**fields, extra_body=THINKING)
    *_, delta, _ = claude.messages.create(**fields, extra_body=THINKING, stream=True)
    assert [
        last.usage.completion_tokens_details.reasoning_tokens,
        response.usage.output_tokens_details.reasoning_tokens,
        message.usage.output_tokens_details.thinking_tokens,
        delta.usage.output_tokens_details.thinking_tokens,
    ] == [counts[0]] * 4


def test_a_response_has_its_thought_as_an_item_and_takes_it_back(api):
    whole, events = response_and_events(api, extra_body=THINKING)
    assert ([item.type for item in whole.output], whole.output_text) == (["reasoning", "message"], "done")
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    assert events[3:8] == [
        "content_part.added",
        "reasoning_text.delta",
        "reasoning_text.done",
        "content_part.done",
        "output_item.done",
    ]
    assert api.responses.create(model="any", input=[*ASK, *whole.output, *ASK], max_output_tokens=1).output


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": NAME},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": NAME}]},
    ],
)
def test_a_response_calls_a_function(api, choice):
    fields = {"tools": FUNCTIONS, "tool_choice": choice, "parallel_tool_calls": False, "extra_body": CALLING}
    whole, events = response_and_events(api, **fields)
    ((kind, name),) = [(item.type, item.name) for item in whole.output]
    assert (whole.status, kind, name) == ("completed", "function_call", NAME)
    assert_valid(whole.output[0].arguments, FUNCTIONS[0]["parameters"])
    assert events[2:] == [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
        "completed",
    ]


def test_a_call_names_its_namespace_and_a_hosted_tool_is_skipped(api):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "description": "", "tools": FUNCTIONS[:1]}]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": CALLING}
    whole, _ = response_and_events(api, tools=tools, **fields)
    assert [(item.type, item.namespace, item.name) for item in whole.output] == [("function_call", "sky", NAME)]
    assert [tool.type for tool in whole.tools] == ["namespace"]


def test_a_custom_tool_gets_its_input_as_raw_text(api):
    tool = {"type": "custom", "name": "patch"}
    whole, events = response_and_events(api, tools=[tool], tool_choice=tool, extra_body=CALLING)
    assert (whole.status, [(item.type, item.name) for item in whole.output]) == (
        "completed",
        [("custom_tool_call", "patch")],
    )
    assert events[3:5] == ["custom_tool_call_input.delta", "custom_tool_call_input.done"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reference_stands_for_a_recent_item_unless_that_was_not_to_be_stored(api, stream):
    def output(**fields):
        answer = api.responses.create(model="any", input=ASK, stream=stream, extra_body=THINKING, **fields)
        return (list(answer)[-1].response if stream else answer).output

    def next_turn(items):
        answer = api.responses.create(model="any", input=[*ASK, *items, *ASK], max_output_tokens=8, extra_body=PLAIN)
        return answer.usage.input_tokens, answer.output_text

    items = output()
    assert next_turn({"type": "item_reference", "id": item.id} for item in items) == next_turn(items) != next_turn([])
    with pytest.raises(openai.BadRequestError, match=r"input\.1\.id: this server has no such item"):
        next_turn({"id": item.id} for item in output(store=False))


def test_a_stream_begins_and_pings_while_its_request_waits_and_then_ends_as_any_other(server, api, claude):
    """Each package gets past its first events only because the server sends them while the target stands still."""
    fields = {"model": "any", "extra_body": PLAIN}
    chat = {"messages": ASK, "max_tokens": 8, **fields}
    opening = [
        partial(api.chat.completions.stream, **chat),
        partial(api.responses.stream, input=ASK, max_output_tokens=8, **fields),
        partial(claude.messages.stream, **chat, **AS_IN_CHAT),
    ]
    with ExitStack() as streams, ThreadPoolExecutor(len(opening)) as threads:
        with server.paused("target"):
            completion, response, said = threads.map(lambda each: streams.enter_context(each()), opening)
            assert [event.chunk.choices[0].delta.content for event in islice(chunks(completion), 2)] == ["", ""]
            assert [event.type for event in islice(response, 3)] == ["response.created", *["response.in_progress"] * 2]
            assert next(iter(said)).message.usage.input_tokens > 0
        completion.until_done()
        answer = completion.current_completion_snapshot.choices[0].message
        assert answer.role == "assistant"
        *_, last = response
        assert answer.content == last.response.output_text == said.get_final_text()
    assert answer.content == api.chat.completions.create(**chat).choices[0].message.content


def chunks(stream):
    return (event for event in stream if event.type == "chunk")


def test_both_packages_parse_a_typed_answer(api, claude):
    fields = {"model": "any", "extra_body": CALLING}
    with api.responses.stream(input="Hello", text_format=Verdict, **fields) as stream:
        parsed = stream.get_final_response().output_parsed
    assert claude.messages.parse(messages=ASK, max_tokens=200, output_format=Verdict, **fields).parsed_output == parsed
    assert isinstance(parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "opening"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: not supported by this server; it keeps no "),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0.id: this server has no such item"),
        ({"tools": [{"type": "web_search"}, FUNCTIONS[0] | BROKEN]}, "tools.1.parameters: "),
        (
            {"instructions": "Be brief.", "input": [*ASK, CALL, CALL | {"call_id": "b"}, OUTPUT | {"call_id": "c"}]},
            "input.3.call_id: no call before it has this id",
        ),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content: only parts"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id: field required"),
        ({"input": "x" * CONTEXT}, "input: the prompt has"),
        ({"max_output_tokens": 0}, "max_output_tokens: "),
        ({"reasoning": {"effort": "utmost"}}, "reasoning.effort: expected 'none'"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type: "),
    ],
)
def test_a_response_refuses_by_its_own_names(api, fields, opening):
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.create(model="any", input="Hello", stream=True, extra_body=fields)
    assert caught.value.body["message"].startswith(opening)
    assert caught.value.param == opening.partition(":")[0]


def test_a_message_tells_which_sequence_stopped_it(claude):
    letters = {"seed": 1, "logit_bias": {str(token): 30 for token in range(64, 90)}}
    ask = partial(message, claude, extra_body=letters, **AS_IN_CHAT)
    whole = ask(max_tokens=20)
    text = whole.content[0].text
    stopped = ask(stop_sequences=["never", text[9:13]])
    assert (whole.stop_reason, stopped.stop_reason, stopped.stop_sequence) == (
        "max_tokens",
        "stop_sequence",
        text[9:13],
    )
    assert stopped.content[0].text == text[:9]
    rest = ask(max_tokens=11, messages=[*ASK, {"role": "assistant", "content": text[:9]}])
    assert rest.content[0].text == text[9:]


def test_a_message_has_a_thinking_block_if_it_asks_for_one(claude):
    said = message(claude, thinking={"type": "enabled", "budget_tokens": 1024}, extra_body=THINKING)
    assert ([block.type for block in said.content], said.stop_reason) == (["thinking", "text"], "end_turn")
    assert "a" in said.content[0].thinking
    fields = {"model": "any", "messages": ASK, "max_tokens": 200, "thinking": {"type": "adaptive"}}
    events = claude.messages.create(stream=True, extra_body=THINKING, **fields)
    signatures = [each.delta.signature for each in events if hasattr(getattr(each, "delta", None), "signature")]
    assert signatures == [said.content[0].signature] != [""]
    assert [block.text for block in message(claude, extra_body=THINKING).content] == ["done"]


ENDLESS = {"chat_template_kwargs": {"begin_thought": True}, "logit_bias": {"64": 100}}  # The model only writes "a".


def test_every_api_closes_a_thought_at_its_budget(api, claude):
    """The thought's last token is a line break, and its closing is one more."""
    limited = ENDLESS | {"thinking_token_budget": 5}
    chat = api.chat.completions.create(model="any", messages=ASK, max_tokens=9, extra_body=limited)
    assert (chat.choices[0].message.reasoning_content, chat.choices[0].message.content) == ("aaaa", "aaa")
    assert chat.usage.completion_tokens_details.reasoning_tokens == 5
    response, _ = response_and_events(api, max_output_tokens=9, extra_body=limited)
    assert [item.content[0].text for item in response.output] == ["aaaa", "aaa"]
    assert response.usage.output_tokens_details.reasoning_tokens == 5
    said = message(claude, max_tokens=9, thinking={"type": "enabled", "budget_tokens": 5}, extra_body=ENDLESS)
    assert (said.content[0].thinking, said.content[1].text) == ("aaaa", "aaa")
    del limited["chat_template_kwargs"]
    text = api.completions.create(model="any", prompt="Why?<think>", max_tokens=9, extra_body=limited)
    assert text.choices[0].text == "aaaa\n</think>aaa"
    said = message(claude, max_tokens=9, thinking={"type": "adaptive", "budget_tokens": 5}, extra_body=ENDLESS)
    assert [block.thinking for block in said.content] == ["a" * 9]


def test_without_thinking_a_message_is_counted_and_answered_as_with_it_disabled(claude):
    def counted(**fields):
        return claude.messages.count_tokens(model="any", messages=ASK, **fields).input_tokens

    off = counted(thinking={"type": "disabled"})
    assert counted() == counted(output_config={"effort": "high"}) == off != counted(thinking={"type": "adaptive"})
    # The model opens a thought even so, which is closed at once.
    said = message(claude, max_tokens=4, extra_body={"logit_bias": {str(MARKER_TOKENS["<think>"]): 100, "64": 50}})
    assert [block.text for block in said.content] == ["a"]
    assert said.usage.input_tokens + (said.usage.cache_read_input_tokens or 0) == off


def test_a_message_uses_a_tool(claude):
    said = message(
        claude, tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True}, extra_body=CALLING
    )
    assert (said.stop_reason, [block.name for block in said.content]) == ("tool_use", [NAME])
    assert_valid(json.dumps(said.content[0].input), TOOLS[0]["input_schema"])


@pytest.mark.parametrize(
    ("fields", "opening"),
    [
        ({"max_tokens": None}, "max_tokens: field required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type: not supported"),
        (
            {"system": "Be brief.", "messages": [*ASK, USE, {"role": "user", "content": [WRONG_RESULT]}]},
            "messages.2.content.0.tool_use_id: no call before it has this id",
        ),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "output_config.format"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content.0.type: not supported"),
        ({"stop_sequences": ["x" * 2000]}, "stop_sequences.0: "),
        ({"mcp_servers": [{}]}, "mcp_servers: not supported"),
        ({"system": "x" * CONTEXT}, "prompt is too long: "),
    ],
)
def test_a_message_is_refused_in_anthropics_shape(claude, fields, opening):
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.messages.create(model="any", messages=ASK, max_tokens=1, stream=True, extra_body=fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"], body["request_id"]) == (
        "error",
        "invalid_request_error",
        caught.value.request_id,
    )
    assert body["error"]["message"].startswith(opening)


def test_a_wrong_key_is_refused_in_each_apis_shape(claude, api):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="wrong").messages.count_tokens(model="any", messages=ASK)
    assert caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(openai.AuthenticationError, match="missing or wrong") as caught:
        api.with_options(api_key="wrong").responses.create(model="any", input="Hello")
    assert caught.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    ("path", "fields"), [("/v1/responses", {"input": "a"}), ("/v1/messages", {"messages": ASK, "max_tokens": 4000})]
)
def test_a_client_that_leaves_cancels_its_request_whose_id_is_in_the_log(server, path, fields):
    label = f"left{path.replace('/', '-')}"
    body, headers = fields | {"stream": True, "ignore_eos": True}, {"x-api-key": KEY, "x-request-id": label}
    with HTTP.stream("POST", server.url("openai") + path, json=body, headers=headers) as reply:
        assert next(reply.iter_lines()).startswith("event: ")
        assert reply.headers["x-request-id"] == label
    wait_until(lambda: server.endings(label))
    assert "cancelled" in server.endings(label)[0].values()


def test_an_id_that_the_server_makes_is_in_tritons_trace(api, trace):
    made = api.responses.create(model="any", input="Hello", max_output_tokens=1)._request_id
    assert re.fullmatch("req_[0-9a-f]{24}", made)
    wait_until(lambda: any(made in file.read_text() for file in trace.parent.iterdir()))


def test_only_a_listed_origin_may_read_and_its_preflight_needs_no_key(server):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-headers": "authorization, x-api-key"}
        return HTTP.options(f"{server.url('openai')}/v1/messages", headers=headers)

    assert (preflight(ORIGIN).status_code, preflight(ORIGIN).headers["access-control-allow-headers"]) == (
        200,
        "authorization, x-api-key",
    )
    assert "access-control-allow-origin" not in preflight(f"{ORIGIN}.evil.example").headers
    refused = post(server, "/tokenize", {"origin": ORIGIN, "x-api-key": "wrong"}, prompt="a")
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_a_404_names_the_path_and_the_routes(server):
    said = post(server, "/chat/completions").json()["error"]["message"]
    assert said.startswith("no route for POST '/chat/completions'; this server has POST /v1/chat/completions, ")


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_a_prompt_is_scored_as_by_transformers_also_where_its_kv_is_cached(server, api, folder, new_tokens):
    prompt = np.random.default_rng(0).integers(0, 256, 150).tolist()
    exact = log_softmax(oracle_logits(folder, prompt), axis=1)
    api.completions.create(model="any", prompt=prompt, max_tokens=2)
    ending = {"logit_bias": {END_TOKEN: 100}, "max_tokens": new_tokens}  # lm-eval counts on that token's entry too.
    lenient = server.openai(KEY, strict=False)  # The package's types lack the first token's nulls, which its API sends.
    answer = lenient.completions.create(
        model="any", prompt=[prompt, prompt[:70], prompt[:1]], echo=True, logprobs=1, **ending
    )
    for choice, length in zip(answer.choices, (150, 70, 1), strict=True):
        scores, top = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (len(scores), scores[0], top[0]) == (length + new_tokens, None, None)
        assert scores[1:length] == pytest.approx(exact[range(length - 1), prompt[1:length]], abs=1e-4)
        assert [max(each.values()) for each in top[1:length]] == pytest.approx(exact[: length - 1].max(1), abs=1e-4)
    assert answer.usage.completion_tokens == 3 * new_tokens


def test_hundreds_of_prompts_are_one_request(api):
    prompts = [f"{number}, " for number in range(300)]
    answer = api.completions.create(model="any", prompt=prompts, max_tokens=1, echo=True)
    assert all(choice.text.startswith(prompt) for choice, prompt in zip(answer.choices, prompts, strict=True))


def test_tokens_go_there_and_back_also_past_the_context(server, api):
    text = "h\u00e9llo <|end|>" * CONTEXT
    found = post(server, "/tokenize", prompt=text).json()
    assert (found["count"], found["max_model_len"]) == (8 * CONTEXT, CONTEXT)
    assert post(server, "/detokenize", tokens=found["tokens"]).json() == {"prompt": text}
    assert (post(server, "/tokenize", prompt="").json()["tokens"], api.models.list().data[0].max_model_len) == (
        [],
        CONTEXT,
    )
    assert post(server, "/detokenize", tokens=[10**6]).json()["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "Hi<|end|><|start|>assistant\n"),
        ({"add_generation_prompt": False}, "Hi<|end|>"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "\nHi"),
    ],
)
def test_a_chat_ends_where_it_is_told_to(server, fields, ending):
    chat = [*ASK, {"role": "assistant", "content": "Hi"}]
    tokens = post(server, "/tokenize", messages=chat, **fields).json()["tokens"]
    assert post(server, "/detokenize", tokens=tokens).json()["prompt"].endswith(ending)
    assert post(server, "/v1/chat/completions", messages=chat, max_tokens=1, **fields).json()["usage"][
        "prompt_tokens"
    ] == len(tokens)


def test_the_effort_reaches_the_templates_switch_for_thinking(server):
    def length(**fields):
        return post(server, "/v1/chat/completions", messages=ASK, max_tokens=1, **fields).json()["usage"][
            "prompt_tokens"
        ]

    off = length(chat_template_kwargs={"enable_thinking": False})
    assert length(reasoning_effort="none") == off != length() == length(reasoning_effort="high", verbosity="low")
    assert post(server, "/tokenize", messages=ASK, reasoning_effort="none").json()["count"] == off


def test_special_tokens_are_shown_on_request(server):
    fields = {"prompt": "a", "max_tokens": 2, "logit_bias": {"257": 100}}
    texts = [
        post(server, "/v1/completions", skip_special_tokens=skip, **fields).json()["choices"][0]["text"]
        for skip in (None, False)
    ]
    assert texts == ["", "<|start|>" * 2]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "^\\d{2}/[a-c]\n\\/$"}, "\\d{2}/[a-c]\n/"),
        ({"structured_outputs": {"regex": "a/\nx: /b"}}, "a/\nx: /b"),
        ({"guided_choice": ['"a" | b', "\U0001f99c\\"]}, '"a" \\| b|\U0001f99c\\\\'),
        ({"structured_outputs": {"choice": ["<|end|>"]}}, re.escape("<|end|>")),
    ],
)
def test_an_answer_is_held_to_a_pattern(server, fields, pattern):
    choices = post(server, "/v1/completions", prompt="a", n=4, seed=1, max_tokens=40, **fields).json()["choices"]
    assert all(re.fullmatch(pattern, each["text"]) and each["finish_reason"] == "stop" for each in choices), choices


@pytest.mark.parametrize("regex", ["(", "a\\", "(?=a)", "(?x)a\nb"])
def test_a_regex_that_cannot_be_enforced_is_refused(server, regex):
    assert post(server, "/v1/completions", prompt="a", guided_regex=regex).json()["error"]["param"] == "guided_regex"
