"""Clients that leave, stall or wait too long. A call takes the target 1 s, and the first tells its KV size."""

import asyncio
import gc
from contextlib import aclosing

import pytest

from tests.support.markov import count, counting
from tests.support.pipeline import joined, spell
from tests.support.simulation import Simulation, checksum_decoder
from triton_ssd.errors import GenerationError, UnavailableError
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.speculation.config import Mode


@pytest.mark.parametrize("politely", [True, False], ids=["cancel", "dropped task"])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("when", [3.5, 12.1, 12.5, 12.9], ids=["reading", "decoding 1", "decoding 2", "decoding 3"])
def test_both_models_drop_a_cancelled_request_within_two_rounds(politely, stream, when):
    target, draft = counting(), counting(step=2)
    simulation = Simulation(target, draft, prefill_chunk=8)

    async def leave():
        reader = asyncio.create_task(simulation.timed(Request(count(0, 50), 200, stream=stream), ticket="mine"))
        await asyncio.sleep(when)
        assert draft.usage().in_use > 0
        simulation.scheduler.cancel("mine") if politely else reader.cancel()
        await asyncio.sleep(2)
        assert (target.usage().in_use < 20, draft.usage().in_use) == (True, 0)
        return await reader

    # The neighbour makes no call to the draft that would happen to close the other.
    neighbour, left = simulation.run(simulation.answer(Request((0,), 30, mode=Mode.AR)), leave())
    assert neighbour.tokens == count(1, 30)
    assert [summary.ending for summary in simulation.observer.summaries] == ["cancelled", "length"]
    if politely:
        answer, ended = left
        assert (answer.finish_reason, ended, bool(answer.tokens)) == ("cancelled", when, when > 10)
        assert (answer.tokens, answer.text) == (count(50, len(answer.tokens)), spell(answer.tokens))
    else:
        assert isinstance(left, asyncio.CancelledError)


def test_a_request_cancelled_in_the_queue_never_reaches_a_model():
    simulation = Simulation(counting(), counting(), max_sequences=1)
    _, (answer, ended), *_ = simulation.run(
        simulation.answer(Request((0,), 50)),
        simulation.timed(Request((7,), 50), ticket="queued"),
        simulation.at(2, lambda: simulation.scheduler.cancel("nobody's")),
        simulation.at(3, lambda: simulation.scheduler.cancel("queued")),
        simulation.at(4, lambda: simulation.scheduler.cancel("queued")),
    )
    assert (answer.tokens, answer.finish_reason, ended) == ((), "cancelled", 3)
    assert (
        len({update.sequence for calls in simulation.calls.values() for call in calls for update in call.updates}) == 1
    )
    assert [summary.ending for summary in simulation.observer.summaries] == ["cancelled", "length"]


def test_every_way_to_end_returns_all_kv_and_keeps_no_sequence():
    def decode(tokens):
        return spell(tokens) if tuple(tokens[:2]) != (11, 11) else 1 / 0

    target, draft = checksum_decoder(120), checksum_decoder(120, wrong_every=4)
    simulation = Simulation(target, draft, decode=decode, end_tokens=frozenset({0}))

    async def visit(index):
        ways = [{}, {"max_tokens": 3}, {"stop_words": ("1",)}, {}, {"prompt": (11, 11)}]
        fields = {"prompt": (index % 11,) * 20, "max_tokens": 90, "ignore_eos": index % 5 > 0} | ways[index % 5]
        async with aclosing(simulation.scheduler.generate(Request(**fields, stream=True))) as chunks:
            async for _ in chunks:
                if index % 5 == 3:
                    return

    simulation.run(*map(visit, range(200)))
    endings = [summary.ending for summary in simulation.observer.summaries]
    assert (len(endings), set(endings)) == (200, {"stop", "length", "cancelled", "error"})
    status = simulation.scheduler.status()
    assert (target.pool.free, draft.pool.free) == (120, 120)
    assert (status.target_kv.in_use, status.draft_kv.in_use, status.expanded) == (0, 0, 0)


def test_an_ended_sequence_is_not_kept_until_its_deadline():
    simulation = Simulation(counting(), counting())
    simulation.generate((0,), 20, label="short-lived")
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Sequence and each.request.label == "short-lived"]


def test_a_reader_that_stalls_holds_up_nobody_and_gets_the_rest_as_one_chunk():
    simulation = Simulation(counting(), counting(), max_sequences=1)

    async def stall():
        stream = simulation.scheduler.generate(Request((0,), 90, stream=True))
        first = await anext(stream)
        await asyncio.sleep(10_000)
        return [first, *[chunk async for chunk in stream]]

    chunks, (_, ended) = simulation.run(stall(), simulation.timed(Request((0,), 5)))
    assert ended < 30
    assert [chunk.tokens for chunk in chunks] == [(1,), count(2, 89)]


@pytest.mark.parametrize("hangs", [False, True])
def test_the_deadline_ends_running_and_queued_requests_with_an_error(hangs):
    simulation = Simulation(counting(), max_sequences=1, request_timeout=20.5, mode=Mode.AR)
    simulation.seconds = lambda role, call: 100 if hangs and simulation.now > 5 else 1
    results = simulation.run(*(simulation.timed(Request((0,), 90)) for _ in range(2)))
    for error, ended in results:
        assert (type(error), ended) == (GenerationError, 20.5)
        assert "deadline of 20.5 s" in str(error)
    assert [summary.ending for summary in simulation.observer.summaries] == ["deadline"] * 2


def test_an_abort_ends_every_request_after_what_it_had_streamed():
    simulation = Simulation(counting(), max_sequences=1, mode=Mode.AR)
    chunks = []

    async def read_slowly():
        async for chunk in simulation.scheduler.generate(Request((0,), 90, stream=True)):
            chunks.append(chunk)
            await asyncio.sleep(50)

    *errors, _ = simulation.run(
        read_slowly(),
        simulation.answer(Request((0,), 9)),
        simulation.at(6.5, lambda: simulation.scheduler.abort("why")),
    )
    assert [(type(error), str(error)) for error in errors] == [(GenerationError, "why"), (UnavailableError, "why")]
    assert joined(chunks).tokens == count(1, 5)


def test_silence_is_broken_by_keep_alives_which_are_rarer_in_a_long_queue():
    simulation = Simulation(counting(), max_sequences=1, mode=Mode.AR)

    async def listen(request):
        return [(simulation.now, chunk) async for chunk in simulation.scheduler.generate(request, keep_alive=0.25)]

    request = Request((0,), 4, echo="hi ")
    queue = (simulation.answer(Request((0,), 1)) for _ in range(320))
    first, second, *_ = simulation.run(listen(request), listen(request), *queue)
    assert [chunk.empty for _, chunk in first] == [True] * (len(first) - 1) + [False]
    assert joined([chunk for _, chunk in first]).text == first[-1][1].text == "hi 1, 2, 3, 4, "
    assert sum(when < 5 for when, _ in second) <= 3  # It waits for the first until then.
    assert sum(when > 5 for when, _ in second) >= 15
