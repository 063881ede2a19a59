import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.ranking import rank_tokens
from triton_ssd.errors import RequestError
from triton_ssd.sampling.acceptance import accept
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.sampler import allowed_tokens, pick_and_rank, pick_token
from triton_ssd.sampling.settings import Sampling

GREEDY = Sampling()


def rows_picking(*tokens):
    return np.eye(10, dtype=np.float32)[list(tokens)]


@pytest.mark.parametrize(
    "given", [{}, {"seed": 3}, {"temperature": 0, "top_k": 5}, {"top_k": 1}, {"top_p": 0}, {"top_k": -1, "top_p": 1}]
)
def test_these_requests_are_greedy(given):
    assert Sampling.from_request(**given) == GREEDY


@pytest.mark.parametrize("given", [{"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.1}])
def test_a_cut_alone_samples_at_temperature_one(given):
    assert Sampling.from_request(**given, seed=0) == Sampling(temperature=1, **given)


def test_an_unseeded_request_draws_a_fresh_seed():
    assert Sampling.from_request(1.0).seed != Sampling.from_request(1.0).seed


@pytest.mark.parametrize("given", [{"temperature": float("nan")}, {"top_k": -5}, {"top_p": 2}, {"seed": -1}])
def test_settings_out_of_range_cannot_be_built(given):
    with pytest.raises(RequestError):
        Sampling(**given)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.3), (0, 0.95), (40, 0.8), (10_000, 0.5), (0, 1e-9)])
@pytest.mark.parametrize(("temperature", "min_p"), [(0.3, 0), (1.0, 0), (4.0, 0), (0.5, 0.01), (2.0, 0.3), (1.0, 1)])
def test_cuts_keep_the_tokens_that_transformers_keeps(temperature, top_k, top_p, min_p):
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 500), TopPLogitsWarper(top_p)]
    warpers.append(MinPLogitsWarper(min_p))
    for logits in np.random.default_rng(0).normal(0, 3, (20, 500)).astype(np.float32):
        scores = torch.from_numpy(logits).double()[None]
        for warper in warpers:
            scores = warper(None, scores)
        kept = allowed_tokens(logits, Sampling(temperature, top_k, top_p, min_p=min_p))
        assert sorted(kept) == np.flatnonzero(scores[0].isfinite()).tolist()


def test_noise_is_gumbel_along_seeds_positions_and_tokens():
    along_tokens = gumbel_noise(1, 1, 20_000)
    along_positions = np.array([gumbel_noise(1, position, 1)[0] for position in range(5000)])
    along_seeds = np.array([gumbel_noise(seed, 1, 1)[0] for seed in range(5000)])
    for noise in (along_tokens, along_positions, along_seeds):
        assert stats.kstest(noise, "gumbel_r").pvalue > 0.001
        assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.05


def test_noise_ignores_how_far_the_vocabulary_is_padded():
    assert np.array_equal(gumbel_noise(2**64 - 1, 7, 300)[:256], gumbel_noise(2**64 - 1, 7, 256))


def test_noise_is_splitmix64_so_that_a_seed_keeps_its_text():
    def splitmix64(state, index):
        bits = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    uniform = ((splitmix64(splitmix64(splitmix64(42, 0), 9), 3) >> 12) + 0.5) / 2**52
    assert gumbel_noise(42, 9, 4)[3] == pytest.approx(-np.log(-np.log(uniform)), rel=1e-12)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1.0, top_p=0.5)])
@pytest.mark.parametrize("row", [[0, np.nan, 5], [-np.inf] * 3, [0, np.inf, 1]])
def test_an_unusable_row_picks_nothing(row, sampling):
    assert pick_token(np.array(row, np.float32), sampling, 0) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-38, 1e-320])
def test_a_tiny_temperature_is_as_good_as_greedy(temperature):
    assert pick_token(np.array([1, 30, 2], np.float32), Sampling(temperature, top_p=0.9), 0) == 1


def test_ranking_starts_with_the_pick_and_leaves_out_what_was_cut_or_is_too_unlikely():
    logits = np.log(np.array([0.1, 0.6, 1e-5, 0.3], np.float32))
    assert list(rank_tokens(logits, GREEDY, 0, picked=1)) == [1, 3, 0]
    assert rank_tokens(logits, GREEDY, 0, picked=3) == pytest.approx({3: 0.75, 0: 0.25}, rel=1e-4)


def test_ranking_follows_the_noise():
    logits = np.zeros(50, np.float32)
    for seed in range(5):
        ranked = rank_tokens(logits, Sampling(1.0, seed=seed), 3, pick_token(logits, Sampling(1.0, seed=seed), 3))
        assert list(ranked) == np.argsort(-gumbel_noise(seed, 3, 50))[:8].tolist()


def test_ranking_keeps_the_pick_first_among_equals():
    assert list(rank_tokens(np.zeros(50, np.float32), GREEDY, 0, picked=30)) == [30, *range(7)]


@pytest.mark.parametrize(
    ("picks", "count"), [((1, 2, 3), 3), ((1, 7, 3), 2), ((5, 2, 3), 1), ((4, 2, 3), 2), ((1, 6, 9), 3)]
)
def test_acceptance_stops_at_the_first_token_that_leaves_the_tree(picks, count):
    assert accept([(1, 2), (1, 6), (4,)], lambda path: picks[len(path)]) == picks[:count]


@pytest.mark.parametrize(
    ("picks", "bad_row", "outcome"), [((1, 2, 3), 0, ()), ((1, 2, 3), 2, (1, 2)), ((5, 2, 3), 1, (5,))]
)
def test_a_nan_row_counts_only_when_the_text_reaches_it(picks, bad_row, outcome):
    logits = rows_picking(*picks)
    logits[bad_row] = np.nan
    assert accept([(1, 2)], lambda path: pick_token(logits[len(path)], GREEDY, len(path))) == outcome


@pytest.mark.parametrize("cuts", [{}, {"top_k": 3}, {"top_p": 0.3}, {"top_p": 1e-9}, {"min_p": 0.5}])
@pytest.mark.parametrize("temperature", [1e-30, 0.7, 1e20])
def test_the_pick_is_the_noisiest_allowed_token_also_among_ties_and_unlisted_tokens(temperature, cuts):
    rng = np.random.default_rng(0)
    for seed in range(40):
        sampling, logits = Sampling(temperature, seed=seed, **cuts), rng.integers(-3, 4, 8).astype(np.float32)
        logits[rng.integers(8)] = -1e4
        allowed, scores = allowed_tokens(logits, sampling), logits + temperature * gumbel_noise(seed, 5, 8)
        expected = allowed[scores[allowed].argmax()]
        assert pick_token(logits, sampling, 5) == expected
        assert pick_and_rank(logits, sampling, 5) == rank_tokens(logits, sampling, 5, expected)
