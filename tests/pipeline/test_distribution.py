"""Sampled sequences follow the target's exact distribution, whatever the draft proposes.

The target's next token depends on its last one alone. So an answer can be cut into stretches, each of which is a
fresh sample of what follows the token before it. All runs are in simulated time, so a p-value never changes.
"""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from tests.support.exact import step_probabilities
from tests.support.markov import MarkovDecoder
from tests.support.pipeline import CLASSICAL
from tests.support.simulation import Simulation
from triton_ssd.engines.local import target as local
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling import acceptance, sampler
from triton_ssd.sampling.settings import Acceptance, Sampling

VOCAB = 5
PROMPT = (0, 1, 2, 3, 4, 0, 1, 3, 0)  # gives n-grams something to match
SIGNIFICANCE = 0.001

_random = np.random.default_rng(0)
TARGET = MarkovDecoder(_random.normal(0, 1, (VOCAB, VOCAB)))
DRAFT = MarkovDecoder(TARGET.table + _random.normal(0, 0.8, (VOCAB, VOCAB)))


class Survey(NamedTuple):
    answers: int
    stretches: int  # in each answer
    length: int  # of a stretch


# Each takes 4,000 samples. Long answers go through trees that are kept from round to round.
LONG_ANSWERS = Survey(answers=80, stretches=50, length=3)
OPENINGS = Survey(answers=4000, stretches=1, length=4)


class Result(NamedTuple):
    p_value: float
    forked: float  # the share of the proposals that had more than one path


def examine(settings, draft=DRAFT, survey=LONG_ANSWERS, **config):
    simulation = Simulation(TARGET, draft, lookahead=2, cache_capacity=32, max_queue=survey.answers, **config)
    simulation.step_seconds = 0.5  # The draft takes few steps in a round, so the trees stay cheap to grow.
    simulation.warmed_up(sampling=Sampling(**settings))
    length = survey.stretches * survey.length
    requests = [Request(PROMPT, length, Sampling(**settings, seed=seed)) for seed in range(survey.answers)]
    answers = simulation.run(*map(simulation.answer, requests))
    accepted = sum(answer.stats.accepted for answer in answers)
    assert 0.05 * length * len(answers) < accepted < sum(answer.stats.drafted for answer in answers)

    texts = [(PROMPT[-1], *answer.tokens) for answer in answers]
    starts = range(0, length, survey.length)
    counts = Counter(text[start : start + survey.length + 1] for text in texts for start in starts)
    step = step_probabilities(TARGET.table, Sampling(**settings))
    proposals = [proposal for call in simulation.rounds for proposal in call.proposals if proposal]
    return Result(p_value(counts, step, survey.length), np.mean([len(proposal) > 1 for proposal in proposals]))


def p_value(counts, step, length):
    """Pearson's test. `counts` has each stretch with the token before it, and those tokens' statistics add up."""
    statistic, freedom = 0.0, 0
    for before in {path[0] for path in counts}:
        paths = [(before, *stretch) for stretch in itertools.product(range(VOCAB), repeat=length)]
        observed = np.array([counts[path] for path in paths])
        expected = observed.sum() * np.array([step[path[:-1], path[1:]].prod() for path in paths])
        if observed[expected == 0].any():
            return 0.0
        common = expected >= 5  # The test holds for cells of at least 5, so the rare ones are pooled.
        observed, expected = (np.append(each[common], each[~common].sum()) for each in (observed, expected))
        possible = expected > 0
        statistic += stats.chisquare(observed[possible], expected[possible]).statistic
        freedom += possible.sum() - 1
    return stats.chi2.sf(statistic, freedom)


@pytest.mark.parametrize(
    ("settings", "survey"),
    [
        ({"temperature": 1.0}, OPENINGS),
        ({"temperature": 1.0}, LONG_ANSWERS),
        ({"temperature": 0.7, "top_k": 3}, LONG_ANSWERS),
        ({"temperature": 1.3, "top_p": 0.7}, LONG_ANSWERS),
        ({"temperature": 0.8, "min_p": 0.2}, LONG_ANSWERS),
    ],
    ids=["openings", "temperature", "top-k", "top-p", "min-p"],
)
def test_the_real_sampler_passes_with_trees(settings, survey):
    result = examine(settings, survey=survey)
    assert result.forked > 0.5
    assert result.p_value > SIGNIFICANCE


def test_the_real_sampler_passes_with_the_trees_of_lookup_alone():
    result = examine({"temperature": 1.0}, draft=None)
    assert result.forked > 0.5
    assert result.p_value > SIGNIFICANCE


@pytest.mark.parametrize("config", [CLASSICAL, {"draft": None, "proposal": "chain"}], ids=["classical", "ngram"])
def test_the_real_sampler_passes_with_chains(config):
    result = examine({"temperature": 1.0}, **config)
    assert result.forked == 0
    assert result.p_value > SIGNIFICANCE


@pytest.mark.parametrize(
    ("settings", "draft", "saguaro_c"),
    [
        ({"temperature": 1.0, "top_k": 4}, DRAFT, 0.3),
        ({"temperature": 1.0, "top_k": 3}, DRAFT, 1.0),
        ({"temperature": 1.0, "top_p": 0.7}, DRAFT, 1.0),
        ({"temperature": 1.0}, None, 1.0),
    ],
    ids=["Saguaro", "top-k", "top-p", "ngram"],
)
def test_the_rejection_rule_passes_with_its_real_random_numbers(settings, draft, saguaro_c):
    result = examine(settings, draft, acceptance=Acceptance.REJECTION, saguaro_c=saguaro_c)
    assert result.p_value > SIGNIFICANCE


def test_a_rule_that_favours_the_draft_only_where_its_tree_forks_fails(monkeypatch):
    def lenient(proposal, pick):
        """Keeps a first drafted token whenever it is 0 and has a sibling."""
        first_tokens = {path[0] for path in proposal if path}
        favoured = 0 in first_tokens and len(first_tokens) > 1
        return acceptance.accept(proposal, lambda path: 0 if favoured and not path else pick(path))

    monkeypatch.setattr(local, "accept", lenient)
    assert examine({"temperature": 1.0}).p_value < SIGNIFICANCE


def test_noise_that_repeats_along_the_sequence_fails(monkeypatch):
    noise = sampler.gumbel_noise
    monkeypatch.setattr(sampler, "gumbel_noise", lambda seed, position, size: noise(seed, position // 2, size))
    assert examine({"temperature": 1.0}).p_value < SIGNIFICANCE
