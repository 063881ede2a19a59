"""A draft's head, cut to the likely tokens."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.pipeline import decoder, plan
from triton_ssd.engines.conformance.trial import chains, picks
from triton_ssd.engines.loading import load_draft
from triton_ssd.engines.local import shortlist
from triton_ssd.engines.local.decoder import SPAN, UNLISTED, Query
from triton_ssd.engines.local.shortlist import Shortlist
from triton_ssd.sampling.settings import ProcessorSettings, Sampling

VOCAB = 150_000
texts = st.lists(st.integers(0, VOCAB - 1) | st.integers(0, 1000), max_size=60).map(tuple)


@settings(derandomize=True, deadline=None)
@given(texts, texts)
def test_it_follows_from_the_tokens_alone_and_holds_them_all(first, second):
    start = Shortlist.of(VOCAB).after(first)
    before = start.listed.copy()
    stepwise, at_once = start.after(second), Shortlist.of(VOCAB).after(first + second)
    assert (stepwise.unlisted, stepwise.listed.tolist()) == (at_once.unlisted, at_once.listed.tolist())
    assert all(stepwise.listed[token // SPAN] for token in first + second)
    assert np.array_equal(start.listed, before)


def test_a_language_of_rare_tokens_gets_the_whole_head_until_the_text_leaves_it():
    english = Shortlist.of(VOCAB).after((*range(100), 140_000, *range(100)))
    chinese = english.after(tuple(range(100_000, 105_000, 1000)))
    assert english.spans.mean() == pytest.approx(0.25, abs=0.01)
    assert chinese.spans is None
    assert chinese.after(tuple(range(50))).spans is not None


def test_listed_logits_are_the_whole_heads_whatever_the_other_queries_list(tiny):
    model = decoder(tiny(), dtype="int8")
    contexts, spans = [model.open((1, 2, 3)) for _ in range(2)], np.arange(0, model.vocab_size, SPAN) // SPAN
    odd, last = spans % 2 == 1, spans == spans[-1]
    (whole,) = model.logits([Query(contexts[0], (4,), 2)])
    for lists in ([odd], [odd, last], [last, None]):
        answers = model.logits([Query(each, (4,), 2, own) for each, own in zip(contexts, lists, strict=False)])
        for own, logits in zip(lists, answers, strict=True):
            listed = True if own is None else own.repeat(SPAN)[: model.vocab_size]
            assert np.array_equal(logits, np.where(listed, whole, np.float32(UNLISTED)))
    for context in contexts:
        context.close()


@pytest.mark.parametrize(
    ("sampling", "cut"),
    [
        (Sampling(), True),
        (Sampling(1.0), True),
        (Sampling(2.0), False),
        (Sampling(processors=ProcessorSettings(logit_bias=((200, 50.0),))), False),
    ],
)
def test_a_draft_keeps_to_it_unless_the_request_favours_rare_tokens(tiny, monkeypatch, sampling, cut):
    monkeypatch.setattr(shortlist, "_LEAST_COMMON", 0)
    draft, common = load_draft(plan(tiny(), dtype="int8", role="draft")), 3 * SPAN
    draft.open("a", (1, 2, 3), sampling, 100)
    drafted = picks(draft.grow(chains({"a": [()]}, 12), lambda: False), "a")
    assert (len(drafted), max(drafted) < common) == (12, cut)
