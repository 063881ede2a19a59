"""Tokens that a grammar forces take no round and no draft step of their own, and never change the text.

The models cost nothing. In the tiny tokenizer, their twelve ids spell the signs from ! to the comma.
"""

import random
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.forgetting import ForgettingDecoder
from tests.support.pipeline import CLASSICAL
from tests.support.simulation import VOCAB, Simulation, checksum_decoder
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.masks import GrammarMatcher
from triton_ssd.sampling.settings import Acceptance, ProcessorSettings, Sampling
from triton_ssd.speculation.config import Mode, ProposalShape, SpeculationConfig
from triton_ssd.speculation.messages import sequence_places
from triton_ssd.speculation.paths import MAX_LOOKAHEAD, chain

END, PROMPT = 0, (5, 6, 7)
OFF = SpeculationConfig(fast_forward=False)
MODES = [Mode.SD, Mode.SSD, Mode.AUTO]


def form(*lengths):
    """Before each run of fixed tokens, the model has one choice."""
    draw = random.Random(0)
    runs = ("".join(draw.choices("$%&'()*+,", k=length)) for length in lengths)
    return "start: " + " ".join(f'/[$%&]/ "{run}"' for run in runs)


def request(grammar, temperature=0.0, **options):
    return Request(PROMPT, 140, Sampling(temperature, seed=3, processors=ProcessorSettings(grammar=grammar)), **options)


@pytest.fixture(scope="module")
def grammars(tiny):
    return grammars_for(tiny() / "tokenizer.json")


@pytest.fixture(scope="module")
def simulate(grammars):
    def make(target=None, draft=None, **options):
        defaults = {"grammars": grammars, "end_tokens": frozenset({END}), "long_match": 0}
        return Simulation(target or checksum_decoder(), draft, **defaults | options)

    return make


@pytest.mark.parametrize("proposal", ProposalShape)
@pytest.mark.parametrize("mode", MODES)
def test_without_a_draft_a_run_takes_one_round_whatever_the_lookahead(simulate, mode, proposal):
    simulation, grammar = simulate(mode=mode, proposal=proposal, lookahead=2), form(9, 20, 1)
    fast, slow = (simulation.run_one(request(grammar, **way)) for way in ({}, {"speculation": OFF}))
    assert (fast.tokens, fast.stats.rounds, slow.stats.rounds) == (slow.tokens, 4, 34)


def test_ar_stays_plain_decoding(simulate):
    simulation = simulate(draft=checksum_decoder(), mode=Mode.AR)
    assert simulation.run_one(request(form(9))).stats.rounds == 11
    assert not any(simulation.proposals)


def test_auto_proposes_them_while_it_leaves_a_useless_draft_idle_and_rows_are_dear(simulate):
    simulation = simulate(draft=checksum_decoder(wrong_every=1), mode=Mode.AUTO)
    simulation.step_seconds = 5
    simulation.seconds = lambda role, call: (
        5 if role == "draft" else 1 + sum(len(path) for proposal in call.proposals for path in proposal)
    )
    stats = simulation.warmed_up(ignore_eos=True).run_one(request(form(9, 9))).stats
    assert (stats.choice.split()[0], stats.rounds) == ("ar", 3)


@pytest.mark.parametrize(
    ("options", "deepest"),
    [({}, MAX_LOOKAHEAD), ({"max_lookahead": 7}, 7), (CLASSICAL, 4)],
    ids=["any engine", "a fixed lookahead", "a classical chain"],
)
def test_a_long_run_is_cut_to_what_the_target_verifies(simulate, options, deepest):
    simulation = simulate(**options)
    simulation.run_one(request(form(100)))
    assert [len(chain(each)) for each in simulation.proposals[:3]] == [deepest] * 3


def test_lookup_goes_on_after_them_and_matches_the_text_with_them(simulate):
    """The first token alone is too short a match."""
    simulation, earlier = simulate(long_match=2), (3, 4, 5, 6, 9, 8, 7, 1)
    simulation.run_one(replace(request('start: "$%&\'" /[(-,]+/'), prompt=earlier))
    assert chain(simulation.proposals[0])[:5] == (4, 5, 6, 9, 8)


