"""Sampled sequences follow the target's exact distribution, whatever the draft proposes."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from tests.support.exact import step_probabilities
from tests.support.markov import MarkovDecoder
from tests.support.pipeline import CLASSICAL, Pipeline
from triton_ssd.engines import local
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling import acceptance, sampler
from triton_ssd.sampling.settings import Acceptance, Sampling

VOCAB, LENGTH, SAMPLES = 5, 4, 4000
PROMPT = (0, 1, 2, 3, 4, 0, 1, 3, 0)  # gives n-grams something to match
SIGNIFICANCE = 0.001

_random = np.random.default_rng(0)
TARGET = MarkovDecoder(_random.normal(0, 1, (VOCAB, VOCAB)))
DRAFT = MarkovDecoder(TARGET.table + _random.normal(0, 0.8, (VOCAB, VOCAB)))


def p_value(settings, draft=DRAFT, **config):
    if draft:
        config |= CLASSICAL  # Left to its clock, the scheduler may find that the draft does not pay.
    pipeline = Pipeline(TARGET, draft, lookahead=2, max_sequences=64, max_queue=SAMPLES, branches=128, **config)
    requests = [Request(PROMPT, LENGTH, Sampling(**settings, seed=seed)) for seed in range(SAMPLES)]
    answers = pipeline.run(*map(pipeline.answer, requests))
    assert 0 < sum(answer.stats.accepted for answer in answers) < sum(answer.stats.drafted for answer in answers)
    counts = Counter(answer.tokens for answer in answers)
    sequences = list(itertools.product(range(VOCAB), repeat=LENGTH))
    step = step_probabilities(TARGET.table, Sampling(**settings))
    expected = SAMPLES * np.array([step[(PROMPT[-1], *each[:-1]), each].prod() for each in sequences])
    observed = np.array([counts[each] for each in sequences])
    if observed[expected == 0].any():
        return 0.0
    common = expected >= 5  # The test holds for cells of at least 5, so the rare ones are pooled.
    cells = [np.append(each[common], each[~common].sum()) for each in (observed, expected)]
    return stats.chisquare(*(each[cells[1] > 0] for each in cells)).pvalue


@pytest.mark.parametrize(
    ("settings", "draft"),
    [
        ({"temperature": 1.0}, DRAFT),
        ({"temperature": 0.7, "top_k": 3}, DRAFT),
        ({"temperature": 1.3, "top_p": 0.7}, DRAFT),
        ({"temperature": 0.8, "min_p": 0.2}, DRAFT),
        ({"temperature": 1.0}, None),
    ],
    ids=["temperature", "top-k", "top-p", "min-p", "ngram"],
)
def test_the_real_sampler_passes(settings, draft):
    assert p_value(settings, draft) > SIGNIFICANCE


@pytest.mark.parametrize(
    ("settings", "draft", "saguaro_c"),
    [
        ({"temperature": 1.0, "top_k": 4}, DRAFT, 0.3),
        pytest.param({"temperature": 1.0, "top_k": 3}, DRAFT, 1.0, marks=pytest.mark.exhaustive),
        pytest.param({"temperature": 1.0, "top_p": 0.7}, DRAFT, 1.0, marks=pytest.mark.exhaustive),
        pytest.param({"temperature": 1.0}, None, 1.0, marks=pytest.mark.exhaustive),
    ],
    ids=["Saguaro", "top-k", "top-p", "ngram"],
)
def test_the_rejection_rule_passes_with_its_real_random_numbers(settings, draft, saguaro_c):
    assert p_value(settings, draft, acceptance=Acceptance.REJECTION, saguaro_c=saguaro_c) > SIGNIFICANCE


def test_a_rule_that_favours_the_draft_fails(monkeypatch):
    def lenient(proposal, pick):
        """Keeps a first drafted token whenever it is 0. The answer's first token stays exact."""
        return acceptance.accept(proposal, lambda path: 0 if not path and (0,) in proposal else pick(path))

    monkeypatch.setattr(local, "accept", lenient)
    assert p_value({"temperature": 1.0}) < SIGNIFICANCE


def test_noise_that_repeats_along_the_sequence_fails(monkeypatch):
    noise = sampler.gumbel_noise
    monkeypatch.setattr(sampler, "gumbel_noise", lambda seed, position, size: noise(seed, position // 2, size))
    assert p_value({"temperature": 1.0}) < SIGNIFICANCE
