"""What the door refuses, logs and tells probes by itself, with no Triton behind it."""

import gzip
import re
import threading
from functools import partial

import grpc
import pytest
import tritonclient.grpc as triton_grpc
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support import wire
from tests.support.commands import wait_until
from tests.support.door import accesses, logged, lone_door
from tests.support.monitoring import ROOT
from tests.support.wire import GENERATE, ROUTES
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.serve.door import triton_grpc as grpc_port
from triton_ssd.serve.door import triton_http
from triton_ssd.serve.door.access import CAUSES, cause_of, field_of
from triton_ssd.serve.door.limits import MAX_BODY_BYTES, MAX_HEADER_BYTES, MAX_VALUES
from triton_ssd.serve.door.link import SERVICE
from triton_ssd.serve.door.offload import LARGE_BYTES
from triton_ssd.serve.health import Health, State
from triton_ssd_client.keys import key_digest

KEY, ALLOWED, SECRET = "sk-the-key", "https://chat.example.com", "swordfish"
CHAT = [{"role": "user", "content": SECRET}]


@pytest.fixture(scope="module")
def door():
    with lone_door(api_key=KEY, allowed_origins=ALLOWED) as opened:
        yield opened
    assert not re.search(f"{SECRET}|{KEY}|{key_digest(KEY)}", opened.log.read_text())


def refuses_origin(door, port, path, origin, **headers):
    status, text = wire.ask(door, port, wire.post(path, {}, KEY, origin=origin, **headers))
    return status == 403 and "--allowed-origins" in text


@pytest.mark.parametrize(("port", "path"), [*ROUTES.items(), ("http", "/v2/logging"), ("openai", "/health")])
def test_a_web_page_is_refused_on_every_http_port_and_a_desktop_program_is_not(door, port, path):
    pages = ["https://page.example", "HTTP://test", "http://test", "null", "", f"{ALLOWED}.example", "http://localhost"]
    programs = [ALLOWED, "app://obsidian.md", "file://", "vscode-webview://a1", "http://tauri.localhost"]
    assert [origin for origin in pages + programs if refuses_origin(door, port, path, origin)] == pages
    assert refuses_origin(door, port, path, ALLOWED, Origin="https://page.example")


def test_without_the_setting_no_page_is_allowed_and_with_a_star_any_is():
    with lone_door() as closed, lone_door(allowed_origins="*") as open_to_all:
        for port, path in ROUTES.items():
            assert refuses_origin(closed, port, path, ALLOWED)
            assert not refuses_origin(open_to_all, port, path, "null")


