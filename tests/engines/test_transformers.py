"""The transformers engine on recurrent and sliding layers: its logits, its passes, what it reuses and its memory."""

import logging
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import (
    OTHER_RECURRENT,
    TOKENS,
    all_logits,
    amend,
    edited,
    needs_transformers_5,
    oracle_logits,
    relative_error,
)
from tests.support.pipeline import CAPACITY, CLASSICAL, Pipeline, decoder, plan
from tests.support.quantized import write_mxfp4
from tests.support.wrappers import write_wrapped
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.transformers import probing
from triton_ssd.engines.transformers.decoder import TransformersDecoder
from triton_ssd.engines.transformers.passes import METHODS, Passes
from triton_ssd.engines.transformers.snapshots import Snapshot
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import Outcome

pytestmark = needs_transformers_5

FAMILIES = [*OTHER_RECURRENT, "qwen3.5", "gemma4-e"]
WRONG = 7  # a token that `TOKENS` has nowhere near its start
PROMPT = TOKENS[:50]
TOLERANCE = 1e-4  # of a row, relative to its norm


def fresh(folder, dtype="float32", **capacity):
    """One that has kept nothing yet."""
    return TransformersDecoder(plan(folder, "transformers", dtype, capacity=replace(CAPACITY, **capacity)))


def error(folder, model, queries):
    """Of the worst row, against one pass without a cache."""
    errors = [0.0]
    for query, rows in zip(queries, model.logits(queries), strict=True):
        assert len(rows) == query.count
        if query.count:
            errors += map(relative_error, rows, oracle_logits(folder, query.tokens_from(0))[-query.count :])
    return max(errors)


def prefilled(model, prompt, salt="", chunk=32):
    """As a target does it. Also returns how many tokens were reused. The last chunk has yet to run."""
    context = model.open((), salt)
    reused = context.reuse(prompt[:-1])
    for start in range(reused, len(prompt), chunk):
        model.logits([Query(context, (), 0)])
        context.commit(prompt[start : start + chunk])
    return context, reused


def turn(folder, model, prompt, answer=(), salt=""):
    """Checks each row of the answer, and returns how many tokens were reused."""
    context, reused = prefilled(model, prompt, salt)
    assert error(folder, model, [Query(context, answer, len(answer) + 1)]) < TOLERANCE
    context.commit((*answer, WRONG))
    context.close()
    return reused


@pytest.fixture
def widths(monkeypatch):
    """The rows of each pass."""
    seen, run = [], Passes.run
    monkeypatch.setattr(Passes, "run", lambda *given: seen.append(len(given[3][0])) or run(*given))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_any_chunks_branches_rollbacks_and_evictions(tiny, family):
    folder, model = tiny(family), decoder(tiny(family), "transformers")
    branches = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), st.booleans()), min_size=1, max_size=2)
    rounds = st.lists(st.tuples(branches, st.integers(0, 5), st.booleans()), min_size=3, max_size=5)

    @settings(max_examples=4, deadline=None, derandomize=True)
    @given(st.sampled_from([1, 20, 45]), st.sampled_from([7, 40]), rounds)
    def run(length, chunk, rounds):
        context, _ = prefilled(model, TOKENS[:length], "any", chunk)
        for branches, accepted, short_of_memory in rounds:
            ahead = TOKENS[len(context.tokens) :]
            suffixes = [(ahead[:right] + (WRONG,) * wrong, verifies) for right, wrong, verifies in branches]
            queries = [Query(context, suffix, len(suffix) + 1 if verifies else 1) for suffix, verifies in suffixes]
            assert error(folder, model, queries) < TOLERANCE
            if short_of_memory:
                context.shrink()
            context.commit(ahead[:accepted])
        context.close()

    run()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stale_state_would_be_noticed(tiny, family):
    """With the right KV and positions, but the recurrent states, tails and windows of another text."""
    folder, model = tiny(family), decoder(tiny(family), "transformers")
    context, other = model.open(PROMPT), model.open(PROMPT[::-1])
    model.logits([Query(context, (), 1), Query(other, (), 1)])
    context.recent = other.recent
    assert error(folder, model, [Query(context, (WRONG,), 1)]) > 50 * TOLERANCE


@pytest.mark.parametrize("family", ["nemotron-h", "granite4-h", "jamba", "mamba2", "qwen3.5"])
def test_the_tiny_models_remember_for_long(tiny, family):
    """Without their attention, a change 40 tokens back still moves the logits far beyond what the tests allow."""
    model = AutoModelForCausalLM.from_pretrained(tiny(family)).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter *= not name.endswith("o_proj.weight")
    first, second = model(torch.tensor([PROMPT, (WRONG,) * 10 + PROMPT[10:]]), use_cache=False).logits[:, -1].numpy()
    assert relative_error(first, second) > 50 * TOLERANCE


