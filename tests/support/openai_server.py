"""A server that streams a fixed answer in the format of OpenAI's API, and keeps the requests that it got."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer(*pieces, finish="length", usage=None, chat=True):
    choices = [{"delta": {"content": piece}} if chat else {"text": piece} for piece in pieces]
    events = [{"choices": [choice]} for choice in [{"delta": {"role": "assistant"}}, *choices]]
    events += [{"choices": [{"finish_reason": finish}]}, {"choices": [], "usage": usage}]
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events) + "data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200 if self.path == "/v1/models" else 404, json.dumps({"data": self.server.models}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
        if len(self.server.requests) > self.server.lifetime:
            self._send(500, "out of order")
        elif unknown := self.server.refuses & body.keys():
            self._send(400, f"unknown field {min(unknown)}")
        else:
            self._send(200, self.server.stream)

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def openai_server(stream="", models=("model",), refuses=(), lifetime=10**9):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.stream, server.models, server.refuses = stream, [{"id": each} for each in models], set(refuses)
        server.requests, server.lifetime, server.url = [], lifetime, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
