"""Who runs, who waits and who is refused."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.markov import count, counting
from tests.support.simulation import Simulation, checksum_decoder
from triton_ssd.errors import RequestError, UnavailableError
from triton_ssd.pipeline import request as limits
from triton_ssd.pipeline.request import DEFAULT_MAX_TOKENS, Request
from triton_ssd.ranges import MAX_INT
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.paths import count_nodes


def prompt(index, length=20):
    return (index % 12, index // 12, *(position % 12 for position in range(length - 2)))


def solo(request):
    return Simulation(checksum_decoder()).run_one(replace(request, mode=Mode.AR)).tokens


@pytest.mark.parametrize("clients", [2, 8, 32])
def test_more_clients_than_places_all_get_their_solo_answers(clients):
    simulation = Simulation(checksum_decoder(), checksum_decoder(wrong_every=4), max_sequences=4)
    requests = [
        Request(prompt(index), 3 + 7 * index % 38, Sampling(index % 2, seed=index), [*Mode][index % 3], stream=True)
        for index in range(clients)
    ]
    streams = simulation.run(*map(simulation.chunks, requests))
    for request, chunks in zip(requests, streams, strict=True):
        assert sum((chunk.tokens for chunk in chunks), ()) == solo(request)
        assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert max(len(call.updates) for call in simulation.rounds) == min(clients, 4)


def test_a_long_request_is_untouched_by_those_that_come_and_go_under_its_label():
    simulation = Simulation(checksum_decoder(), checksum_decoder(wrong_every=4))
    long = Request(prompt(0), 200, label="same")
    others = [Request(prompt(0), 3 + index * 2, Sampling(1.0, seed=index), label="same") for index in range(18)]
    visits = (simulation.at(3 * index, simulation.answer(other)) for index, other in enumerate(others))
    answers = simulation.run(simulation.answer(long), *visits)
    assert [answer.tokens for answer in answers] == [solo(request) for request in (long, *others)]
    assert len({len(call.updates) for call in simulation.rounds}) > 2


def test_a_seed_gives_one_text_alone_in_a_crowd_and_with_a_slow_draft():
    request = Request(prompt(0), 48, Sampling(1.0, seed=42))
    simulation = Simulation(checksum_decoder(), checksum_decoder(wrong_every=4))
    answers = [simulation.run_one(request), simulation.run_one(request)]
    crowd = [Request(prompt(index), 30, Sampling(1.0, seed=index)) for index in range(7)]
    answers.append(simulation.run(*map(simulation.answer, (*crowd, request)))[-1])
    simulation.seconds = lambda role, call: 5 if role == "draft" else 1
    answers.append(simulation.run_one(request))
    assert {answer.tokens for answer in answers} == {solo(request)}


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
def test_a_crowd_costs_a_request_few_tokens_a_round_where_rows_are_free(mode):
    def tokens_a_round(concurrency):
        simulation = Simulation(checksum_decoder(), checksum_decoder(wrong_every=4), max_sequences=concurrency)
        answers = simulation.run(*(simulation.answer(Request(prompt(index), 30, mode=mode)) for index in range(8)))
        assert max(len(call.updates) for call in simulation.rounds) == concurrency
        return 8 * 30 / sum(answer.stats.rounds for answer in answers)

    alone = tokens_a_round(1)
    assert 2 < alone < 4
    assert tokens_a_round(4) > 0.75 * alone


def test_trees_take_only_the_kv_that_no_request_needs():
    def most_tokens(kv_tokens):
        simulation = Simulation(checksum_decoder(kv_tokens), checksum_decoder(wrong_every=4), long_match=0)
        simulation.run(*(simulation.answer(Request(prompt(index % 3), 15)) for index in range(12)))
        simulation.warmed_up(40)
        answers = simulation.run(*(simulation.answer(Request(prompt(index), 15)) for index in range(3)))
        assert not (simulation.overflows or any(answer.stats.preemptions for answer in answers))
        sizes = (
            [each.length for each in call.updates] + [*map(count_nodes, call.proposals)] for call in simulation.rounds
        )
        return max(map(sum, sizes))

    assert most_tokens(3 * 35) == 3 * 35 < most_tokens(1000)


def test_a_stream_keeps_moving_while_a_long_prompt_is_read():
    simulation = Simulation(counting(), counting(), prefill_chunk=10)
    stream, late = simulation.run(
        simulation.answer(Request((0,), 91)), simulation.at(3.5, simulation.answer(Request(count(0, 75), 11)))
    )
    assert (stream.tokens, late.tokens) == (count(1, 91), count(75, 11))
    shared = [call for call in simulation.rounds if len(call.updates) == 2]
    assert [count_nodes(call.proposals[1]) for call in shared] == [0] * 8 + [4, 4]  # The draft has read along.
    assert {after.updates[0].length - before.updates[0].length for before, after in pairwise(shared)} == {5}
    assert (late.stats.rounds, late.stats.cache_misses, stream.stats.cache_misses) == (3, 0, 0)


def test_a_second_turn_reuses_the_kv_of_the_first():
    simulation = Simulation(checksum_decoder(), checksum_decoder())
    first = simulation.generate(prompt(0, 50), 20)
    request = Request((*prompt(0, 50), *first.tokens, 1, 2, 3), 20)
    second = simulation.run_one(request)
    assert (first.stats.cached_tokens, second.stats.cached_tokens, second.tokens) == (0, 64, solo(request))


def test_requests_are_admitted_by_the_kv_they_need_now_and_the_youngest_gives_way():
    simulation = Simulation(checksum_decoder(200), checksum_decoder(200, wrong_every=4), prefill_chunk=16)
    requests = [
        Request(prompt(index), 150, Sampling(processors=ProcessorSettings(presence_penalty=1))) for index in range(5)
    ]
    results = simulation.run(*map(simulation.timed, requests))
    assert [answer.tokens for answer, _ in results] == [solo(request) for request in requests]
    assert len(simulation.rounds[0].updates) == 3  # though not even two fit at their full length
    preemptions = [answer.stats.preemptions for answer, _ in results]
    assert preemptions[0] == 0 < preemptions[1]
    assert all(times <= older for older, times in enumerate(preemptions))  # at most once for each that ends before it
    assert len(simulation.observer.events["preempted"]) == sum(preemptions)
    assert [ended for _, ended in results] == sorted(ended for _, ended in results)


def test_a_request_that_can_never_fit_is_refused_without_queueing():
    simulation = Simulation(checksum_decoder(100), max_sequences=1)
    too_long, exact = Request(prompt(0), 81), Request(prompt(0), 80)
    (first, _), (answer, _), (late, when) = simulation.run(
        simulation.timed(too_long), simulation.timed(exact), simulation.at(5, simulation.timed(too_long))
    )
    assert (answer.tokens, when) == (solo(exact), 5)
    for error in (first, late):
        with pytest.raises(RequestError, match=r"20 tokens and 81 of output .* holds 100; .*--kv-memory"):
            raise error


@pytest.mark.parametrize(
    ("kv_tokens", "context", "options", "length"),
    [
        (1000, 1000, {}, DEFAULT_MAX_TOKENS),
        (1000, 1000, {"min_tokens": 600}, 600),
        (100, 1000, {}, 80),
        (1000, 50, {}, 30),
        (50, 50, {"max_tokens": 9999}, 30),
    ],
)
def test_the_default_length_is_cut_to_fit_and_any_length_to_the_context(kv_tokens, context, options, length):
    answer = Simulation(checksum_decoder(kv_tokens, max_context=context)).generate(prompt(0), **options)
    assert (len(answer.tokens), answer.finish_reason) == (length, "length")


@pytest.mark.parametrize(("length", "min_tokens"), [(100, 0), (20, 81)])
def test_the_default_length_is_not_cut_below_what_a_request_needs(length, min_tokens):
    with pytest.raises(RequestError, match="can never fit"):
        Simulation(checksum_decoder(100)).generate(prompt(0, length), min_tokens=min_tokens)


@pytest.mark.parametrize("length", [0, 12])
def test_a_prompt_that_is_empty_or_leaves_no_room_is_refused_beside_others(length):
    simulation = Simulation(counting(), counting(), max_context=12)
    good, bad = simulation.run(*(simulation.answer(Request(each, 5)) for each in ((0,), count(0, length))))
    assert good.tokens == count(1, 5)
    with pytest.raises(RequestError, match=f"the prompt has {length} tokens; allowed are 1 to 11"):
        raise bad


def test_a_full_queue_refuses_at_once_and_a_cancel_makes_room():
    simulation = Simulation(counting(), max_sequences=2, max_queue=3)
    request = Request((0,), 20)
    *answers, (error, when), status, _, late = simulation.run(
        *(simulation.answer(request, ticket=str(index)) for index in range(5)),
        simulation.at(3, simulation.timed(request)),
        simulation.at(4, simulation.scheduler.status),
        simulation.at(5, lambda: simulation.scheduler.cancel("4")),
        simulation.at(5.1, simulation.answer(request)),
    )
    assert (type(error), "queue is full" in str(error), when) == (UnavailableError, True, 3)
    assert (status.running, status.waiting) == (2, 3)
    assert [answer.finish_reason for answer in (*answers, late)] == [*["length"] * 4, "cancelled", "length"]


def test_a_stopping_server_finishes_what_it_has_and_takes_no_more():
    simulation = Simulation(counting(), max_sequences=1)
    request = Request((0,), 20)
    running, queued, _, late = simulation.run(
        simulation.answer(request),
        simulation.answer(request),
        simulation.at(3, simulation.scheduler.stop_admission),
        simulation.at(4, simulation.answer(request)),
    )
    assert running.tokens == queued.tokens == count(1, 20)
    assert (type(late), str(late)) == (UnavailableError, "the server is stopping")


def test_giving_up_on_a_drain_stops_no_request():
    simulation = Simulation(counting())
    answer, drained = simulation.run(
        simulation.answer(Request((0,), 20)), simulation.at(1, asyncio.wait_for(simulation.scheduler.drain(), 2))
    )
    assert (answer.tokens, type(drained)) == (count(1, 20), TimeoutError)


def shaped(**fields):
    return {"sampling": Sampling(processors=ProcessorSettings(**fields))}


@pytest.mark.parametrize(
    ("fields", "most"),
    [
        (lambda n: {"max_tokens": n}, MAX_INT),
        (lambda n: {"min_tokens": n}, MAX_INT),
        (lambda n: {"lookahead": n}, 32),
        (lambda n: {"prompt": (1, n)}, MAX_INT),  # A larger id could not be packed, and would fail the round.
        (lambda n: {"stop_tokens": (n,)}, MAX_INT),
        (lambda n: shaped(logit_bias=((n, 1.0),)), MAX_INT),
        (lambda n: shaped(bad_words=((1, n),)), MAX_INT),
        (lambda n: {"stop_tokens": (1,) * n}, limits.MAX_STOP_TOKENS),
        (lambda n: {"stop_words": ("a",) * n}, 2 * limits.MAX_STOP_WORDS),
        (lambda n: {"stop_words": ("a" * n,)}, limits.MAX_STOP_WORD_CHARS),
        (lambda n: shaped(bad_words=((1,),) * n), limits.MAX_BAD_WORDS),
        (lambda n: shaped(bad_words=((1,) * n,)), limits.MAX_BAD_WORD_TOKENS),
        (lambda n: shaped(logit_bias=((1, 1.0),) * n), limits.MAX_BIASED_TOKENS),
        (lambda n: {"echo": "a" * n}, limits.MAX_ECHO_CHARS),
        (lambda n: {"label": "a" * n}, limits.MAX_LABEL_CHARS),
    ],
)
def test_a_request_bounds_its_own_fields(fields, most):
    Request(**{"prompt": (1,)} | fields(most))
    with pytest.raises(RequestError, match=f"must be from [01] to {most}"):
        Request(**{"prompt": (1,)} | fields(most + 1))


@pytest.mark.parametrize(
    "fields", [{"max_tokens": -1}, {"min_tokens": -1}, {"lookahead": 0}, {"prompt": (-1,)}, {"stop_words": ("",)}]
)
def test_a_request_bounds_them_from_below_too(fields):
    with pytest.raises(RequestError, match="must be from"):
        Request(**{"prompt": (1,)} | fields)
