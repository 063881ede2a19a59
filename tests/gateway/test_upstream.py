import asyncio
import select
import socket

import pytest

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.deploy.ports import on_private_ports
from triton_ssd.deploy.settings import Settings
from triton_ssd.gateway.upstream import Upstream
from triton_ssd_client import UnavailableError


@pytest.mark.parametrize("triton_flags", [(), ("--allow-grpc=false",)])
def test_the_gateway_asks_its_own_triton_past_any_proxy_and_holds_nothing_after_an_error(
    tiny, monkeypatch, triton_flags
):
    settings = on_private_ports(Settings(request_timeout=1)).model_copy(update={"host": "127.0.0.2"})
    upstream = Upstream.of(settings, Checkpoint("tiny", tiny()), triton_flags)

    async def ask():
        await anext(upstream.stream([("a", {}), ("b", {})]))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with pytest.raises(UnavailableError):  # Nothing listens on Triton's ports.
            asyncio.run(ask())
        assert select.select([proxy], [], [], 0)[0] == []
    assert upstream.held_back == set()
