"""Runs `engines/conformance/` on every engine, allowing for no rounding. A new engine adds a line to ENGINES.

The reference there is the same model as a target, decoding one token at a time. The further tests here need more than
the interface: Transformers, which that reference must equal in float32, or an engine loaded in a special way.
vLLM takes too long to start for each test, so tests/vllm runs those that apply to it.
"""

from contextlib import ExitStack
from dataclasses import replace

import pytest
from scipy.special import log_softmax
from transformers import AutoConfig

from tests.support.gpu import on_gpu
from tests.support.models import (
    CONTEXT,
    END_TOKEN,
    VOCAB_SIZE,
    edited,
    needs_transformers_5,
    oracle_greedy,
    oracle_logits,
    poison_embedding,
)
from tests.support.pipeline import plan
from tests.support.trtllm import on_stand_in, prefills
from triton_ssd.engines.conformance import draft as draft_checks
from triton_ssd.engines.conformance import target as target_checks
from triton_ssd.engines.conformance.trial import (
    DraftTrial,
    TargetTrial,
    Terms,
    all_processors,
    chains,
    picks,
    with_wrong_token,
)
from triton_ssd.engines.interface import Prefilling
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.errors import DeadEndError
from triton_ssd.sampling.acceptance import CHILDREN
from triton_ssd.sampling.settings import Place, ProcessorSettings, Sampling, ThoughtBudget
from triton_ssd.speculation.messages import Outcome

ENGINES = [
    pytest.param(("qwen3", "native", "float32"), id="native-float32"),
    pytest.param(("qwen3", "native", "int8"), id="native-int8"),
    pytest.param(("qwen3", "transformers", "float32"), id="transformers-qwen3"),
    pytest.param(("mistral", "transformers", "float32"), id="transformers-sliding-window"),
    pytest.param(("gpt2", "transformers", "float32"), id="transformers-gpt2"),
    pytest.param(("nemotron-h", "transformers", "float32"), id="transformers-recurrent", marks=needs_transformers_5),
    pytest.param(("qwen3", "trtllm", "auto"), id="trtllm-stand-in"),
    pytest.param(("qwen3", "trtllm-public", "auto"), id="trtllm-stand-in-public-api"),
    pytest.param(("qwen3", "cuda", "float32"), id="native-cuda", marks=pytest.mark.gpu),
    pytest.param(("mistral", "cuda", "float32"), id="native-cuda-sliding-window", marks=pytest.mark.gpu),
    pytest.param(("qwen3.5", "cuda", "float32"), id="native-cuda-recurrent", marks=pytest.mark.gpu),
]
PROMPT = tuple(range(10, 31))
K = 4
CHUNK = 40


def every(checks, *but):
    """Those left out have a test below, which also pins what the contract leaves open."""
    kept = [check for check in checks if check.function not in but]
    return pytest.mark.parametrize("check", kept, ids=[check.function.__name__ for check in kept])


@pytest.fixture(params=ENGINES)
def engine_plan(request, tiny, monkeypatch):
    family, engine, dtype = request.param
    if engine.startswith("trtllm"):
        return on_stand_in(monkeypatch, plan(tiny(family)), public_api_only=engine == "trtllm-public")
    return on_gpu(plan(tiny(family), dtype=dtype)) if engine == "cuda" else plan(tiny(family), engine, dtype)


@pytest.fixture
def start(engine_plan):
    """Loads a "target" or a "draft" for a trial, perhaps from another folder or with another capacity."""

    def trial(role, folder=engine_plan.checkpoint.folder, **capacity):
        checkpoint, capacity = replace(engine_plan.checkpoint, folder=folder), replace(engine_plan.capacity, **capacity)
        load, kind = {"target": (load_target, TargetTrial), "draft": (load_draft, DraftTrial)}[role]
        engine = load(replace(engine_plan, checkpoint=checkpoint, capacity=capacity))
        engines.callback(engine.shutdown)
        return kind(engine, Terms(VOCAB_SIZE, capacity, K, own_loop=engine_plan.engine == "trtllm"))

    with ExitStack() as engines:
        yield trial


@pytest.fixture
def target(start):
    return start("target")


def method(engine_plan):
    """The engine's name, or how the trtllm engine verifies."""
    if engine_plan.engine != "trtllm":
        return engine_plan.engine
    return "fan" if engine_plan.options["public_api_only"] else "drafter"


