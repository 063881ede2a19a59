import numpy as np
import pytest
from scipy.special import softmax

from tests.support.markov import MarkovDecoder
from triton_ssd.engines.interface import Advice
from triton_ssd.engines.local import LocalDraft
from triton_ssd.sampling.acceptance import Draw
from triton_ssd.sampling.rejection import SAGUARO_TOKENS, TOP_N, keep_or_replace
from triton_ssd.sampling.rules import rule_for
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.speculation.messages import Stem

LOGITS = np.random.default_rng(0).normal(0, 1, 500).astype(np.float32)


def rejecting(temperature=1.0, **settings):
    return rule_for(Sampling(temperature, acceptance=Acceptance.REJECTION, **settings))


def test_q_is_the_top_n_with_its_likeliest_tokens_scaled_by_c():
    best = np.argsort(-LOGITS)[:TOP_N].tolist()
    weights = softmax(LOGITS[best] / 0.7)
    scaled = weights * np.where(np.arange(TOP_N) < SAGUARO_TOKENS, 0.25, 1)
    drafted = rejecting(0.7, saguaro_c=0.25).draft(LOGITS, 5, (), top_n=9)
    assert drafted.draw.chances == pytest.approx(dict(zip(best, scaled / scaled.sum(), strict=True)), rel=1e-5)
    assert drafted.candidates == pytest.approx(dict(zip(best, weights, strict=True)), rel=1e-5)


def test_the_candidates_hold_the_drawn_token_and_do_not_depend_on_it():
    drafts = [rejecting(seed=seed).draft(LOGITS, 5, (), top_n=1) for seed in range(20)]
    assert len({drafted.token for drafted in drafts}) > 5
    assert all(drafted.token in drafted.candidates == drafts[0].candidates for drafted in drafts)


@pytest.mark.parametrize("row", [[0, np.nan, 1], [-np.inf] * 3, [0, np.inf, 1]])
def test_an_unusable_row_gives_no_token(row):
    logits = np.array(row, np.float32)
    assert (rejecting().draft(logits, 0, (), 3), rejecting().verify(logits, 0, Draw(0, {0: 1.0}))) == (None, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-38, 1e-320])
def test_a_tiny_temperature_is_greedy(temperature):
    rule, best = rejecting(temperature, saguaro_c=0.01), int(LOGITS.argmax())
    assert rule.draft(LOGITS, 0, (), 3).draw == Draw(best, {best: 1.0})
    assert rule.verify(LOGITS, 0, Draw(best + 1, {best + 1: 1.0})) == best


def test_a_rejection_with_no_residual_falls_back_on_p():
    assert keep_or_replace(np.array([0.0, 1.0]), Draw(0, {0: 1e-17, 1: 1.0}), ("any",)) == 1


@pytest.mark.parametrize("acceptance", Acceptance)
@pytest.mark.parametrize("confidence", [0.0, 0.05, 0.3, 1.0])
def test_a_rollout_ends_with_the_first_step_that_is_not_sure(acceptance, confidence):
    draft = LocalDraft(MarkovDecoder(LOGITS[:100].reshape(10, 10)))
    draft.open("a", (1,), Sampling(1.0, seed=1, acceptance=acceptance), 100)
    whole, short = draft.draft([Stem("a", (), 12, 1), Stem("a", (), 12, 1, confidence)], lambda: Advice((0, 1), False))
    sure = whole.sure(confidence)
    assert (len(whole.tokens), sure < 11) == (12, confidence > 0)
    assert (short.tokens, short.cut(sure)) == (whole.tokens[: sure + 1], whole.cut(sure))
