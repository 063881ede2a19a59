"""The limits that take long to reach at their real values, on a real server whose door has low ones."""

import gzip
import json
import select
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import grpc
import h2.connection
import h2.events
import psutil
import pytest

from tests.support import wire
from tests.support.commands import TIMEOUT, wait_until
from tests.support.door import lone_door
from tests.support.serving import ENDLESS, PROMPT, ROOM, Endpoints, greedy
from tests.support.wire import GENERATE, ROUTES
from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.serve.door.limits import Limits
from triton_ssd.serve.door.link import SERVICE, STREAM_INFER
from triton_ssd.serve.gateway.completions import answers
from triton_ssd.serve.ports import PORTS, on_private_ports
from triton_ssd.serve.service import Service
from triton_ssd_client import UnavailableError

MIB = 2**20
LIMITS = Limits(connections=40, send_seconds=2, request_bytes=16 * MIB, unread_bytes=2**17, all_unread_bytes=MIB)
HALF_OF_THEM = 126 * MIB  # of the messages that are half sent
WORDY = {"top_logprobs": 20, "mode": "ar", **ENDLESS}


@pytest.fixture(scope="module")
def running(target):
    settings = on_private_ports(Settings(target=str(target), dtype="float32", mode="sd", **ROOM))
    service, lines = Service(settings, limits=LIMITS), []
    with service.door, service.running(lambda line: lines.append(line.text)) as server:
        endpoints = Endpoints({flag_name(name): getattr(settings, name) for name in PORTS})
        endpoints.logged = lambda text: not server.pass_on_log() and any(text in line for line in lines)
        yield endpoints


def test_a_request_that_is_sent_too_slowly_is_told_the_limit_on_every_port(server):
    def drip(connection, data):
        with suppress(OSError):
            for byte in data:
                connection.sendall(bytes([byte]))
                time.sleep(0.1)

    with ExitStack() as stack:
        slow = []
        for port, path in ROUTES.items():
            whole = wire.post(path, bytes(10**4))
            for start in (0, 20, len(whole) - 9000):  # nothing, and part of the headers or of the body
                slow.append(stack.enter_context(wire.connect(server, port, whole[:start])))
                threading.Thread(target=drip, args=(slow[-1], whole[start:] if start else b""), daemon=True).start()
        silent, never = stack.enter_context(wire.connect(server, "grpc")), threading.Event()
        stack.callback(never.set)
        call = wire.stream(
            stack.enter_context(wire.channel(server)), iter(never.wait, True), method=f"{SERVICE}/ModelInfer"
        )
        for status, text in map(wire.reply, slow):
            assert (status, "within the limit of 2 s" in text) == (408, True)
        assert (call.code(), call.details()) == (grpc.StatusCode.DEADLINE_EXCEEDED, str(LIMITS.too_slow))
        while silent.recv(4096):
            pass


def test_a_kept_connection_and_an_open_stream_may_rest_between_requests(server):
    live = wire.head("/v2/health/live", {}, "GET")

    def after_a_rest():
        time.sleep(1.5 * LIMITS.send_seconds)
        yield wire.message(stream=False, max_tokens=1)

    with wire.connect(server, "http", live) as connection, wire.channel(server) as channel:
        assert wire.reply(connection)[0] == 200
        assert len(list(wire.stream(channel, after_a_rest()))) == 1
        connection.sendall(live)
        assert wire.reply(connection)[0] == 200


def test_silent_connections_make_room_for_one_that_asks(running):
    with ExitStack() as stack:
        silent = [stack.enter_context(wire.connect(running, "metrics")) for _ in range(5 * LIMITS.connections)]
        assert running.health()[0] == 200
        status, text = wire.reply(silent[-2 * LIMITS.connections])
    assert (status, "limit of 40 connections" in text) == (503, True)


def test_calls_beyond_the_limit_are_unavailable(running):
    never = threading.Event()
    with wire.channel(running) as channel:
        calls = [wire.stream(channel, iter(never.wait, True)) for _ in range(LIMITS.connections + 5)]
        wait_until(lambda: sum(call.done() for call in calls) >= 5)
        never.set()
        ends = [(call.code(), "limit of 40 calls" in (call.details() or "")) for call in calls]
    assert sorted(ends, key=str) == [(grpc.StatusCode.OK, False)] * 40 + [(grpc.StatusCode.UNAVAILABLE, True)] * 5


