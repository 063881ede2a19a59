"""Requests as bytes, for what a client library would not send."""

import json
import socket
import threading
from contextlib import contextmanager
from http.client import HTTPResponse

import grpc

from tests.support.commands import TIMEOUT
from triton_ssd.serve.door.link import STREAM_INFER
from triton_ssd_client.conversion import to_inputs
from triton_ssd_client.grpc_transport import request_message
from triton_ssd_client.keys import key_headers

GENERATE = "/v2/models/ensemble/generate"
ROUTES = {"openai": "/v1/completions", "http": GENERATE, "metrics": "/metrics"}  # one for each HTTP port


def head(path, headers, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "host: test", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def post(path, body, key=None, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return head(path, {"content-length": len(body), **key_headers(key), **headers}) + body


def connect(server, port, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.ports[port]), TIMEOUT)
    connection.sendall(data)
    return connection


def reply(connection):
    """The status and the text."""
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def ask(server, port, data):
    with connect(server, port, data) as connection:
        return reply(connection)


def channel(server, *options):
    """With a connection of its own."""
    own = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
    return grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc']}", own)


def message(prompt="a", stream=True, label="", **options):
    request = request_message(to_inputs(prompt, options, stream))
    request.id = label
    return request


def stream(opened, messages, key=None, metadata=(), method=STREAM_INFER, **options):
    """The call, whose responses are bytes."""
    data = (each if isinstance(each, bytes) else each.SerializeToString() for each in messages)
    metadata = (*key_headers(key, grpc=True).items(), *metadata)
    return opened.stream_stream(method)(data, timeout=TIMEOUT, metadata=metadata, **options)


@contextmanager
def bystanders(server, expected):
    """Clients on both protocols that ask all the while, and must get their solo text every time."""
    over, answers = threading.Event(), []

    def keep_asking(protocol):
        while True:
            last = over.is_set()
            answers.append(server.start_request(protocol, max_tokens=len(expected), ignore_eos=True))
            if answers[-1].exception(TIMEOUT) or last:
                return
            over.wait(0.2)

    threads = [threading.Thread(target=keep_asking, args=(protocol,)) for protocol in ("grpc", "http")]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for thread in threads:
            thread.join()
    assert {answer.result(TIMEOUT).token_ids for answer in answers} == {expected}
