"""Lookup in earlier answers and in a prediction, through the whole pipeline. No draft model helps."""

import asyncio
from dataclasses import replace
from itertools import islice

import pytest

from tests.support.markov import count, counting
from tests.support.simulation import Simulation
from triton_ssd.pipeline.lookup import Indexer
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import SpeculationConfig
from triton_ssd.speculation.lookup.answers import DEFAULT_MEMORY
from triton_ssd.speculation.lookup.ngrams import SLICE, NgramIndex

LENGTH = 40  # `counting` repeats nothing, so without help an answer takes as many rounds.
ASKED = Request((0,), LENGTH, Sampling(cache_salt="salt"), tenant="one")


def server(**options):
    return Simulation(counting(), None, **{"lookup_memory": DEFAULT_MEMORY, "lookahead": 8} | options)


def rounds(simulation, request):
    answer = simulation.run_one(request)
    assert answer.tokens == count(request.prompt[-1] + 1, LENGTH)
    return answer.stats.rounds


def test_an_answer_that_was_given_before_takes_few_rounds():
    simulation = server()
    assert rounds(simulation, ASKED) == LENGTH
    assert rounds(simulation, replace(ASKED, prompt=(70, 0))) <= LENGTH / 4


@pytest.mark.parametrize("apart", [{"tenant": "two"}, {"sampling": Sampling()}, {"lookup_answers": False}])
@pytest.mark.parametrize("order", [1, -1])
def test_an_answer_is_kept_from_another_tenant_another_salt_and_a_request_that_opts_out(apart, order):
    simulation = server()
    assert [rounds(simulation, each) for each in (ASKED, replace(ASKED, **apart))[::order]] == [LENGTH] * 2


def test_a_prompt_is_not_kept():
    simulation = server()
    rounds(simulation, replace(ASKED, prompt=count(0, LENGTH + 5)))
    assert rounds(simulation, ASKED) == LENGTH


def test_without_memory_no_answer_is_found():
    simulation = server(lookup_memory=0)
    assert [rounds(simulation, ASKED) for _ in range(2)] == [LENGTH] * 2


def test_one_tenants_answers_change_nothing_in_anothers_rounds():
    """The other tenant fills the memory, either with the very answers that this one is about to give or with others."""

    def proposals(start_of_other):
        simulation, own = server(lookup_memory=2**17), []
        for start in (0, 5, 10):
            for salt in ("salt", "salt", *"abcdefghij"):
                simulation.run_one(Request((start_of_other + start,), LENGTH, Sampling(cache_salt=salt), tenant="two"))
            simulation.calls["target"].clear()
            rounds(simulation, replace(ASKED, prompt=(start,)))
            own.append(simulation.proposals)
        return own

    first, *later = own = proposals(start_of_other=0)
    assert own == proposals(start_of_other=49)
    assert not any(first) and all(map(any, later))  # Its own answers have outlasted the flood.


def test_wrong_predictions_make_the_server_doubt_only_their_own_tenants():
    def rounds_after_wrong_ones_of(tenant):
        simulation = server(lookup_memory=0)
        for _ in range(30):  # Each token that it has is followed by a wrong one.
            rounds(simulation, replace(ASKED, tenant=tenant, prediction=count(1, LENGTH)[::-1]))
        simulation.calls["target"].clear()
        rounds(simulation, replace(ASKED, prediction=count(1, LENGTH), speculation=SpeculationConfig(confidence=0.3)))
        return len(simulation.rounds)

    assert rounds_after_wrong_ones_of("two") <= 7 < rounds_after_wrong_ones_of("one")


def test_an_ended_answer_does_not_wait_for_the_indexing_of_long_prompts():
    indexer, found = Indexer(DEFAULT_MEMORY), []

    def endless():
        while not indexer.answers.segments("one", ""):
            found.append(False)
            yield SLICE

    async def main():
        indexer.add(islice(endless(), 1000))
        indexer.keep("one", "", count(1, 9))
        indexer.keep("two", "", count(1, 9))
        await asyncio.sleep(5)

    server().run(main())
    assert len(found) == 1 and indexer.answers.segments("two", "")


def test_a_prediction_saves_rounds_across_edits_and_a_wrong_one_costs_none():
    text = count(1, LENGTH)
    edited = (*text[:10], 80, 81, *text[12:25], *text[28:])
    right, near, wrong = (
        rounds(server(), replace(ASKED, prediction=each)) for each in (text, edited, (*text[::-1], 10**6))
    )
    assert right <= 7 and right < near <= right + 8 and wrong == LENGTH


def test_a_predicted_token_that_the_target_lacks_harms_nothing():
    simulation = Simulation(counting(), counting())
    assert simulation.run_one(replace(ASKED, prediction=(1, 2, 3, 4, *[10**6] * 20))).tokens == count(1, LENGTH)


def test_a_long_prompt_is_indexed_in_slices_between_which_the_loop_is_free(monkeypatch):
    target, slices, extend = counting(), [], NgramIndex.extend
    target.max_context = target.kv_tokens = 20_000
    simulation = Simulation(target, None, lookahead=8)
    monkeypatch.setattr(
        NgramIndex, "extend", lambda *given: slices.append((simulation.now, given[1])) or extend(*given)
    )
    assert rounds(simulation, Request((*count(1, LENGTH), *[99] * 10_000, 0), LENGTH)) <= LENGTH / 4
    at_once = [sum(len(tokens) for when, tokens in slices if when == moment) for moment, _ in slices]
    assert max(at_once) <= 2 * SLICE
