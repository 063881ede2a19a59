"""The rejection rule gives the target's distribution exactly: the whole pipeline runs down every path of a toy pair."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.support.exact import distribution, step_probabilities
from tests.support.markov import MarkovDecoder, count, counting
from tests.support.pipeline import CLASSICAL
from tests.support.simulation import Simulation
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling import rules
from triton_ssd.sampling.acceptance import Draw, Expansion
from triton_ssd.sampling.settings import Acceptance, Sampling
from triton_ssd.speculation.config import Fallback, Mode
from triton_ssd.speculation.messages import DraftRequest, DraftResult
from triton_ssd.speculation.paths import chain
from triton_ssd.speculation.tree import Tree

REJECTION = {"acceptance": Acceptance.REJECTION}
NEVER = -np.inf
ROUNDING = 1e-12

# Token 3 ends the prompt and forces a 0, since a first token is never drafted and would only multiply the paths.
PROMPT = (3, 0, 0, 1, 1, 2, 3)  # gives n-grams something to match
TARGET = [[0.2, 0.9, -0.1, NEVER], [0.5, -0.6, 0.1, NEVER], [-0.4, 0.0, 0.8, NEVER], [0, NEVER, NEVER, NEVER]]
DRAFT = [[0.7, 0.4, -0.3, NEVER], [0.1, -0.9, 0.6, NEVER], [0.5, -0.2, 0.3, NEVER], [0, NEVER, NEVER, NEVER]]
PADDED = [[*row, 0.45 if last < 3 else NEVER] for last, row in enumerate(DRAFT)] + [[0] * 5]  # likes an id 4


class Poisoned(MarkovDecoder):
    """A drafted 2 spoils the rows from `first` on, as a NaN in its KV does."""

    def __init__(self, first):
        super().__init__(TARGET)
        self.first = first

    def logits(self, queries):
        results = super().logits(queries)
        for query, rows in zip(queries, results, strict=True):
            if 2 in query.suffix:
                rows[self.first :] = np.nan
        return results


@pytest.fixture
def small(monkeypatch):
    """So that the draft's top-N leaves a token out, and Saguaro favours only a part of it."""
    monkeypatch.setattr(rules, "TOP_N", 2)
    monkeypatch.setattr(rules, "SAGUARO_TOKENS", 1)


def _idle(call):
    return replace(call, request=DraftRequest())


def error(*, target=None, draft=DRAFT, settings=None, end=None, length=4, meets=(), empty=True, **config):
    """The largest in any text's probability. `meets` names what some path must meet, or the case proves nothing."""
    sampling, seen = Sampling(**settings or {"temperature": 1.0}), Counter()
    config = (
        {"lookahead": 2, "branches": 1, "long_match": 0, "end_tokens": frozenset({end} - {None})} | REJECTION | config
    )

    def run():
        simulation = Simulation(target or MarkovDecoder(TARGET), draft and MarkovDecoder(draft), **config)
        draft_worker = simulation.draft
        if draft and empty:  # The draft misses the prefill, so the first round starts with an empty tree.
            simulation.draft = lambda call: draft_worker(
                call if call.updates and call.updates[0].round else _idle(call)
            )
        answer = simulation.generate(PROMPT, length, sampling=sampling)
        stats = answer.stats
        seen.update(acceptance=stats.accepted, rejection=stats.drafted - stats.accepted, hit=stats.cache_hits)
        seen.update(str(fallback) for fallback, *_ in simulation.observer.events["fell_back"])
        assert all(len(proposal) <= 1 for proposal in simulation.proposals)
        seen.update(match=sum(matched for *_, matched in simulation.observer.events["proposed"]))
        seen[f"{len(chain(simulation.proposals[0]))} drafted"] += 1  # in the first proposal
        return answer.tokens

    actual, exact = distribution(run), exact_texts(step_probabilities(TARGET, sampling), length, end)
    assert {"acceptance", "rejection", *meets} <= set(+seen)
    return max(abs(actual.get(text, 0) - exact.get(text, 0)) for text in actual | exact)


