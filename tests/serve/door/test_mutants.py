"""Whatever arrives, on any port and route: it is answered, the server stays up, and its memory stays flat."""

import asyncio
from collections import Counter
from contextlib import closing

import grpc
import psutil
import pytest

from tests.support import wire
from tests.support.mutants import HTTP_REQUESTS, send_mutants
from tests.support.serving import Serve, greedy

MIB = 2**20
CAP = 2**31  # on the memory of `serve` and Triton, which is looked at after each batch
BATCH = 500


@pytest.mark.parametrize(
    "count", [2500, pytest.param(100_000, marks=[pytest.mark.exhaustive, pytest.mark.timeout(1800)])]
)
def test_spoiled_requests(tmp_path, tiny, count):
    replies, memory = {}, []
    with closing(Serve(tmp_path, target=tiny(), api_key="secret", max_context=48)) as server:
        server.wait_for("Ready")
        files = psutil.Process(server.process.pid).num_fds()
        with wire.channel(server) as channel, wire.bystanders(server, greedy(tiny(), 8)):
            for first in range(0, count, BATCH):
                replies |= asyncio.run(send_mutants(server, channel, range(first, first + BATCH)))
                memory.append(server.memory())
                assert memory[-1] < CAP
        server.wait_until_idle()
        assert psutil.Process(server.process.pid).num_fds() < files + 10
        assert server.health()[:2] == (200, "ready")
    server.assert_stopped_cleanly()

    statuses = Counter(reply.status for reply in replies.values())
    print(f"MiB after each tenth: {[size // MIB for size in memory[:: max(1, len(memory) // 10)]]}; {statuses}")
    assert {seed: reply for seed, reply in replies.items() if reply.status in (500, grpc.StatusCode.UNKNOWN)} == {}
    assert statuses.keys() >= {None, 200, 400, 401, 403, 404, 413, grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}
    assert {reply.route for reply in replies.values()} >= {route for _, route, _ in HTTP_REQUESTS}
    assert memory[-1] - memory[len(memory) // 5] < 12 * MIB
