"""The conformance checks on recurrent and sliding layers, and that they notice a planted stale state."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.models import VOCAB_SIZE, needs_transformers_5
from tests.support.pipeline import CAPACITY, plan
from triton_ssd.engines.conformance import stale
from triton_ssd.engines.conformance.draft import DRAFT_CHECKS
from triton_ssd.engines.conformance.target import TARGET_CHECKS
from triton_ssd.engines.conformance.trial import DraftTrial, NonconformanceError, TargetTrial, Terms
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.resuming import ResumingContext

pytestmark = needs_transformers_5

CHUNKED = replace(CAPACITY, kv_tokens=1024, prefill_chunk=40, lookahead=4)  # so it has fewer places than slots


@pytest.fixture
def start(tiny):
    def trial(layers, load=load_target, kind=TargetTrial):
        folder = tiny("qwen3.5") if layers == "recurrent" else tiny("gemma3", sliding_window=30)
        engine = load(plan(folder, capacity=CHUNKED))
        assert engine.usage().recent_total < engine.usage().total
        return kind(engine, Terms(VOCAB_SIZE, CHUNKED))

    return trial


@pytest.mark.parametrize("layers", ["recurrent", "sliding"])
def test_target_and_draft_pass_every_check(start, layers):
    target, draft = start(layers), start(layers, load_draft, DraftTrial)
    draft.judge = target
    for trial, checks in ((target, TARGET_CHECKS), (draft, DRAFT_CHECKS)):
        for check in checks:
            check(trial)


def test_the_check_of_prefixes_does_resume_from_saved_states(start):
    assert stale.resumes_a_prefix_as_if_it_were_not_cached(start("recurrent")) == [64, 48, 16, 32]


def rejected_tokens_stay_in_the_state(engine, monkeypatch):
    verify, decoder = engine.verify, engine.decoder

    def verify_without_rolling_back(proposals):
        results = verify(proposals)
        for name, proposal in proposals.items():
            context = engine._open[name].context
            if proposal and not results[name].accepted:
                twin = decoder.open((*context.tokens[:-1], *proposal[0]), "twin")
                decoder.logits([Query(twin, ())])
                decoder.pool.copies.append((twin.state, context.state))
                twin.close()
        return results

    monkeypatch.setattr(engine, "verify", verify_without_rolling_back)


def a_rejected_node_is_kept_for_an_accepted_one(engine, monkeypatch):
    commit, places = ResumingContext.commit, engine.decoder.pool.places

    def commit_a_sibling(context, tokens):
        siblings = [slot for path, slot in context._tree.items() if len(path) == 1]
        if tokens[:1] in context._tree:
            places[siblings] = places[[*siblings[1:], siblings[0]]]
        commit(context, tokens)

    monkeypatch.setattr(ResumingContext, "commit", commit_a_sibling)


def a_state_is_not_reset(engine, monkeypatch):
    logits, layers = engine.decoder.logits, [delta.states for _, delta in engine.decoder._model._model.caches]

    def logits_on_top_of_the_old_state(queries):
        new, before = {query.context for query in queries if not query.context.stored}, [*map(np.copy, layers)]
        answers = logits(queries)
        for states, old in zip(layers, before, strict=True):
            for context in new if states.size else ():
                states[context.state] += old[context.state]
        return answers

    monkeypatch.setattr(engine.decoder, "logits", logits_on_top_of_the_old_state)


def a_state_is_saved_a_token_early(engine, monkeypatch):
    fold = ResumingContext.fold

    def fold_early(*arguments):
        own = fold(*arguments)
        return own._replace(saves={max(own.start + 1, length - 1): state for length, state in own.saves.items()})

    monkeypatch.setattr(ResumingContext, "fold", fold_early)


def a_saved_state_is_not_copied(engine, monkeypatch):
    monkeypatch.setattr(engine.decoder.pool, "take_copies", list)


def a_window_lets_go_of_a_token_early(engine, monkeypatch):
    """The token reads place 0 then, since a kernel that is given no place would read outside its store."""
    engine.decoder.pool.lookback -= 1
    rows_of = Rows.of
    monkeypatch.setattr(Rows, "of", lambda plan, wanted, places: rows_of(plan, wanted, np.maximum(places, 0)))


@pytest.mark.parametrize(
    ("layers", "plant", "check"),
    [
        ("recurrent", rejected_tokens_stay_in_the_state, stale.keeps_no_trace_of_rejected_branches),
        ("recurrent", a_rejected_node_is_kept_for_an_accepted_one, stale.keeps_no_trace_of_rejected_branches),
        ("recurrent", a_state_is_not_reset, stale.starts_clean_in_the_memory_of_a_closed_sequence),
        ("recurrent", a_state_is_saved_a_token_early, stale.resumes_a_prefix_as_if_it_were_not_cached),
        ("recurrent", a_saved_state_is_not_copied, stale.resumes_a_prefix_as_if_it_were_not_cached),
        ("sliding", a_rejected_node_is_kept_for_an_accepted_one, stale.keeps_no_trace_of_rejected_branches),
        ("sliding", a_window_lets_go_of_a_token_early, stale.keeps_nothing_stale_past_its_window),
    ],
)
def test_a_planted_stale_state_fails_a_check(start, monkeypatch, layers, plant, check):
    assert check in [each.function for each in TARGET_CHECKS]
    trial = start(layers)
    plant(trial.engine, monkeypatch)
    with pytest.raises(NonconformanceError, match="had the logprobs"):
        check(trial)
