"""The native engine's CUDA path against its plain float32 path on the CPU.

Triton's interpreter takes 50 ms for each head of a row, so the tests without the `gpu` mark keep to a few rows.
"""

import subprocess
import sys
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.gpu import HAS_GPU, new_queue, on_gpu
from tests.support.graph_decoders import with_buckets
from tests.support.models import (
    CONTEXT,
    CPU_ONLY,
    END_TOKEN,
    NATIVE_FAMILIES,
    oracle_greedy,
    oracle_logits,
    relative_error,
)
from tests.support.pipeline import CLASSICAL, Pipeline, decoder, plan
from tests.support.ranking import rank_tokens
from tests.support.simulation import forking
from triton_ssd.engines.conformance.trial import chains, picks
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.native.cuda.cut import find_floors
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, DeviceSampler, read_candidates
from triton_ssd.engines.native.cuda.scores import score
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.sampler import allowed_tokens, pick_token
from triton_ssd.sampling.settings import Place, ProcessorSettings, Sampling, ThoughtBudget
from triton_ssd.speculation.config import Mode, Spread
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier, Outcome
from triton_ssd.speculation.paths import Bounds, Node, leaves

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")

TOKENS = tuple(np.random.default_rng(0).integers(0, 256, 4000).tolist())
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10}
QWEN_27B = {
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
PROCESSORS = ProcessorSettings(
    1.5, 0.4, 0.7, ((5, 2.0), (6, -1.0)), ((7,),), min_tokens=3, end_tokens=(END_TOKEN,), prompt_length=2
)
SAMPLINGS = [
    Sampling(),
    Sampling(1.0, seed=2**64 - 1),
    Sampling(0.7, top_k=3, seed=1),
    Sampling(3.0, top_p=0.3, seed=2),
    Sampling(3.0, top_k=40, top_p=0.8, seed=3),
    Sampling(3.0, min_p=0.5, seed=4),
    Sampling(1e-38, top_p=0.9, seed=5),
    Sampling(3e38, top_k=5, seed=6),
]


@cache
def cuda(folder, dtype="float32", role="target"):
    return load_decoder(on_gpu(plan(folder, dtype=dtype, role=role)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"num_attention_heads": 2, "num_hidden_layers": 2, "sliding_window": 3}),
        ("phi4", {"sliding_window": 3}),
        ("granite", {}),
    ],
)
def test_prefixes_suffixes_and_passes_give_the_logits_of_transformers(tiny, family, options):
    folder = tiny(family, **SMALL | options)
    model = with_buckets(folder, (2, 8))
    first, second = model.open(TOKENS[:3]), model.open((9,))
    queries = [Query(first, (1, 2, 3, 4), 6), Query(second, ()), Query(first, (1, 5))]
    for query, logits in zip(queries, model.logits(queries), strict=True):
        assert relative_error(logits, oracle_logits(folder, query.tokens_from(0))[-query.count :]) < 1e-5


def test_a_long_prefix_is_split_between_workers(tiny):
    folder = tiny(**SMALL | {"num_attention_heads": 1, "hidden_size": 16})
    model = cuda(folder)
    context = model.open(TOKENS[:66])
    (logits,) = model.logits([Query(context, (1,), 3)])
    context.close()
    assert relative_error(logits, oracle_logits(folder, (*TOKENS[:66], 1))[-3:]) < 1e-5


