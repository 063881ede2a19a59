"""Who runs and who waits where layers forget: a sliding one needs places, and a recurrent one also a state."""

from dataclasses import replace

import pytest

from tests.support.forgetting import ForgettingDecoder
from tests.support.simulation import Simulation, checksum_decoder
from triton_ssd.engines.interface import Prefilling
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.errors import TooLongError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import sequence_places

CHUNK, WINDOW, CONTEXT = 5, 40, 512
ONE_WINDOW = sequence_places(WINDOW - 1, lookahead=4)


def decoder(slots, places, lookback=WINDOW - 1, sequences=0, saved=0):
    sizes = StoreSizes(slots + CHUNK, places + CHUNK, sequences + saved, CHUNK, sequences)
    return ForgettingDecoder(sizes, lookback, max_context=CONTEXT)


def prompt(index, length):
    return (index, *(position % 12 for position in range(length - 1)))


def serve(target, requests, arrivals=None):
    """The answers, which must be right and never overflow a store, and the largest batch."""
    simulation = Simulation(target, checksum_decoder(wrong_every=4, max_context=CONTEXT), prefill_chunk=CHUNK)
    times = arrivals or [0] * len(requests)
    answers = simulation.run(
        *(simulation.at(at, simulation.answer(each)) for at, each in zip(times, requests, strict=True))
    )
    assert not simulation.overflows
    plain = Simulation(checksum_decoder(max_context=CONTEXT))
    assert [each.tokens for each in answers] == [plain.run_one(replace(each, mode=Mode.AR)).tokens for each in requests]
    return answers, max(len(call.updates) for call in simulation.rounds)


@pytest.mark.parametrize(("length", "batch"), [(10, 6), (100, 3)])
def test_a_sequence_needs_places_for_its_length_or_for_its_window(length, batch):
    _, largest = serve(decoder(1000, 3 * ONE_WINDOW), [Request(prompt(index, length), 15) for index in range(8)])
    assert largest == batch


def test_sequences_that_outgrow_the_places_are_preempted_and_go_on():
    target = decoder(1000, 2 * sequence_places(99, 4), lookback=99)
    answers, largest = serve(target, [Request(prompt(index, 10), 100) for index in range(4)])
    assert largest == 4
    assert [answer.stats.preemptions > 0 for answer in answers] == [False, False, True, True]


def test_sequences_that_share_a_prompt_need_no_more_places_than_slots():
    requests = [Request(prompt(0, 65), 20, Sampling(1.0, seed=seed)) for seed in range(4)]
    assert serve(decoder(1000, 4 * 21 + 64 + 16, lookback=99), requests)[1] == 4


def test_only_as_many_run_as_have_a_state_and_the_saved_ones_stay_for_prefixes():
    requests = [Request((*prompt(0, 48), *[index] * 12), 10) for index in range(6)]
    answers, largest = serve(decoder(1000, 500, lookback=3, sequences=2, saved=6), requests)
    assert largest == 2
    assert [answer.stats.cached_tokens for answer in answers[2:]] == [48] * 4


@pytest.mark.parametrize("slots", [146, 162, 200])
def test_a_prefix_that_is_shared_but_has_no_saved_state_is_recomputed_within_the_store(slots):
    """Each page is shared only once it is whole, and until then its tokens take slots of their own."""
    requests = [Request(prompt(0, 129), 15, mode=Mode.AR), Request(prompt(0, 65), 1)]
    answers, _ = serve(decoder(slots, 500, lookback=3, sequences=2, saved=4), requests, [0, 30])
    assert answers[1].stats.cached_tokens == 0


def test_a_request_is_refused_if_the_places_cannot_hold_its_window():
    simulation = Simulation(decoder(1000, 30), prefill_chunk=CHUNK)
    assert len(simulation.generate(prompt(0, 10)).tokens) == 20
    with pytest.raises(TooLongError, match=r"holds 30; .*--kv-memory"):
        simulation.generate(prompt(0, 10), 21)


def test_a_prefill_leaves_the_room_that_it_has_called_spare_when_a_state_is_saved_far_ahead():
    """The orchestrator has lent that room, and the pages on the way are in use only until `ahead` ends."""
    target = LocalTarget(decoder(2000, 500, lookback=3, sequences=3, saved=0), CHUNK)
    for name, tokens in (("idle", (1,)), ("other", (2,)), ("ahead", prompt(0, 400))):
        target.open(name, tokens, Sampling(), CONTEXT)
        target.verify({name: ()})
    for _ in range(60):  # All states are taken, so none is saved.
        target.verify({"ahead": ()})
    target.close("other")
    target.open("behind", prompt(0, 400), Sampling(), CONTEXT)
    spare = target.verify({"behind": ()})["behind"].spare_kv
    target.close("idle")
    for _ in range(4):
        target.verify({"ahead": ()})
    target.close("ahead")
    assert target.verify({"behind": ()})["behind"] == Prefilling()
    assert target.usage().in_use <= 400 - spare < 200