def test_the_draft_skips_them_also_further_down(simulate):
    def run(**way):
        simulation = simulate(draft=checksum_decoder(), mode=Mode.SD, lookahead=32, **way)
        draft, steps = simulation.draft, []
        simulation.draft = lambda call: steps.append((reply := draft(call)).result.steps) or reply
        return simulation.run_one(request(form(6, 6, 6, 6, 6))), sum(steps)

    (fast, few), (slow, many) = (run(**CLASSICAL, fast_forward=each) for each in (True, False))
    assert fast.tokens == slow.tokens
    assert fast.stats.rounds <= slow.stats.rounds
    assert few < 15 < 30 <= many


@pytest.mark.parametrize("acceptance", Acceptance)
@pytest.mark.parametrize("mode", MODES)
def test_a_weak_draft_takes_fewer_rounds_with_them(simulate, mode, acceptance):
    options = {"mode": mode, "acceptance": acceptance, "lookahead": 2}
    fast, slow = (
        simulate(draft=checksum_decoder(wrong_every=1), **options).run_one(request(form(9, 9, 9), 1.0, **way))
        for way in ({}, {"speculation": OFF})
    )
    assert len(fast.tokens) == len(slow.tokens) == 31
    assert fast.stats.rounds <= 4 < 11 <= slow.stats.rounds


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("hint", [(), (4,), (3, 3, 3), (END, 5), (VOCAB + 7, 4), (4,) * 200])
def test_a_wrong_hint_or_none_changes_no_token(simulate, mode, hint):
    simulation, asked = simulate(draft=checksum_decoder(wrong_every=3), long_match=2), request(form(3, 0, 8, 2), 1.0)
    expected, target, calls = simulation.run_one(replace(asked, mode=Mode.AR)).tokens, simulation.target, count()

    def misleading(call):
        reply = target(call)
        wrong = (replace(each, outcome=replace(each.outcome, forced=hint)) for each in reply.verdicts)
        return replace(reply, verdicts=tuple(wrong)) if next(calls) % 3 else reply

    simulation.target = misleading
    assert simulation.run_one(replace(asked, mode=mode)).tokens == expected


def stores(kv_tokens, forgets, **options):
    if not forgets:
        return checksum_decoder(kv_tokens, **options)
    return ForgettingDecoder(StoreSizes(kv_tokens + 16, 2 * sequence_places(5, 4) + 16, 0, 16, 0), 5, **options)


@settings(max_examples=25, deadline=None, derandomize=True)
@example([[40, 40], [40, 40]], Mode.SD, None, True)  # A deep round would leave too few places for the next.
@example([[40], [0, 0]], Mode.SSD, 40, False)  # The draft has no room for a whole run.
@given(
    st.lists(st.lists(st.sampled_from([0, 1, 5, 40]), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from(MODES),
    st.sampled_from([None, 40, 400]),
    st.booleans(),
)
def test_in_small_stores_a_batch_gets_the_plain_texts_and_no_more_than_fits(simulate, runs, mode, draft_kv, forgets):
    target, draft = stores(150, forgets), draft_kv and stores(draft_kv, forgets, wrong_every=3)
    simulation = simulate(target, draft, prefill_chunk=16, long_match=2)
    plain, fast = (
        simulation.run(*(simulation.answer(request(form(*each), 1.0, mode=way)) for each in runs))
        for way in (Mode.AR, mode)
    )
    assert [each.tokens for each in fast] == [each.tokens for each in plain]
    assert not any(each.pool.overflows for each in (target, draft) if each)


@pytest.mark.parametrize(
    ("grammar", "suffix", "forced"),
    [
        ('start: "$" <[200]> "%" /[a-z]/', (), (3, 200, 4)),
        ('start: /[$%]/ "&&"', (), ()),
        ('start: /[$%]/ "&&"', (4,), (5, 5)),
        ('start: /[$%]/ "&&"', (5,), ()),
        ('start: "$"', (3,), ()),
        ('start: "$%!$"', (), (3, 4)),
        ('start: <[200]> "$"\n%llguidance {"no_forcing": true}', (), (200,)),
    ],
)
def test_a_matcher_tells_of_text_and_markers_up_to_a_choice_or_an_end(grammars, grammar, suffix, forced):
    assert GrammarMatcher(grammars, grammar, (END,), grammars.size).forced(suffix) == forced