def test_sequences_that_share_a_prefix_may_be_longer_together_than_the_kv_store(tiny):
    folder = tiny(**SMALL | {"num_attention_heads": 1, "hidden_size": 16})
    model = with_buckets(folder, (2,), slots=48)
    contexts = [model.open(TOKENS[:32]), *(model.open(()) for _ in range(7))]
    model.logits([Query(contexts[0], ())])
    contexts[0].commit(())
    assert [context.reuse(TOKENS[:33]) for context in contexts[1:]] == [32] * 7
    logits = model.logits([Query(context, (token,)) for token, context in enumerate(contexts)])
    assert relative_error(logits[7], oracle_logits(folder, (*TOKENS[:32], 7))[-1:]) < 1e-5


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile them")
@pytest.mark.parametrize(
    ("family", "options", "arguments", "count"),
    [
        ("gemma3", {"head_dim": 256}, (), 9),
        ("qwen3", {"head_dim": 128}, (), 9),
        ("qwen3.5", QWEN_27B, (), 13),
        pytest.param("qwen3.5", QWEN_27B, ("float32", "86"), 13, marks=pytest.mark.exhaustive),
        pytest.param("qwen3.5", QWEN_27B, ("float16", "80"), 13, marks=pytest.mark.exhaustive),
        pytest.param("smollm3", {"hidden_size": 512}, (), 9, marks=pytest.mark.exhaustive),
        pytest.param("ministral3", {"head_dim": 128}, (), 9, marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_compile_within_the_shared_memory_of_a_consumer_card(tiny, family, options, arguments, count):
    command = [sys.executable, "-m", "tests.support.compile_kernels", tiny(family, **options), *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    names, shared, _, stacks = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert len(set(names)) == count
    assert max(map(int, shared)) <= 99 * 1024
    assert set(stacks) == {"0"} or "float32" in arguments  # In 16 bits, no register spills.


def test_the_noise_is_the_same_as_on_the_cpu():
    queue, size = new_queue(), 50_000
    with queue.active():
        seeds, positions = (queue.upload(np.array([value], np.uint64).view(np.int64)) for value in (2**64 - 3, 77))
        zeros = torch.zeros(1, size, device=queue.device)
        noise = queue.download(score(zeros, zeros[0, :1] + 1, seeds, positions, None).noisy)
    assert np.allclose(noise.ravel()[:size], gumbel_noise(2**64 - 3, 77, size), rtol=0, atol=2e-5)


def sample(logits, samplings, cuts=True):
    queue = new_queue()
    with queue.active():
        sampler = DeviceSampler(queue, len(logits))
        sampler.prepare(samplings, range(len(logits)))
        sampler.pick(queue.upload(logits), cuts, wants_candidates=True)
        return queue.download(sampler.results)


@pytest.mark.parametrize(
    ("rows", "size"), [(8, 300), pytest.param(400, 128_256, marks=gpu), pytest.param(400, 50_257, marks=gpu)]
)
def test_the_sampler_picks_and_ranks_as_on_the_cpu(rows, size):
    logits = np.random.default_rng(0).normal(-8, 3, (rows, size)).astype(np.float32)
    samplings = [SAMPLINGS[row % len(SAMPLINGS)] for row in range(rows)]
    results = sample(logits, samplings)
    for row, (sampling, candidates) in enumerate(zip(samplings, map(read_candidates, results), strict=True)):
        token = pick_token(logits[row], sampling, row)
        assert results[row, 0] == token
        if sampling.temperature < 1e6:
            expected = rank_tokens(logits[row], sampling, row, token)
            assert list(candidates) == list(expected)[: len(candidates)]  # Tokens that were cut take places.
            assert sampling.cuts or candidates == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("size", [300, pytest.param(128_256, marks=gpu)])
def test_the_floor_is_the_lowest_logit_that_the_cpu_keeps(size):
    rows = np.random.default_rng(1).normal(0, 3, (4, size)).astype(np.float32) - np.float32([[0], [20], [0], [5]])
    rows[0], rows[3, 9:] = rows[0].round(), -np.inf  # ties, and fewer tokens than top-k
    samplings = [Sampling(1.0, 7), Sampling(0.7, 0, 0.9), Sampling(2.0, 50, 0.6), Sampling(1.0, 20, 1e-9)]
    settings = np.float32([(each.temperature, each.top_k, each.top_p % 1, np.inf) for each in samplings]).T.copy()
    queue = new_queue()
    with queue.active():
        floors = queue.download(find_floors(queue.upload(rows), *queue.upload(settings)))
    assert floors.tolist() == [row[allowed_tokens(row, each)].min() for row, each in zip(rows, samplings, strict=True)]


@pytest.mark.parametrize("cuts", [False, True])
def test_an_unusable_row_picks_nothing_and_spoils_no_other(cuts):
    logits = np.zeros((4, 200), np.float32)
    logits[0, 150], logits[1, 3], logits[2], logits[3, 8] = np.nan, np.inf, -np.inf, 50
    results = sample(logits, [Sampling(1.0, top_p=0.5 if cuts else 1.0)] * 4, cuts)
    assert results[:, 0].tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 8]


def grown_on_both(folder, *calls):
    """Each call is a growth, or tokens for sequence a. Returns the CPU's last expansions, which the device's equal."""
    drafts, results = [LocalDraft(with_buckets(folder, (4,))), LocalDraft(load_decoder(plan(folder)))], [[], []]
    for draft, own in zip(drafts, results, strict=True):
        draft.open("a", (3, 4), Sampling(0.8, seed=1), CONTEXT)
        draft.open("b", (5,), Sampling(), CONTEXT)
        for call in calls:
            if isinstance(call, DraftRequest):
                own.append(draft.grow(call, lambda: False).expansions)
            else:
                draft.extend("a", call(own[-1]["a"]))
    for ours, theirs in zip(*results, strict=True):
        assert {name: set(nodes) for name, nodes in ours.items()} == {
            name: set(nodes) for name, nodes in theirs.items()
        }
        for name, path in [(each, path) for each, nodes in ours.items() for path in nodes]:
            assert ours[name][path].candidates == pytest.approx(theirs[name][path].candidates, abs=1e-4)
    assert drafts[0].usage().in_use == drafts[1].usage().in_use
    return results[1][-1]


def frontier(*nodes, depth=9, ends=(), width=2):
    return Frontier(
        tuple(Node(*node) for node in nodes),
        Bounds(depth, 0, frozenset(ends)),
        by_rank=Spread.GEOMETRIC.by_rank(0.6),
        width=width,
    )


def test_the_device_grows_the_trees_that_the_host_would_and_a_subtree_keeps_its_kv(tiny):
    untied = replace(frontier((1.0, ())), by_rank=(0.6, 0.3, 0.25))  # Of two equal scores, either may get the last row.
    first = DraftRequest({"a": untied, "b": frontier((1.0, ()), depth=1)}, Budget(3, width=4))
    given = DraftRequest({"a": frontier((0.9, (7, 8)), (0.8, ()), (0.7, (9,)), (0.65, (7, 1)))}, Budget(3, width=2))
    nodes = grown_on_both(tiny(**SMALL), first, lambda nodes: max(nodes, key=len)[:1], given)["a"]
    assert len(nodes) == 6 and {(9,), (7, 1)} < set(nodes)


def test_the_device_keeps_to_the_floor_and_expands_no_end_token(tiny):
    folder = tiny(**SMALL)
    (end,) = oracle_greedy(folder, (5,), 1)
    nodes = grown_on_both(folder, DraftRequest({"b": frontier((1.0, ()), ends=[end])}, Budget(9, 2, floor=0.1)))["b"]
    assert sorted(map(len, nodes)) == [0, 1, 2] and (end,) not in nodes


def test_the_device_guesses_from_what_the_model_said_in_an_earlier_call(tiny):
    chain = Frontier((Node(1.0, ()),), Bounds(9, chain=True), guesses=True)
    calls = DraftRequest({"a": chain}, Budget(3, width=1)), DraftRequest({"a": chain}, Budget(2, width=2))
    assert sorted(map(len, grown_on_both(tiny(**SMALL), *calls)["a"])) == [0, 1, 2, 3]


def test_the_device_stops_for_the_flag_and_leaks_no_slot(tiny):
    draft, flags = LocalDraft(with_buckets(tiny(**SMALL), (2,))), iter([False, True])
    draft.open("a", (3,), Sampling(), CONTEXT)
    assert draft.grow(chains({"a": [()]}, 9), flags.__next__).steps == 2
    draft.close("a")
    assert draft.usage().in_use == 0


def test_a_grammar_masks_its_own_rows_in_both_models(tiny):
    folder = tiny(**SMALL)
    grammars, device = grammars_for(folder / "tokenizer.json"), with_buckets(folder, (4,))
    guided = Sampling(processors=ProcessorSettings(grammar="start: /123/", prompt_length=1))
    for engine in (target := LocalTarget(device, None, grammars)), (draft := LocalDraft(device, None, grammars)):
        engine.open("free", (5,), Sampling(), CONTEXT)
        engine.open("guided", (5,), guided, CONTEXT)
    free = oracle_greedy(folder, (5,), 1)[0]
    outcomes = target.verify({"free": (), "guided": ((16,),)})
    assert outcomes == {"free": Outcome((free,)), "guided": Outcome((16, 17))}
    assert [each.forced for each in outcomes.values()] == [(), (18,)]
    skipping = chains({"guided": [()]}, 2)
    stepping = replace(skipping, frontiers={"guided": replace(skipping.frontiers["guided"], fast_forward=False)})
    assert picks(draft.grow(stepping, lambda: False), "guided") == (16, 17)
    assert picks(draft.grow(skipping, lambda: False), "guided") == (16, 17, 18)


def test_a_budget_masks_only_the_rows_of_its_closing(tiny):
    folder = tiny(**SMALL)
    target = LocalTarget(with_buckets(folder, (4,)), None, grammars_for(folder / "tokenizer.json"))
    budget = ThoughtBudget(1, Place.THOUGHT, ("0",), ("12",))
    (free,) = oracle_greedy(folder, (5,), 1)
    target.open("a", (5,), Sampling(processors=ProcessorSettings(thought=budget, prompt_length=1)), CONTEXT)
    after = oracle_greedy(folder, (5, free, 16, 17), 1)
    assert target.verify({"a": ((free, 16, 17),)}) == {"a": Outcome((free, 16, 17, *after))}


def test_a_prompt_is_scored_on_the_device_as_on_the_cpu(tiny):
    folder, sampling = tiny(**SMALL), Sampling(prompt_logprobs=2)
    device = with_buckets(folder, (4,))
    device.logits = None  # No row of logits may come to the host.
    ours, theirs = (Pipeline(each).generate(TOKENS[:6], 0, sampling=sampling) for each in (device, decoder(folder)))
    assert len(ours.prompt_logprobs) == 5
    for one, other in zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True):
        assert one.picked == pytest.approx(other.picked, abs=1e-4)
        assert dict(one.top) == pytest.approx(dict(other.top), abs=1e-4)


def test_the_target_shapes_and_reports_as_on_the_cpu(tiny):
    folder, sampling, outcomes = tiny(**SMALL), Sampling(processors=PROCESSORS, logprobs=2), []
    text = Pipeline(decoder(folder)).generate((3, 4), 4, sampling=sampling, min_tokens=3, stop_tokens=(END_TOKEN,))
    for target in (LocalTarget(with_buckets(folder, (4,)), prefill_chunk=4), LocalTarget(decoder(folder), 4)):
        target.open("a", (3, 4), sampling, CONTEXT)
        target.open("b", (5,), Sampling(), CONTEXT)
        target.open("long", (5, 6, 7), Sampling(), CONTEXT)
        outcomes.append(
            target.verify({"a": leaves([text.tokens[:3], (*text.tokens[:1], 99)]), "b": ((1,),), "long": ()})
        )
        target.shutdown()
    assert outcomes[0] == outcomes[1]
    assert outcomes[0]["a"].accepted == 3
    for ours, theirs in zip(outcomes[0]["a"].logprobs, outcomes[1]["a"].logprobs, strict=True):
        assert ours.picked == pytest.approx(theirs.picked, abs=1e-4)
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-4)


@pytest.mark.parametrize("kind", ["twin", pytest.param("sibling", marks=gpu), pytest.param("stranger", marks=gpu)])
def test_every_mode_gives_the_text_of_transformers(tiny, sibling, kind):
    options, length, modes = ({}, 60, Mode) if HAS_GPU else (SMALL, 7, [Mode.SSD])
    target = tiny(**options)
    draft = {"twin": target, "sibling": sibling(target), "stranger": tiny(seed=1, **options)}[kind]
    pipeline = forking(cuda(target), cuda(draft, role="draft"), cache_capacity=24 if HAS_GPU else 2, lookahead=2)
    pipeline.step_seconds = 0.3
    for mode in modes:
        answer = pipeline.generate(TOKENS[:3], length, mode=mode)
        assert answer.tokens == oracle_greedy(target, TOKENS[:3], length)
    assert answer.stats.accepted == answer.stats.drafted > 0 or kind != "twin"
    assert answer.stats.cache_hits > 0 or kind == "stranger"


def test_the_rejection_rule_picks_on_the_host_as_on_the_cpu(tiny):
    folder, length = tiny(**SMALL), 40 if HAS_GPU else 4
    rule = {"acceptance": "rejection", "saguaro_c": 0.5, "lookahead": 1, "mode": Mode.SD} | CLASSICAL
    pipelines = (Pipeline(load(folder), load(folder, role="draft"), **rule) for load in (cuda, decoder))
    ours, theirs = (each.generate(TOKENS[:2], length, sampling=Sampling(1.0, top_k=8, seed=1)) for each in pipelines)
    assert (ours.tokens, ours.stats.accepted) == (theirs.tokens, theirs.stats.accepted)
    assert ours.stats.accepted > 0


@gpu
@pytest.mark.parametrize("kind", ["twin", "stranger"])
def test_a_mixed_batch_gives_what_each_request_gets_alone_on_the_cpu(tiny, kind):
    samplings = [*SAMPLINGS[:6], *(replace(sampling, processors=PROCESSORS) for sampling in SAMPLINGS[:4])]
    requests = [
        Request(TOKENS[: 5 + 6 * index], 40, samplings[index % len(samplings)], [*Mode][index % 3], 1 + index % 7)
        for index in range(30)
    ]
    plain = Pipeline(decoder(tiny()), max_sequences=1)
    expected = plain.run(*(plain.answer(replace(request, mode=Mode.AR)) for request in requests))
    draft = cuda(tiny(seed=int(kind == "stranger")), role="draft")
    pipeline = forking(cuda(tiny()), draft, cache_capacity=64)
    answers = pipeline.run(*map(pipeline.answer, requests))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    assert kind != "twin" or sum(answer.stats.accepted for answer in answers) > 300
    assert cuda(tiny()).usage().in_use == draft.usage().in_use == 0


@gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 0.01), ("bfloat16", 0.06)])
@pytest.mark.parametrize("family", [family for family in NATIVE_FAMILIES if family not in CPU_ONLY])
def test_every_family_and_dtype_has_the_logits_of_transformers(tiny, family, dtype, tolerance):
    model = cuda(tiny(family), dtype)
    context = model.open(TOKENS[:150])
    (logits,) = model.logits([Query(context, TOKENS[150:200], 200)])
    context.close()
    assert relative_error(logits, oracle_logits(tiny(family), TOKENS[:200])) < tolerance