def exact_texts(step, length, end):
    texts = {(0,): 1.0}
    for _ in range(length - 1):
        for text in [text for text in texts if text[-1] != end]:
            probability = texts.pop(text)
            texts |= {(*text, token): probability * p for token, p in enumerate(step[text[-1]]) if p}
    return texts


SD = {"mode": Mode.SD}
TOP_K = {"settings": {"temperature": 1.0, "top_k": 2}}  # It also spares the cases with branches most of their paths.
ROUNDS = {
    "by the rule, from the prefill on": TOP_K | {"empty": False, "meets": ["hit"]},
    "redraft": TOP_K | {"fallback": Fallback.REDRAFT, "meets": ["hit", "redraft"]},
    "short, Saguaro": TOP_K | {"fallback": Fallback.SHORT, "saguaro_c": 0.3, "meets": ["hit", "short"]},
    "ngram": TOP_K | {"fallback": Fallback.NGRAM, "lookahead": 1, "meets": ["hit", "ngram"]},
    "ar": TOP_K | {"fallback": Fallback.AR, "meets": ["hit", "ar"]},
    "adaptive ssd": TOP_K | {"proposal": "chain", "confidence": 0.36, "meets": ["1 drafted", "2 drafted", "hit"]},
}
CASES = ROUNDS | {
    "adaptive sd": SD
    | TOP_K
    | {"proposal": "chain", "confidence": 0.22, "lookahead": 3, "length": 5, "meets": ["2 drafted", "3 drafted"]},
    "a fixed lookahead": SD | {"proposal": "chain", "confidence": 0.0},
    "top-p": SD | {"settings": {"temperature": 1.3, "top_p": 0.7}},
    "min-p": SD | {"settings": {"temperature": 0.8, "min_p": 0.4}},
    "long match": SD | {"long_match": 2, "meets": ["match", "redraft"]},
    "no draft model": {"draft": None, "long_match": 2},
    "end token": SD | {"end": 2},
    "an id that the target lacks": SD | {"draft": PADDED},
    "NaN in every row": SD | {"target": Poisoned(0)},
    "NaN after a row": SD | {"target": Poisoned(1)},
}


@pytest.mark.parametrize("case", CASES)
def test_every_text_has_exactly_the_targets_probability(small, case):
    assert error(**CASES[case]) < ROUNDING


UNCUT = {case: {"settings": None, "lookahead": 2} for case in ROUNDS}
UNCUT["short, Saguaro"]["length"] = 5  # Its first residual is all outside the draft's top-N, so a hit comes later.
MINUTES_LONG = {"short, Saguaro": [pytest.mark.exhaustive, pytest.mark.timeout(1800)]}


@pytest.mark.parametrize(
    ("case", "larger"),
    [
        *(pytest.param(case, UNCUT[case], id=f"uncut {case}", marks=MINUTES_LONG.get(case, ())) for case in UNCUT),
        *(pytest.param(case, {"length": 5}, id=f"longer {case}") for case in ("redraft", "short, Saguaro", "ar")),
    ],
)
def test_so_it_has_with_more_paths(small, case, larger):
    assert error(**CASES[case] | larger) < ROUNDING


def test_leaving_out_the_draw_at_the_end_of_a_proposal_is_biased(small, monkeypatch):
    draws = Tree.draws
    monkeypatch.setattr(Tree, "draws", lambda tree, path: draws(tree, path)[:-1])
    assert error(**CASES["end token"]) > 0.01


def test_forgetting_the_draws_after_a_nan_is_biased(small, monkeypatch):
    draws = Tree.draws
    monkeypatch.setattr(Tree, "draws", lambda tree, path: draws(tree, path) if path else ())
    assert error(**CASES["NaN in every row"]) > 0.01


def test_random_numbers_that_draft_and_target_share_are_biased(small, monkeypatch):
    draw_from = rules.draw_from
    monkeypatch.setattr(rules, "draw_from", lambda probs, key: draw_from(probs, ("target", *key[1:3], "keep")))
    assert error(**SD) > 0.01


