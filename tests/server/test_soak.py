"""A crowd of mixed requests, some of them cancelled, with the draft killed midway."""

import asyncio
import random
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.commands import TIMEOUT, wait_until
from tests.support.serving import LONG_CONTEXT, ROOM, greedy
from triton_ssd.speculation.config import Fallback, Mode
from triton_ssd_client import AsyncClient, Completion

CLIENTS = 32
MAX_GROWTH = 8 * 2**20  # bytes, in all processes together


class Job(NamedTuple):
    prompt: str
    options: dict


def make_jobs(rng, count):
    """Prompts that share prefixes, some longer than a prefill chunk, under every kind of setting."""
    extras = [
        {},
        {},
        {"temperature": 0.8, "top_k": 40},
        {"temperature": 1.0, "top_p": 0.9, "top_logprobs": 2},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"stop_words": list("aeiou"), "stop_token_ids": list(range(200, 210))},
    ]
    prompts = (rng.choice(["", "Once upon a time, " * 5]) + f"request {rng.random()}" for _ in range(count))
    base = ({"max_tokens": rng.randint(1, 16), "ignore_eos": True, "seed": seed} for seed in range(count))
    return [Job(prompt, options | rng.choice(extras)) for prompt, options in zip(prompts, base, strict=True)]


def any_speculation(rng):
    return {
        "mode": rng.choice(list(Mode)),
        "num_draft_tokens": rng.randint(1, 6),
        "speculation": {"fallback": rng.choice(list(Fallback)), "long_match": rng.choice([0, 3])},
    }


def essence(answer):
    return answer.token_ids, answer.text, answer.finish_reason


def memory(started):
    """Of every process but the draft's, and Triton's shared memory."""
    processes = [each for each in started.descendants() if each != started.stub("draft")]
    regions = {Path(each.path) for process in processes for each in process.memory_maps() if "/shm/" in each.path}
    private = sum(process.memory_info().rss - process.memory_info().shared for process in processes)
    return private + sum(region.stat().st_size for region in regions)


async def leave_early(client, job, rng, stream):
    """Only where Triton can tell: over HTTP that is after a first response."""
    options = job.options | {"max_tokens": 1500, "stop_words": None, "stop_token_ids": None}
    if stream:
        async with aclosing(client.stream(job.prompt, **options)) as pieces:
            await anext(pieces)
    else:
        with suppress(TimeoutError):
            await asyncio.wait_for(client.generate(job.prompt, **options), 0.05 + rng.random() / 2)


async def run_client(started, protocol, numbers, expected, rng, before_each):
    async with AsyncClient(started.url(protocol), timeout=TIMEOUT) as client:
        for number in numbers:
            await asyncio.to_thread(before_each, number)
            job, answer = rng.choice(expected)
            options = job.options | any_speculation(rng)
            stream = rng.random() < 0.5
            if number % 10 == 0:
                await leave_early(client, Job(job.prompt, options), rng, stream or protocol == "http")
            elif stream:
                assert essence(Completion.join([each async for each in client.stream(job.prompt, **options)])) == answer
            else:
                assert essence(await client.generate(job.prompt, **options)) == answer


@pytest.mark.parametrize("total", [400, pytest.param(2000, marks=[pytest.mark.exhaustive, pytest.mark.timeout(900)])])
def test_no_request_is_lost_wrong_or_left_hanging_and_memory_is_flat(serve, tiny, sibling, record_property, total):
    target, rng = tiny(**LONG_CONTEXT), random.Random(0)
    started = serve(target=target, draft=sibling(target), kv_memory="11MB", **ROOM).wait_for("Ready")
    expected = [
        (job, essence(started.generate("grpc", job.prompt, **job.options, mode="ar")))
        for job in make_jobs(rng, total // 10)
    ]
    plain = [(job, tokens) for job, (tokens, *_) in expected if len(job.options) == 3]
    assert all(tokens == greedy(target, len(tokens), job.prompt) for job, tokens in plain)
    sizes, numbers = {}, iter(range(total))

    def before_each(number):
        if number and number % (total // 4) == 0:
            sizes[number] = memory(started)
        if number == total // 2:
            assert started.metric("ssd_cache_hits_total") > 0
            started.stub("draft").kill()

    async def crowd():
        protocols = ["grpc", "http"] * (CLIENTS // 2)
        await asyncio.gather(*(run_client(started, each, numbers, expected, rng, before_each) for each in protocols))

    asyncio.run(crowd())
    started.wait_until_idle()
    sizes[total] = memory(started)
    ended = {name: started.metric("ssd_requests_total", finish_reason=name) for name in ("stop", "length", "cancelled")}
    record_property("figures", (ended, sizes))
    assert ended["stop"] + ended["length"] == len(expected) + total * 9 // 10
    assert 0 < ended["cancelled"] <= total // 10  # One may be cancelled before it gets as far as the orchestrator.
    assert started.metric("ssd_requests_total") == sum(ended.values())
    assert sizes[total] - sizes[total // 4] < MAX_GROWTH, sizes
    assert started.health() == (200, "degraded", "the process of the draft model died")
    wait_until(lambda: started.metric("ssd_draft_up") == 0)
    assert "the draft is down" in started.log.read_text()
    started.process.terminate()
    started.assert_stopped_cleanly()
