"""A row's logits are those of one pass of Transformers over the text up to it, however the text was cut into passes."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import CONTEXT, SWITCH, oracle_logits, relative_error, write_model
from tests.support.pipeline import Pipeline, decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.transformers.passes import Passes
from triton_ssd.speculation.config import Mode

TOKENS = tuple(np.random.default_rng(0).integers(0, 256, CONTEXT).tolist())


@cache
def after(folder, tokens):
    return oracle_logits(folder, tokens)[-1]


def check(folder, model, queries):
    for query, rows in zip(queries, model.logits(queries), strict=True):
        text = tuple(query.tokens_from(0))
        assert len(rows) == query.count
        for length, row in enumerate(rows, len(text) - query.count + 1):
            assert relative_error(row, after(folder, text[:length])) < 1e-4, length


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("phi3", "transformers"),
        ("phi3", "native"),
        ("gemma2", "transformers"),
        ("mistral", "transformers"),
        ("qwen2", "native"),
    ],
)
def test_any_chunks_branches_and_rollbacks(tiny, family, engine):
    folder, model = tiny(family), decoder(tiny(family), engine)
    branches = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=3)
    rounds = st.lists(st.tuples(branches, st.integers(1, 5)), min_size=1, max_size=4)

    @settings(max_examples=25 if family == "phi3" else 4, deadline=None, derandomize=True)
    @given(st.integers(SWITCH - 7, SWITCH + 2), st.sampled_from([9, 23, 100]), st.booleans(), rounds)
    def run(length, chunk, announced, rounds):
        context = model.open((), salt=str(object()))
        context.commit(TOKENS[:1])
        while (start := len(context.tokens)) < length:
            check(folder, model, [Query(context, (), 0)])
            start += context.reuse(TOKENS[start : length - 1]) if announced else 0
            context.commit(TOKENS[start : min(length, start + chunk)])
        for branches, accepted in rounds:
            ahead = TOKENS[len(context.tokens) :]
            suffixes = [ahead[:right] + (7,) * wrong for right, wrong in branches]
            check(folder, model, [Query(context, suffix, len(suffix) + 1) for suffix in suffixes])
            context.commit(ahead[:accepted])
        context.close()

    run()


def test_the_two_rotations_differ(tiny):
    short, long = (oracle_logits(tiny("phi3"), TOKENS[:length])[SWITCH - 1] for length in (SWITCH, SWITCH + 1))
    assert relative_error(short, long) > 0.1


@pytest.mark.parametrize("length", [SWITCH - 8, SWITCH + 8])
@pytest.mark.parametrize("mode", [Mode.AR, Mode.SD, Mode.SSD])
@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_longrope_gives_one_text_in_every_mode(tiny, sibling, engine, mode, length):
    folder, text = tiny("phi3"), TOKENS[:length]
    for _ in range(14):
        text += (int(after(folder, text).argmax()),)
    pipeline = Pipeline(decoder(folder, engine), decoder(sibling(folder), engine, role="draft"))
    assert pipeline.generate(TOKENS[:length], 14, mode=mode).tokens == text[length:]


@pytest.mark.parametrize("length", [SWITCH - 2, SWITCH + 20])
def test_longrope_shares_a_prefix_between_texts_that_turn_the_same_way(tiny, length):
    model, reused = decoder(tiny("phi3")), []
    for prompt in (TOKENS[: 2 * SWITCH + 18 - length], TOKENS[:length], TOKENS[:length]):
        context = model.open((), salt=f"prefix {length}")
        reused.append(context.reuse(prompt[:-1]))
        context.commit(prompt[reused[-1] :])
        check(tiny("phi3"), model, [Query(context, (), 1)])
        context.commit(())
        context.close()
    assert reused == [0, reused[1], length // 16 * 16]
    assert not model.usage().in_use


@pytest.mark.parametrize(("prompt", "widest"), [(SWITCH - 9, 16 + 1), (SWITCH + 9, 1 + 1)])
def test_no_call_reads_the_whole_text_again_at_the_switch(tiny, monkeypatch, prompt, widest):
    model, widths, forward = decoder(tiny("phi3"), "transformers"), [], Passes.run
    monkeypatch.setattr(Passes, "run", lambda *given: widths.append(len(given[3][0])) or forward(*given))
    context, before = model.open((), salt=f"switch {prompt}"), model.usage().in_use
    for length in range(SWITCH + 20):
        context.reuse(TOKENS[length : prompt - 1])
        context.commit(TOKENS[length : length + 1])
        model.logits([Query(context, (), int(length + 1 >= prompt))])
    assert max(widths) == widest
    assert model.usage().in_use - before == context.stored == SWITCH + 20
    context.close()


def test_dynamic_rope_never_leaves_its_first_scale(tmp_path):
    folder = write_model(tmp_path, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    model = decoder(folder, "auto")
    assert model.max_context == CONTEXT
    context = model.open(TOKENS[:100])
    check(folder, model, [Query(context, TOKENS[100:], 1)])
    check(folder, model, [Query(context, (), 1)])
