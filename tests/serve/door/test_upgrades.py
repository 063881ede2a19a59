"""Clients that offer another protocol get their answers in HTTP/1.1, also after the time to send a request."""

import asyncio
import shutil
import subprocess

import pytest

from tests.support import wire
from tests.support.commands import TIMEOUT
from tests.support.door import lone_door
from tests.support.wire import GENERATE
from triton_ssd.serve.door import triton_http
from triton_ssd.serve.door.limits import Limits

LIMITS = Limits(connections=40, send_seconds=2)
OFFERS = [
    {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AAMAAABk"},
    {"connection": "Upgrade", "upgrade": "TLS/1.2"},
    {"connection": "Upgrade", "upgrade": "websocket"},
]
JAVA = """
import java.net.URI;
import java.net.http.*;

class Ask {
    public static void main(String[] urls) throws Exception {
        var body = HttpRequest.BodyPublishers.ofString("{}");
        var request = HttpRequest.newBuilder(URI.create(urls[0])).POST(body).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.fixture
def door(monkeypatch):
    """Its answers name the offer. A stream is slow after its headers, and any other answer before them."""

    async def answer_slowly(_, request, send):
        streams, seconds = request.url.path.endswith("_stream"), 1.1 * LIMITS.send_seconds
        await asyncio.sleep(0 if streams else seconds)
        await send({"type": "http.response.start", "status": 200})
        await asyncio.sleep(seconds if streams else 0)
        await send({"type": "http.response.body", "body": request.headers["upgrade"].encode()})

    monkeypatch.setattr(triton_http._Proxy, "_forward", answer_slowly)
    with lone_door(LIMITS) as opened:
        yield opened


def test_any_offer_gets_its_slow_answer_and_keeps_its_connection(door):
    asks = [(path, offer) for path in (GENERATE, f"{GENERATE}_stream") for offer in OFFERS]
    connections = [wire.connect(door, "http", wire.post(path, {}, **offer)) for path, offer in asks]
    for connection, (_, offer) in zip(connections, asks, strict=True):
        with connection:
            assert wire.reply(connection) == (200, offer["upgrade"])
            connection.sendall(wire.head("/v2/health/ready", {}, "GET"))
            assert wire.reply(connection)[0] == 503


@pytest.mark.parametrize(
    ("needed", "client"),
    [("curl", ["curl", "-s", "--noproxy", "*", "--http2", "-d", "{}"]), ("javac", ["java", "Ask.java"])],
    ids=["curl", "jdk"],
)
def test_a_real_client_that_offers_http2_gets_its_slow_answer(door, tmp_path, needed, client):
    if not shutil.which(needed):
        pytest.skip(f"needs {needed}")
    (tmp_path / "Ask.java").write_text(JAVA)
    command = [*client, door.url("http") + GENERATE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.stdout == "h2c", done.stderr
