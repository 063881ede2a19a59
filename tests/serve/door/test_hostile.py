"""What once ended or burdened Triton, sent to the real server while other requests run."""

import asyncio
import gzip
import json
import threading
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2

from tests.support import wire
from tests.support.commands import TIMEOUT, wait_until
from tests.support.serving import ENDLESS, PROMPT, Serve, greedy
from tests.support.wire import GENERATE, ROUTES
from triton_ssd.config.settings import Settings
from triton_ssd.serve.door.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_HEADER_BYTES, MAX_HEADERS, MAX_VALUES, Limits
from triton_ssd.serve.door.link import SERVICE
from triton_ssd_client import TooLongError
from triton_ssd_client.grpc_transport import response_outputs
from triton_ssd_client.keys import key_digest, key_headers

MIB = 2**20
CHAT = [{"role": "user", "content": PROMPT}]
WITH_CODES = [("triton_grpc_error", "true")]


@contextmanager
def memory_within(server, size):
    """At its peak too: the kernel's high-water marks are reset, and read afterwards."""
    folders, before = [Path(f"/proc/{pid}") for pid in (server.process.pid, server.triton.pid)], server.memory()
    for folder in folders:
        (folder / "clear_refs").write_text("5")
    yield
    peaks = [line for folder in folders for line in (folder / "status").read_text().splitlines() if "VmHWM" in line]
    assert sum(int(line.split()[1]) * 1024 for line in peaks) - before < size


def generate(server, body, **headers):
    status, text = wire.ask(server, "http", wire.post(GENERATE, body, server.key, **headers))
    return status, json.loads(text)


def test_triton_has_no_port_and_no_command_line_has_the_key(server):
    assert server.triton.net_connections("inet") == []
    listening = {each.laddr.port for each in psutil.Process(server.process.pid).net_connections() if not each.raddr}
    assert listening == set(server.ports.values())
    assert key_digest(server.key) not in str([each.info["cmdline"] for each in server.descendants()])
    (folder,) = server.temp.glob("triton-ssd-*")
    assert (folder.stat().st_mode & 0o777, (folder / "http").is_socket()) == (0o700, True)


@pytest.mark.parametrize(
    ("port", "keyed", "status", "text"),
    [
        ("http", True, 400, "text_input: 5000000 bytes is over the limit"),
        ("http", False, 403, "restricted"),
        ("openai", True, 400, "prompt: 5000000 bytes is over the limit"),
        ("openai", False, 401, "invalid_api_key"),
        ("metrics", False, 405, "Method Not Allowed"),
    ],
)
def test_a_prompt_of_five_megabytes_typed_as_a_form(server, port, keyed, status, text):
    body = json.dumps({"prompt" if port == "openai" else "text_input": "a" * 5_000_000}).encode()
    request = urllib.request.Request(server.url(port) + ROUTES[port], body, key_headers(keyed and server.key))
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT)
    assert (refused.value.code, text in refused.value.read().decode()) == (status, True)


@pytest.mark.parametrize(("port", "status"), [("openai", 401), ("http", 403), ("metrics", 413)])
def test_without_the_key_a_body_of_400_megabytes_is_refused_before_it_is_read(server, port, status):
    with memory_within(server, 16 * MIB), wire.connect(server, port) as connection:
        connection.sendall(wire.head(ROUTES[port], {"content-length": 400 * MIB, "expect": "100-continue"}))
        assert wire.reply(connection)[0] == status
        for _ in range(400):
            connection.sendall(bytes(MIB))