def test_a_grammar_masks_every_verified_row(target):
    """The ids of digits start at 15. The drafted ones are right, then break the grammar, and then end too soon."""
    grammar = "start: /123[45]6/"
    processors = ProcessorSettings(grammar=grammar, end_tokens=(END_TOKEN,), prompt_length=len(PROMPT))
    sampling = Sampling(processors=replace(processors, logit_bias=((20, 50.0), (99, 100.0))))
    target.open("a", PROMPT, sampling)
    said = ()
    for proposal in ((16, 17, 99), (20, END_TOKEN), ()):
        said += target.outcome("a", proposal).tokens
    assert said == (16, 17, 18, 20, 21, END_TOKEN)


def test_a_budget_closes_a_thought_within_a_proposal_and_after_a_recompute(target):
    """The model would write 5 for ever, and "67" closes a thought. The ids of digits start at 15."""
    budget = ThoughtBudget(3, Place.THOUGHT, ("0",), ("67",))
    processors = ProcessorSettings(logit_bias=((20, 100.0),), thought=budget, prompt_length=len(PROMPT))
    expected = (20, 20, 20, 21, 22, 20, 20)
    for written in (0, 2, 4):
        target.open("a", PROMPT + (said := expected[:written]), Sampling(processors=processors))
        while len(said) < len(expected):
            said += target.outcome("a", (20,) * K).tokens
        assert said[: len(expected)] == expected
        target.close("a")


def test_bad_words_that_leave_a_grammar_no_token_are_named(target):
    processors = ProcessorSettings(grammar="start: /12/", bad_words=((16,),), prompt_length=len(PROMPT))
    target.open("a", PROMPT, Sampling(processors=processors))
    results = (target.engine.verify({"a": ()})["a"] for _ in range(10))
    result = next(each for each in results if not isinstance(each, Prefilling))
    assert (type(result), str(result).partition(":")[0]) == (DeadEndError, "bad_words")


def test_a_grammar_masks_every_node_that_the_draft_expands(start, engine_plan):
    draft, grammar = start("draft"), "start: /(12|34)5+/"
    draft.open("a", PROMPT, Sampling(processors=ProcessorSettings(grammar=grammar, prompt_length=len(PROMPT))))
    growth = chains({"a": [(16,), (18,)]}, 2)

    def children(fast_forward):
        frontiers = {"a": replace(growth.frontiers["a"], fast_forward=fast_forward)}
        nodes = draft.grow_when_ready(replace(growth, frontiers=frontiers)).expansions["a"]
        return {path: list(each.candidates) for path, each in nodes.items()}

    step_by_step = {(16,): [17], (18,): [19], (16, 17): [20], (18, 19): [20]}
    assert children(fast_forward=False) == step_by_step
    # The same two steps get further if they pass the forced tokens, which those of trtllm do not.
    further = {(16, 17, 20): [20], (16, 17, 20, 20): [20], (18, 19, 20): [20]}
    assert children(fast_forward=True) == step_by_step | ({} if engine_plan.engine == "trtllm" else further)


@every(
    target_checks.TARGET_CHECKS,
    target_checks.prefills_a_long_prompt_in_chunks_while_the_others_go_on,
    target_checks.reuses_a_first_turn_only_under_the_same_salt,
)
def test_the_target(target, check):
    check(target)


@every(
    draft_checks.DRAFT_CHECKS, draft_checks.catches_up_with_a_long_sequence, draft_checks.ranks_candidates_at_every_step
)
def test_the_draft(start, target, check):
    draft = start("draft")
    draft.judge = target
    check(draft)


def test_the_draft_ranks_all_its_candidates(start):
    ranked = draft_checks.ranks_candidates_at_every_step(start("draft"))
    assert all(len(candidates) == CHILDREN and sum(candidates.values()) <= 1 for candidates in ranked)


def test_a_long_prompt_is_prefilled_a_chunk_at_a_time(start, engine_plan):
    target = start("target", prefill_chunk=CHUNK)
    counts = target_checks.prefills_a_long_prompt_in_chunks_while_the_others_go_on(target, length=189)
    if method(engine_plan) == "drafter":
        # Its loop may fetch neither, one or both of the prompts before the next round.
        assert counts in ([6, 3, 4], [5, 3, 3], [5, 3, 4])
        assert max(prefills(target)) <= CHUNK + 2 * engine_plan.capacity.sequences * (K + 1)  # with the unused rows
    else:
        assert counts == [8, 3, 7 if method(engine_plan) == "fan" else 6]  # There each prompt has its own chunk.


def test_the_draft_catches_up_a_chunk_at_a_time(start, target):
    draft = start("draft", prefill_chunk=CHUNK)
    draft.judge = target
    assert draft_checks.catches_up_with_a_long_sequence(draft) == 2


