"""Many clients on one small server: crowds, cancels, slow readers, direct calls and a paused draft."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.commands import TIMEOUT, wait_until
from tests.support.serving import ENDLESS, HTTP, LONG_CONTEXT, PROMPT, ROOM, Serve, greedy
from triton_ssd_client import AsyncClient, Completion, UnavailableError
from triton_ssd_client.grpc_transport import response_outputs

SEQUENCES, QUEUE = 4, 50
PROTOCOLS = ["grpc", "http"]
LABELS = (f"request-{number}" for number in count())


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(**LONG_CONTEXT)


@pytest.fixture(scope="module")
def running(tmp_path_factory, target, sibling):
    limits = {"max_sequences": SEQUENCES, "max_queue": QUEUE, "draft_timeout": 2, **ROOM}
    with closing(Serve(tmp_path_factory.mktemp("traffic"), target=target, draft=sibling(target), **limits)) as started:
        yield started.wait_for("Ready")
    started.assert_stopped_cleanly()


@pytest.fixture
def served(running, target):
    """Whatever a test does, the server ends up idle and sound."""
    yield running
    running.wait_until_idle()
    assert running.generate().token_ids == greedy(target)
    running.wait_until_idle()  # The gauges lag, and the next test would take this request for its own.


@contextmanager
def grpc_call(served, model, inputs, label="", options=(), behind=False):
    """One request on a stream of its own, which is cancelled at the end."""
    request = service_pb2.ModelInferRequest(model_name=model, id=label)
    for name, value in inputs.items():
        datatype, field = {str: ("BYTES", "bytes"), bool: ("BOOL", "bool"), int: ("INT32", "int")}[type(value)]
        contents = request.inputs.add(name=name, datatype=datatype, shape=[1, 1]).contents
        getattr(contents, f"{field}_contents").append(value.encode() if datatype == "BYTES" else value)
    address = f"unix:{served.sockets.grpc}" if behind else served.url("grpc").removeprefix("grpc://")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options]) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), timeout=TIMEOUT)
        try:
            yield call
        finally:
            call.cancel()


@contextmanager
def http_call(served, model, inputs, label=""):
    url = f"{served.url('http')}/v2/models/{model}/generate_stream"
    with HTTP.stream("POST", url, json=inputs | {"id": label}) as response:
        yield (line for line in response.iter_lines() if line.startswith("data:"))


CALLS = {"grpc": grpc_call, "http": http_call, "behind": partial(grpc_call, behind=True)}


def post_behind(served, model, body):
    """As to a user's own Triton."""
    with served.sockets.http_client(TIMEOUT) as http:
        return http.post(f"/v2/models/{model}/generate", json=body)


def ending(served, label):
    wait_until(lambda: served.endings(label))
    (only,) = served.endings(label)
    return only


@pytest.mark.parametrize("clients", [2, 8, 32])
def test_more_streams_than_room_each_get_their_own_answer_and_one_ending(served, target, clients):
    def stream(number):
        with served.client(PROTOCOLS[number % 2]) as client:
            return list(client.stream(f"Client {number}", max_tokens=1 + number * 7 % 24, ignore_eos=True))

    with ThreadPoolExecutor(clients) as pool:
        for number, pieces in enumerate(pool.map(stream, range(clients))):
            assert Completion.join(pieces).token_ids == greedy(target, 1 + number * 7 % 24, f"Client {number}")
            assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
            assert all(piece.token_ids for piece in pieces)