def chunked(size):
    return (b"%x\r\n%s\r\n" % (MIB, bytes(MIB))) * (size // MIB) + b"0\r\n\r\n"


def nested(depth):
    return b'{"stop": ' + b"[" * depth + b"]" * depth + b"}"


OVER_A_LIMIT = {
    "announced": (lambda: b"", {"content-length": MAX_BODY_BYTES + 1}, 413, MAX_BODY_BYTES),
    "chunked": (lambda: chunked(64 * MIB), {"transfer-encoding": "chunked"}, 413, MAX_BODY_BYTES),
    "gzip": (lambda: gzip.compress(bytes(128 * MIB), 1), {"content-encoding": "gzip"}, 413, MAX_BODY_BYTES),
    "deflate": (lambda: zlib.compress(bytes(128 * MIB), 1), {"content-encoding": "deflate"}, 413, MAX_BODY_BYTES),
    "brotli": (lambda: b"a", {"content-encoding": "br"}, 415, "gzip, deflate or none"),
    "headers": (lambda: b"", {"cookie": "a" * MAX_HEADER_BYTES}, 431, MAX_HEADER_BYTES),
    "many headers": (lambda: b"", {f"a{number}": "" for number in range(5000)}, 431, MAX_HEADERS),
    "endless headers": (lambda: b"", {"cookie": "a" * 8 * MIB}, 431, MAX_HEADER_BYTES),
    "nested": (lambda: nested(60_000), {}, 400, MAX_DEPTH),
    "values": (lambda: b'{"stop": [' + b"[]," * 2 * MIB + b"[]]}", {}, 413, MAX_VALUES),
}


@pytest.mark.parametrize("case", OVER_A_LIMIT)
def test_each_limit_is_named_and_is_the_same_on_every_http_port(server, case):
    make, headers, expected, limit = OVER_A_LIMIT[case]
    body, places = make(), [*ROUTES.items(), ("http", "/v2/logging"), ("http", "/v2/models/preprocessing/infer")]
    framing = {} if "transfer-encoding" in headers else {"content-length": len(body)}
    for port, path in places:
        if port != "metrics" or case not in ("nested", "values"):  # It parses no body.
            with memory_within(server, 48 * MIB):
                status, text = wire.ask(
                    server, port, wire.head(path, key_headers(server.key) | framing | headers) + body
                )
            assert (status, str(limit) in text) == (expected, True), text


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
@pytest.mark.parametrize("keyed", [True, False])
def test_a_huge_grpc_message(server, compression, keyed):
    with memory_within(server, 32 * MIB), wire.channel(server) as channel, pytest.raises(grpc.RpcError) as refused:
        list(wire.stream(channel, [bytes(128 * MIB)], keyed and server.key, compression=compression))
    assert refused.value.code() == (grpc.StatusCode.RESOURCE_EXHAUSTED if keyed else grpc.StatusCode.UNAUTHENTICATED)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_our_client_takes_a_body_over_the_limit_for_too_long(server, protocol):
    with pytest.raises(TooLongError, match=str(MAX_BODY_BYTES)) as refused:
        server.generate(protocol, "a" * MAX_BODY_BYTES)
    assert refused.value.field is None


def test_a_header_on_which_triton_aborts_never_reaches_it(server):
    body = {"text_input": "a", "max_tokens": 1}
    assert generate(server, body, accept_encoding="gzip;q=1e999", cookie="a" * 30000)[0] == 200


def spoiled(model="ensemble", outputs=(), parameters=(), inputs=0):
    request = wire.message(max_tokens=1)
    request.model_name = model
    for name in outputs:
        request.outputs.add(name=name).parameters["classification"].int64_param = 2
    for name in parameters:
        request.parameters[name].string_param = "a"
    return request.SerializeToString() + b"\x2a\0" * inputs


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"outputs": ["text_output"]}, "text_output: the parameter 'classification'"),
        ({"outputs": ["text_output"], "model": "ensemble\0"}, "unknown model"),
        ({"model": "target"}, "only the orchestrator"),
        ({"model": "other", "inputs": 10**5}, "unknown model"),
        ({"inputs": 10**5}, "inputs: expected 1 to"),
        ({"parameters": ["ssd_ticket\0"]}, "has a NUL"),
        ({"parameters": [str(number) for number in range(65)]}, "parameters: expected 0 to 64"),
        ({"parameters": ["a" * 2**14]}, f"limit of {2**14} bytes"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_grpc_request_that_triton_would_misread_never_reaches_it(server, fields, message):
    with wire.channel(server) as channel:
        for method in ("ModelStreamInfer", "ModelInfer"):
            with pytest.raises(grpc.RpcError, match=message):
                list(wire.stream(channel, [spoiled(**fields)], server.key, WITH_CODES, f"{SERVICE}/{method}"))


def test_health_checks_without_the_key_keep_nobody_out(server):
    never, live = threading.Event(), f"{SERVICE}/ServerLive"
    with wire.channel(server) as channel, ExitStack() as stack:
        stack.callback(never.set)
        silent = [wire.stream(channel, iter(never.wait, True), method=live) for _ in range(100)]
        wait_until(lambda: sum(not call.done() for call in silent) <= 16)
        assert service_pb2.ServerLiveResponse.FromString(next(wire.stream(channel, [b""], method=live))).live
        assert wire.stream(channel, [b"\x08\0" * MIB], method=live).code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_client_that_sends_ever_further_ahead_is_closed(server):
    with memory_within(server, 16 * MIB), wire.connect(server, "openai") as connection, suppress(ConnectionError):
        for _ in range(5000):
            connection.sendall(wire.head("/health/live", {}, "GET") * 700)
            if not connection.recv(65536):
                return
        pytest.fail("it is still open")


def test_a_body_of_tiny_chunks_is_served_and_lets_others_by(server):
    body = json.dumps({"text_input": "a", "max_tokens": 1}).encode() + b" " * 40_000
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    start = wire.head(GENERATE, {"transfer-encoding": "chunked", **key_headers(server.key)})
    with wire.connect(server, "http", start + chunks) as connection:
        assert server.health()[0] == 200
        assert wire.reply(connection)[0] == 200


def test_grpc_codes_end_a_stream_at_its_first_error_and_crash_nothing(server):
    good, bad = wire.message(max_tokens=2, stream=False), wire.message(max_tokens=-1)

    def ask(_):
        with wire.channel(server) as channel:
            calls = [wire.stream(channel, [bad], server.key, WITH_CODES) for _ in range(125)]
            return {(call.code(), call.details().partition(": ")[0]) for call in calls}

    with ThreadPoolExecutor(8) as clients:
        ends = set().union(*clients.map(ask, range(8)))
    assert ends == {(grpc.StatusCode.INVALID_ARGUMENT, "in ensemble 'ensemble', max_tokens")}
    with wire.channel(server) as channel:
        assert len(list(wire.stream(channel, [good, good], server.key, WITH_CODES))) == 2
        ended = wire.stream(channel, [wire.message(label="beside", **ENDLESS), bad], server.key, WITH_CODES)
        with pytest.raises(grpc.RpcError, match="max_tokens"):
            list(ended)
    wait_until(lambda: server.endings("beside"))
    assert server.endings("beside")[0]["finish_reason"] == "cancelled"


def test_without_codes_an_error_harms_no_other_request_of_its_stream(server, target):
    requests = [wire.message(PROMPT, False, str(label), max_tokens=5, ignore_eos=True) for label in range(4)]
    requests[1].inputs[1].shape[1] = 2**62
    requests[2].inputs[1].contents.int_contents[0] = -1
    with wire.channel(server) as channel:
        responses = map(service_pb2.ModelStreamInferResponse.FromString, wire.stream(channel, requests, server.key))
        by_id = {response.infer_response.id: response for response in responses}
    assert all("max_tokens: expected" in by_id[label].error_message for label in "12")
    assert {tuple(response_outputs(by_id[label])["output_ids"]) for label in "03"} == {greedy(target, 5)}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("max_tokens", value) for value in (4294967299, -(2**31) - 1, "5", 5.5, True, {}, [1, 2], [[[1]]])),
        *(("seed", value) for value in (-1, 2**64)),
        *(("stop_words", value) for value in (1, [None], ["a", ["b"]], {"a": 1})),
        ("text_input", 5),
        ("temperature", "hot"),
        ("stream", 1),
        ("stop_token_ids", [2**32]),
        ("messages", 5),
        ("logit_bias", [1]),
        ("id", 5),
        ("parameters", []),
        ("stop", ["a"]),
    ],
    ids=str,
)
def test_a_wrong_type_or_range_gets_a_400_that_names_the_field(running, field, value):
    status, reply = generate(running, {"text_input": "a", field: value})
    assert (status, reply["error"].removeprefix("in ensemble 'ensemble', ").partition(":")[0]) == (400, field)