@pytest.mark.parametrize("family", ["nemotron-h", "granite4-h", "lfm2", "jamba", "zaya", "zamba"])
def test_every_mode_gives_the_text_of_transformers(tiny, sibling, family):
    folder, prompt = tiny(family), TOKENS[:30]
    pair = decoder(folder, "transformers"), decoder(sibling(folder), "transformers", role="draft")
    runs = [(CLASSICAL, Mode.SD), (CLASSICAL, Mode.SSD), ({}, Mode.AUTO), ({}, Mode.AR)]
    answers = [Pipeline(*pair, prefill_chunk=11, **controls).generate(prompt, 20, mode=mode) for controls, mode in runs]
    (text,) = {answer.tokens for answer in answers}
    assert list(text) == oracle_logits(folder, prompt + text)[len(prompt) - 1 : -1].argmax(axis=1).tolist()
    assert 0 < answers[0].stats.accepted < answers[0].stats.drafted


@pytest.mark.parametrize(
    ("family", "method"), [("nemotron-h", 0), ("bamba", 0), ("jamba", 1), ("zaya", 2), ("zamba", 3)]
)
def test_each_model_gets_the_fastest_method_that_suits_it(tiny, family, method):
    assert decoder(tiny(family), "transformers")._passes.method == METHODS[method]


@pytest.mark.parametrize(("family", "method"), [("nemotron-h", 0), ("jamba", 1), ("zamba", 3)])
def test_rounding_hides_no_lost_state_from_the_probe(tiny, monkeypatch, family, method):
    monkeypatch.setattr(probing, "_ROUGH_ERROR", float("inf"))
    assert fresh(tiny(family), "bfloat16")._passes.method == METHODS[method]


@pytest.mark.parametrize("family", ["qwen3", "gemma4-e", "nemotron-h", "lfm2", "jamba", "qwen3.5"])
def test_a_round_takes_one_pass_with_a_row_for_each_node(tiny, widths, family):
    model = decoder(tiny(family), "transformers")
    context = model.open(PROMPT, "rounds")
    model.logits([Query(context, (), 1)])
    context.commit(TOKENS[50:51])
    widths.clear()
    for accepted in (0, 4, 2, 0, 1):
        ahead = TOKENS[len(context.tokens) :]
        model.logits([Query(context, ahead[:accepted] + (WRONG,) * (4 - accepted), 5)])
        context.commit(ahead[: accepted + 1])
    assert widths == [5] * 5


def test_a_cache_that_cannot_undo_repeats_few_rows_and_seldom_takes_a_further_pass(tiny, widths):
    model = decoder(tiny("zaya"), "transformers")
    context = model.open(TOKENS[:1], "rounds")
    widths.clear()
    for length in range(1, 41):
        model.logits([Query(context, (WRONG,), 2)])
        context.commit(TOKENS[length : length + 1])
    assert (len(widths), max(widths)) == (40 + 2, 16 + 1)


@pytest.mark.parametrize("family", ["qwen3", "gemma4-e", "nemotron-h", "jamba"])
def test_a_next_turn_goes_on_from_the_last_one_under_the_same_salt(tiny, family):
    folder, model, is_plain = tiny(family), fresh(tiny(family)), family == "qwen3"
    assert turn(folder, model, PROMPT, TOKENS[50:60]) == 0
    assert (model.usage().in_use, model.usage().reusable) == (0, 60)
    assert turn(folder, model, TOKENS[:80], salt="another") == 0
    assert turn(folder, model, TOKENS[:80], TOKENS[80:90]) == 60
    assert model.usage().reusable == 80 + 90  # The second turn has replaced the first.
    rerendered = TOKENS[:77] + TOKENS[100:130]
    assert turn(folder, model, rerendered) == (77 if is_plain else 80 - 8)


def test_a_third_prompt_resumes_where_two_have_parted(tiny):
    folder, model = tiny("nemotron-h"), fresh(tiny("nemotron-h"))
    prompts = [TOKENS[:30] + TOKENS[start : start + 25] for start in (60, 90, 120)]
    assert [turn(folder, model, prompt) for prompt in prompts] == [0, 0, 30]


def test_what_a_drafted_nan_has_touched_is_not_reused(tiny, tmp_path):
    folder = edited(tiny("qwen3"), tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][200].fill_(torch.nan))
    model, prompt = fresh(folder), tuple(range(40))
    context, _ = prefilled(model, prompt)
    model.logits([Query(context, (200,), 2)])
    context.close()
    assert turn(folder, model, prompt) == 0


