"""No request holds up another that could run, and none is starved. A round takes a second here."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.support.markov import count, counting
from tests.support.simulation import VOCAB, Simulation, checksum_decoder
from triton_ssd.errors import UnavailableError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode

STORE = 1024


def simulation(kv_tokens=STORE, **options):
    return Simulation(checksum_decoder(kv_tokens, max_context=STORE), **{"mode": Mode.AR} | options)


def prompt(first, length):
    return (first % VOCAB, first // VOCAB % VOCAB, *(position * position % VOCAB for position in range(length - 2)))


def solo(request):
    return simulation().run_one(request).tokens


def test_a_request_that_fits_passes_one_that_waits_for_kv():
    world, requests = simulation(), [Request(prompt(0, 700), 100), Request(prompt(1, 700), 5), Request((1, 2), 5)]
    (_, first), (long, second), (short, third) = world.run(*map(world.timed, requests))
    assert (third, short.tokens) == (6, solo(requests[2]))  # one call for the store's size, and five rounds
    assert (second, long.tokens) == (first + 5, solo(requests[1]))


def test_those_that_pass_never_delay_the_one_that_waits():
    def ends(passers):
        world = simulation()
        stream = (world.at(index, world.answer(Request(prompt(index + 2, 60), 40))) for index in range(passers))
        waiting = Request(prompt(1, 900), 20)
        _, (answer, when), *passed = world.run(world.answer(Request(prompt(0, 300), 50)), world.timed(waiting), *stream)
        assert answer.tokens == solo(waiting)
        return when, sum(each.stats.preemptions for each in passed)

    (alone, _), (crowded, preemptions) = ends(0), ends(100)
    assert (crowded, preemptions > 0) == (alone, True)


@pytest.mark.parametrize("length", [500, STORE - 4])
def test_a_short_prompt_does_not_wait_for_a_long_prefill_even_one_that_will_fill_the_store(length):
    world, long, short = simulation(prefill_chunk=16), Request(prompt(0, length), 4), Request(prompt(1, 10), 5)
    (slow, late), (quick, early) = world.run(world.timed(long), world.at(5.5, world.timed(short)))
    assert (slow.tokens, quick.tokens, slow.stats.preemptions) == (solo(long), solo(short), 0)
    assert early <= 12 < length / 16 < late


def test_the_choices_of_one_request_give_way_to_another_caller_and_use_an_idle_server_whole():
    world = simulation(max_sequences=4)
    choices = [Request(prompt(0, 20), 50, Sampling(1.0, seed=index), fairness_key="one") for index in range(32)]
    (_, ended), *answers = world.run(world.at(10.5, world.timed(Request((1, 2), 5))), *map(world.answer, choices))
    assert ended == 16
    assert [answer.tokens for answer in answers] == [solo(choice) for choice in choices]
    assert sum(answer.stats.preemptions for answer in answers) == 1
    assert {len(call.updates) for call in world.rounds[:300]} == {4}


def test_two_callers_with_many_choices_get_half_each():
    world = simulation(max_sequences=4)
    requests = [Request((1, 2), 10, fairness_key=caller) for caller in ("one", "another") for _ in range(8)]
    ends = [ended for _, ended in world.run(*map(world.timed, requests))]
    assert ends[:8] == ends[8:]


def of_tenant(tenant, count, tokens=10, **fields):
    return [Request((1, 2), tokens, tenant=tenant, **fields)] * count


def test_a_tenant_gets_half_of_the_batch_whatever_the_other_sends_and_whatever_its_priority():
    world = simulation(max_sequences=4)
    flood, few = of_tenant("one", 40, priority=-100), of_tenant("another", 4, priority=100)
    ends = [ended for _, ended in world.run(*map(world.timed, flood + few))]
    assert ends[40:] == ends[:4] == [11, 11, 21, 21]
    assert {len(call.updates) for call in world.rounds[:110]} == {4}  # Alone again, the first has all places.


def test_priority_orders_the_requests_of_its_own_tenant():
    world = simulation(max_sequences=2)
    requests = [*of_tenant("one", 1), *of_tenant("one", 1, priority=-1), *of_tenant("another", 2, priority=5)]
    assert [ended for _, ended in world.run(*map(world.timed, requests))] == [21, 11, 11, 21]


@seed(1)
@settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 5), st.lists(st.integers(-2, 2), min_size=2, max_size=5))
def test_places_that_do_not_divide_evenly_go_round_and_preempt_nobody(places, priorities):
    world, each = simulation(max_sequences=places), 6
    by_tenant = [of_tenant(str(tenant), each, 3, priority=priority) for tenant, priority in enumerate(priorities)]
    results = world.run(*(world.timed(request) for requests in by_tenant for request in requests))
    ends = [[ended for _, ended in results[start : start + each]] for start in range(0, len(results), each)]
    for now in {ended for own in ends for ended in own}:
        served = [sum(ended <= now for ended in own) for own in ends]
        assert max(served) - min(served) <= 1
    assert sum(answer.stats.preemptions for answer, _ in results) == 0


def test_long_requests_of_two_tenants_do_not_push_each_other_out_whenever_a_short_one_ends():
    world = simulation(prefill_chunk=64)
    long = [Request(prompt(index, 700), 20, tenant=tenant) for index, tenant in enumerate("ab")]
    short = (world.at(2 * index + 0.5, world.answer(*of_tenant("ab"[index % 2], 1, 1))) for index in range(40))
    (first, early), (second, late), *_ = world.run(*map(world.timed, long), *short)
    assert (first.stats.preemptions, second.stats.preemptions) == (0, 0)
    assert early < late < 80  # The short ones are still coming then.


def test_a_tenant_that_fills_the_queue_loses_its_last_requests_to_another():
    world = simulation(max_sequences=2, max_queue=4)
    urgent = of_tenant("one", 1, priority=-1)
    requests = [*of_tenant("one", 5), *urgent, *of_tenant("one", 1), *of_tenant("another", 4)]
    refused = [isinstance(answer, UnavailableError) for answer, _ in world.run(*map(world.timed, requests))]
    assert [index for index, each in enumerate(refused) if each] == [2, 3, 4, 6, 10]


@pytest.mark.parametrize(("salts", "together"), [("aaaaaaaa", 8), ("abcdefgh", 1)])
def test_a_shared_prefix_counts_once_unless_the_salts_differ(salts, together):
    world = simulation()
    requests = [Request((*prompt(0, 600), index), 20, Sampling(cache_salt=salt)) for index, salt in enumerate(salts)]
    answers = world.run(*map(world.answer, requests))
    assert [answer.tokens for answer in answers] == [solo(request) for request in requests]
    assert max(len(call.updates) for call in world.rounds) == together
    assert (world.overflows, sum(answer.stats.preemptions for answer in answers)) == (0, 0)


def test_a_prefix_counts_for_each_sequence_on_an_engine_that_shares_nothing():
    (decoder := counting()).kv_tokens = 150
    world = Simulation(decoder)
    world.run(*(world.answer(Request(count(0, 80), 10)) for _ in range(3)))
    assert max(len(call.updates) for call in world.rounds) == 1


visits = st.tuples(
    st.integers(0, 80),
    st.builds(
        lambda family, shared, own, max_tokens, caller, tenant: Request(
            (*prompt(family, shared), *prompt(*own))[: STORE - max_tokens],
            max_tokens,
            fairness_key=caller,
            tenant=tenant,
        ),
        st.integers(0, 1),
        st.sampled_from([2, 17, 300, 640, 1000]),
        st.tuples(st.integers(0, 3), st.sampled_from([2, 40, 400])),
        st.sampled_from([1, 3, 24, 90]),
        st.sampled_from(["", "one"]),
        st.sampled_from(["first", "second"]),
    ),
    st.none() | st.integers(0, 60),
)


@seed(1)
@settings(max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(visits, min_size=4, max_size=12), st.sampled_from([8, 16, 100, None]), st.sampled_from([3, 8]))
def test_whatever_is_shared_and_lent_the_store_never_overflows_and_every_request_ends(arrivals, chunk, places):
    world = simulation(prefill_chunk=chunk, max_sequences=places, mode=Mode.SD, request_timeout=1e5)
    asking, leaving = [], []
    for ticket, (arrives, request, stays) in enumerate(arrivals):
        asking.append(world.at(arrives, world.answer(request, ticket=str(ticket))))
        if stays is not None:
            leaving.append(world.at(arrives + stays, lambda ticket=ticket: world.scheduler.cancel(str(ticket))))
    answers = world.run(*asking, *leaving)
    assert world.overflows == 0
    for (_, request, stays), answer in zip(arrivals, answers, strict=False):
        whole = solo(replace(request, fairness_key=""))
        assert answer.tokens == (whole if stays is None else whole[: len(answer.tokens)])