def test_null_counts_as_left_out_and_json_inputs_may_be_plain(server):
    def answer(body, **headers):
        status, reply = generate(server, body, **headers)
        assert status == 200, reply
        return reply["num_input_tokens"], reply["output_ids"]

    call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [*CHAT, {"role": "assistant", "content": "", "tool_calls": [call]}, *CHAT]
    plain = {"messages": chat, "logit_bias": {"70": 3}, "speculation": {"branches": 2}, "tools": []}
    quoted = {name: json.dumps(value) for name, value in plain.items()} | {"max_tokens": 6}
    with_nulls = [
        *CHAT,
        {"role": "assistant", "content": None, "name": None, "tool_calls": [call | {"id": None}]},
        *CHAT,
    ]
    nulls = {"messages": with_nulls, "speculation": {"spread": None}, "text_input": None, "id": None, "other": None}
    assert answer(plain | {"max_tokens": [[6]]}) == answer(quoted)
    assert answer(plain | nulls | {"parameters": {"max_tokens": 6, "seed": None}}) == answer(quoted)
    assert answer(gzip.compress(json.dumps(quoted).encode("utf-8-sig")), content_encoding="gzip") == answer(quoted)


@pytest.mark.parametrize("port", ["openai", "http"])
def test_every_port_takes_the_key_in_either_form(server, port):
    path = {"openai": "/v1/models", "http": "/v2"}[port]
    for headers in (key_headers(server.key), {"Authorization": f"bearer {server.key}"}):
        assert wire.ask(server, port, wire.head(path, headers, "GET"))[0] == 200
    for headers in ({"triton-ssd-key": server.key}, {"authorization": f"Bearer {key_digest(server.key)}\xe9"}):
        assert wire.ask(server, port, wire.head(path, headers, "GET"))[0] in (401, 403)


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclients_http_passes_through(server, binary):
    text, headers = triton_http.InferInput("text_input", [1, 1], "BYTES"), key_headers(server.key)
    text.set_data_from_numpy(np.array([[b"ab"]], object), binary)
    with triton_http.InferenceServerClient(server.url("http").removeprefix("http://")) as client:
        assert client.is_server_ready() and client.is_model_ready("ensemble")
        assert client.get_model_config("ensemble", headers=headers)["platform"] == "ensemble"
        assert len(client.get_model_repository_index(headers)) == 5
        assert client.update_trace_settings(settings={"trace_rate": "5"}, headers=headers)["trace_rate"] == "5"
        assert client.update_trace_settings(settings={"trace_rate": None}, headers=headers)["trace_rate"] == "1000"
        result = client.infer("preprocessing", [text], headers=headers, request_compression_algorithm="gzip")
    assert len(json.loads(result.as_numpy("request").item())["request"]["prompt"]) == 2