def test_no_random_number_is_used_twice(monkeypatch):
    """Not after a rejection either, nor by a node off the text."""
    choose, keys = rules.choose, []
    monkeypatch.setattr(rules, "choose", lambda weights, key: keys.append(key) or choose(weights, key))
    simulation = Simulation(MarkovDecoder(TARGET), MarkovDecoder(DRAFT), **REJECTION)
    simulation.generate(PROMPT, 60, sampling=Sampling(1.0))
    assert len(set(keys)) == len(keys) > 300


@pytest.mark.parametrize("mode", [Mode.SD, Mode.SSD])
def test_the_target_as_its_own_draft_is_never_rejected(mode):
    simulation = Simulation(MarkovDecoder(TARGET), MarkovDecoder(TARGET), **REJECTION, mode=mode, long_match=0)
    stats = simulation.generate(PROMPT, 41, sampling=Sampling(0.8, top_p=0.8)).stats
    assert stats.accepted == stats.drafted > 20


def test_a_classical_chain_in_sd_gives_a_seed_one_text_whatever_ran_before():
    simulation = Simulation(MarkovDecoder(TARGET), MarkovDecoder(DRAFT), **REJECTION, **SD, **CLASSICAL)
    requests = [Request(PROMPT, 40, Sampling(1.0, seed=seed)) for seed in range(4)]
    alone = [simulation.run_one(request).tokens for request in requests]
    assert [answer.tokens for answer in simulation.run(*map(simulation.answer, requests))] == alone


def test_a_greedy_request_is_served_as_under_shared_noise():
    plain, ruled = (Simulation(counting(), counting(step=2), **rule) for rule in ({}, REJECTION | {"saguaro_c": 0.1}))
    assert plain.generate((0,), 20).tokens == ruled.generate((0,), 20).tokens == count(1, 20)
    assert [call.proposals for call in plain.rounds] == [call.proposals for call in ruled.rounds]
    assert not any(call.draws for call in ruled.rounds)


def test_saguaro_trades_accepted_tokens_for_hits_and_spares_sd():
    random = np.random.default_rng(0)
    table = random.normal(0, 1, (12, 12))
    pair = MarkovDecoder(table), MarkovDecoder(table + random.normal(0, 0.3, table.shape))

    def figures(saguaro_c, mode):
        simulation = Simulation(
            *pair, **REJECTION, saguaro_c=saguaro_c, mode=mode, lookahead=2, branches=2, long_match=0
        )
        stats = simulation.generate((0,), 200, sampling=Sampling(1.0, seed=1)).stats
        return stats.accepted / stats.drafted, stats.cache_hits / stats.rounds

    off, on = figures(1.0, Mode.SSD), figures(0.2, Mode.SSD)
    assert on[0] < off[0] - 0.1
    assert on[1] > off[1] + 0.05
    assert figures(0.2, Mode.SD) == figures(1.0, Mode.SD)


@pytest.mark.parametrize("probs", [{}, {2: 1.0}, {1: 0.0, 2: 1.0}, {1: 0.5}, {1: float("nan")}])
def test_a_draft_whose_q_cannot_be_true_is_left_out(probs):
    simulation = Simulation(counting(), counting(), **REJECTION, **SD)
    draft, lie = simulation.draft, {(): Expansion({1: 1.0}, Draw(1, probs))}
    simulation.draft = lambda call: replace(draft(call), result=DraftResult(dict.fromkeys(call.request.frontiers, lie)))
    assert simulation.generate((0,), 5, sampling=Sampling(0.01)).tokens == count(1, 5)
    assert not any(draw for call in simulation.rounds for draws in call.draws.values() for draw in draws)
    assert "cannot be true" in simulation.scheduler.status().draft_down
    simulation.draft = draft
    assert not simulation.run(simulation.at(60, simulation.scheduler.status))[0].draft_down
