"""What the real server cannot be made to do on demand. tests/server has the rest."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from triton_ssd_client import Client, InvalidRequestError, ServerError, TooLongError, UnavailableError
from triton_ssd_client.conversion import to_inputs

PIECE = {"text_output": "a\u2028b\x85", "output_ids": 7, "num_input_tokens": 1}
PIECE |= dict.fromkeys(("finish_reason", "stats", "logprobs"), "")


@contextmanager
def replying(*events, status=200):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            for byte in "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events).encode():
                self.wfile.write(bytes([byte]))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with Client(f"http://127.0.0.1:{server.server_port}", timeout=10) as client:
            yield client


@pytest.mark.parametrize(
    ("events", "kind", "message"),
    [
        ([{"error": "in ensemble 'ensemble', it broke"}], ServerError, "^it broke$"),
        ([{"error": "in ensemble 'ensemble', stopping [unavailable]"}], UnavailableError, "^stopping$"),
        ([{"error": "Server not ready"}], UnavailableError, "not ready"),
        ([], ServerError, "without a finish reason"),
    ],
)
def test_a_stream_that_breaks_off_raises_after_its_pieces(events, kind, message):
    with replying(PIECE, *events) as client:
        stream = client.stream("a")
        piece = next(stream)
        assert (piece.text, piece.token_ids) == (PIECE["text_output"], (7,))
        with pytest.raises(kind, match=message):
            next(stream)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("in ensemble 'ensemble', top_p: too high [invalid request]", InvalidRequestError),
        ("in ensemble 'ensemble', text_input: 9 tokens [too long] [invalid request]", TooLongError),
        ("in ensemble 'ensemble', the queue is full [unavailable]", UnavailableError),
        ("in ensemble 'ensemble', the deadline has passed", ServerError),
        ("input 'top_k' already exists in request", InvalidRequestError),
    ],
)
def test_a_400_may_be_any_kind_of_error(message, kind):
    with replying({"error": message}, status=400) as client, pytest.raises(kind) as raised:
        client.generate("a")
    assert (raised.type, "[" in str(raised.value)) == (kind, False)


def test_an_error_in_openais_shape_points_to_tritons_ports():
    with replying({"error": {"message": "Not Found"}}, status=404) as client, pytest.raises(ServerError, match="8001"):
        client.generate("a")


def test_options_may_come_in_any_natural_form():
    options = {
        "stop_words": "ab",
        "bad_words": [],
        "stop_token_ids": np.array([1]),
        "logit_bias": {np.int64(2): np.float32(1)},
    }
    inputs = to_inputs("a", options | {"top_k": np.int32(3), "seed": None}, stream=False)
    assert json.loads(json.dumps(inputs)) == {
        "text_input": ["a"],
        "stop_words": ["ab"],
        "stop_token_ids": [1],
        "logit_bias": ['{"2": 1.0}'],
        "top_k": [3],
        "stream": [False],
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 2**31),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("seed", -1),
        ("temperature", "1"),
        ("temperature", 10**400),
        ("top_p", float("nan")),
        ("ignore_eos", 1),
        ("stop_words", [b"a"]),
        ("stop_words", ["\ud800"]),
        ("stop_token_ids", "12"),
        ("logit_bias", 5),
        ("logit_bias", {1: object()}),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_what_a_tensor_cannot_hold_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequestError) as refusal:
        to_inputs("a", {name: value}, stream=False)
    assert refusal.value.field == name


def test_a_misspelt_option_is_refused():
    with replying() as client, pytest.raises(TypeError, match="max_token"):
        client.generate("a", max_token=5)


@pytest.mark.parametrize("url", ["localhost:8001", "ftp://localhost", "http://", "http://localhost:80a0"])
def test_a_url_needs_a_protocol_and_a_host(url):
    with pytest.raises(ValueError, match=r"such as grpc://|80a0"):
        Client(url)
