import numpy as np
import pytest

from benchmarks.rules import LOOKAHEAD, replay, write_texts
from tests.support.markov import MarkovDecoder
from tests.support.pipeline import CLASSICAL
from tests.support.simulation import Simulation
from triton_ssd.sampling.settings import Acceptance, Sampling

_random = np.random.default_rng(0)
TARGET = MarkovDecoder(_random.normal(0, 1.5, (20, 20)))
DRAFT = MarkovDecoder(TARGET.table + _random.normal(0, 0.6, (20, 20)))


@pytest.mark.parametrize("acceptance", Acceptance)
def test_a_replay_counts_what_the_pipeline_does(acceptance):
    samplings = [Sampling(1.0, seed=seed) for seed in range(24)]
    texts = write_texts(TARGET, [(0,)] * len(samplings), samplings, 250, frozenset())
    tokens, _ = np.mean(replay(DRAFT, texts, acceptance, 1.0), axis=0)
    served = Simulation(TARGET, DRAFT, acceptance=acceptance, mode="sd", lookahead=LOOKAHEAD, **CLASSICAL)
    rounds = sum(served.generate((0,), 250, sampling=sampling).stats.rounds - 1 for sampling in samplings)
    assert tokens == pytest.approx(249 * len(samplings) / rounds, rel=0.06)