@gpu
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(14, 2, 64), (4, 4, 128), (8, 1, 256)])
def test_long_and_short_prefixes_share_a_pass(tiny, heads, kv_heads, size):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    folder = tiny("qwen3", max_position_embeddings=4096, rope_scaling=None, **sizes)
    model = with_buckets(folder, (8, 512), context=4096)
    contexts = [model.open(TOKENS[:length]) for length in (3000, 1, 700)]
    for suffix in ((), (1, 2, 3)):
        queries = [Query(context, suffix, len(suffix) + 1) for context in contexts]
        for query, logits in zip(queries, model.logits(queries), strict=True):
            assert relative_error(logits, oracle_logits(folder, query.tokens_from(0))[-query.count :]) < 1e-4


@gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_a_call_lets_the_device_run_dry_only_at_its_end(tiny, family):
    sampling = Sampling(1.0, top_p=0.9, processors=PROCESSORS, logprobs=2)
    target, draft = LocalTarget(cuda(tiny(family))), LocalDraft(cuda(tiny(family), role="draft"))
    growth = chains({"a": [(token,) for token in range(24)]}, 6)
    growth = replace(growth, frontiers={"a": replace(growth.frontiers["a"], guesses=True)})
    for engine, own, call in (
        (target, sampling, lambda: target.verify({"a": ((1, 2, 3), (1, 4))})),
        (draft, Sampling(1.0, top_p=0.9), lambda: draft.grow(growth, lambda: False)),
    ):
        engine.open("a", TOKENS[:50], own, CONTEXT)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            call()
            torch.cuda.set_sync_debug_mode("default")
        engine.shutdown()
        assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
