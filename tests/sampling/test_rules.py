import numpy as np
import pytest
from scipy.special import softmax

from triton_ssd.sampling.acceptance import Draw
from triton_ssd.sampling.rules import SAGUARO_TOKENS, TOP_N, Rule, keep_or_replace
from triton_ssd.sampling.settings import Acceptance, Sampling

LOGITS = np.random.default_rng(0).normal(0, 1, 500).astype(np.float32)


def rejecting(temperature=1.0, **settings):
    return Rule(Sampling(temperature, acceptance=Acceptance.REJECTION, **settings))


def test_q_is_the_top_n_with_its_likeliest_tokens_scaled_by_c():
    best = np.argsort(-LOGITS)[:TOP_N].tolist()
    weights = softmax(LOGITS[best] / 0.7)
    scaled = weights * np.where(np.arange(TOP_N) < SAGUARO_TOKENS, 0.25, 1)
    drafted = rejecting(0.7, saguaro_c=0.25).draft(LOGITS, 5, ())
    assert drafted.draw.probs == pytest.approx(dict(zip(best, scaled / scaled.sum(), strict=True)), rel=1e-5)
    assert drafted.plausible and set(drafted.candidates) <= set(best)


def test_the_candidates_start_with_the_drawn_token_whose_probability_does_not_depend_on_it():
    drafts = [rejecting(seed=seed).draft(LOGITS, 5, ()) for seed in range(20)]
    assert len({drafted.draw.token for drafted in drafts}) > 5
    assert all(drafted.draw.token == next(iter(drafted.candidates)) for drafted in drafts)
    assert len({drafted.candidates[drafted.draw.token] for drafted in drafts}) == 1


@pytest.mark.parametrize("row", [[0, np.nan, 1], [-np.inf] * 3, [0, np.inf, 1]])
def test_an_unusable_row_gives_no_token(row):
    logits = np.array(row, np.float32)
    assert (rejecting().draft(logits, 0, ()), rejecting().verify(logits, 0, Draw(0, {0: 1.0}))) == (None, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-38, 1e-320])
def test_a_tiny_temperature_is_greedy(temperature):
    rule, best = rejecting(temperature, saguaro_c=0.01), int(LOGITS.argmax())
    assert rule.draft(LOGITS, 0, ()).draw == Draw(best, {best: 1.0})
    assert rule.verify(LOGITS, 0, Draw(best + 1, {best + 1: 1.0})) == best


def test_a_rejection_with_no_residual_falls_back_on_p():
    assert keep_or_replace(np.array([0.0, 1.0]), Draw(0, {0: 1e-17, 1: 1.0}), ("any",)) == 1
