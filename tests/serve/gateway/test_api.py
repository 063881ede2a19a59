"""The OpenAI endpoint with its default settings, through the real `openai` package."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.support.commands import TIMEOUT, wait_until
from tests.support.models import END_TOKEN
from tests.support.schemas import BRIEF, CLOCK, ENDLESS, SCHEMAS, WEATHER, assert_valid
from tests.support.serving import HTTP, LONG_CONTEXT, PROMPT, ROOM
from triton_ssd.serve.door.limits import MAX_BODY_BYTES

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the package says of /v1/completions

ASK = [{"role": "user", "content": "Hello"}]
GO_ON = {"ignore_eos": True}
BIAS = {str(token): bias for token, bias in BRIEF.items()}
KV_TOKENS = 40000


@pytest.fixture(scope="module")
def server(start, tiny, sibling):
    target = tiny(**LONG_CONTEXT)
    return start(target=target, draft=sibling(target), kv_memory=KV_TOKENS * 4096, **ROOM)


@pytest.fixture(scope="module")
def api(server):
    with server.openai() as client:
        yield client


def chat(api, messages=ASK, **fields):
    return api.chat.completions.create(model="gpt-4o", messages=messages, **{"max_tokens": 20, "seed": 1} | fields)


def streamed(api, **fields):
    """As the package itself puts a stream together."""
    with api.chat.completions.stream(model="any", messages=ASK, **{"max_tokens": 20, "seed": 1} | fields) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def post(server, body, route="chat/completions"):
    return HTTP.post(
        f"{server.url('openai')}/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body)
    )


def test_a_chat_is_the_ensembles_answer_at_temperature_one(server, api, tiny):
    answer = chat(api, extra_body=GO_ON)
    expected = server.generate("grpc", ASK, max_tokens=20, temperature=1, seed=1)
    assert expected.text != server.generate("grpc", ASK, max_tokens=20).text
    assert [(each.message.content, each.finish_reason) for each in answer.choices] == [(expected.text, "length")]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.prompt_tokens, 20)
    assert answer.model == api.models.list().data[0].id == api.models.retrieve("a/b").id == tiny(**LONG_CONTEXT).name


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.5, "presence_penalty": 1.5, "frequency_penalty": -0.5, "temperature": 0.7},
        {"top_k": 3, "repetition_penalty": 1.5},
        {"min_p": 0.5, "logit_bias": {"70": 5}, "bad_words": ["a"]},
    ],
)
def test_sampling_fields_reach_the_model(server, api, fields):
    expected = server.generate("grpc", ASK, **{"max_tokens": 20, "temperature": 1, "seed": 1} | fields)
    assert chat(api, extra_body=GO_ON | fields).choices[0].message.content == expected.text


def test_a_stream_joins_to_the_whole_answer_and_ends_with_its_usage(api):
    fields = {"n": 3, "logprobs": True, "top_logprobs": 2, "extra_body": GO_ON}
    whole, joined = chat(api, **fields), streamed(api, **fields)
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert [each.bytes for each in one.logprobs.content] == [each.bytes for each in other.logprobs.content]
    *chunks, last = chat(api, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens) == ([], 60, whole.usage.prompt_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert sum(chunk.choices[0].delta.role == "assistant" for chunk in chunks) == 3


def test_a_stream_is_ascii_events_that_end_with_done(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    text = "é\u2028🦜"  # of 9 bytes
    fields = {"messages": ASK, "max_tokens": 9, "stream": True, "stream_options": options, "guided_choice": [text]}
    reply = post(server, fields)
    *events, done, rest = reply.content.decode("ascii").split("\n\n")
    choices = [choice for event in events for choice in json.loads(event.removeprefix("data: "))["choices"]]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text
    counts = [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events]
    assert (reply.headers["content-type"].split(";")[0], done, rest) == ("text/event-stream", "data: [DONE]", "")
    assert counts == sorted(counts) and counts[0] < counts[-1] == 9


def test_choices_differ_under_one_seed_and_come_again_with_it(api):
    def texts(**fields):
        return [each.message.content for each in chat(api, extra_body=GO_ON, **fields).choices]

    assert texts(n=4) == texts(n=4)
    assert texts(n=4)[:1] == texts()
    assert len({*texts(n=4), *texts(n=4, seed=2), *texts(seed=-2), *texts(seed=None, n=2)}) == 11
    assert texts(seed=-2) == texts(seed=-2)
    assert len({*texts(seed=-1, n=2), *texts(seed=-1, n=2)}) == 4


def test_finish_reasons_are_true(api):
    ended = chat(api, logit_bias={str(END_TOKEN): 100}, logprobs=True).choices[0]
    assert (ended.message.content, ended.finish_reason, ended.logprobs.content) == ("", "stop", [])
    letters = {"logit_bias": {str(token): 30 for token in range(64, 90)}}
    text = chat(api, **letters).choices[0].message.content
    stopped = chat(api, stop=text[8:11], **letters).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(text[8:11])], "stop")
    assert chat(api, max_completion_tokens=3, extra_body=GO_ON).usage.completion_tokens == 3


def test_a_chat_goes_on_for_as_long_as_it_fits_unless_it_says_otherwise(api):
    assert chat(api, max_tokens=None, extra_body={"min_tokens": 600, "mode": "ar"}).usage.completion_tokens > 600


def test_usage_counts_cached_tokens(api):
    messages = [{"role": "user", "content": "Cache me. " * 10}]
    first, second = (chat(api, messages).usage.prompt_tokens_details.cached_tokens for _ in range(2))
    assert first == 0 and second >= 96


def test_further_choices_reuse_the_first_ones_prompt(server, api):
    server.wait_until_idle()
    before = server.metric("ssd_cached_prompt_tokens_total")
    chat(api, [{"role": "user", "content": "Read me once. " * 10}], n=3)
    wait_until(lambda: server.metric("ssd_cached_prompt_tokens_total") >= before + 2 * 144, timeout=20)


def test_messages_as_clients_send_them_mean_the_same(api):
    plain = [{"role": "system", "content": "A\nB"}, {"role": "assistant", "content": ""}, *ASK]
    parts = [{"type": "text", "text": "A", "cache_control": {}}, {"type": "text", "text": "B"}]
    echoed = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [], "annotations": []}
    idle = {"user": "u", "store": False, "stop": None, "tools": [], "modalities": ["text"], "reasoning_effort": None}
    sent = chat(api, [{"role": "developer", "content": parts}, echoed, *ASK], **idle)
    assert sent.choices == chat(api, plain).choices


def test_completions(server, api):
    def complete(**fields):
        return api.completions.create(
            **{"model": "any", "prompt": PROMPT, "temperature": 0, "extra_body": GO_ON} | fields
        )

    expected = server.generate(max_tokens=16, top_logprobs=2)
    assert complete().choices[0].text == expected.text
    assert complete(echo=True).choices[0].text == PROMPT + expected.text
    logprobs = complete(logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-4)
    assert (logprobs.text_offset[0], len(logprobs.tokens), len(logprobs.top_logprobs)) == (len(PROMPT), 16, 16)
    batch = complete(prompt=["Other", PROMPT], n=2)
    assert [each.text == expected.text for each in batch.choices] == [False, False, True, True]
    assert batch.usage.prompt_tokens == len("Other") + len(PROMPT)
    lenient = api.with_options(_extra_kwargs={"_strict_response_validation": False})  # Its model lacks a null reason.
    chunks = lenient.completions.create(model="any", prompt=PROMPT, temperature=0, stream=True, extra_body=GO_ON)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


def test_an_echo_is_the_same_for_a_text_and_its_ids_and_its_offsets_point_at_the_tokens(server, api):
    text = "聪明🦜 naïve<|end|>" * 20  # enough to come in slices
    ids = server.generate(prompt=text, max_tokens=0, return_prompt_ids=True).prompt_ids
    fields = {"model": "any", "echo": True, "logprobs": 20, "max_tokens": 3, "logit_bias": {"64": 100}}
    lenient = api.with_options(_extra_kwargs={"_strict_response_validation": False})  # Its model lacks a null logprob.
    one, other = lenient.completions.create(prompt=text, **fields), lenient.completions.create(prompt=ids, **fields)
    for choice in (one.choices[0], other.choices[0]):
        assert (choice.text, choice.logprobs.text_offset) == (text + "aaa", one.choices[0].logprobs.text_offset)
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert choice.text.startswith(token, offset) or (token == "\ufffd" and not choice.text[offset].isascii())
    chunks = [chunk.choices[0] for chunk in lenient.completions.create(prompt=ids, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == text + "aaa"
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == choice.logprobs.text_offset
    assert len(choice.logprobs.text_offset) == len(ids) + 3


def test_vllms_fields_for_ids_and_for_a_prompts_logprobs(server):
    expected = server.generate("grpc", ASK, max_tokens=5, top_logprobs=2, return_prompt_log_probs=True)
    fields = {"max_tokens": 5, "temperature": 0, "n": 2, "return_token_ids": True, "request_id": "mine", **GO_ON}
    scoring = {"prompt_logprobs": 2, "return_tokens_as_token_ids": True}
    chatted = post(server, {"messages": ASK, "logprobs": True, **fields, **scoring}).json()
    completed = post(server, {"prompt": expected.prompt_ids, **fields, **scoring}, "completions").json()
    assert (chatted["id"], chatted["choices"][1]["token_ids"]) == ("chatcmpl-mine", [*expected.token_ids])
    assert [(each["token"], each["top_logprobs"]) for each in chatted["choices"][1]["logprobs"]["content"]] == [
        (f"token_id:{token}", []) for token in expected.token_ids
    ]
    for holder in (chatted, completed["choices"][1]):
        assert (holder["prompt_token_ids"], holder["prompt_logprobs"][0]) == ([*expected.prompt_ids], None)
        for listed, entry in zip(holder["prompt_logprobs"][1:], expected.prompt_logprobs[1:], strict=True):
            assert listed[str(entry.id)]["logprob"] == pytest.approx(entry.logprob, abs=1e-4)
            assert [listed[str(rival.id)]["rank"] for rival in entry.top_logprobs] == [1, 2]
    events = post(server, {"messages": ASK, "stream": True, **fields, "n": 1}).text.split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [each["prompt_token_ids"] for each in chunks if "prompt_token_ids" in each] == [[*expected.prompt_ids]]
    assert [token for each in chunks for token in each["choices"][0].get("token_ids", ())] == [*expected.token_ids]


def test_vllms_fields_that_shape_the_answer(api):
    idle = {"use_beam_search": False, "length_penalty": 1.0, "spaces_between_special_tokens": False, "echo": False}
    fields = {"allowed_token_ids": [64], "include_stop_str_in_output": True, "truncate_prompt_tokens": 4}
    answer = chat(api, stop="aaa", extra_body=idle | fields)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == ("aaa", 4)


def test_only_openais_form_without_strict_may_break_a_constraint(server, api):
    pair = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    fields = {"max_tokens": 300, "logit_bias": BIAS}
    form = {"type": "json_schema", "json_schema": {"name": "it", "schema": pair}}
    assert json.loads(chat(api, response_format=form, **fields).choices[0].message.content) == [1, 1]
    for promise in ({"guided_json": json.dumps(pair)}, {"structured_outputs": {"json": pair}}):
        with pytest.raises(openai.InternalServerError, match="breaks its schema's uniqueItems at #"):
            chat(api, extra_body=promise, **fields)
        with pytest.raises(openai.APIError, match="breaks its schema's uniqueItems at #"):
            streamed(api, extra_body=promise, **fields)
    reply = server.post("ensemble", {"text_input": "x", "guided_decoding_guide": pair, **fields})
    assert (reply.status_code, "uniqueItems" in reply.json()["error"]) == (500, True)


def test_every_schema_gives_one_valid_answer_in_every_mode(api):
    def answer(schema, mode):
        fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}
        return chat(api, max_tokens=300, logit_bias=BIAS, extra_body={"mode": mode}, **fields).choices[0]

    assert len(SCHEMAS) >= 30
    for schema in SCHEMAS.values():
        plain, *others = (answer(schema, mode) for mode in ("ar", "sd", "ssd", "auto"))
        assert (plain.finish_reason, others) == ("stop", [plain] * 3)
        assert_valid(plain.message.content, schema)


def test_json_object_and_the_packages_own_parsing(server, api):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        tame: bool

    parsed = api.chat.completions.parse(model="any", messages=ASK, response_format=Pet, logit_bias=BIAS, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Pet)
    answer = chat(api, max_tokens=300, logit_bias=BIAS, response_format={"type": "json_object"})
    assert_valid(answer.choices[0].message.content, {"type": "object"})
    body = {"text_input": "x", "guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"const": [1]}'}
    assert json.loads(server.post("ensemble", body).json()["text_output"]) == [1]


ONE = {"const": [1]}


@pytest.mark.parametrize(
    ("form", "schema"),
    [
        ({"type": "json_object", "schema": ONE}, ONE),
        ({"type": "json_object", "json_schema": {"schema": ONE}}, ONE),
        ({"type": "json_schema", "name": "it", "schema": ONE, "strict": None}, ONE),
        ({"type": "json_schema", "json_schema": {"name": "it", "description": "Any"}}, {"type": "object"}),
    ],
)
def test_a_schema_holds_wherever_other_servers_take_it(api, form, schema):
    assert_valid(chat(api, max_tokens=300, logit_bias=BIAS, response_format=form).choices[0].message.content, schema)


def test_the_descriptions_of_a_format_reach_the_model(api):
    def prompt_tokens(**described):
        form = {"type": "json_schema", "json_schema": {"name": "it"} | described}
        return chat(api, max_tokens=1, response_format=form).usage.prompt_tokens

    own = ONE | {"description": "Own"}
    assert prompt_tokens(schema=ONE) < prompt_tokens(schema=own) == prompt_tokens(schema=ONE, description="Its")
    assert prompt_tokens(schema=own, description="Its") == prompt_tokens(schema=ONE, description="Its\n\nOwn")


def test_stops_cut_neither_a_call_nor_json(api):
    stops = {"stop": ["\n", "city", '"'], "extra_body": {"stop_token_ids": [1, 92]}}  # " and }
    fields = {"max_tokens": 200, "logit_bias": BIAS}
    form = {"type": "json_schema", "json_schema": {"name": "it", "schema": WEATHER["function"]["parameters"]}}
    assert (
        chat(api, response_format=form, **fields | stops).choices == chat(api, response_format=form, **fields).choices
    )
    fields |= {"tools": [WEATHER], "tool_choice": "required"}
    for choice in (chat(api, **fields | stops).choices[0], streamed(api, **fields | stops).choices[0]):
        assert choice.finish_reason == "tool_calls"
        assert_valid(choice.message.tool_calls[0].function.arguments, WEATHER["function"]["parameters"])


def test_a_forced_call_is_the_same_whole_and_streamed_in_every_mode(api):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    fields = {"tools": [CLOCK, WEATHER], "tool_choice": choice, "max_tokens": 200, "logit_bias": BIAS}
    whole = [chat(api, extra_body={"mode": mode}, **fields).choices[0] for mode in ("ar", "sd", "ssd", "auto")]
    first = whole[0].message.tool_calls[0]
    assert_valid(first.function.arguments, WEATHER["function"]["parameters"])
    for each in [*whole, streamed(api, **fields).choices[0]]:
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content or None) == ("tool_calls", None)
        assert (call.function.name, call.function.arguments) == ("get_weather", first.function.arguments)
    assert len({each.message.tool_calls[0].id for each in whole}) == 4
    assert chat(api, **fields | {"max_tokens": 55}).choices[0].finish_reason == "length"


def test_a_tools_result_reaches_the_model(api):
    called = chat(api, tools=[CLOCK], tool_choice="required", max_tokens=200, logit_bias=BIAS).choices[0].message

    def prompt_tokens(result):
        reply = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": result}
        return chat(api, [*ASK, called, reply], tools=[CLOCK]).usage.prompt_tokens

    assert prompt_tokens("12:00:00") == prompt_tokens("12:00") + 3


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "strng"}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"temperature": 2.5}, "temperature", None),
        ({"temperature": "1"}, "temperature", None),
        ({"top_p": 2}, "top_p", None),
        ({"top_k": 2**40}, "top_k", None),
        ({"n": 0}, "n", None),
        ({"max_tokens": 0}, "max_tokens", None),
        ({"stop": ["x" * 2000]}, "stop", None),
        ({"logit_bias": {"99999": 1}}, "logit_bias", None),
        ({"stop": ["a"] * 20000}, "stop", None),
        ({"prediction": {"type": "file", "content": "a"}}, "prediction.type", None),
        ({"prediction": {"type": "content", "content": "x" * (2**19 + 1)}}, "prediction", None),
        ({"top_logprobs": 2}, "top_logprobs", None),
        ({"messages": []}, "messages", None),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages.0.role", None),
        ({"messages": [{"role": "user"}]}, "messages.0.content", None),
        ({"messages": IMAGE}, "messages.0.content", None),
        ({"messages": [{"role": "user", "content": "x" * 2**18}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 2**21}]}, "messages", "context_length_exceeded"),
        ({"max_tokens": 2 * KV_TOKENS}, None, "context_length_exceeded"),
        ({"response_format": BAD_SCHEMA}, "response_format", None),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", None),
        ({"response_format": {"type": "text", "schema": ONE}}, "response_format.type", None),
        ({"response_format": {**BAD_SCHEMA, "schema": ONE}}, "response_format.schema", None),
        ({"response_format": {"type": "json_object", "value": ONE}}, "response_format.value", "unsupported_parameter"),
        (
            {"response_format": {"type": "json_schema", "json_schema": ONE}},
            "response_format.json_schema.const",
            "unsupported_parameter",
        ),
        ({"guided_choice": []}, "guided_choice", None),
        ({"guided_regex": "("}, "guided_regex", None),
        ({"guided_choice": ["a"], "bad_words": ["a"]}, "bad_words", None),
        ({"guided_json": {"type": "strng"}}, "guided_json", None),
        ({"structured_outputs": {}}, "structured_outputs", None),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", None),
        ({"structured_outputs": {"grammar": "root ::= 1"}}, "structured_outputs.grammar", "unsupported_parameter"),
        ({"documents": [{"text": "a"}]}, "documents", None),
        ({"documents": [{}]}, "documents.0", None),
        ({"use_beam_search": True}, "use_beam_search", "unsupported_parameter"),
        ({"continue_final_message": True}, "continue_final_message", None),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools.0.type", None),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice", None),
        ({"tool_choice": "always"}, "tool_choice", None),
        ({"reasoning_effort": "utmost"}, "reasoning_effort", None),
        ({"functions": [{"name": "f"}]}, "functions", "unsupported_parameter"),
        ({"modalities": ["audio"]}, "modalities", "unsupported_parameter"),
        ({"temprature": 1}, "temprature", "unsupported_parameter"),
    ],
)
def test_a_bad_field_is_refused_by_name(api, fields, param, code, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(api, stream=stream, extra_body=fields)
    error = caught.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", param, code)
    assert error.body["message"].startswith(param or "")
    assert ("model's maximum context length is" in error.body["message"]) == (code == "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"best_of": 2}, "best_of"),
        ({"prompt": [1, "a"]}, "prompt.1"),
        ({"prompt": [[1], []]}, "prompt.1"),
        ({"prompt": [999]}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 32}, "n"),
        ({"prompt": ["a"] * 2049}, "prompt"),
        ({"prompt": ["a"] * 3, "prediction": {"content": "x" * 2**18}}, "prediction"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
    ],
)
def test_a_bad_field_of_a_completion_is_refused_by_name(api, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        api.completions.create(model="any", prompt="a", extra_body=fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b'{"messages": [', 400),
        (b"[]", 400),
        (b"\xff\xfe{\x00}\x00", 400),
        (b'{"temperature": NaN}', 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (b'{"messages": [{"role": "user", "content": ""}], "top_p": 1e999}', 400),
        (b"[" * 10**6, 400),
        (b" " * (MAX_BODY_BYTES + 1), 413),
    ],
    ids=range(9),
)
def test_a_malformed_or_oversized_body_gets_an_error_in_openais_shape(server, body, status):
    reply = post(server, body)
    assert (reply.status_code, reply.json()["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_a_body_is_bounded_without_its_length_and_may_have_a_byte_order_mark(server):
    chunks = (b" " * 2**20 for _ in range(9))
    assert HTTP.post(f"{server.url('openai')}/v1/completions", content=chunks).status_code == 413
    assert post(server, b'\xef\xbb\xbf{"prompt": "a"}\r\n', "completions").status_code == 200


def test_another_route_is_not_found(api):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        api.embeddings.create(model="any", input="a")


def test_an_enormous_schema_holds_up_no_other_request(api):
    def ask(schema, n=1):
        return chat(api, n=n, response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}})

    ask({"const": True})
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(ask, ENDLESS, n=128)
        assert (ask({"const": True}).choices[0].message.content, chat(api, max_tokens=2).object) == (
            "true",
            "chat.completion",
        )
        assert not refused.done()
        with pytest.raises(openai.BadRequestError, match="response_format: a schema is too complex"):
            refused.result()


@pytest.mark.parametrize(
    "own", [{"sampling": {"processors": {"grammar": "start: /a/"}}}, {"layout": {"thought": {}, "frame": {}}}]
)
def test_the_orchestrator_takes_no_grammar_and_no_layout_from_a_client(server, own):
    request = {"prompt": [1], **own}
    for order in (request, {"request": request, "signature": "0" * 32}):
        reply = server.post("orchestrator", {"request": json.dumps(order)}, "generate_stream")
        assert "only preprocessing may write one" in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_every_choice(server, stream):
    server.wait_until_idle()
    before = server.metric("ssd_requests_total", finish_reason="cancelled")
    body = json.dumps({"messages": ASK, "n": 12, "stream": stream, "max_tokens": 30000, **GO_ON})
    with socket.create_connection(("127.0.0.1", server.ports["openai"]), TIMEOUT) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        server.wait_for_requests(8)  # The others are sent only as these end.
    server.wait_until_idle()
    assert server.metric("ssd_requests_total", finish_reason="cancelled") == before + 8
    assert "Traceback" not in server.stderr
