"""The bookkeeping for layers that forget: places, recurrent states and snapshots."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.forgetting import ForgettingDecoder
from tests.support.simulation import VOCAB, plain_logits
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.native.pool import PAGE_TOKENS
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Outcome

PAGE, CHUNK = PAGE_TOKENS, 40
both_kinds = pytest.mark.parametrize("states", [0, 12], ids=["sliding", "recurrent"])


def text(length, seed=0):
    return tuple(np.random.default_rng(seed).integers(0, VOCAB, length).tolist())


def target(states, lookback=5, recent=200, slots=20000):
    return LocalTarget(ForgettingDecoder(StoreSizes(slots, recent, states), lookback, max_context=2000), CHUNK)


def answer(engine, prompt, count=1, salt=""):
    """The prompt with its greedy continuation, which is checked, and how many of its tokens were cached."""
    engine.open("only", prompt, Sampling(temperature=0, cache_salt=salt), len(prompt) + count)
    tokens, cached = prompt, 0
    while len(tokens) < len(prompt) + count:
        if isinstance(result := engine.verify({"only": ()})["only"], Outcome):
            assert result.tokens == (plain_logits(tokens).argmax(),)
            tokens, cached = tokens + result.tokens, cached + result.cached
    engine.close("only")
    return tokens, cached


@both_kinds
def test_a_sequence_of_any_length_needs_places_only_for_its_window_and_a_chunk(states):
    engine = target(states, lookback=9, recent=9 + 1 + CHUNK)
    answer(engine, text(1000), 50)
    assert engine.usage().recent_in_use == 0


@both_kinds
def test_a_next_turn_or_a_preempted_request_resumes_at_the_last_page(states):
    engine = target(states)
    tokens, _ = answer(engine, text(300), 70)
    assert answer(engine, tokens + text(9, seed=1))[1] == 368


@pytest.mark.parametrize(("states", "expected"), [(0, 320), (12, 288)], ids=["sliding", "recurrent"])
def test_a_next_turn_reuses_the_last_round_unless_a_state_has_yet_to_take_it_in(states, expected):
    tokens, _ = answer(target(states), text(300), 30)
    engine = target(states)
    engine.open("first", tokens[:300], Sampling(temperature=0), 400)
    while not isinstance(engine.verify({"first": ()})["first"], Outcome):
        pass
    assert engine.verify({"first": (tokens[301:-1],)})["first"].tokens == tokens[301:]
    engine.close("first")
    assert answer(engine, tokens + text(9, seed=1))[1] == expected
    assert answer(engine, tokens[:310] + text(9, seed=1))[1] == 288  # as after a stop string in that round


@both_kinds
def test_a_next_turn_whose_template_rewrites_the_answer_resumes_near_the_end_of_the_prompt(states):
    engine, prompt = target(states), text(322)
    answer(engine, prompt, 200)
    assert answer(engine, prompt[:-4] + text(90, seed=1))[1] == 304


@both_kinds
@pytest.mark.parametrize("question", [3, 20, 100, 300])
def test_a_shared_system_prompt_resumes_nearby_for_the_second_request_and_exactly_for_the_third(states, question):
    engine, system = target(states), text(90 * PAGE)
    _, second, third = (answer(engine, system + text(question, seed))[1] for seed in (1, 2, 3))
    assert len(system) - 3 * question - PAGE < second <= len(system) == third


def test_a_snapshot_in_demand_outlives_the_tentative_ones_of_later_prompts():
    engine, system = target(states=5), text(20 * PAGE)
    cached = [answer(engine, system + text(150, seed), 40)[1] for seed in range(1, 9)]
    assert cached[2:] == [len(system)] * 6


@pytest.mark.parametrize("rewritten", [0, 64], ids=["answers kept", "answers rewritten"])
def test_conversations_that_take_turns_each_resume_with_three_states_apiece(rewritten):
    engine, histories = target(states=25), [text(300, seed) for seed in range(8)]
    for turn in range(7):
        for index, history in enumerate(histories):
            tokens, cached = answer(engine, history + text(150, seed=100 + 8 * turn + index), 60)
            assert turn < 3 or cached > len(history) - 2 * PAGE
            histories[index] = tokens[: len(tokens) - rewritten]


@both_kinds
def test_a_snapshot_is_shared_only_under_the_same_salt(states):
    engine = target(states)
    assert [answer(engine, text(100), salt=salt)[1] for salt in ("ours", "theirs", "ours")] == [0, 0, 96]


def test_a_lone_state_passes_from_a_snapshot_to_the_next_sequence():
    engine = target(states=2)
    tokens, _ = answer(engine, text(100), 3)
    engine.open("other", text(5, seed=1), Sampling(), 9)
    engine.verify({"other": ()})
    assert answer(engine, tokens)[1] == 96


@both_kinds
def test_prompts_that_arrive_together_share_the_work_on_their_prefix(states):
    engine, system = target(states, lookback=37, recent=400), text(800)
    waiting = {"long": system + text(30, seed=1), "short": system + text(5, seed=2)}
    for name, prompt in waiting.items():
        engine.open(name, prompt, Sampling(temperature=0), 900)
    while waiting:
        for name, result in engine.verify(dict.fromkeys(waiting, ())).items():
            if isinstance(result, Outcome):
                assert result.tokens == (plain_logits(waiting.pop(name)).argmax(),)
                engine.close(name)
    assert engine.decoder.rows_run < 1.4 * len(system)
    assert engine.usage().recent_in_use == 0


def test_two_answers_to_a_long_prompt_leave_the_snapshots_of_other_prompts():
    engine = target(states=16)
    earlier, _ = answer(engine, text(100, seed=1))
    waiting = dict.fromkeys(("first", "second"), ())
    for name in waiting:
        engine.open(name, text(1500), Sampling(), 1501)
    while waiting:
        for name, result in engine.verify(waiting).items():
            if isinstance(result, Outcome):
                engine.close(name)
                del waiting[name]
    assert answer(engine, earlier)[1] == 96


@both_kinds
def test_a_page_that_is_evicted_takes_its_snapshot_along(states):
    engine = target(states, recent=150, slots=150)
    for seed in range(10):
        answer(engine, text(140, seed))
    pool = engine.decoder.pool
    assert sorted(pool.places[pool.take(150)]) == list(range(150))


_RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 1, 2, PAGE - 1, PAGE, 2 * PAGE])), max_size=3)
_TOKENS = _RUNS.map(lambda runs: tuple(token for token, count in runs for _ in range(count)))
_ACTIONS = st.sampled_from([*["run", "commit", "read"] * 3, "reuse", "rerun", "prune", "break", "close"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    sizes=st.builds(StoreSizes, st.sampled_from([200, 900]), st.sampled_from([90, 400]), st.sampled_from([0, 3, 4, 9])),
    lookback=st.sampled_from([0, 3, PAGE, 37]),
    steps=st.lists(st.tuples(st.integers(0, 2), _ACTIONS, _TOKENS), min_size=15, max_size=50),
)
def test_every_row_reads_its_own_text_and_nothing_leaks(sizes, lookback, steps):
    decoder = ForgettingDecoder(sizes, lookback, max_context=6000)
    contexts = [decoder.open(()) for _ in range(3)]

    def check(*queries):
        queries = [query for query in queries if query.count <= query.length]
        for query, logits in zip(queries, decoder.logits(queries), strict=True):
            tokens = query.tokens_from(0)
            ends = range(len(tokens) - query.count + 1, len(tokens) + 1)
            assert [row.tolist() for row in logits] == [plain_logits(tokens[:end]).tolist() for end in ends]

    def read(context, tokens):
        context.commit(tokens[context.reuse(tokens) :])
        check(*(Query(each, (), 0) for each in contexts))

    def break_off(context, tokens):
        decoder.after_storing = lambda rows: 1 / 0
        with suppress(ZeroDivisionError):
            check(Query(context, tokens))

    actions = {
        "run": lambda context, tokens: check(Query(context, tokens[:3]), Query(context, tokens, len(tokens) + 1)),
        "rerun": lambda context, tokens: check(Query(context, ()), Query(context, (), len(tokens))),
        "commit": lambda context, tokens: context.commit(tokens),
        "reuse": lambda context, tokens: context.reuse(tokens),
        "prune": lambda context, tokens: context.prune(),
        "close": lambda context, tokens: None,
        "read": read,
        "break": break_off,
    }
    for owner, action, tokens in steps:
        closing = [owner] if action in ("break", "close") else []
        try:
            actions[action](contexts[owner], tokens)
        except GenerationError:
            closing = range(3) if action == "read" else [owner]
        decoder.after_storing = lambda rows: None
        for index in closing:
            contexts[index].close()
            contexts[index] = decoder.open(())
    for context in contexts:
        context.close()
    pool, most = decoder.pool, min(sizes.slots, sizes.recent)
    assert (pool.usage().in_use, pool.usage().recent_in_use) == (0, 0)
    assert sorted(pool.take_state() for _ in range(sizes.states)) == list(range(sizes.states))
    assert len(set(pool.places[pool.take(most)].tolist()) - {-1}) == most