def test_requests_that_are_sent_ahead_are_answered_in_turn(server):
    with wire.connect(server, "http", wire.head("/v2/health/live", {}, "GET") * 2) as connection:
        answers = b""
        while answers.count(b"HTTP/1.1 200") < 2:
            answers += (data := connection.recv(4096))
            assert data


@contextmanager
def leaving(server, port, stream, prompt=PROMPT):
    """A request without an end, whose client leaves after the block."""
    if port == "grpc":
        with wire.channel(server) as channel:
            call = wire.stream(channel, [wire.message(prompt, stream, **ENDLESS)], server.key)
            yield
            call.cancel()
        return
    body = {"prompt" if port == "openai" else "text_input": prompt, "stream": stream, **ENDLESS}
    path = ROUTES[port] + "_stream" * (stream and port == "http")
    with wire.connect(server, port, wire.post(path, body, server.key)) as connection:
        yield
        connection.sendall(b"\r\n")  # which some clients add, and which must not hide their leaving


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("port", ["grpc", "http", "openai"])
def test_a_client_that_leaves_frees_its_place_while_decoding_in_prefill_and_queued(running, port, stream):
    def cancelled():
        return running.metric("ssd_requests_total", finish_reason="cancelled")

    running.wait_until_idle()
    before, tokens = cancelled(), running.metric("ssd_output_tokens_total")
    with ExitStack() as pause:
        with ExitStack() as clients:
            clients.enter_context(leaving(running, port, stream))
            wait_until(lambda: running.metric("ssd_output_tokens_total") > tokens)
            pause.enter_context(running.paused("target"))  # So none of them can end by itself, or get a response.
            for _ in range(7):
                clients.enter_context(leaving(running, port, stream, PROMPT * 100))
            running.wait_for_requests(8)
        running.wait_for_requests(0)
    wait_until(lambda: cancelled() == before + 8)


