"""Each control has its effect, on models that count, and none changes the text."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from tests.support.markov import MarkovDecoder, count, counting, never_close
from tests.support.pipeline import CLASSICAL
from tests.support.simulation import Simulation, checksum_decoder
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Eviction, Fallback, Mode, ProposalShape, SpeculationConfig, Spread

SEEN_BEFORE = (*count(0, 40), 0, 1, 2)  # The answer, 3, 4, 5 and so on, is in this prompt.


def unsure_after(*tokens):
    """Counts, and after these tokens has four rivals that are almost as likely."""
    table = 20 * np.roll(np.eye(100), 1, axis=1)
    table[list(tokens), 90:94] = 19.9
    return MarkovDecoder(table)


def vague():
    """Counts, with the following numbers as ever less likely rivals."""
    return MarkovDecoder(sum(np.roll(np.eye(100), step, axis=1) * (10 - step / 2) for step in range(1, 12)))


def depths(simulation):
    return [max(map(len, proposal), default=0) for proposal in simulation.proposals]


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
@pytest.mark.parametrize("lookahead", [1, 7, 12])
def test_the_lookahead_is_the_greatest_depth(mode, lookahead):
    simulation = Simulation(counting(), counting(), mode=mode, lookahead=lookahead)
    simulation.generate((0,), 99)
    assert max(depths(simulation)) == lookahead


def test_a_chain_with_a_confidence_of_0_has_a_fixed_lookahead_whatever_it_costs():
    simulation = Simulation(counting(), never_close(), mode=Mode.SD, lookahead=9, **CLASSICAL)
    simulation.step_seconds = 5
    simulation.generate((0,), 40)
    assert depths(simulation)[:30] == [9] * 30


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
def test_the_confidence_is_the_least_score(mode):
    simulation = Simulation(counting(), unsure_after(3, 15), mode=mode, lookahead=8, confidence=0.5)
    simulation.warmed_up(ignore_eos=True)
    assert simulation.generate((0,), 30).tokens == count(1, 30)
    assert simulation.proposals[:3] == [(count(2, 2),), (count(5, 8),), ((14, 15),)]


def test_a_tree_forks_where_the_draft_is_unsure_and_a_chain_does_not():
    tree, chain = (
        Simulation(counting(), unsure_after(3), proposal=shape).warmed_up(ignore_eos=True) for shape in ProposalShape
    )
    for simulation in (tree, chain):
        simulation.generate((0,), 30)
    assert {path[:3] for path in tree.proposals[0]} == {(2, 3, token) for token in (4, 90, 91, 92, 93)}
    assert chain.proposals[0] == (count(2, 4),)


@pytest.mark.parametrize("spread", [Spread.GEOMETRIC, Spread.UNIFORM])
def test_the_papers_spreads_do_not_look_at_the_drafts_probabilities(spread):
    flatter = vague()
    flatter.table *= 0.9
    first, second = (Simulation(counting(), draft, spread=spread) for draft in (vague(), flatter))
    assert first.generate((0,), 40).tokens == second.generate((0,), 40).tokens
    assert first.proposals == second.proposals
    assert max(map(len, first.proposals)) > 1


def rows_by_sequence(simulation, draft, starts=(0, 50)):
    """In each step of the draft."""
    logits, steps = draft.logits, []
    draft.logits = lambda queries: steps.append(Counter(each.context.tokens[0] for each in queries)) or logits(queries)
    answers = simulation.run(*(simulation.answer(Request((start,), 40)) for start in starts))
    assert [answer.tokens for answer in answers] == [count(start + 1, 40) for start in starts]
    return [step for step in steps if step]


def test_branches_bounds_a_step_for_one_request_and_the_capacity_for_all():
    simulation = Simulation(counting(), draft := vague(), branches=4, cache_capacity=6)
    steps = rows_by_sequence(simulation, draft)
    assert (max(max(step.values()) for step in steps), max(step.total() for step in steps)) == (4, 6)
    assert (2,) in simulation.observer.events["crowded_out"]


def test_lru_leaves_the_sequence_that_has_not_hit_only_what_the_other_cannot_use():
    def share_of_the_unlucky(eviction):
        draft = vague()
        draft.table[50:] = np.roll(vague().table, 30, axis=1)[50:]
        simulation = Simulation(counting(), draft, cache_capacity=6, cache_eviction=eviction, fallback=Fallback.AR)
        steps = [step for step in rows_by_sequence(simulation, draft) if step[0]][20:]
        return sum(step[50] for step in steps) / sum(step.total() for step in steps)

    assert share_of_the_unlucky(Eviction.LRU) < 0.1 < 0.2 < share_of_the_unlucky(Eviction.PROBABILITY)


@pytest.mark.parametrize(
    ("fallback", "first", "steps"),
    [
        (Fallback.REDRAFT, ((53, 3, 53, 3),), {4}),
        (Fallback.SHORT, ((53, 3),), {2}),
        (Fallback.NGRAM, (count(4, 4),), set()),
        (Fallback.AR, (), set()),
    ],
)
def test_each_fallback_waits_and_proposes_in_its_own_way(fallback, first, steps):
    simulation = Simulation(counting(), never_close(), fallback=fallback, long_match=0, guesses=False)
    assert simulation.generate(SEEN_BEFORE, 20).tokens == count(3, 20)
    assert simulation.proposals[0] == first
    assert {each.budget.steps for each in simulation.draft_requests(target_idle=True)[:1]} == steps
    assert simulation.observer.events["fell_back"][0] == (fallback,)


@pytest.mark.parametrize("fallback", [Fallback.NGRAM, Fallback.AR])
def test_the_round_after_an_instant_fallback_hits(fallback):
    draft = counting()
    draft.table[2] = never_close().table[2]
    simulation = Simulation(counting(), draft, fallback=fallback, long_match=0)
    stats = simulation.generate(SEEN_BEFORE, 30).stats
    assert (simulation.draft_requests(True), stats.cache_misses, len(simulation.observer.events["fell_back"])) == (
        [],
        0,
        1,
    )
    assert stats.cache_hits >= 4


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
def test_a_long_match_adds_nodes_and_a_shorter_one_does_not(mode):
    simulation = Simulation(counting(), never_close(), mode=mode, long_match=6)
    assert simulation.generate(SEEN_BEFORE, 20).tokens == count(3, 20)
    assert [matched for *_, matched in simulation.observer.events["proposed"][:4]] == [False, False, True, True]


def test_a_request_overrides_the_servers_controls_for_itself_alone():
    simulation = Simulation(counting(), never_close(), long_match=0)
    own = Request(SEEN_BEFORE, 21, speculation=SpeculationConfig(long_match=2))
    answers = simulation.run(simulation.answer(own), simulation.answer(Request(SEEN_BEFORE, 21)))
    assert [answer.stats.accepted > 0 for answer in answers] == [True, False]


@pytest.mark.parametrize(
    "wrong", [{"branches": 0}, {"confidence": float("nan")}, {"long_match": 17}, {"lookahead": 33}]
)
def test_a_control_out_of_range_is_refused_by_name(wrong):
    with pytest.raises(RequestError, match=f"{next(iter(wrong))} must be from"):
        SpeculationConfig(**wrong)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, top_k=5, seed=3)])
def test_no_mix_of_controls_changes_the_text(sampling):
    simulation = Simulation(checksum_decoder(), checksum_decoder(wrong_every=3), lookahead=None, cache_capacity=20)
    mixes = product([Mode.AUTO, Mode.SSD], [None, 0.3], Spread, Fallback, [None, 0], ProposalShape)
    controls = [SpeculationConfig(mode, None, confidence, None, *rest) for mode, confidence, *rest in mixes]
    requests = [Request((1, 2, 3), 12, sampling, speculation=each) for each in (SpeculationConfig(Mode.AR), *controls)]
    plain, *others = simulation.run(*map(simulation.answer, requests))
    assert {answer.tokens for answer in others} == {plain.tokens}
    assert not simulation.overlaps
    assert simulation.scheduler.status().draft_kv.in_use == 0


@pytest.mark.parametrize(
    ("controls", "guesses"),
    [
        ({}, True),
        ({"fallback": Fallback.REDRAFT}, True),
        ({"guesses": False}, False),
        ({"fallback": Fallback.NGRAM}, False),
        ({"spread": Spread.GEOMETRIC}, False),
        (CLASSICAL, False),
    ],
)
def test_a_step_adds_several_levels_unless_the_controls_rule_guesses_out(controls, guesses):
    """The text goes round five tokens, so the draft has soon said all that it will say."""
    draft, depths_in_a_step = counting(5), []
    logits = draft.logits
    draft.logits = lambda queries: depths_in_a_step.append(longest_line(queries)) or logits(queries)
    simulation = Simulation(counting(5), draft, **{"long_match": 0, "lookahead": 8} | controls)
    assert simulation.generate((0,), 60).tokens == (1, 2, 3, 4, 0) * 12
    assert (max(depths_in_a_step) > 2) == guesses


def longest_line(queries):
    """Of rows that are each the parent of the next."""
    paths = {query.suffix for query in queries}
    return max(sum(path[:depth] in paths for depth in range(len(path) + 1)) for path in paths)


def test_lookup_may_suggest_a_token_that_the_draft_lacks():
    simulation = Simulation(counting(), counting(50), lookahead=8)
    assert simulation.generate((*count(40, 30), 40, 41), 25).tokens == count(42, 25)
    assert not simulation.scheduler.status().draft_down


@pytest.mark.parametrize("kv_tokens", [44, 48, 56, 70])
def test_suggested_rows_fit_in_a_tight_store(kv_tokens):
    draft = checksum_decoder(kv_tokens, wrong_every=5)
    simulation = Simulation(checksum_decoder(), draft, lookahead=16)
    simulation.generate((1, 2, 3) * 6, 24)
    assert not draft.pool.overflows


def test_without_a_lookahead_a_proposal_goes_as_deep_as_the_target_can_verify():
    deep, fixed = (Simulation(counting(), counting(), lookahead=None, **own) for own in ({}, {"max_lookahead": 16}))
    for simulation in (deep, fixed):
        simulation.generate((*count(0, 100), 0), 150)
    assert (max(depths(deep)), max(depths(fixed))) == (32, 16)
