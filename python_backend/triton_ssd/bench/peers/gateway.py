"""The measured server itself, through its OpenAI endpoint. Beside the server's own mode, it shows what that costs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from triton_ssd.bench.measure import Contender
from triton_ssd.bench.peers import Wanted
from triton_ssd.bench.peers.openai import Endpoint, OpenAiContender
from triton_ssd.bench.server import BenchServer


@contextmanager
def contenders(stage: BenchServer, wanted: Wanted) -> Iterator[Sequence[Contender]]:
    with Endpoint.open(f"gateway={stage.server.url('openai')}/v1", key=None) as endpoint:
        yield [OpenAiContender(endpoint, stage.tokenizer)]