def test_a_client_that_leaves_while_its_request_is_in_preprocessing_frees_its_place(running):
    running.wait_until_idle()
    files = running.triton.num_fds()
    with running.paused("preprocessing"):
        with wire.connect(
            running, "http", wire.post(GENERATE, {"text_input": "a", "id": "early", **ENDLESS}, running.key)
        ):
            wait_until(lambda: running.triton.num_fds() > files)
            calls = running.metric("nv_inference_count", model="orchestrator")
        wait_until(lambda: running.metric("nv_inference_count", model="orchestrator") > calls)  # a cancel, in vain
    wait_until(lambda: running.endings("early"))
    assert running.endings("early")[0]["finish_reason"] == "cancelled"


def test_grpc_clients_that_leave_with_responses_unread_leave_nothing_behind(server):
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]

    def abandon(label):
        request = wire.message(PROMPT, True, label, max_tokens=300, ignore_eos=True, top_logprobs=20, mode="ar")
        with ExitStack() as clients:
            channels = [clients.enter_context(wire.channel(server, *narrow)) for _ in range(3)]
            calls = [wire.stream(channel, [request], server.key) for channel in channels]
            wait_until(lambda: len(server.endings(label)) == len(calls))

    abandon("unread-first")
    before = server.memory()
    for wave in range(4):
        abandon(f"unread-{wave}")
    assert server.memory() - before < 6 * MIB  # Triton alone keeps over 1 MiB for each of the 12.


def test_the_choices_of_one_request_hold_up_no_other_caller(running, target):
    running.wait_until_idle()
    with wire.connect(
        running, "openai", wire.post(ROUTES["openai"], {"prompt": "a", "n": 128, **ENDLESS}, running.key)
    ):
        wait_until(lambda: running.metric("ssd_requests_running") == 4)
        assert running.generate().token_ids == greedy(target)
        running.wait_for_requests(4)
    running.wait_until_idle()


async def crowd(server, protocol, size):
    """What that many clients get, each on a connection of its own."""

    async def over_http():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.ports["http"])
        with closing(writer):
            writer.write(wire.post(GENERATE, {"text_input": PROMPT, "max_tokens": 1}, server.key))
            return int((await reader.readline()).split()[1])

    def over_grpc(stack):
        request = wire.message(PROMPT, max_tokens=1)
        return wire.stream(stack.enter_context(wire.channel(server)), [request], server.key, WITH_CODES)

    def status(call):
        try:
            return 200 * len(list(call))
        except grpc.RpcError as error:
            return 503 if error.code() == grpc.StatusCode.UNAVAILABLE else error

    async with asyncio.timeout(TIMEOUT):
        with ExitStack() as stack:
            with server.paused("target"):  # So all are there at once.
                asked = [
                    asyncio.create_task(over_http()) if protocol == "http" else over_grpc(stack) for _ in range(size)
                ]
                while sum(each.done() for each in asked) + await asyncio.to_thread(waiting, server) < size:
                    await asyncio.sleep(0.1)
            return await asyncio.gather(*asked) if protocol == "http" else list(map(status, asked))


def waiting(server):
    """From behind the door, which may be full."""
    with server.sockets._replace(http=server.sockets.metrics).http_client(TIMEOUT) as http:
        lines = http.get("/metrics").text.splitlines()
    return sum(float(line.split()[1]) for line in lines if line.startswith(("ssd_requests_run", "ssd_requests_wait")))


@pytest.fixture
def many_files():
    Limits.of(Settings())


@pytest.mark.usefixtures("many_files")
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_more_clients_than_the_soft_limit_on_files_are_served_or_told_that_the_queue_is_full(running, target, protocol):
    running.wait_until_idle()
    statuses = asyncio.run(crowd(running, protocol, 1100))
    assert (statuses.count(200), statuses.count(503)) == (4 + 1024, 1100 - 4 - 1024)
    assert running.generate().token_ids == greedy(target)


@pytest.mark.usefixtures("many_files")
def test_clients_beyond_the_hard_limit_on_files_are_refused(tmp_path, target):
    with closing(Serve(tmp_path, target=target, open_files=(512, 512))) as server:
        server.wait_for("leaves room for 85 connections").wait_for("Ready")
        for protocol in ("http", "grpc"):
            statuses = asyncio.run(crowd(server, protocol, 600))
            assert (set(statuses), 80 <= statuses.count(200) <= 85) == ({200, 503}, True)
            assert server.generate("http").token_ids == greedy(target)
            server.wait_until_idle()
    server.assert_stopped_cleanly()