def test_a_second_turn_reuses_whole_pages(target, engine_plan):
    cached = target_checks.reuses_a_first_turn_only_under_the_same_salt(target)
    assert cached == {"native": 80, "transformers": 82}.get(engine_plan.engine, 0)
    if engine_plan.engine == "trtllm":  # The public API does not tell what it reuses.
        own_salt, other_salt, _ = prefills(target)[-3:]
        assert (own_salt, other_salt) == (104 - 64 if method(engine_plan) == "fan" else 104, 104)


def test_plain_decoding_equals_transformers(target, engine_plan):
    count = 1 if engine_plan.dtype == "int8" else 20  # int8 may part ways at a close call
    assert target.plain(PROMPT, count) == oracle_greedy(engine_plan.checkpoint.folder, PROMPT, count)


def test_logprobs_equal_those_of_transformers(target, engine_plan):
    sampling = Sampling(0.7, top_k=5, seed=1, processors=all_processors(target, PROMPT), logprobs=3)
    text = target.plain(PROMPT, K, sampling)
    target.open("a", PROMPT, sampling)
    reported = target.outcome("a", with_wrong_token(target, text, K - 1)).logprobs
    exact = log_softmax(oracle_logits(engine_plan.checkpoint.folder, PROMPT + text)[-K - 1 : -1], axis=1)
    tolerance = 0.3 if engine_plan.dtype == "int8" else 1e-4
    for entry, token, row in zip(reported, text, exact, strict=True):
        tokens, values = zip(*entry.top, strict=True)
        assert [entry.picked, *values] == pytest.approx(row[[token, *tokens]], abs=tolerance)
        assert values == pytest.approx(sorted(row, reverse=True)[:3], abs=tolerance)


def test_a_drafted_token_that_gives_nan_is_only_rejected(start, target, engine_plan, tmp_path):
    text = target.plain(PROMPT, 1)
    poison = next(token for token in range(100, 200) if token not in text)
    folder = edited(engine_plan.checkpoint.folder, tmp_path, lambda tensors: poison_embedding(tensors, poison))
    AutoConfig.from_pretrained(folder, tie_word_embeddings=False).save_pretrained(folder)  # or version 4 ties it again
    poisoned = start("target", folder)
    poisoned.open("a", PROMPT)
    result = poisoned.verify({"a": (poison,)})["a"]
    assert (poisoned.outcome("a") if result == Prefilling() else result) == Outcome(text)


def test_the_last_branches_give_way_when_kv_is_short(start, target):
    draft = start("draft", kv_tokens=len(PROMPT) + 2 * K + 3)
    draft.engine.open("a", PROMPT, Sampling(), CONTEXT)
    grown = draft.grow(chains({"a": [(token,) for token in (1, 2, 3)]}, K))
    assert picks(grown, "a", (1,))[:3] == target.plain((*PROMPT, 1), 3)
    assert K < len(grown.expansions["a"]) < 3 * K


def test_a_kept_tree_gives_way_to_another_sequences_prompt(start, target):
    draft = start("draft", kv_tokens=2 * len(PROMPT) + 3)
    for name, prompt, steps in (("a", PROMPT, 12), ("b", PROMPT[::-1], 1)):
        draft.engine.open(name, prompt, Sampling(), CONTEXT)
        assert draft.propose({name: [()]}, steps) == [target.plain(prompt, steps)]


def test_a_tree_of_digits_is_masked_along_every_path(start):
    target, grammar = start("target"), "start: /(12|34)56/"
    if not target.engine.verifies_trees:
        pytest.skip("it verifies chains")
    processors = ProcessorSettings(grammar=grammar, logit_bias=((18, 50.0),), prompt_length=len(PROMPT))
    target.open("a", PROMPT, Sampling(processors=processors))
    assert target.outcome("a", (16, 17, 20), (18, 17), (18, 19, 20), (18, 19, 99)).tokens == (18, 19, 20, 21)


def test_a_short_prompt_does_not_wait_for_the_prefill_of_a_long_one(start, engine_plan):
    target = start("target", prefill_chunk=CHUNK)
    if method(engine_plan) == "drafter":
        pytest.skip("its loop prefills on between rounds; test_trtllm.py checks that it is told to share each chunk")
    target.open("long", target.long_prompt(190))
    target.open("short", PROMPT)
    rounds = [target.verify({"long": (), "short": ()}) for _ in range(2)]
    assert (type(rounds[-1]["short"]), rounds[-1]["long"]) == (Outcome, Prefilling())
