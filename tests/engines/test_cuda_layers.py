"""Each kind of layer on the CUDA path, with its stores, against Transformers in float32.

All stores start as NaN here. Triton's interpreter is slow, so the tests without the `gpu` mark keep to a few rows.
"""

from dataclasses import MISSING, fields, replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.support.gpu import HAS_GPU
from tests.support.graph_decoders import graph_decoder, read_model, with_buckets
from tests.support.models import (
    CONTEXT,
    CPU_ONLY,
    edited,
    needs_transformers_5,
    oracle_logits,
    relative_error,
    write_model,
    write_sibling,
)
from tests.support.pipeline import plan
from tests.support.ranking import rank_tokens
from tests.support.simulation import forking
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.native.cuda.mixer import Resources
from triton_ssd.engines.native.layers import SILU
from triton_ssd.engines.native.support import missing_feature
from triton_ssd.errors import StartupError
from triton_ssd.sampling.sampler import pick_token
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode, Spread
from triton_ssd.speculation.lookup.source import Lookup, Match
from triton_ssd.speculation.messages import Budget, DraftRequest, Frontier
from triton_ssd.speculation.paths import Bounds, Node

gpu = pytest.mark.gpu
pytestmark = [pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter"), needs_transformers_5]

TOKENS = tuple(np.random.default_rng(0).integers(10, 256, 1500).tolist())
DELTA, FULL = "linear_attention", "full_attention"
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A Qwen3.5 with these kinds of layers, and by default with one head of each sort."""

    @cache
    def folder(*kinds, key_heads=1, value_heads=1, value_size=10, **options):
        heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads} | ONE_HEAD
        layers = {"num_hidden_layers": len(kinds), "layer_types": list(kinds), "linear_value_head_dim": value_size}
        return write_model(tmp_path_factory.mktemp("qwen"), "qwen3.5", **heads | layers | options)

    return folder


@pytest.fixture(params=["recurrent", "sliding"])
def forgetful(request, tiny, qwen):
    """The smallest model of each kind that has places. A second recurrent layer overwrites the first's workspace."""
    if request.param == "recurrent":
        return qwen(DELTA, DELTA)
    return tiny("mistral", num_hidden_layers=1, sliding_window=3, **ONE_HEAD)


@pytest.fixture(autouse=True)
def stores_start_as_nan(monkeypatch):
    allocate = Resources.store
    monkeypatch.setattr(Resources, "store", lambda *shape, **options: allocate(*shape, **options).fill_(torch.nan))


def check(folder, model, *queries, tolerance=1e-5):
    for query, logits in zip(queries, model.logits(queries), strict=True):
        assert relative_error(logits, oracle_logits(folder, query.tokens_from(0))[-query.count :]) < tolerance


@pytest.mark.parametrize(("family", "layers", "length"), [("smollm3", 2, 3), ("granite4", 2, 3), ("ministral3", 1, 17)])
def test_a_family_of_attention_has_the_logits_of_transformers(tiny, family, layers, length):
    """SmolLM3's second layer does not turn. Ministral's queries grow from position 16 on."""
    folder = tiny(family, num_hidden_layers=layers, **ONE_HEAD)
    model = with_buckets(folder, (4,))
    check(folder, model, Query(model.open(TOKENS[:length]), (1,), 3))


def test_a_hybrid_runs_a_tree_that_is_cut_into_passes_beside_another_sequence(qwen):
    folder = qwen(DELTA, FULL, key_heads=2, value_heads=4, value_size=22, num_attention_heads=2)
    model = with_buckets(folder, (3,))
    first, second = model.open(TOKENS[:5]), model.open((9,))
    check(folder, model, Query(first, (1,), 6), Query(second, ()), Query(first, (2,)))


def test_accepted_tokens_are_replayed_and_a_kept_subtree_goes_on(forgetful):
    """The places are so few that they are used again, and so differ from the slots."""
    model = with_buckets(forgetful, (1, 4), places=10)
    context = model.open(TOKENS[:3])
    check(forgetful, model, Query(context, (1, 2, 3, 4), 5), Query(context, (1, 5)))
    context.commit((1, 2))
    check(forgetful, model, Query(context, (8,)), Query(context, ()), Query(context, (3, 4, 6)))
    context.commit((3, 7, 8))
    check(forgetful, model, Query(context, (9,), 2))
    context.commit((9, 5))
    check(forgetful, model, Query(context, (4,), 2))
    read = context.prefix[max(0, context.folded - model.pool.lookback) :]
    assert (model.pool.places[read] != read).any()


def test_a_prompt_goes_in_chunks_and_another_resumes_from_its_saved_state(forgetful):
    model = with_buckets(forgetful, (1, 8), places=24)
    first, second = model.open(()), model.open(())
    for chunk in (TOKENS[:8], TOKENS[8:19]):
        first.commit(chunk)
        check(forgetful, model, Query(first, ()))
    first.commit(())
    assert second.reuse((*TOKENS[:17], 5)) == 16
    second.commit((TOKENS[16], 5))
    check(forgetful, model, Query(first, (1,)))  # This pass makes the copy for the other sequence.
    check(forgetful, model, Query(second, (), 2))


def test_a_nan_reaches_no_other_sequence_nor_the_next_owner_of_its_memory(qwen, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][3] = torch.nan

    folder = qwen(DELTA, FULL)
    model = with_buckets(edited(folder, tmp_path, spoil), (4,))
    spoilt, sound = model.open((3, 4)), model.open((5,))
    lost, kept = model.logits([Query(spoilt, ()), Query(sound, ())])
    assert np.isnan(lost).all() and relative_error(kept, oracle_logits(folder, (5,))) < 1e-5
    spoilt.close()
    check(folder, model, Query(model.open((6, 7)), (), 2))


def test_the_device_grows_from_the_state_and_the_places_of_nodes_that_the_host_has_not_seen(forgetful):
    draft, sampling = LocalDraft(with_buckets(forgetful, (1, 2, 4), places=24)), Sampling(0.8, seed=1)
    texts, pool = {"a": TOKENS[:5], "b": (5,)}, draft.decoder.pool
    pool.let_go(np.array(apart := pool.take(3)))  # These slots keep no places, so the two differ for all others.

    def grow(steps, width, **nodes):
        terms = {"by_rank": Spread.GEOMETRIC.by_rank(0.6), "width": 2}
        frontiers = {
            name: Frontier(tuple(Node(*node) for node in own), Bounds(9 if name == "a" else 0), **terms)
            for name, own in nodes.items()
        }
        grown = draft.grow(DraftRequest(frontiers, Budget(steps, width)), lambda: False).expansions
        for name, path in [(name, path) for name, own in grown.items() for path in own]:
            logits, position = oracle_logits(forgetful, texts[name] + path)[-1], len(texts[name] + path)
            expected = rank_tokens(logits, sampling, position, pick_token(logits, sampling, position))
            assert grown[name][path].candidates == pytest.approx(expected, abs=1e-4)
        return grown["a"]

    for name, text in texts.items():
        draft.open(name, text, sampling, CONTEXT)
    deepest = max(grow(3, 4, a=[(1.0, ())], b=[(1.0, ())]), key=len)  # The rows of b are idle after its first step.
    assert len(deepest) == 2
    draft.extend("a", deepest[:1])
    texts["a"] += deepest[:1]
    given = [(0.9, (8,)), (0.8, (deepest[1], 7))]
    assert (deepest[1], 7) in grow(2, 1, a=given)
    draft.shutdown()
    pool.give_back(apart)
    assert draft.usage().in_use == draft.usage().recent_in_use == 0


def test_the_device_runs_a_row_in_the_same_step_as_its_parent(forgetful):
    draft, text = LocalDraft(with_buckets(forgetful, (2,), places=24)), TOKENS[:3]
    draft.decoder.pool.let_go(np.array(draft.decoder.pool.take(3)))  # So the slots differ from the places.
    for _ in range(3):
        text += (int(oracle_logits(forgetful, text)[-1].argmax()),)
    draft.open("a", text[:3], Sampling(), CONTEXT)
    frontier = Frontier((Node(1.0, ()),), Bounds(9, chain=True), lookup=Lookup((Match(16, text[3:]),)))
    grown = draft.grow(DraftRequest({"a": frontier}, Budget(2, width=2)), lambda: False).expansions["a"]
    logits = oracle_logits(forgetful, text)[-1]
    expected = rank_tokens(logits, Sampling(), len(text), int(logits.argmax()))
    assert grown[text[3:]].candidates == pytest.approx(expected, abs=1e-4)


@(gpu if HAS_GPU else pytest.mark.exhaustive)
def test_a_pair_gives_the_text_of_transformers_with_a_draft_that_is_often_wrong(forgetful, tmp_path):
    length, modes = (60, Mode) if HAS_GPU else (16, [Mode.SSD])
    folders = forgetful, write_sibling(forgetful, tmp_path, noise=0.05)
    target, draft = (with_buckets(folder, (1, 2, 4, 8), slots=512) for folder in folders)
    pipeline = forking(target, draft, cache_capacity=24 if HAS_GPU else 2, lookahead=2)
    pipeline.step_seconds = 0.3
    for mode in modes:
        answer = pipeline.generate(TOKENS[:3], length, mode=mode)
        picks = oracle_logits(forgetful, TOKENS[:3] + answer.tokens).argmax(-1)
        assert answer.tokens == tuple(picks[2 : 2 + length])
    assert 0 < answer.stats.accepted < answer.stats.drafted


def test_float16_holds_inputs_whose_convolution_and_state_would_overflow_it(qwen, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.linear_attn.in_proj_qkv.weight"] *= 1000
        tensors["model.layers.0.linear_attn.conv1d.weight"] *= 1000

    folder = edited(qwen(DELTA), tmp_path, enlarge)
    shape, tensors = read_model(folder)
    model = graph_decoder(shape, tensors, (4,), dtype=torch.float16)
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:  # A CPU has no product of float16 into float32.
            patch.setattr(torch, "mm", lambda left, right, out_dtype, out: out.copy_(left.float() @ right.float()))
        check(folder, model, Query(model.open(TOKENS[:3]), (1,), 4), tolerance=0.01)


@pytest.mark.parametrize("family", CPU_ONLY)
def test_a_family_for_the_cpu_is_refused_by_the_plan_and_by_the_kernels(tiny, family):
    assert missing_feature(plan(tiny(family)).checkpoint, CONTEXT, on_gpu=True).endswith("on a GPU")
    with pytest.raises(StartupError, match="no GPU kernel"):
        with_buckets(tiny(family), (1,))


def test_no_optional_part_of_a_layer_is_ignored(tiny):
    """Each that the model lacks is given in turn. It must be refused, or be one that other tests show to work."""
    shape, tensors = read_model(tiny(num_hidden_layers=1))
    (layer,), accepted = tensors.layers, set()
    holders = [
        (layer, lambda part: part),
        (layer.mixer, lambda part: replace(layer, mixer=part)),
        (layer.branches[0], lambda part: replace(layer, branches=[part])),
    ]
    for part, into_layer in holders:
        for name in (field.name for field in fields(part) if field.default is not MISSING):
            value = layer.mixer.query if name == "gate" else torch.ones(12)
            try:
                graph_decoder(shape, replace(tensors, layers=[into_layer(replace(part, **{name: value}))]), (1,))
                accepted.add(name)
            except StartupError:
                pass
    assert accepted == {"gate", "mixer_update_norm", "branches_update_norm"}
    for change in ({"logit_cap": 30.0}, {"activation": SILU._replace(limit=7.0)}):
        with pytest.raises(StartupError, match="no GPU kernel"):
            graph_decoder(replace(shape, **change), tensors, (1,))


@gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize(("value_heads", "heads", "kv_heads"), [(16, 8, 2), (48, 24, 4)], ids=["0.8B", "27B"])
def test_the_heads_of_qwen3_5_run_long_prompts_and_trees(qwen, value_heads, heads, kv_heads, dtype, tolerance):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 256, "linear_key_head_dim": 128}
    options = sizes | {"max_position_embeddings": 2048, "key_heads": 16, "value_heads": value_heads, "value_size": 128}
    folder = qwen(DELTA, FULL, DELTA, **options)
    model = with_buckets(folder, (8, 24, 512), context=2048, slots=4096, dtype=dtype)
    contexts = [model.open(TOKENS[:length]) for length in (1100, 1, *range(2, 8))]
    for accepted in ((), (1, 2, 9), (1, 5, 6, 7)):
        for context in contexts:
            context.commit(accepted)
        queries = [Query(context, path, 3) for context in contexts for path in ((1, 2), (1, 5, 6))]
        check(folder, model, *queries, tolerance=tolerance)
