"""The measured server itself, through its OpenAI endpoint. Beside the server's own mode, it shows what that costs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from triton_ssd.bench.contenders import Contender
from triton_ssd.bench.peers import Wanted
from triton_ssd.bench.peers.openai import Endpoint, OpenAiContender
from triton_ssd.bench.stage import Stage
from triton_ssd.deploy.health import Health, State
from triton_ssd.gateway.app import create_app
from triton_ssd.gateway.server import running_gateway
from triton_ssd.gateway.upstream import Upstream


class _Service(NamedTuple):
    health: Health
    upstream: Upstream


@contextmanager
def contenders(stage: Stage, wanted: Wanted) -> Iterator[Sequence[Contender]]:
    server = stage.server
    # The other contenders have neither of these.
    settings = server.settings.model_copy(update={"generation_config": False, "separate_reasoning": False})
    service = _Service(Health(State.READY), Upstream.of(settings, server.plans[0].checkpoint))
    with (
        running_gateway(create_app(settings, service), settings),
        Endpoint.open(f"gateway={server.url('openai')}/v1", key=None) as endpoint,
    ):
        yield [OpenAiContender(endpoint, stage.tokenizer)]
