"""What the real server cannot be made to do on demand. tests/server has the rest."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from triton_ssd_client import Client, ServerError

PIECE = {"text_output": "a\u2028b\x85", "output_ids": 7, "num_input_tokens": 1, "finish_reason": "", "stats": ""}


@contextmanager
def replying(*events):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            for byte in "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events).encode():
                self.wfile.write(bytes([byte]))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with Client(f"http://127.0.0.1:{server.server_port}", timeout=10) as client:
            yield client


@pytest.mark.parametrize(
    ("events", "message"), [([{"error": "it broke"}], "it broke"), ([], "without a finish reason")]
)
def test_a_stream_that_breaks_off_raises_after_its_pieces(events, message):
    with replying(PIECE, *events) as client:
        stream = client.stream("a")
        piece = next(stream)
        assert (piece.text, piece.token_ids) == (PIECE["text_output"], (7,))
        with pytest.raises(ServerError, match=message):
            next(stream)


def test_a_misspelt_option_is_refused():
    with replying() as client, pytest.raises(TypeError, match="max_token"):
        client.generate("a", max_token=5)


@pytest.mark.parametrize("url", ["localhost:8001", "ftp://localhost", "http://", "http://localhost:80a0"])
def test_a_url_needs_a_protocol_and_a_host(url):
    with pytest.raises(ValueError, match=r"such as grpc://|80a0"):
        Client(url)
