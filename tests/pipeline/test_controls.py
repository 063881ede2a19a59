"""Each control has its effect, on models that count, and none changes the text."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from tests.support.markov import MarkovDecoder, count, counting, never_close
from tests.support.simulation import Simulation, checksum_decoder
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.cache import Eviction
from triton_ssd.speculation.controls import Controls
from triton_ssd.speculation.fallback import Fallback
from triton_ssd.speculation.messages import Mode
from triton_ssd.speculation.spread import Spread

SEEN_BEFORE = (*count(0, 40), 0, 1, 2)  # The answer, 3, 4, 5 and so on, is in this prompt.


def proposals(simulation):
    return [call.proposals[0] for call in simulation.rounds[1:]]


def branch_calls(simulation):
    return [call for call in simulation.calls["draft"] if not call.target_idle and all(s.tokens for s in call.stems)]


def waits(simulation):
    return sum(call.target_idle and bool(call.stems) for call in simulation.calls["draft"])


def unsure_after(*tokens):
    """Counts, and after these tokens has four rivals that are almost as likely."""
    table = 20 * np.roll(np.eye(100), 1, axis=1)
    table[list(tokens), 90:94] = 19.9
    return MarkovDecoder(table)


def vague():
    """Counts, with the following numbers as ever less likely rivals."""
    return MarkovDecoder(sum(np.roll(np.eye(100), step, axis=1) * (10 - step / 2) for step in range(1, 12)))


@pytest.mark.parametrize("lookahead", [1, 7, 32])
def test_a_fixed_lookahead_is_the_length_of_each_proposal(lookahead):
    simulation = Simulation(counting(), unsure_after(3), lookahead=lookahead)
    simulation.generate((0,), 90)
    assert {len(proposal) for proposal in proposals(simulation)[:2]} == {lookahead}


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(Mode.SD, [count(2, 3), count(6, 8), (15, 16)]), (Mode.SSD, [count(2, 2), count(5, 8), (14, 15)])],
)
def test_an_adaptive_lookahead_ends_where_the_draft_grows_unsure(mode, expected):
    simulation = Simulation(counting(), unsure_after(3, 15), mode=mode, lookahead=8, confidence=0.5)
    assert simulation.generate((0,), 30).tokens == count(1, 30)
    assert proposals(simulation)[:3] == expected


@pytest.mark.parametrize(
    ("spread", "expected"), [(Spread.UNIFORM, [2, 2, 2, 2, 2]), (Spread.GEOMETRIC, [2, 2, 2, 1, 3])]
)
def test_the_papers_spreads_fix_the_branches_at_each_position(spread, expected):
    simulation = Simulation(counting(), vague(), branches=10, spread=spread)
    simulation.generate((0,), 30)
    by_position = Counter(len(stem.tokens) - 1 for stem in branch_calls(simulation)[0].stems)
    assert [by_position[accepted] for accepted in range(5)] == expected


def test_the_geometric_spread_follows_the_measured_acceptance():
    simulation = Simulation(counting(), vague(), branches=10, spread=Spread.GEOMETRIC)
    simulation.generate((0,), 90)
    first, last = ([len(stem.tokens) for stem in branch_calls(simulation)[index].stems] for index in (0, -3))
    assert (first.count(5), last.count(5)) == (3, 6)  # All was accepted, and that is as many candidates as there are.


def test_best_first_spends_the_branches_where_the_draft_is_unsure():
    simulation = Simulation(counting(), unsure_after(3), branches=5)
    simulation.generate((0,), 30)
    stems = {stem.tokens for stem in branch_calls(simulation)[0].stems}
    assert stems == {count(2, 5), *((2, 3, rival) for rival in range(90, 94))}


def shares(eviction):
    """Of 6 places, in a late round, for a sequence that hits and for one that never does. Each wants 5."""
    draft = vague()
    draft.table[50:] = np.roll(vague().table, 30, axis=1)[50:]
    simulation = Simulation(counting(), draft, branches=5, cache_capacity=6, cache_eviction=eviction)
    answers = simulation.run(*(simulation.answer(Request((start,), 40)) for start in (0, 50)))
    assert [answer.tokens for answer in answers] == [count(1, 40), count(51, 40)]
    assert max(len(call.stems) for call in branch_calls(simulation)) == 6
    assert (4,) in simulation.observer.events["crowded_out"]
    call = branch_calls(simulation)[4]
    return [sum(stem.sequence == update.sequence for stem in call.stems) for update in call.updates]


def test_lru_evicts_the_branches_of_the_sequence_that_has_not_hit():
    assert shares(Eviction.LRU) == [5, 1]


def test_probability_evicts_the_unlikely_branches_of_whichever_sequence():
    assert shares(Eviction.PROBABILITY) == [1, 5]  # One branch is all that the first sequence needs.


@pytest.mark.parametrize(
    ("fallback", "first", "waited"),
    [
        (Fallback.REDRAFT, (53, 3, 53, 3), True),
        (Fallback.SHORT, (53, 3), True),
        (Fallback.NGRAM, count(4, 4), False),
        (Fallback.AR, (), False),
    ],
)
def test_each_fallback_makes_its_own_proposal(fallback, first, waited):
    simulation = Simulation(counting(), never_close(), fallback=fallback)
    assert simulation.generate(SEEN_BEFORE, 20).tokens == count(3, 20)
    assert proposals(simulation)[0] == first
    assert bool(waits(simulation)) == waited
    assert simulation.observer.events["fell_back"][0] == (fallback,)


@pytest.mark.parametrize("fallback", [Fallback.NGRAM, Fallback.AR])
def test_an_instant_proposal_is_scored_so_that_the_next_round_hits(fallback):
    simulation = Simulation(counting(), counting(), fallback=fallback)
    stats = simulation.generate(SEEN_BEFORE, 30).stats
    assert (waits(simulation), stats.cache_misses, len(simulation.observer.events["fell_back"])) == (0, 0, 1)
    assert stats.cache_hits >= 4


def test_a_scoring_pass_that_outlasts_the_verification_costs_only_time():
    simulation = Simulation(counting(), counting(), fallback=Fallback.NGRAM)
    simulation.seconds = lambda role, call: {"target": 1.0, "draft": 1.5}[role]
    assert simulation.generate(SEEN_BEFORE, 30).tokens == count(3, 30)
    assert not simulation.overlaps


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
def test_a_long_match_replaces_the_drafts_proposal_and_a_shorter_one_does_not(mode):
    simulation = Simulation(counting(), never_close(), mode=mode, long_match=6)
    assert simulation.generate(SEEN_BEFORE, 20).tokens == count(3, 20)
    assert proposals(simulation)[1:4] == [(54, 4, 54, 4), count(6, 4), count(11, 4)]


def test_a_request_overrides_the_servers_controls_for_itself_alone():
    simulation = Simulation(counting(), never_close())
    own = Request(SEEN_BEFORE, 21, speculation=Controls(fallback=Fallback.NGRAM))
    answers = simulation.run(simulation.answer(own), simulation.answer(Request(SEEN_BEFORE, 21)))
    assert [answer.stats.accepted for answer in answers] == [16, 0]


@pytest.mark.parametrize(
    "wrong", [{"branches": 0}, {"confidence": float("nan")}, {"long_match": 17}, {"lookahead": 33}]
)
def test_a_control_out_of_range_is_refused_by_name(wrong):
    with pytest.raises(RequestError, match=f"{next(iter(wrong))} must be from"):
        Controls(**wrong)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, top_k=5, seed=3)])
def test_no_mix_of_controls_changes_the_text(sampling):
    simulation = Simulation(checksum_decoder(), checksum_decoder(wrong_every=3), lookahead=None, cache_capacity=20)
    mixes = product([Mode.AUTO, Mode.SSD], [None, 0.3], Spread, Fallback, [None, 3])
    controls = [Controls(mode, None, confidence, None, *rest) for mode, confidence, *rest in mixes]
    requests = [Request((1, 2, 3), 24, sampling, speculation=each) for each in (Controls(Mode.AR), *controls)]
    plain, *others = simulation.run(*map(simulation.answer, requests))
    assert {answer.tokens for answer in others} == {plain.tokens}
    assert not simulation.overlaps
    assert simulation.scheduler.status().draft_kv.in_use == 0