REFUSED = [
    ("openai", "/v1/completions", {"key": SECRET}, (401, "wrong_key", "-")),
    ("http", GENERATE, {"key": None}, (403, "wrong_key", "-")),
    ("http", GENERATE, {"origin": f"https://{SECRET}"}, (403, "origin", "-")),
    ("http", "/v2/systemsharedmemory/unregister", {}, (403, "forbidden", "-")),
    ("openai", f"/{SECRET}?key={KEY}", {}, (404, "unknown_route", "-")),
    ("http", f"/v2/models/{SECRET}/generate", {}, (404, "unknown_model", "-")),
    ("http", GENERATE, {"body": {"text_input": "a", "top_p": SECRET}}, (400, "invalid", "top_p")),
    ("openai", "/v1/messages", {"body": {"max_tokens": SECRET, "messages": CHAT}}, (400, "invalid", "max_tokens")),
    ("openai", "/v1/responses", {"body": {"input": "a", "top_p": SECRET}}, (400, "invalid", "top_p")),
    ("openai", "/v1/completions", {"body": {"prompt": SECRET}}, (503, "loading", "-")),
    ("http", GENERATE, {"body": {SECRET: 1}}, (400, "invalid", "-")),
    ("http", GENERATE, {"body": SECRET.encode()}, (400, "invalid", "-")),
    ("http", GENERATE, {"content_encoding": SECRET}, (415, "unknown_encoding", "-")),
    ("http", GENERATE, {"content_length": MAX_BODY_BYTES + 1}, (413, "too_large", "-")),
    ("http", GENERATE, {"cookie": SECRET * (MAX_HEADER_BYTES // 9)}, (431, "headers_too_large", "-")),
    ("http", GENERATE, {}, (503, "loading", "-")),
]


@pytest.mark.parametrize("case", range(len(REFUSED)))
def test_a_refused_http_request_gets_one_line_with_its_id_status_and_cause(door, case):
    port, path, changes, expected = REFUSED[case]
    request = {"body": {"text_input": SECRET}, "key": KEY, "x_request_id": f"http-{case}"} | changes
    assert wire.ask(door, port, wire.post(path, **request))[0] == expected[0]
    assert logged(door.log, f"http-{case}") == expected


def test_what_is_no_http_and_a_client_that_leaves_get_a_line(door):
    assert wire.ask(door, "metrics", f"{SECRET}\r\n\r\n".encode())[0] == 400
    assert [line["route"] for line in accesses(door.log) if line["cause"] == "bad_http"] == ["other"]
    wire.connect(door, "http", wire.post(GENERATE, bytes(100), KEY, x_request_id="left")[:-1]).close()
    assert logged(door.log, "left") == (499, "client_left", "-")


@pytest.mark.parametrize(
    ("method", "key", "data", "expected"),
    [
        ("ModelStreamInfer", None, b"", (401, "wrong_key", "-")),
        ("ModelStreamInfer", KEY, b"\xff" + SECRET.encode(), (400, "invalid", "-")),
        ("ModelInfer", KEY, b"\x0a\x09" + SECRET.encode(), (404, "unknown_model", "-")),
        pytest.param("ModelInfer", KEY, b"\x2a\x00" * (MAX_VALUES + 1), (413, "too_large", "-"), id="fields"),
        (SECRET, KEY, b"", (501, "unknown_route", "-")),
    ],
)
def test_a_refused_grpc_call_gets_one_line(door, method, key, data, expected):
    label = f"grpc-{expected[0]}"
    with wire.channel(door) as channel, pytest.raises(grpc.RpcError):
        list(wire.stream(channel, [data], key, [("x-request-id", label)], f"{SERVICE}/{method}"))
    assert logged(door.log, label) == expected


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_a_fault_of_the_door_on_grpc_is_not_put_down_to_the_client(door, monkeypatch, method):
    monkeypatch.setattr(grpc_port, "check_message", lambda *_: 1 / 0)
    request = wire.message("a", label=f"fault-{method}")
    with wire.channel(door) as channel, pytest.raises(grpc.RpcError):
        list(wire.stream(channel, [request], KEY, method=f"{SERVICE}/{method}"))
    assert logged(door.log, request.id) == (500, "error", "-")


@pytest.mark.parametrize("codes", ["false", "true"])
def test_each_request_of_a_stream_gets_a_line_and_the_stream_gets_none(door, codes):
    before, request = len(accesses(door.log)), wire.message(SECRET, label=f"in-stream-{codes}", max_tokens=1)
    request.inputs[1].datatype = SECRET
    with wire.channel(door) as channel:
        call = wire.stream(channel, [request], KEY, [("triton_grpc_error", codes)])
        assert list(call) if codes == "false" else call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert logged(door.log, request.id) == (400, "invalid", "max_tokens")
    assert door.health()  # The door's loop has had another turn.
    assert [line["id"] for line in accesses(door.log)[before:] if SERVICE in line["route"]] == [request.id]


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.integers(400, 599) | st.sampled_from(list(CAUSES)), st.text(), st.sampled_from(["", ": a", ".0: a"]))
def test_a_cause_and_a_field_are_our_own_words_whatever_the_message(status, text, rest):
    assert cause_of(status, text + rest) in {cause for causes in CAUSES.values() for cause in causes}
    assert field_of(text + rest, ["prompt"]) in {"", "prompt", *ALL_INPUTS}


def test_the_manual_explains_every_cause():
    manual = (ROOT / "docs" / "running.md").read_text()
    assert [cause for causes in CAUSES.values() for cause in causes if f"`{cause}`" not in manual] == []


@pytest.mark.parametrize("state", [state for state in State if state != State.READY])
def test_tritons_readiness_agrees_with_health(door, monkeypatch, state):
    monkeypatch.setattr(door.service, "health", partial(Health, state))
    status, ready = door.health()[0], state == State.DEGRADED

    def probe(path):
        return wire.ask(door, "http", wire.head(f"/v2/{path}/ready", {}, "GET"))[0]

    assert [probe("health"), probe("models/ensemble/versions/1"), probe("models/draft")] == [status, status, 503]
    options = [("grpc.enable_http_proxy", 0)]
    with triton_grpc.InferenceServerClient(f"127.0.0.1:{door.ports['grpc']}", channel_args=options) as client:
        assert client.is_server_ready() == client.is_model_ready("ensemble") == ready
        assert not client.is_model_ready("draft")
    with wire.channel(door) as channel:
        (check,) = wire.stream(channel, [b""], method="/grpc.health.v1.Health/Check")
    assert check == bytes([8, 1 if ready else 2])  # SERVING or NOT_SERVING


def test_a_probe_gets_a_line_only_if_it_fails(door):
    for path in ("/health/live", "/health"):
        wire.ask(door, "openai", wire.head(path, {"x-request-id": path}, "GET"))
    assert logged(door.log, "/health") == (503, "loading", "-")
    assert "/health/live" not in [line["id"] for line in accesses(door.log)]


@pytest.mark.parametrize(
    ("port", "module", "function"),
    [("http", triton_http, "read_object"), ("grpc", grpc_port, "read_message"), ("grpc", grpc_port, "check_message")],
)
def test_health_and_small_requests_are_answered_while_a_large_body_is_converted(
    door, monkeypatch, port, module, function
):
    started, release, convert = threading.Event(), threading.Event(), getattr(module, function)

    def held_once(*arguments):
        if not started.is_set():
            started.set()
            assert release.wait(60)
        return convert(*arguments)

    def ask(prompt):
        if port == "http":
            body = gzip.compress(b'{"text_input": "%s"}' % prompt.encode())
            return wire.ask(door, "http", wire.post(GENERATE, body, KEY, content_encoding="gzip"))[1]
        with wire.channel(door) as channel:
            return str(list(wire.stream(channel, [wire.message(prompt)], KEY)))

    monkeypatch.setattr(module, function, held_once)
    answers = []
    large = threading.Thread(target=lambda: answers.append(ask("a" * 8 * LARGE_BYTES)))
    large.start()
    wait_until(started.is_set)
    answers += [door.health()[1], ask("a")]
    release.set()
    large.join()
    assert (answers[0], answers[1] == answers[2], "not ready" in answers[2]) == ("loading", True, True)