@pytest.mark.parametrize("protocol", CALLS)
def test_closing_a_stream_ends_its_work(served, protocol):
    label = next(LABELS)
    for _ in range(50):
        with CALLS[protocol](served, "ensemble", {"text_input": PROMPT, "stream": True, **ENDLESS}, label) as responses:
            next(responses)
    wait_until(lambda: len(served.endings(label)) == 50)
    assert {each["finish_reason"] for each in served.endings(label)} == {"cancelled"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_our_clients_cancel_a_stream_that_is_closed(served, protocol):
    def cancelled():
        return served.metric("ssd_requests_total", finish_reason="cancelled")

    async def main():
        before = cancelled()
        with served.client(protocol) as client:
            stream = client.stream(PROMPT, **ENDLESS)
            next(stream)
            stream.close()
            wait_until(lambda: cancelled() > before)
        async with AsyncClient(served.url(protocol)) as client:
            stream = client.stream(PROMPT, **ENDLESS)
            await anext(stream)
            await stream.aclose()
            await asyncio.to_thread(wait_until, lambda: cancelled() > before + 1)

    asyncio.run(main())


def test_an_unstreamed_request_is_cancelled_and_the_target_drops_it_within_two_rounds(served):
    label, before = next(LABELS), served.metric("ssd_output_tokens_total")
    with ExitStack() as pause:
        with grpc_call(served, "ensemble", {"text_input": PROMPT, **ENDLESS}, label):
            wait_until(lambda: served.metric("ssd_output_tokens_total") > before)
            pause.enter_context(served.paused("target"))
        assert ending(served, label)["finish_reason"] == "cancelled"
        calls = served.metric("nv_inference_count", model="target")
    served.wait_until_idle()
    assert served.metric("nv_inference_count", model="target") - calls <= 2  # the one in flight, and one to close


@pytest.mark.parametrize("stream", [True, False])
def test_without_the_door_a_grpc_request_is_cancelled_while_its_prompt_is_read(served, stream):
    label = next(LABELS)
    with served.paused("target"):
        with grpc_call(served, "ensemble", {"text_input": PROMPT * 100, "stream": stream}, label, behind=True):
            served.wait_for_requests(1)
        assert ending(served, label).items() >= {"finish_reason": "cancelled", "output_tokens": "0"}.items()


def test_a_full_queue_refuses_at_once_and_a_cancel_still_gets_in(served, target):
    label, room = next(LABELS), SEQUENCES + QUEUE
    with served.paused("target"):
        answers = [served.start_request(max_tokens=2, ignore_eos=True) for _ in range(room - 1)]
        served.wait_for_requests(room - 1)
        with grpc_call(served, "ensemble", {"text_input": PROMPT}, label):
            served.wait_for_requests(room)
            for protocol in PROTOCOLS:
                with pytest.raises(UnavailableError, match="queue is full"):
                    served.generate(protocol)
        assert ending(served, label).items() >= {"finish_reason": "cancelled", "rounds": "0"}.items()
    assert {answer.result(TIMEOUT).token_ids for answer in answers} == {greedy(target, 2)}


def test_keep_alives_never_reach_a_client(served, target):
    def post(model, body):
        return pool.submit(lambda: post_behind(served, model, body).json())

    before = served.metric("nv_inference_count", model="postprocessing")
    streaming = {"text_input": PROMPT, "max_tokens": 30, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool, ExitStack() as calls:
        with served.paused("target"):
            direct = post("orchestrator", {"request": '{"prompt": [1], "max_tokens": 3, "ignore_eos": true}'})
            plain = post("ensemble", {"text_input": PROMPT, "max_tokens": 30, "ignore_eos": True})
            streamed = calls.enter_context(grpc_call(served, "ensemble", streaming, behind=True))
            served.wait_for_requests(3)
            wait_until(lambda: served.metric("nv_inference_count", model="postprocessing") > before + 8)
        assert tuple(plain.result()["output_ids"]) == greedy(target)
        assert all(response_outputs(response)["output_ids"] for response in streamed)
        assert len(json.loads(direct.result()["chunk"])["tokens"]) == 3


@pytest.mark.parametrize(("protocol", "stream"), [("grpc", True), ("grpc", False), ("http", True), ("behind", False)])
def test_a_direct_call_to_the_orchestrator_can_be_cancelled(served, protocol, stream):
    label, request = next(LABELS), json.dumps({"prompt": [1, 2], "stream": stream, **ENDLESS})
    with CALLS[protocol](served, "orchestrator", {"request": request}, label):
        served.wait_for_requests(1)
    assert ending(served, label)["finish_reason"] == "cancelled"


WORDY = {"text_input": PROMPT, "stream": True, "max_tokens": 300, "ignore_eos": True, "top_logprobs": 20, "mode": "ar"}


@contextmanager
def in_bounded_memory(served):
    """One unread response is kept for each token. The rest is the allocators' slack."""
    before = served.memory()
    yield
    assert served.memory() - before < WORDY["max_tokens"] * 2**14 + 2**22


def test_a_grpc_client_that_stops_reading_holds_up_nobody(served, target):
    label, narrow = next(LABELS), [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc_call(served, "ensemble", WORDY, label, narrow) as call, in_bounded_memory(served):
        assert ending(served, label)["finish_reason"] == "length"
        assert served.generate().token_ids == greedy(target)
        results = [triton_grpc.InferResult(response.infer_response) for response in call]
    assert sum(result.get_response().ByteSize() for result in results) > 2**16  # far more than the window
    assert tuple(np.hstack([result.as_numpy("output_ids") for result in results])[0]) == greedy(target, 300)


def queued_bytes(connection):
    """In the kernel's buffers at both ends."""
    port = f":{connection.getsockname()[1]:04X}"
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return sum(int(size, 16) for row in rows if port in row[1] + row[2] for size in row[4].split(":"))


def test_an_http_client_that_stops_reading_holds_up_nobody(served, target):
    label = next(LABELS)
    narrow = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024), (socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)]
    with socket.socket() as connection, in_bounded_memory(served):
        for option in narrow:  # Before connecting, these keep the kernel's buffers small on both sides.
            connection.setsockopt(*option)
        connection.connect(("127.0.0.1", served.ports["http"]))
        http = HTTPConnection("127.0.0.1")
        http.sock = connection
        http.request("POST", "/v2/models/ensemble/generate_stream", json.dumps(WORDY | {"id": label}))
        assert ending(served, label)["finish_reason"] == "length"
        assert served.generate("http").token_ids == greedy(target)
        in_kernel = queued_bytes(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        body = http.getresponse().read()
    assert len(body) > in_kernel + 2**14  # So the server had found the connection full.
    events = [json.loads(line.removeprefix(b"data:")) for line in body.split(b"\n") if line]
    assert tuple(np.hstack([event["output_ids"] for event in events])) == greedy(target, 300)


def order(**fields):
    return {"request": json.dumps({"prompt": [1], "max_tokens": 2} | fields)}


def chunk(ticket):
    return {"chunk": json.dumps({"ticket": ticket, "chunk": {"text": "", "tokens": [], "prompt_length": 1}})}


REFUSED = [
    ("orchestrator", {"request": "not JSON"}, "malformed"),
    ("orchestrator", {"request": "[]"}, "Expected `object`"),
    ("orchestrator", {"request": '{"a":' + "[" * 10**5}, "recursion"),
    ("orchestrator", {"request": " " * (2**25 + 1)}, "over the limit"),
    ("orchestrator", {"request": '{"cancel": ["a"]}'}, "Expected `str`"),
    ("orchestrator", order(prompt=[1] * 2**17), "the prompt has"),
    ("orchestrator", order(prompt=[-1]), "token id"),
    ("orchestrator", order(prompt=[2**70]), "token id"),
    ("orchestrator", order(prompt=[2**31 - 1]), "outside the target"),
    ("orchestrator", order(min_tokens=2**70), "min_tokens"),
    ("orchestrator", order(stop_words=[""]), "stop_words"),
    ("orchestrator", order(sampling={"logprobs": 10**6}), "out of range"),
    ("orchestrator", order(sampling={"processors": {"logit_bias": [[-1, 1]]}}), "token id"),
    ("postprocessing", chunk(""), "only the orchestrator"),
    ("postprocessing", {"chunk": "0" * 32 + chunk("")["chunk"]}, "only the orchestrator"),
    ("postprocessing", {"chunk": "x" * 2**24}, "only the orchestrator"),
    *((model, {"call": [0] * size}, "only the orchestrator") for model in ("target", "draft") for size in (1, 2**20)),
]
HARMLESS = [
    order(sampling={"processors": {"min_tokens": 2**70, "end_tokens": [2**70], "prompt_length": -5}}),
    order(sampling={"processors": {"logit_bias": [[2**31 - 1, 1]], "bad_words": [[2**31 - 1], [5, 2**31 - 1]]}}),
    order(sampling={"processors": {"repetition_penalty": 5e-324}}),
    order(sampling={"processors": {"bad_words": [[token] for token in range(258)]}}),
    order(sampling={"temperature": 5e-324, "top_k": 2**31 - 1, "top_p": 5e-324, "min_p": 5e-324}, max_tokens=9),
    order(sampling={"temperature": 9e38, "seed": 2**64 - 1, "logprobs": 20}, lookahead=32, max_tokens=40),
    order(stop_tokens=[2**31 - 1], min_tokens=2),
]


def test_direct_calls_cannot_touch_a_running_request(served, target):
    label = next(LABELS)
    with grpc_call(served, "ensemble", {"text_input": PROMPT, "stream": True, **ENDLESS}, label) as victim:
        served.wait_for_requests(1)
        for model, body, message in REFUSED:
            assert message in post_behind(served, model, body).json()["error"]
            assert served.post(model, body).is_error
        for body in HARMLESS:
            assert served.post("orchestrator", body).json().keys() & {"chunk", "error"}
        for guess in (label, "0" * 32, "\0", "x" * 10**6):
            with grpc_call(served, "orchestrator", {"request": json.dumps({"cancel": guess})}) as call:
                assert list(call) == []
        assert served.endings(label) == []
        tokens = []
        while len(tokens) < 300:
            tokens += triton_grpc.InferResult(next(victim).infer_response).as_numpy("output_ids")[0].tolist()
        assert served.health()[:2] == (200, "ready")
    assert tuple(tokens[:300]) == greedy(target, 300)
    assert ending(served, label)["finish_reason"] == "cancelled"


def test_no_client_can_have_triton_map_shared_memory(served):
    url = f"{served.url('http')}/v2/systemsharedmemory/status"
    assert HTTP.get(url).status_code == 403
    with (
        triton_grpc.InferenceServerClient(served.url("grpc").removeprefix("grpc://")) as client,
        pytest.raises(triton_grpc.InferenceServerException, match="restricted"),
    ):
        client.get_system_shared_memory_status()


def test_a_paused_target_only_delays_requests(served, target):
    with served.paused("target"):
        answer = served.start_request(max_tokens=30, ignore_eos=True)
        served.wait_for_requests(1)
        time.sleep(2.5)  # Left alone, Triton gives the call up within 2 seconds, and aborts when the stub wakes.
    assert answer.result(TIMEOUT).token_ids == greedy(target)


def test_requests_go_on_while_the_draft_is_stopped_and_speculation_resumes(served, target):
    with served.client() as client:
        running = client.stream(PROMPT, max_tokens=300, ignore_eos=True)
        first = next(running)
        with served.paused("draft"):
            answers = [served.start_request(each, max_tokens=8, ignore_eos=True) for each in PROTOCOLS * 25]
            assert {answer.result(TIMEOUT).token_ids for answer in answers} == {greedy(target, 8)}
            assert Completion.join([first, *running]).token_ids == greedy(target, 300)
            assert served.generate(speculation={"long_match": 0}).stats.drafted == 0
            status, _, reason = served.wait_for_health("degraded")
            assert (status, "draft" in reason) == (200, True)
            wait_until(lambda: served.metric("ssd_draft_up") == 0)
            served.wait_for("the draft is down")
    served.wait_for_health("ready")
    wait_until(lambda: served.metric("ssd_draft_up") == 1)
    answer = served.generate()
    assert (answer.token_ids, answer.stats.accepted > 0) == (greedy(target), True)
