"""The measured server itself, through its OpenAI endpoint. Beside the server's own mode, it shows what that costs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from triton_ssd.bench.measure import Contender
from triton_ssd.bench.peers import PeerConfig
from triton_ssd.bench.peers.openai import Endpoint, OpenAiContender
from triton_ssd.bench.server import BenchServer


@contextmanager
def contenders(server: BenchServer, config: PeerConfig) -> Iterator[Sequence[Contender]]:
    with Endpoint.open(f"gateway={server.triton.url('openai')}/v1", key=None) as endpoint:
        yield [OpenAiContender(endpoint, server.tokenizer)]
