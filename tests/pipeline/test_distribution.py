"""Sampled sequences follow the target's exact distribution, whatever the draft proposes."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.markov import MarkovDecoder
from tests.support.pipeline import Pipeline
from triton_ssd.engines import local
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling import acceptance, sampler
from triton_ssd.sampling.settings import Sampling

VOCAB, LENGTH, SAMPLES = 5, 4, 4000
PROMPT = (0, 1, 2, 3, 4, 0, 1, 3, 0)  # gives n-grams something to match
SIGNIFICANCE = 0.001

_random = np.random.default_rng(0)
TARGET = MarkovDecoder(_random.normal(0, 1, (VOCAB, VOCAB)))
DRAFT = MarkovDecoder(TARGET.table + _random.normal(0, 0.8, (VOCAB, VOCAB)))


def p_value(settings, draft=DRAFT):
    pipeline = Pipeline(TARGET, draft, lookahead=2, max_sequences=64, max_queue=SAMPLES, branches=128)
    requests = [Request(PROMPT, LENGTH, Sampling(**settings, seed=seed)) for seed in range(SAMPLES)]
    answers = pipeline.run(*map(pipeline.answer, requests))
    assert 0 < sum(answer.stats.accepted for answer in answers) < sum(answer.stats.drafted for answer in answers)
    counts = Counter(answer.tokens for answer in answers)
    sequences = list(itertools.product(range(VOCAB), repeat=LENGTH))
    step = exact_probabilities(Sampling(**settings))
    expected = SAMPLES * np.array([step[(PROMPT[-1], *each[:-1]), each].prod() for each in sequences])
    observed = np.array([counts[each] for each in sequences])
    if observed[expected == 0].any():
        return 0.0
    common = expected >= 5  # The test holds for cells of at least 5, so the rare ones are pooled.
    cells = [np.append(each[common], each[~common].sum()) for each in (observed, expected)]
    return stats.chisquare(*(each[cells[1] > 0] for each in cells)).pvalue


def exact_probabilities(sampling):
    scores = torch.from_numpy(TARGET.table).double() / sampling.temperature
    cuts = TopKLogitsWarper(sampling.top_k or VOCAB), TopPLogitsWarper(sampling.top_p), MinPLogitsWarper(sampling.min_p)
    for warper in cuts:
        scores = warper(None, scores)
    return scores.softmax(-1).numpy()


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


def test_a_rule_that_favours_the_draft_fails(monkeypatch):
    def lenient(proposal, pick):
        """Keeps a first drafted token whenever it is 0. The answer's first token stays exact."""
        return acceptance.accept(proposal, lambda row: 0 if row == 0 and proposal[:1] == (0,) else pick(row))

    monkeypatch.setattr(local, "accept", lenient)
    assert p_value({"temperature": 1.0}) < SIGNIFICANCE


def test_noise_that_repeats_along_the_sequence_fails(monkeypatch):
    noise = sampler.gumbel_noise
    monkeypatch.setattr(sampler, "gumbel_noise", lambda seed, position, size: noise(seed, position // 2, size))
    assert p_value({"temperature": 1.0}) < SIGNIFICANCE
