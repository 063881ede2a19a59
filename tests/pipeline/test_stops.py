"""An answer ends as in plain decoding, wherever in a proposal its end falls. The text of a count is "1, 2, 3, "."""

from dataclasses import replace

import pytest

from tests.support.markov import MarkovDecoder, count, counting, never_close
from tests.support.pipeline import CLASSICAL, joined, spell
from tests.support.simulation import Simulation
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import WAITS, Mode, SpeculationConfig

K = 4
WAYS = [SpeculationConfig(Mode.SD), *(SpeculationConfig(Mode.SSD, fallback=fallback) for fallback in WAITS)]
every_position = pytest.mark.parametrize("n", range(1, 2 * K + 3))


def outcome(request, **config):
    """The tokens, text and finish reason, which must not depend on the draft, the mode, the fallback or streaming."""
    request = replace(request, sampling=Sampling(logprobs=2))
    plain = Simulation(counting(), **config).run_one(replace(request, mode=Mode.AR))
    assert tuple(entry.top[0][0] for entry in plain.logprobs) == plain.tokens
    for draft in (counting(), never_close()):
        simulation = Simulation(counting(), draft, **config)
        variants = [replace(request, speculation=each, stream=on) for each in WAYS for on in (False, True)]
        for variant, chunks in zip(variants, simulation.run(*map(simulation.chunks, variants)), strict=True):
            assert replace(joined(chunks), stats=None) == replace(plain, stats=None)
            assert len(chunks) == (chunks[-1].stats.rounds if variant.stream else 1)
            assert all(len(chunk.logprobs) == len(chunk.tokens) for chunk in chunks)
            assert chunks[-1].stats.accepted < len(plain.tokens)
        assert {summary.output_tokens for summary in simulation.observer.summaries} == {len(plain.tokens)}
    return plain.tokens, plain.text, plain.finish_reason


@every_position
def test_an_end_token_or_a_stop_token_is_in_the_ids_and_not_in_the_text(n):
    expected = count(1, n), spell(count(1, n - 1)), "stop"
    assert outcome(Request((0,), 50), end_tokens=frozenset({n})) == expected
    assert outcome(Request((0,), n, stop_tokens=(n,), ignore_eos=True), end_tokens=frozenset({1})) == expected


@every_position
def test_max_tokens_is_exact(n):
    request = Request((0,), n, ignore_eos=True)
    assert outcome(request, end_tokens=frozenset({1})) == (count(1, n), spell(count(1, n)), "length")


@every_position
def test_the_answer_ends_with_the_token_that_completes_a_stop_string(n):
    text = spell(count(11, n + 1))
    for word in (f"{10 + n}, {11 + n}", f"{(10 + n) % 10}, {(11 + n) // 10}", f", {11 + n}, "):
        expected = count(11, n + 1), text[: text.index(word)], "stop"
        assert outcome(Request((10,), 50, stop_words=("never", word))) == expected


@pytest.mark.parametrize("lookahead", range(1, 9))
def test_a_stop_string_is_found_at_any_lookahead_and_only_in_the_answer(lookahead):
    request = Request(count(1, 5), 50, lookahead=lookahead, stop_words=("8, 9", "5, 6"), echo="1, 2, 3, 4, 5, ")
    assert outcome(request) == (count(6, 4), "1, 2, 3, 4, 5, 6, 7, ", "stop")


@every_position
def test_text_held_for_a_match_that_fails_is_released(n):
    stop_words = (f"{n}, {n + 1}, no",)
    assert outcome(Request((0,), 12, stop_words=stop_words))[1] == spell(count(1, 12))
    assert outcome(Request((0,), n, stop_words=stop_words))[1] == spell(count(1, n))
    assert outcome(Request((0,), 12, stop_words=stop_words, stop_tokens=(n + 1,)))[1] == spell(count(1, n))


def test_only_what_could_start_a_stop_string_is_held_back():
    simulation = Simulation(counting(), mode=Mode.AR)
    (chunks,) = simulation.run(simulation.chunks(Request((0,), 9, stop_words=("2, 3, no", " 6"), stream=True)))
    assert [chunk.text for chunk in chunks] == ["1,", " ", "", "2, 3, 4,", " 5,", ""]


@every_position
def test_a_stop_string_counts_only_after_min_tokens(n):
    assert outcome(Request((0,), 50, stop_words=(",",), min_tokens=n)) == (
        count(1, n + 1),
        spell(count(1, n + 1))[:-2],
        "stop",
    )
    assert outcome(Request((20,), 12, stop_words=(f"{20 + n},",), min_tokens=n))[2] == "length"


@every_position
@pytest.mark.parametrize("ending", [{"stop_tokens": (99,), "ignore_eos": True}, {}])
def test_an_end_is_banned_for_exactly_min_tokens(n, ending):
    eager = MarkovDecoder(counting().table)
    eager.table[:, 99] = 20
    simulation = Simulation(eager, MarkovDecoder(eager.table), end_tokens=frozenset({99}), **CLASSICAL)
    answer = simulation.generate((0, 0, 0), 50, min_tokens=n, **ending)
    assert (answer.tokens, answer.finish_reason) == ((*count(1, n), 99), "stop")
    assert answer.stats.accepted == answer.stats.drafted  # The draft knows of the ban too.
