from contextlib import ExitStack, closing

import pytest

from tests.support.pipeline import CLASSICAL
from tests.support.serving import Serve
from triton_ssd.config.settings import Settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client


@pytest.fixture(scope="module")
def server(tiny, sibling):
    """A real Triton server on a tiny pair that agrees some of the time. What the rule drafts would depend on timing."""
    pair = {"target": str(tiny()), "draft": str(sibling(tiny())), "dtype": "float32"}
    settings = Settings(**pair, mode="ssd", lookahead=4, **CLASSICAL)
    with running_server(on_private_ports(settings)) as running:
        yield running


@pytest.fixture(params=["grpc", "http"])
def url(server, request):
    return server.url(request.param)


@pytest.fixture
def client(url):
    with Client(url, timeout=60) as connected:
        yield connected


@pytest.fixture
def serve(tmp_path, tiny):
    """Starts `triton-ssd serve` with some flags and settings, and stops it after the test if it still runs."""
    with ExitStack() as started:
        yield lambda *extra, **settings: started.enter_context(
            closing(Serve(tmp_path, *extra, **{"target": tiny()} | settings))
        )
