"""A prompt's logprobs, and priorities."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from tests.support.models import TOKENS, oracle_logits
from tests.support.pipeline import CAPACITY, Pipeline, decoder, plan
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local import target as local
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode

SCORED = Sampling(prompt_logprobs=2)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_prompts_are_scored_alike_in_any_mode_chunk_and_company_also_in_a_small_store(tiny, sibling, engine):
    target = load_decoder(plan(tiny(), engine, capacity=replace(CAPACITY, kv_tokens=170)))
    table = log_softmax(oracle_logits(tiny(), TOKENS), axis=1)
    exact = table[range(149), TOKENS[1:]]
    requests = st.tuples(st.integers(1, 100), st.sampled_from([0, 1, 60]), st.booleans())

    @settings(max_examples=12 if engine == "native" else 3, deadline=None, derandomize=True)
    @given(st.lists(requests, min_size=1, max_size=4), st.sampled_from([7, 16, 200]), st.sampled_from(Mode))
    def check(sizes, chunk, mode):
        pipeline = Pipeline(target, decoder(sibling(tiny()), role="draft"), prefill_chunk=chunk)
        sent = [
            Request(TOKENS[:length], new, SCORED if scores else Sampling(), mode, ignore_eos=True, stream=True)
            for length, new, scores in sizes
        ]
        for (length, new, scores), answer in zip(sizes, pipeline.run(*map(pipeline.answer, sent)), strict=True):
            assert (len(answer.tokens), answer.prompt_logprobs is not None) == (new, scores)
            if scores:
                assert [each.picked for each in answer.prompt_logprobs] == pytest.approx(exact[: length - 1], abs=1e-4)
                for row, entry in zip(table, answer.prompt_logprobs, strict=False):
                    assert dict(entry.top) == pytest.approx({at: row[at] for at in row.argsort()[-2:]}, abs=1e-4)

    check()


def test_no_pass_holds_the_logits_of_a_whole_prompt(tiny, monkeypatch):
    monkeypatch.setattr(local, "_SCORED_ROWS", 40)
    target, rows = load_decoder(plan(tiny())), []
    target.logits = lambda queries, run=target.logits: rows.append(sum(each.count for each in queries)) or run(queries)
    assert len(Pipeline(target).generate(TOKENS, 0, sampling=SCORED).prompt_logprobs) == 149
    assert max(rows) == 40


def test_scored_tokens_count_twice_towards_the_prefill_chunk(tiny):
    target, rows = load_decoder(plan(tiny())), []
    target.logits = lambda queries, run=target.logits: rows.append(sum(each.count for each in queries)) or run(queries)
    pipeline = Pipeline(target, prefill_chunk=32)
    answers = pipeline.run(*(pipeline.answer(Request(TOKENS[start:], 0, SCORED)) for start in (0, 5, 100)))
    assert [len(answer.prompt_logprobs) for answer in answers] == [149, 144, 49]
    assert max(rows) == 16


def test_an_engine_that_cannot_score_refuses(tiny):
    config = SchedulerConfig.of(Settings.parse({"target_engine": "trtllm"}), 256, frozenset())
    with pytest.raises(RequestError, match="cannot give the prompt's logprobs"):
        Pipeline(decoder(tiny()), scores_prompts=config.scores_prompts).generate((1, 2), 0, sampling=SCORED)


def test_the_lowest_priority_runs_first(tiny):
    pipeline, ended = Pipeline(decoder(tiny()), max_sequences=1), []

    async def ask(priority):
        await pipeline.answer(Request((1, 2), 5, priority=priority, ignore_eos=True))
        ended.append(priority)

    assert not any(pipeline.run(*map(ask, (2, 0, 5, -3))))
    assert ended == [-3, 0, 2, 5]
