"""The settings that operators give the OpenAI endpoint, and how it fails."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from uuid import uuid4

import grpc
import openai
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support import wire
from tests.support.commands import TIMEOUT, wait_until
from tests.support.door import accesses
from tests.support.models import END_TOKEN
from tests.support.schemas import (
    BRIEF,
    CLOCK,
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    MARKER_TOKENS,
    WEATHER,
    assert_valid,
    write_tool_user,
)
from tests.support.serving import HTTP, LONG_CONTEXT, ROOM
from triton_ssd.bench.measure import Label
from triton_ssd.bench.tuning import settings_file
from triton_ssd.config.settings import Settings, load_settings
from triton_ssd.config.settings_schema import KEY_VARIABLE
from triton_ssd.errors import StartupError
from triton_ssd_client import Client, ClientError
from triton_ssd_client.keys import key_digest, key_headers

KEY, SECOND_KEY, FILED_KEY = "sk-a:b,c=d", "sk-second", "sk-from-the-file-0123"
ASK = [{"role": "user", "content": "Hello"}]
DOCUMENTS = "{% for each in documents or [] %}{{ each.doc_id + 1 }}: {{ each.text }}{% endfor %}"
ENDLESS = {"max_tokens": 30000, "extra_body": {"ignore_eos": True}}


def chat(api, **fields):
    return api.chat.completions.create(**{"model": "ours", "messages": ASK, "max_tokens": 20, "seed": 1} | fields)


def biased(**markers):
    return {str(token): bias for token, bias in BRIEF.items()} | {
        str(MARKER_TOKENS[marker]): bias for marker, bias in markers.items()
    }


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys.txt").write_text(FILED_KEY)
    return file


@pytest.fixture(scope="module")
def server(start, tmp_path_factory, key_file):
    folder = write_tool_user(tmp_path_factory.mktemp("thinker"), "{{ messages[0].content }}")
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": END_TOKEN, "temperature": 0.5, "top_k": 4})
    )
    (template := folder / "modèle.jinja").write_text(DOCUMENTS + HERMES_TEMPLATE, encoding="utf-8-sig")
    chat = {"chat_template": template, "chat_template_kwargs": '{"enable_thinking": false}'}
    keys = f"--api-key={SECOND_KEY}", f"--api-key-file={key_file}"
    return start(
        "--generation-config", *keys, target=folder, draft=folder, api_key=KEY, served_model_name="ours", **chat
    )


@pytest.fixture(scope="module")
def api(server):
    with server.openai(KEY) as client:
        yield client


def test_only_the_served_name_is_found(api):
    assert [model.id for model in api.models.list()] == [chat(api).model] == ["ours"]
    for call in (lambda: chat(api, model="gpt-4o"), lambda: api.models.retrieve("gpt-4o")):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_sampling_defaults_come_from_the_generation_config_and_a_request_wins(api):
    assert chat(api).choices == chat(api, temperature=0.5, extra_body={"top_k": 4}).choices
    assert chat(api).choices != chat(api, temperature=1, extra_body={"top_k": 0}).choices


def test_the_template_and_its_variables_are_the_servers_unless_the_request_has_its_own(api):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    lengths = [chat(api, extra_body=extra).usage.prompt_tokens for extra in ({}, thinking)]
    assert lengths == [len("^user\nHello$^assistant\n") + 6, len("^user\nHello$^assistant\n")]


def test_documents_reach_the_template_from_a_chat_from_tokenize_and_from_tritons_port(server, api):
    documents = [{"doc_id": 6, "text": "Lima"}]
    tokens = chat(api, extra_body={"documents": documents, "return_token_ids": True}).prompt_token_ids

    def post(route, **body):
        return api.post(f"{server.url('openai')}/{route}", body=body, cast_to=object)

    assert post("detokenize", tokens=tokens)["prompt"].startswith("7: Lima")
    assert post("tokenize", messages=ASK, documents=documents)["tokens"] == tokens
    with Client(server.url("grpc"), timeout=TIMEOUT, api_key=KEY) as client:
        assert (
            list(client.generate(ASK, documents=documents, max_tokens=0, return_prompt_ids=True).prompt_ids) == tokens
        )


def test_a_thought_is_kept_apart_from_the_json_after_it(api):
    fields = {
        "extra_body": {"chat_template_kwargs": {"enable_thinking": True, "begin_thought": True}, "top_k": 0},
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": {"const": [1]}}},
        "logit_bias": {"64": 20, str(MARKER_TOKENS["</think>"]): 18},
        "temperature": 2,
        "max_tokens": 200,
        "n": 4,
    }
    messages = [each.message for each in chat(api, **fields).choices]
    assert [json.loads(each.content) for each in messages] == [[1]] * 4
    thoughts = [getattr(each, "reasoning_content", "") for each in messages]
    assert "a" in "".join(thoughts) and "think>" not in "".join(thoughts)
    chunks = [chunk.choices[0] for chunk in chat(api, stream=True, **fields)]
    pieces = [[getattr(each.delta, "reasoning_content", "") for each in chunks if each.index == at] for at in range(4)]
    assert list(map("".join, pieces)) == thoughts


def test_a_model_may_choose_to_call_or_not_and_may_call_twice(api):
    def ask(**fields):
        return chat(api, tools=[WEATHER, CLOCK], max_tokens=300, **fields).choices[0]

    silent = ask(logit_bias=biased())
    assert (silent.finish_reason, silent.message.tool_calls) == ("stop", None)
    eager = biased(**{"<tool_call>": 60}) | {"198": 30}  # and a line break, which leads to another call
    assert len(ask(logit_bias=eager).message.tool_calls) > 1
    once = ask(logit_bias=eager, parallel_tool_calls=False)
    assert (once.finish_reason, len(once.message.tool_calls)) == ("tool_calls", 1)
    assert ask(logit_bias=eager, tool_choice="none").message.tool_calls is None


@pytest.mark.parametrize("seed", range(3))
def test_a_thought_then_text_and_calls_are_the_same_in_every_mode(api, seed):
    def ask(mode):
        bias = biased(**{"</think>": 4, "<tool_call>": 5.5}) | {str(END_TOKEN): 1}
        extra = {"chat_template_kwargs": {"enable_thinking": True, "begin_thought": True}, "top_k": 0, "mode": mode}
        fields = {"tools": [WEATHER, CLOCK], "logit_bias": bias, "temperature": 1, "seed": seed, "logprobs": True}
        choice = chat(api, max_tokens=400, extra_body=extra, **fields).choices[0]
        return b"".join(bytes(each.bytes) for each in choice.logprobs.content)

    plain, *others = map(ask, ("ar", "sd", "ssd", "auto"))
    assert b"<tool_call>" in plain.partition(b"</think>")[2]
    assert others == [plain] * 3


def test_tune_writes_no_key():
    assert KEY not in (text := settings_file(Settings(api_key=KEY), Label("sd"), []))
    assert KEY_VARIABLE in text


@pytest.mark.parametrize("key", ["", "wrong", KEY + "x"])
def test_a_wrong_key_opens_nothing(server, key):
    with server.openai(key or "x") as api:
        headers = {} if key else {"Authorization": openai.omit}
        for call in (lambda: chat(api, extra_headers=headers), lambda: api.models.list(extra_headers=headers)):
            with pytest.raises(openai.AuthenticationError) as caught:
                call()
            assert caught.value.code == "invalid_api_key"
    for url in server.urls:
        with Client(url, timeout=TIMEOUT, api_key=key) as client:
            for call in (lambda: client.generate("a"), lambda: client.parameters("target")):
                with pytest.raises(ClientError, match="restricted"):
                    call()


def test_with_a_key_tritons_own_ports_serve_only_health_without_it(server):
    triton, routes = (
        server.url("http"),
        ["generate", "generate_stream", "infer", "versions/1/generate", "trace/setting"],
    )
    posts = [f"models/{model}/{route}" for model in ("ensemble", "orchestrator") for route in routes]
    posts += ["repository/index", "repository/models/draft/unload", "logging", "systemsharedmemory/unregister"]
    replies = [HTTP.post(f"{triton}/v2/{path}", json={"text_input": "a"}) for path in posts]
    replies += [HTTP.get(f"{triton}/v2{path}") for path in ("", "/models/ensemble", "/models/ensemble/stats")]
    assert {reply.status_code for reply in replies} == {403}
    with grpc.insecure_channel(server.url("grpc").removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        with pytest.raises(grpc.RpcError, match="restricted"):
            stub.ModelInfer(service_pb2.ModelInferRequest(model_name="preprocessing"), TIMEOUT)
    assert HTTP.get(f"{triton}/v2/health/ready").is_success and server.health()[0] == 200
    assert server.metric("ssd_target_up") == 1


def test_the_key_opens_tritons_ports_and_is_written_nowhere(server, command):
    for url in server.urls:
        with Client(url, timeout=TIMEOUT, api_key=KEY) as client:
            assert len(client.generate("a", max_tokens=2, ignore_eos=True).token_ids) == 2
    asked = command("generate", "a", "--max-tokens=2", f"--url={server.url('grpc')}", env={KEY_VARIABLE: KEY}).finish()
    assert asked.process.returncode == 0, asked.stderr
    others = [each.info["cmdline"] for each in server.descendants() if each.pid != server.process.pid]
    configs = [file.read_text() for file in server.temp.rglob("config.pbtxt")]
    written = str([others, configs, server.stderr, server.log.read_text(errors="replace")])
    assert configs and KEY not in written and key_digest(KEY) not in written


def cached_tokens(server, port, key, prompt, max_tokens=1, **fields):
    if port == "openai":
        with server.openai(key) as api:
            answer = api.completions.create(model="ours", prompt=prompt, max_tokens=max_tokens, extra_body=fields)
        return answer.usage.prompt_tokens_details.cached_tokens
    with Client(server.url(port), timeout=TIMEOUT, api_key=key) as client:
        return client.generate(prompt, max_tokens=max_tokens, **fields).stats.cached_tokens


def test_each_key_has_its_own_cached_prefixes_on_every_port(server):
    prompt = "What one tenant has asked is no business of another. " * 2
    for key, port in {KEY: "openai", SECOND_KEY: "http", FILED_KEY: "grpc"}.items():
        assert cached_tokens(server, port, key, prompt) == 0
        assert all(cached_tokens(server, each, key, prompt) for each in ("openai", "http", "grpc"))
    assert cached_tokens(server, "http", KEY, prompt, cache_salt="a user of that key") == 0


@pytest.mark.parametrize("port", ["openai", "http", "grpc"])
def test_a_key_is_served_at_once_beside_the_urgent_flood_of_another(server, port):
    server.wait_until_idle()
    earlier = len(server.log.read_text())
    with ThreadPoolExecutor(1) as pool, server.paused("target"):
        # Lookup would find these answers, which then take fewer rounds than the short one.
        flood = [server.start_request(max_tokens=100, ignore_eos=True, priority=-1, mode="ar") for _ in range(9)]
        server.wait_for_requests(len(flood))
        pool.submit(cached_tokens, server, port, SECOND_KEY, "a", max_tokens=7, ignore_eos=True)
        server.wait_for_requests(len(flood) + 1)
    assert [len(answer.result(TIMEOUT).token_ids) for answer in flood] == [100] * len(flood)

    def lengths():
        return re.findall(r" output_tokens=(7|100) ", server.log.read_text()[earlier:])

    wait_until(lambda: len(lengths()) > len(flood))
    assert lengths()[0] == "7"


def test_a_client_that_knows_anothers_tenant_still_cannot_claim_it(server):
    def orchestrate(key, ticket="", **fields):
        """Called directly with a whole message, the orchestrator answers with its ticket."""
        text = json.dumps({"request": {"prompt": [7] * 100, "max_tokens": 1, **fields}})
        request = service_pb2.ModelInferRequest(model_name="orchestrator")
        request.inputs.add(name="request", datatype="BYTES", shape=[1, 1]).contents.bytes_contents.append(text.encode())
        request.parameters["ssd_ticket"].string_param = ticket
        with wire.channel(server) as channel:
            (response,) = wire.stream(channel, [request], key)
        sealed = service_pb2.ModelStreamInferResponse.FromString(response).infer_response.raw_output_contents[0]
        answer = json.loads(sealed[sealed.index(b'{"ticket"') :])
        return answer["ticket"], answer["chunk"]["stats"]["cached_tokens"]

    ticket, _ = orchestrate(KEY)
    tenant = ticket.partition("/")[0]
    salt = hashlib.sha256(f"{tenant}/".encode()).hexdigest()
    assert orchestrate(KEY)[1] > 0
    assert orchestrate(SECOND_KEY, ticket, tenant=tenant, sampling={"cache_salt": salt})[1] == 0
    body = {"text_input": "a", "parameters": {"ssd_ticket": ticket}}
    assert wire.ask(server, "http", wire.post(wire.GENERATE, body, SECOND_KEY))[0] == 400


def test_a_key_that_leaves_the_file_ends_its_open_stream_and_the_others_keep_their_prefixes(server, key_file):
    prompt, leaving, requests = "This outlasts a change of the keys. " * 3, "sk-soon-revoked-1", SimpleQueue()

    def opens():
        return wire.ask(server, "http", wire.head("/v2", key_headers(leaving), "GET"))[0] == 200

    cached_tokens(server, "grpc", FILED_KEY, prompt)
    key_file.write_text(f"{leaving}\n{FILED_KEY}")
    wait_until(opens)
    with wire.channel(server) as channel:
        call = wire.stream(channel, iter(requests.get, None), leaving)
        requests.put(wire.message(stream=False, max_tokens=1))
        assert b"text_output" in next(call)
        key_file.write_text(FILED_KEY)
        wait_until(lambda: not opens())
        requests.put(wire.message(stream=False, max_tokens=1))
        requests.put(None)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
    assert cached_tokens(server, "grpc", FILED_KEY, prompt) > 0
    server.wait_for("The number of API keys is now 3")


def test_a_key_from_the_environment_wins_over_the_file_and_no_message_shows_one(tmp_path, monkeypatch):
    (file := tmp_path / "ssd.toml").write_text('api-key = "file"')
    monkeypatch.setenv(KEY_VARIABLE, "variable\n")
    assert [load_settings(file, {"api_key": flag}).api_key for flag in (None, "flag")] == [("variable",), ("flag",)]
    for key in ("sec ret", ""):
        with pytest.raises(StartupError, match=r"^--api-key cannot be used\.\nUse 1 to"):
            load_settings(None, {"api_key": key})


def test_a_client_that_leaves_is_cancelled_where_the_user_has_restricted_grpc(start, tiny):
    started = start("--", "--grpc-restricted-protocol=inference:own=word", target=tiny(**LONG_CONTEXT), **ROOM)
    request = wire.message(max_tokens=1)
    with wire.channel(started) as channel:
        assert b"restricted" in next(wire.stream(channel, [request]))
        assert b"text_output" in next(wire.stream(channel, [request], metadata=[("triton-grpc-protocol-own", "word")]))
    body = {"text_input": "a", "max_tokens": 30000, "ignore_eos": True, "id": "left"}
    with wire.connect(started, "http", wire.post(wire.GENERATE, body)):
        started.wait_for_requests(1)
    wait_until(lambda: started.endings("left"))
    assert started.endings("left")[0]["finish_reason"] == "cancelled"
    started.close()


@pytest.fixture(scope="module")
def undrafted(start, tmp_path_factory):
    """It has two keys, no draft model and no gRPC port."""
    target = write_tool_user(tmp_path_factory.mktemp("llama"), LLAMA_TEMPLATE)
    return start(f"--api-key={SECOND_KEY}", "--", "--allow-grpc=false", target=target, draft="ngram", api_key=KEY)


def letters(server, key, seed, **fields):
    """A text of 40 random letters, and its rounds. Without lookup's help there is one for each letter."""
    chain = {"proposal": "chain", "confidence": 0, "long_match": 6}
    asked = {"allowed_token_ids": list(range(64, 90)), "speculation": chain} | fields
    named = {"x-request-id": (label := uuid4().hex)}
    with server.openai(key) as api:
        answer = chat(api, max_tokens=40, temperature=2, seed=seed, extra_body=asked, extra_headers=named)
    wait_until(lambda: server.endings(label))
    return answer.choices[0].message.content, int(server.endings(label)[0]["rounds"])