@pytest.mark.parametrize("family", ["qwen3", "gemma4-e", "mamba2", "qwen3.5"])
def test_the_tensors_stay_within_the_kv_memory(tiny, family):
    """Long proposals, whose states alone would not fit, take turns with closed sequences."""
    capacity = {"kv_tokens": 200, "sequences": 2, "prefill_chunk": 32, "lookahead": 20}
    folder, model = tiny(family), fresh(tiny(family), **capacity)
    most = plan(folder, "transformers", capacity=replace(CAPACITY, **capacity)).kv_bytes
    for salt in "abcd":
        contexts = [prefilled(model, prompt, salt)[0] for prompt in (PROMPT, PROMPT[::-1])]
        for _ in range(2):
            assert error(folder, model, [Query(context, TOKENS[50:70], 21) for context in contexts]) < TOLERANCE
            assert 0 < model._store.nbytes <= most
            for context in contexts:
                context.commit((*TOKENS[50:53], WRONG))
        for context in contexts:
            context.close()
    assert 0 < model._store.nbytes <= most
    assert (turn(folder, model, PROMPT[::-1], salt="d") > 0, turn(folder, model, PROMPT, salt="a")) == (True, 0)


@pytest.mark.parametrize("family", ["gemma4-e", "mistral", "nemotron-h", "granite4-h", "lfm2", "jamba", "qwen3.5"])
def test_the_plan_knows_about_what_a_sequence_takes(tiny, family):
    """So sliding layers hold their window, and not the whole text."""
    model, costs = fresh(tiny(family)), plan(tiny(family), "transformers").store_costs
    model.logits([Query(context := model.open(TOKENS), (), 1)])
    planned = len(TOKENS) * costs.token + (costs.lookback + 1) * costs.recent + costs.state
    assert 0.8 * planned < model._store.nbytes < 1.05 * planned
    assert [type(each) for each in context.snapshots] == [Snapshot]


def test_a_window_that_the_models_class_does_not_read_drops_no_kv(tiny, tmp_path):
    folder = amend(edited(tiny(), tmp_path, lambda _: None) / "config.json", sliding_window=20)
    assert turn(folder, fresh(folder), TOKENS[:100], TOKENS[100:105]) == 0


@pytest.mark.parametrize(
    ("wrapper", "family"), [("qwen3_5_moe", "qwen3.5-moe"), ("gemma4", "gemma4-e"), ("mistral3", "ministral3")]
)
def test_a_model_within_a_wrapper_for_images_runs(tiny, tmp_path, wrapper, family):
    folder, expected = write_wrapped(tiny(family), tmp_path, wrapper)
    model = fresh(folder)
    context, _ = prefilled(model, TOKENS[:-5])
    (logits,) = model.logits([Query(context, TOKENS[-5:], 6)])
    assert relative_error(logits, expected[-6:]) < TOLERANCE


def test_mxfp4_is_unpacked_as_it_loads(tiny, tmp_path):
    folder = write_mxfp4(tiny("gpt-oss", hidden_size=96, intermediate_size=96), tmp_path)
    model = fresh(folder)
    assert relative_error(all_logits(model), all_logits(decoder(folder, "native"))) < TOLERANCE
    loaded = sum(parameter.nbytes for parameter in model._passes.model.parameters())
    assert plan(folder, "transformers").weight_bytes == pytest.approx(loaded, rel=0.05)


def test_a_state_outside_the_cache_is_refused(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model("recurrent_gemma", num_hidden_layers=3, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="keeps a state outside its cache"):
        fresh(tmp_path)


@pytest.mark.parametrize(
    ("engine", "cause"), [("auto", "model_type = 'lfm2'"), ("transformers", "the settings name it")]
)
def test_the_start_says_why_this_engine_runs_and_what_it_costs(tiny, caplog, engine, cause):
    with caplog.at_level(logging.WARNING):
        load_decoder(plan(tiny("lfm2"), engine))
    for words in (cause, "does not batch", "chains, not trees", "reuses earlier turns", "4 bytes each", "nearly tie"):
        assert words in caplog.text


def test_the_start_tells_of_a_model_that_takes_a_pass_for_each_token(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        load_decoder(plan(tiny("zamba"), "auto"))
    assert "takes a pass for each token" in caplog.text


def test_a_sequence_whose_pass_broke_off_is_not_reused(tiny, monkeypatch):
    folder, model = tiny("qwen3"), fresh(tiny("qwen3"))
    context, _ = prefilled(model, PROMPT)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Passes, "run", lambda *given: 1 / 0)
        model.logits([Query(context, (), 1)])
    context.close()
    assert turn(folder, model, PROMPT) == 0


def test_a_long_prompt_that_waits_behind_another_still_saves_a_snapshot_before_its_end(tiny):
    engine, prompt = LocalTarget(fresh(tiny("lfm2")), prefill_chunk=8), TOKENS + TOKENS[:60]

    def cached(**prompts):
        for name, tokens in prompts.items():
            engine.open(name, tokens, Sampling(), len(tokens) + 1)
        while prompts:
            for name, result in engine.verify(dict.fromkeys(prompts, ())).items():
                if isinstance(result, Outcome):
                    engine.close(name)
                    del prompts[name]
        return result.cached

    cached(ahead=(WRONG,) * 12, behind=prompt)
    assert cached(next_turn=prompt[:-3] + (WRONG,) * 9) == len(prompt) - 8