def test_one_stream_cannot_have_more_requests_than_the_limit(running):
    with wire.channel(running) as channel:
        call = wire.stream(channel, [wire.message(stream=False, **ENDLESS)] * (LIMITS.connections + 1))
        assert b"limit of 40 requests at once; try again later [unavailable]" in next(call)
        call.cancel()

    def has_room():
        with suppress(UnavailableError):
            return running.generate()

    wait_until(has_room)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(server):
    start = wire.head(GENERATE, {"content-length": 7 * MIB}) + bytes(6 * MIB)
    with ExitStack() as stack:
        uploads = [stack.enter_context(wire.connect(server, "http", start)) for _ in range(3)]
        status, text = wire.reply(select.select(uploads, [], [], TIMEOUT)[0][0])
    assert (status, f"limit of {16 * MIB} bytes together" in text) == (503, True)


def test_a_body_counts_for_as_long_as_its_request_runs(running):
    padded = gzip.compress(json.dumps({"prompt": "a", **ENDLESS}).encode() + b" " * 7 * MIB)
    request = wire.post(ROUTES["openai"], padded, content_encoding="gzip")
    with ExitStack() as stack:
        connections = [stack.enter_context(wire.connect(running, "openai", request)) for _ in range(3)]
        assert wire.reply(select.select(connections, [], [], TIMEOUT)[0][0])[0] == 503


def send_most_of_a_message(connection, size):
    """All but its last byte, unless the server ends the call first."""
    http2 = h2.connection.H2Connection()
    http2.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":path": STREAM_INFER, ":authority": "a", "te": "trailers"}
    http2.send_headers(1, [*headers.items(), ("content-type", "application/grpc")])
    http2.send_data(1, b"\0" + (size + 1).to_bytes(4))
    while size:
        while step := min(size, http2.local_flow_control_window(1), http2.max_outbound_frame_size):
            http2.send_data(1, bytes(step))
            size -= step
        connection.sendall(http2.data_to_send())
        for event in http2.receive_data(connection.recv(65536)) if size else ():
            if isinstance(event, h2.events.StreamEnded):
                return


@contextmanager
def half_sent_messages(running):
    """Gives the most that this process, which has the door, grew by while they were sent."""
    before, most = psutil.Process().memory_info().rss, 0
    with ExitStack() as stack:
        for _ in range(LIMITS.connections - 4):
            send_most_of_a_message(stack.enter_context(wire.connect(running, "grpc")), 7 * MIB)
            most = max(most, psutil.Process().memory_info().rss - before)
            time.sleep(0.05)
        yield most


def test_half_sent_grpc_messages_take_bounded_memory(running, target):
    with half_sent_messages(running) as growth:
        assert running.generate("http").token_ids == greedy(target)
    assert growth < HALF_OF_THEM


def test_memory_that_the_process_has_freed_is_no_room_for_half_sent_messages():
    ballast = bytearray(b"a") * (200 * MIB)
    with lone_door(LIMITS) as door:
        del ballast
        with half_sent_messages(door) as growth:
            assert growth < HALF_OF_THEM


@pytest.mark.parametrize("port", ["grpc", "http", "openai"])
def test_a_client_that_reads_too_little_loses_its_request(running, port):
    with ExitStack() as stack:
        if port == "grpc":
            narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
            channel = stack.enter_context(wire.channel(running, *narrow))
            call = wire.stream(channel, [wire.message(PROMPT, label=port, **WORDY)])
            wait_until(lambda: running.logged(f"id={port} finish_reason=cancelled"))
            with pytest.raises(grpc.RpcError, match=f"has not read are over the limit of {2**17} bytes"):
                list(call)
            return
        connection = stack.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        connection.connect(("127.0.0.1", running.ports[port]))
        prompt = "a" * (length := {"http": 77, "openai": 88}[port])
        body = {"text_input": prompt, **WORDY} if port == "http" else {"prompt": prompt, "logprobs": 20, **ENDLESS}
        connection.sendall(wire.post(ROUTES[port] + "_stream" * (port == "http"), body | {"stream": True}))
        wait_until(
            lambda: running.logged(f"finish_reason=cancelled mode={body.get('mode', 'sd')} prompt_tokens={length}")
        )


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_whole_answer_may_be_larger_than_the_limit_on_unread_responses(running, protocol):
    assert len(running.generate(protocol, max_tokens=150, top_logprobs=20).logprobs) == 150


def test_a_whole_answer_of_the_openai_endpoint_has_a_limit(running, monkeypatch):
    monkeypatch.setattr(answers, "MAX_WHOLE_TOKENS", 100)
    body = {"prompt": "a", "logprobs": 20, **ENDLESS}
    status, text = wire.ask(running, "openai", wire.post(ROUTES["openai"], body))
    assert (status, "stream: expected true, since the whole answer is over the limit of 100" in text) == (400, True)