def test_each_key_and_salt_has_its_own_earlier_answers(undrafted):
    def rounds(key, **fields):
        return letters(undrafted, key, seed=1, **fields)[1]

    assert rounds(KEY, lookup_answers=False) == 40
    for key, fields in ((KEY, {}), (SECOND_KEY, {}), (KEY, {"cache_salt": "a"}), (SECOND_KEY, {"cache_salt": "a"})):
        assert rounds(key, **fields) == 40
        assert rounds(key, **fields) < 10
    assert rounds(KEY, lookup_answers=False) == 40


def test_a_prediction_saves_rounds_and_leaves_the_text(undrafted):
    text, rounds = letters(undrafted, KEY, seed=2, lookup_answers=False)
    assert rounds == 40
    for content in (text, [{"type": "text", "text": part} for part in (text[:3], text[3:20], "!?", text[22:])]):
        prediction = {"type": "content", "content": content}
        same, rounds = letters(undrafted, KEY, seed=2, lookup_answers=False, prediction=prediction)
        assert same == text and rounds < 20


def test_llamas_calls_come_through_a_server_without_a_grpc_port(undrafted):
    with undrafted.openai(KEY) as api:
        answer = chat(api, tools=[WEATHER], max_tokens=200, logit_bias=biased(**{"<|python_tag|>": 60})).choices[0]
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert_valid(call.function.arguments, WEATHER["function"]["parameters"])
    assert undrafted.ports["grpc"] not in {
        each.laddr.port for each in psutil.Process(undrafted.process.pid).net_connections()
    }


