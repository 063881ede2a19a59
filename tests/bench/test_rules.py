import numpy as np
import pytest

from tests.support.markov import MarkovDecoder
from tests.support.simulation import Simulation
from triton_ssd.bench.rules import TACTIC, replay, write_texts
from triton_ssd.sampling.settings import Acceptance, Sampling

_random = np.random.default_rng(0)
TARGET = MarkovDecoder(_random.normal(0, 1.5, (20, 20)))
DRAFT = MarkovDecoder(TARGET.table + _random.normal(0, 0.6, (20, 20)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("acceptance", "saguaro_c"), [(Acceptance.SHARED_NOISE, 1), (Acceptance.REJECTION, 0.3)])
def test_a_replay_counts_what_the_pipeline_does(acceptance, saguaro_c):
    samplings = [Sampling(1.0, seed=seed) for seed in range(24)]
    texts = write_texts(TARGET, [(0,)] * len(samplings), samplings, 250, frozenset())
    tokens, hit_rate = np.mean(replay(DRAFT, texts, acceptance, saguaro_c), axis=0)
    served = Simulation(
        TARGET, DRAFT, lookahead=TACTIC.lookahead, branches=TACTIC.branches, acceptance=acceptance, saguaro_c=saguaro_c
    )
    stats = [served.generate((0,), 250, sampling=sampling).stats for sampling in samplings]
    rounds, hits, misses = np.sum([(each.rounds - 1, each.cache_hits, each.cache_misses) for each in stats], axis=0)
    assert tokens == pytest.approx(249 * len(stats) / rounds, rel=0.06)
    assert hit_rate == pytest.approx(hits / (hits + misses), abs=0.04)
