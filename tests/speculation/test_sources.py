"""How suggestions are merged, what the target's picks teach, and the guesses."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.rules import Rule
from triton_ssd.sampling.settings import Sampling
from triton_ssd.sampling.token_noise import token_noise
from triton_ssd.speculation import guesses as guesses_module
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.paths import Bounds
from triton_ssd.speculation.sources import DRAFT, DRAFT_PRIOR, EXACT, Calibration, Pick, Suggestion, Weights
from triton_ssd.speculation.tree import Tree

shares = st.floats(0, 1)
candidates = st.dictionaries(st.integers(0, 5), st.floats(0.01, 0.16), min_size=1)
suggestions = st.builds(Suggestion, st.sampled_from("abc"), candidates, st.builds(Weights, shares, shares, shares))


def test_a_later_suggestion_takes_its_share_and_the_earlier_ones_divide_the_rest():
    first, second = Suggestion("a", {1: 0.6, 2: 0.2}, EXACT), Suggestion("b", {2: 1.0}, Weights(0.5, 0, 0))
    merged = Calibration().merge([first, second])
    assert (list(merged), merged) == ([2, 1], pytest.approx({2: 0.6, 1: 0.3}))


@given(st.lists(st.tuples(st.lists(suggestions, max_size=3), st.integers(0, 6)), max_size=20))
def test_whatever_was_learnt_every_suggested_token_gets_a_probability(picks):
    calibration = Calibration()
    for suggested, picked in picks:
        calibration = calibration.learn([Pick(picked, suggested)])
        merged = calibration.merge(suggested)
        assert merged.keys() == {token for each in suggested for token in each.candidates}
        assert all(0 <= probability <= 1 + 1e-9 for probability in merged.values())
    assert not Calibration().weights


@pytest.mark.parametrize(("picked", "expected"), [(1, (1, 0)), (2, (0, 0.19)), (9, (0, 0))])
def test_an_unsure_draft_is_trusted_as_far_as_it_has_been_right(picked, expected):
    calibration, suggested = Calibration(), [Suggestion(DRAFT, {1: 0.2, 2: 0.19}, DRAFT_PRIOR)]
    for _ in range(1000):
        calibration = calibration.learn([Pick(picked, suggested)])
    assert tuple(calibration.merge(suggested).values()) == pytest.approx(expected, abs=0.06)


def test_each_kind_learns_how_often_it_holds_and_an_exact_one_nothing():
    calibration, random = Calibration(), np.random.default_rng(0)
    rates = {"often": 0.9, "rarely": 0.2}
    for kind in [*rates] * 500:
        picked = 1 if random.random() < rates[kind] else 2
        calibration = calibration.learn([Pick(picked, [Suggestion(kind, {1: 1.0}, Weights(0.5, 0, 0))])])
        calibration = calibration.learn([Pick(picked, [Suggestion("exact", {1: 1.0}, EXACT)])])
    assert {kind: weights.certain for kind, weights in calibration.weights.items()} == pytest.approx(rates, abs=0.1)


def guessed(guesses, path):
    suggestion = guesses.suggest(path, None)
    return suggestion and suggestion.candidates


def test_a_guess_is_what_the_draft_said_after_the_most_of_the_same_last_tokens():
    guesses = Guesses(Sampling()).after((7, 8, 1))
    guesses.remember({(2, 3): Expansion({4: 0.9}), (9, 3): Expansion({5: 0.9})})
    later = guesses.after((6, 6, 6, 1))
    assert [guessed(later, path) for path in [(2, 3), (0, 3), (3, 0)]] == [{4: 0.9}, {5: 0.9}, None]


def test_nothing_is_guessed_from_a_forced_token_or_where_the_draft_has_run():
    tree = Tree({}, guesses=Guesses(Sampling()).after((1,)))
    tree = tree.add({(): Expansion({2: 0.9}), (2,): Expansion({1: 0.9}), (2, 1): Expansion({3: 1.0}, forced=True)})
    tree = tree.add({(2, 1, 3): Expansion({1: 0.9})})
    paths = [node.path for node in tree.best_first(Bounds(5))]
    assert paths[-1] == (2, 1, 3, 1, 2)
    assert len(paths) == 6


def test_the_table_stays_bounded_and_keeps_the_latest():
    guesses = Guesses(Sampling())
    for token in range(3 * guesses_module._MOST_KEYS):
        guesses.remember({(token,): Expansion({0: 1.0})})
    assert len(guesses._table) <= guesses_module._MOST_KEYS
    assert (guessed(guesses, (0,)), guessed(guesses, (token,))) == (None, {0: 1.0})


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**21), st.integers(0, 99))
def test_one_tokens_noise_is_that_of_the_whole_vocabulary(seed, position, token):
    assert math.isclose(token_noise(seed, position, token), gumbel_noise(seed, position, 100)[token], abs_tol=1e-12)


@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([0.3, 1.0]))
def test_a_guess_takes_the_noise_of_its_new_position(seed, later, temperature):
    """So where the draft's logits are the same again, the guess is what the draft will say."""
    sampling, logits = Sampling(temperature, seed=seed), np.array([0.0, 0.5, 0.2])
    before, after = (Rule(sampling).draft(logits, position, ()).candidates for position in (1, 1 + later))
    guesses = Guesses(sampling).after((5,))
    guesses.remember({(): Expansion(before)})
    guess = guessed(guesses, (5,) * later)
    if len(before) == len(after) == len(logits):
        assert (list(guess), guess) == (list(after), pytest.approx(after))