def test_a_full_queue_a_restart_a_failure_and_a_drain(start, tiny, sibling):
    target = tiny(**LONG_CONTEXT)
    limits = {"max_sequences": 1, "max_queue": 1, "drain_timeout": 1, "on_draft_failure": "restart", **ROOM}
    started = start(target=target, draft=sibling(target), **limits)
    with started.openai() as api:
        assert len(chat(api, n=8).choices) == 8  # Those that cannot run yet take no place in the queue.
        with started.paused("target"):
            held = [started.start_request(max_tokens=1) for _ in range(2)]
            started.wait_for_requests(2)
            with pytest.raises(openai.InternalServerError, match="queue") as full:
                chat(api, n=8, **ENDLESS)
        assert all(answer.result(TIMEOUT).finish_reason for answer in held)
        assert (full.value.status_code, full.value.type) == (503, "server_error")
        with pytest.raises(openai.BadRequestError, match="bad_words"):
            started.wait_until_idle()
            chat(api, response_format={"type": "json_object"}, extra_body={"bad_words": ["{"]})

        first_log = started.log
        started.stub("draft").kill()
        started.wait_for_health("loading")
        with pytest.raises(openai.InternalServerError, match="status is loading"):
            chat(api)
        wait_until(lambda: started.stderr.count("Ready") == 2)

        assert started.log == first_log

        stream = chat(api, stream=True, **ENDLESS)
        next(stream)
        started.process.terminate()
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
    started.assert_stopped_cleanly()
    assert "fork" not in started.stderr
    causes = {line["cause"] for line in accesses(first_log) if line["route"] == "/v1/chat/completions"}
    assert causes >= {"queue_full", "loading", "stopping"}


def test_an_idle_server_tells_that_its_draft_has_died(server):
    """This is the last test of the module's server."""
    server.wait_until_idle()
    assert server.metric("ssd_kv_tokens", model="draft") > 0
    server.stub("draft").kill()
    wait_until(lambda: server.metric("ssd_draft_up") == server.metric("ssd_kv_tokens", model="draft") == 0)
    server.wait_for_health("degraded")
    statuses = [HTTP.get(f"{server.url('http')}/v2/{path}/ready").status_code for path in ("health", "models/draft")]
    assert statuses == [200, 503]
