"""The output is the target's own, for every family, mode and kind of draft."""

import pytest

from tests.support.models import NATIVE_FAMILIES, OTHER_FAMILIES, RECURRENT, oracle_greedy
from tests.support.pipeline import CLASSICAL, Pipeline, decoder
from tests.support.simulation import forking
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.text.chat.tokenizer import Tokenizer

PROMPT = tuple(range(40, 63))
LENGTH = 40
CONTROLS = [(Mode.AUTO, 4), (Mode.AR, 1), (Mode.SD, 1), (Mode.SD, 32), (Mode.SSD, 1), (Mode.SSD, 32)]
SENSITIVE = (*RECURRENT, "ministral3")  # With the usual noise, a sibling of theirs is as wrong as a stranger.
SAMPLINGS = [Sampling(), Sampling(0.8, seed=1), Sampling(1.0, top_k=20, top_p=0.9, seed=2)]


@pytest.mark.parametrize("kind", ["twin", "sibling", "stranger"])
@pytest.mark.parametrize("family", [*NATIVE_FAMILIES, *OTHER_FAMILIES])
def test_greedy_float32_equals_transformers(tiny, sibling, family, kind):
    target = tiny(family)
    related = sibling(target, noise=0.005) if family in SENSITIVE else sibling(target)
    draft = {"twin": target, "sibling": related, "stranger": tiny(family, seed=1)}[kind]
    pair = decoder(target, "auto"), decoder(draft, "auto", role="draft")
    chains, trees = Pipeline(*pair, **CLASSICAL), forking(*pair)
    runs = (trees, Mode.SSD), (trees, Mode.AR), (chains, Mode.SSD), (chains, Mode.SD)
    answers = [pipeline.generate(PROMPT, LENGTH, mode=mode) for pipeline, mode in runs]
    assert {answer.tokens for answer in answers} == {oracle_greedy(target, PROMPT, LENGTH)}
    tree_ssd, _, chain_ssd, chain_sd = (answer.stats for answer in answers)
    acceptance = chain_sd.accepted / chain_sd.drafted
    assert {"twin": acceptance == 1, "sibling": 0.05 < acceptance < 1, "stranger": acceptance < 0.05}[kind], acceptance
    assert (max(map(len, trees.proposals)) > 1) == (family in [*NATIVE_FAMILIES, "phi3"])
    if kind == "twin":
        assert tree_ssd.cache_misses == 0 < tree_ssd.cache_hits
        assert chain_ssd.accepted == chain_ssd.drafted > 0


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("dtype", ["int4", "int8", "bfloat16", "float32"])
def test_the_text_depends_on_no_draft_mode_lookahead_or_neighbour(tiny, sibling, dtype, sampling):
    target = decoder(tiny(), dtype=dtype)
    plain = Pipeline(target).generate(PROMPT, LENGTH, sampling=sampling, mode=Mode.AR).tokens
    drafts = [decoder(folder, dtype=dtype, role="draft") for folder in (tiny(), sibling(tiny()), tiny(seed=1))]
    requests = [Request(PROMPT, LENGTH, sampling, mode, lookahead) for mode, lookahead in CONTROLS]
    for draft in (*drafts, None):
        pipeline = forking(target, draft, max_sequences=4)
        assert [answer.tokens for answer in pipeline.run(*map(pipeline.answer, requests))] == [plain] * len(requests)
    assert all(each.pool.free == each.pool.total for each in (target, *drafts))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-e", "gpt-oss"])
def test_states_and_windows_depend_on_no_mode_or_neighbour(tiny, sibling, family):
    target, sampling = decoder(tiny(family), dtype="int8"), SAMPLINGS[-1]
    draft = decoder(sibling(tiny(family), noise=0.005), dtype="int8", role="draft")
    plain = Pipeline(target).generate(PROMPT, LENGTH, sampling=sampling, mode=Mode.AR).tokens
    pipeline = forking(target, draft, max_sequences=4)
    requests = [Request(PROMPT, LENGTH, sampling, mode, lookahead) for mode, lookahead in CONTROLS]
    answers = pipeline.run(*map(pipeline.answer, requests))
    assert [answer.tokens for answer in answers] == [plain] * len(requests)
    assert 0 < sum(each.stats.accepted for each in answers) < sum(each.stats.drafted for each in answers)


def test_a_twin_is_always_accepted_when_sampling(tiny):
    pipeline = Pipeline(decoder(tiny()), decoder(tiny(), role="draft"), **CLASSICAL)
    stats = pipeline.generate(PROMPT, LENGTH, sampling=SAMPLINGS[-1]).stats
    assert stats.accepted == stats.drafted > 0


def test_seeds_give_different_texts(tiny):
    pipeline = Pipeline(decoder(tiny()))
    assert len({pipeline.generate(PROMPT, 8, sampling=Sampling(1.0, seed=seed)).tokens for seed in range(5)}) == 5


@pytest.mark.parametrize(
    ("target_options", "draft_options"),
    [({"vocab_size": 600}, {}), ({}, {"vocab_size": 600}), ({}, {"max_position_embeddings": 32})],
    ids=["target padded", "draft padded", "short draft"],
)
def test_the_pair_may_differ_in_padding_and_context(tiny, target_options, draft_options):
    target = tiny(**target_options)
    pipeline = forking(decoder(target), decoder(tiny(**draft_options), role="draft"))
    for prompt in (PROMPT, PROMPT * 2):  # The short draft is outgrown by the answer, and then by the prompt.
        assert pipeline.generate(prompt, LENGTH).tokens == oracle_greedy(target, prompt, LENGTH)
    ssd, ar = (pipeline.generate(PROMPT, 20, sampling=Sampling(1.0, seed=3), mode=mode) for mode in (Mode.SSD, Mode.AR))
    assert ssd.tokens == ar.tokens
    assert ssd.stats.drafted > 0


@pytest.mark.real_models
@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("openai-community/gpt2", "distilbert/distilgpt2"),
    ],
)
def test_real_pairs_in_float32_equal_transformers(real, target, draft):
    prompt = Tokenizer(real(target)).encode("The three most important inventions of the last century were")
    pipeline = forking(decoder(real(target).folder, "auto"), decoder(real(draft).folder, "auto", role="draft"))
    for mode in (Mode.SD, Mode.SSD):
        answer = pipeline.generate(prompt, 24, mode=mode)
        assert answer.tokens == oracle_greedy(real(target).folder, prompt, 24)
    assert 0 < answer.stats.accepted < answer.stats.drafted
    assert answer.stats.cache_hits > 0
