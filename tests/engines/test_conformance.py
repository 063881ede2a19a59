"""What every engine must do, through `engines/interface.py` alone. A new engine adds a line to ENGINES.

The reference is the same engine decoding one token at a time, which in float32 must equal Transformers.
"""

from dataclasses import replace

import pytest
from scipy.special import log_softmax

from tests.support.gpu import on_gpu
from tests.support.models import CONTEXT, VOCAB_SIZE, edited, oracle_greedy, oracle_logits
from tests.support.pipeline import plan
from triton_ssd.engines.interface import Advice, Reading
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.settings import Sampling, Shaping
from triton_ssd.speculation.messages import Outcome, Stem

ENGINES = [
    pytest.param(("qwen3", "native", "float32"), id="native-float32"),
    pytest.param(("qwen3", "native", "int8"), id="native-int8", marks=pytest.mark.int8),
    pytest.param(("qwen3", "transformers", "float32"), id="transformers-qwen3"),
    pytest.param(("mistral", "transformers", "float32"), id="transformers-sliding-window"),
    pytest.param(("gpt2", "transformers", "float32"), id="transformers-gpt2"),
    pytest.param(("qwen3", "cuda", "float32"), id="native-cuda", marks=pytest.mark.gpu),
    pytest.param(("mistral", "cuda", "float32"), id="native-cuda-sliding-window", marks=pytest.mark.gpu),
]
PROMPT = tuple(range(10, 31))
GREEDY = Sampling()
K = 4

SHAPING = Shaping(1.3, 0.5, 0.2, ((3, 4.0), (4, 4.0)), ((5,),), 9, (3,), len(PROMPT))
RULES = {"greedy": GREEDY, "sampled": Sampling(0.9, 30, 0.95, 5, 0.01), "shaped": Sampling(shaping=SHAPING)}

every_rule = pytest.mark.parametrize("sampling", RULES.values(), ids=RULES)


@pytest.fixture(params=ENGINES)
def engine_plan(request, tiny):
    family, engine, dtype = request.param
    return on_gpu(plan(tiny(family), dtype=dtype)) if engine == "cuda" else plan(tiny(family), engine, dtype)


@pytest.fixture
def target(engine_plan):
    engine = load_target(engine_plan)
    yield engine
    engine.shutdown()


@pytest.fixture
def draft(engine_plan):
    engine = load_draft(engine_plan)
    yield engine
    engine.shutdown()


def plain(target, prompt, count, sampling=GREEDY):
    target.open("plain", prompt, sampling, len(prompt) + count)
    outcomes = [target.verify({"plain": ()}, borrow=False)["plain"] for _ in range(count)]
    target.close("plain")
    assert all(outcome.accepted == 0 for outcome in outcomes)
    return tuple(outcome.bonus for outcome in outcomes)


def spoiled(tokens, index):
    return tuple((token + 1) % VOCAB_SIZE if place == index else token for place, token in enumerate(tokens))


def poison_embedding(tensors, token):
    """A tied head keeps a copy of the clean embeddings."""
    embeddings = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name or "wte" in name)
    tensors.setdefault("lm_head.weight", embeddings.clone())
    embeddings[token] = float("nan")


def everything():
    return Advice(range(100), borrow=False)


def test_plain_decoding_equals_transformers(target, engine_plan):
    count = 1 if engine_plan.dtype == "int8" else 20  # int8 may part ways at a close call
    assert plain(target, PROMPT, count) == oracle_greedy(engine_plan.checkpoint.folder, PROMPT, count)


@every_rule
def test_the_target_rejects_at_every_place_and_goes_on_as_if_it_had_not_been_asked(target, sampling):
    text, done = plain(target, PROMPT, 40, sampling), 0
    target.open("a", PROMPT, sampling, CONTEXT)
    for wrong in (*range(K + 1), 0, K):  # K spoils nothing
        outcome = target.verify({"a": spoiled(text[done : done + K], wrong)}, borrow=wrong % 2 == 0)["a"]
        assert outcome == Outcome(wrong, text[done + wrong])
        done += wrong + 1


def test_sequences_join_and_leave_a_batch_without_changing_each_other(target):
    setups = {"a": (PROMPT, GREEDY), "b": ((7,), Sampling(1.0, seed=1)), "c": (PROMPT * 5, Sampling(1.0, seed=2))}
    texts = {name: plain(target, prompt, 30, sampling) for name, (prompt, sampling) in setups.items()}
    done = {}
    for round_, names in enumerate(["a", "ab", "abc", "cab", "bc", "c"]):
        for name in done.keys() - set(names):
            target.close(name)
            del done[name]
        for name in set(names) - done.keys():
            target.open(name, *setups[name], CONTEXT)
            done[name] = 0
        lengths = {name: (round_ + place) % (K + 1) for place, name in enumerate(names)}
        outcomes = target.verify({name: texts[name][done[name] :][: lengths[name]] for name in names}, borrow=False)
        assert outcomes == {name: Outcome(lengths[name], texts[name][done[name] + lengths[name]]) for name in names}
        done = {name: done[name] + lengths[name] + 1 for name in names}


@every_rule
def test_a_closed_sequence_resumes_by_recompute(target, sampling):
    text = plain(target, PROMPT, 12, sampling)
    assert plain(target, PROMPT + text[:5], 7, sampling) == text[5:]


def test_logprobs_are_the_models_own_for_every_token_of_an_outcome(target, engine_plan):
    sampling = Sampling(0.7, top_k=5, seed=1, shaping=SHAPING, logprobs=3)
    text = plain(target, PROMPT, K, sampling)
    target.open("a", PROMPT, sampling, CONTEXT)
    reported = target.verify({"a": spoiled(text, K - 1)}, borrow=False)["a"].logprobs
    exact = log_softmax(oracle_logits(engine_plan.checkpoint.folder, PROMPT + text)[-K - 1 : -1], axis=1)
    tolerance = 0.3 if engine_plan.dtype == "int8" else 1e-4
    for entry, token, row in zip(reported, text, exact, strict=True):
        tokens, values = zip(*entry.top, strict=True)
        assert [entry.picked, *values] == pytest.approx(row[[token, *tokens]], abs=tolerance)
        assert values == pytest.approx(sorted(row, reverse=True)[:3], abs=tolerance)


def test_a_long_prompt_is_read_in_chunks_while_the_others_go_on(target, engine_plan):
    prompts = {"running": PROMPT, "long": PROMPT[::-1] * 9, "short": (1, 2, 3)}
    texts = {name: plain(target, prompt, 8) for name, prompt in prompts.items()}
    chunked = load_target(replace(engine_plan, capacity=replace(engine_plan.capacity, prefill_chunk=40)))
    chunked.open("running", PROMPT, GREEDY, CONTEXT)
    rounds = [chunked.verify({"running": ()}, borrow=False)]
    for name in ("long", "short"):
        chunked.open(name, prompts[name], GREEDY, CONTEXT)
    rounds += [chunked.verify(dict.fromkeys(prompts, ()), borrow=False) for _ in range(7)]
    tokens = {name: [each[name].bonus for each in rounds if each.get(name, Reading()) != Reading()] for name in prompts}
    assert tokens == {name: list(texts[name][:count]) for name, count in zip(prompts, (8, 3, 6), strict=True)}


def test_the_draft_catches_up_in_chunks(target, engine_plan):
    draft = load_draft(replace(engine_plan, capacity=replace(engine_plan.capacity, prefill_chunk=40)))
    draft.open("a", PROMPT * 3, GREEDY, CONTEXT)
    draft.extend("a", PROMPT * 2)
    proposals = [draft.draft([Stem("a", (), K)], everything)[0].tokens for _ in range(3)]
    assert proposals == [(), (), plain(target, PROMPT * 5, K)]


def test_a_second_turn_reuses_the_first_unless_its_salt_differs(target, engine_plan):
    first = PROMPT * 3
    second = first + plain(target, first, 20) + PROMPT
    outcomes = []
    for salt in ("", "another user"):
        target.open("a", second, replace(GREEDY, cache_salt=salt), CONTEXT)
        outcomes.append(target.verify({"a": ()}, borrow=False)["a"])
        target.close("a")
    assert outcomes[0] == outcomes[1]
    assert [outcome.cached for outcome in outcomes] == [80 if engine_plan.engine == "native" else 0, 0]


def test_a_row_that_allows_no_token_fails_its_own_sequence_only(target):
    expected = plain(target, PROMPT, 1)
    banning = Sampling(shaping=Shaping(bad_words=tuple((token,) for token in range(VOCAB_SIZE))))
    target.open("a", PROMPT, banning, CONTEXT)
    target.open("b", PROMPT, GREEDY, CONTEXT)
    results = target.verify({"a": (), "b": ()}, borrow=False)
    assert isinstance(results["a"], GenerationError)
    assert results["b"] == Outcome(0, *expected)


def test_a_drafted_token_that_gives_nan_is_only_rejected(target, engine_plan, tmp_path):
    text = plain(target, PROMPT, 1)
    poison = next(token for token in range(100, 200) if token not in text)
    folder = edited(engine_plan.checkpoint.folder, tmp_path, lambda tensors: poison_embedding(tensors, poison))
    poisoned = load_target(replace(engine_plan, checkpoint=replace(engine_plan.checkpoint, folder=folder)))
    poisoned.open("a", PROMPT, GREEDY, CONTEXT)
    result = poisoned.verify({"a": (poison,)}, borrow=False)["a"]
    assert (poisoned.verify({"a": ()}, borrow=False)["a"] if result == Reading() else result) == Outcome(0, *text)


def test_closing_gives_the_memory_back(target, engine_plan):
    prompt = tuple(range(CONTEXT - 1))
    rounds = 2 * engine_plan.capacity.kv_tokens // CONTEXT
    texts = {plain(target, prompt, 1, replace(GREEDY, cache_salt=str(salt))) for salt in range(rounds)}
    assert (len(texts), target.usage().in_use) == (1, 0)


def test_the_target_rejects_a_drafted_token_that_it_has_no_row_for(target):
    text = plain(target, PROMPT, 2)
    target.open("a", PROMPT, GREEDY, CONTEXT)
    assert target.verify({"a": (text[0], VOCAB_SIZE, 3)}, borrow=False) == {"a": Outcome(1, text[1])}


@pytest.mark.parametrize(("prompt", "max_length"), [((VOCAB_SIZE,), 5), ((-1,), 5), (PROMPT, CONTEXT + 1)])
def test_the_target_refuses_a_sequence_that_it_cannot_hold(target, prompt, max_length):
    with pytest.raises(GenerationError):
        target.open("a", prompt, GREEDY, max_length)


@every_rule
def test_each_branch_is_what_the_model_would_say_after_its_stem(target, draft, sampling):
    prompts = {"a": PROMPT, "b": (5,)}
    stems = [Stem("a", (), 5), Stem("a", (1, 2, 3), 5), Stem("b", (9,), 2), Stem("a", (1, 2, 4), 3), Stem("a", (1,), 5)]
    stems += [Stem("b", (), 3), Stem("a", (1,), 5)]
    for name, prompt in prompts.items():
        draft.open(name, prompt, sampling, CONTEXT)
    expected = [plain(target, prompts[stem.sequence] + stem.tokens, stem.steps, sampling) for stem in stems]
    for _ in range(2):  # Drafting leaves the sequences as they were.
        assert [proposal.tokens for proposal in draft.draft(stems, everything)] == expected


@pytest.mark.parametrize("settled", [(1, 2, 3), (1, 2), (1, 8), (9, 9, 9, 9), ()])
@pytest.mark.parametrize("stems", [[(1, 2, 3)], [(1, 2, 3), (1, 4), ()]], ids=["line", "tree"])
def test_the_draft_follows_whichever_tokens_are_settled(target, draft, stems, settled):
    draft.open("a", PROMPT, GREEDY, CONTEXT)
    draft.draft([Stem("a", tokens, K) for tokens in stems], everything)
    draft.extend("a", settled)
    assert draft.draft([Stem("a", (), K)], everything)[0].tokens == plain(target, PROMPT + settled, K)


def test_candidates_rank_every_step(draft):
    draft.open("a", PROMPT, GREEDY, CONTEXT)
    ranked, bare = draft.draft([Stem("a", (), K, top_n=3), Stem("a", (1,), K)], everything)
    assert bare.candidates == ()
    assert tuple(max(candidates, key=candidates.get) for candidates in ranked.candidates) == ranked.tokens
    assert all(len(candidates) == 3 and 0 < sum(candidates.values()) <= 1 for candidates in ranked.candidates)


def test_a_wanted_stem_is_finished_when_the_others_are_dropped(target, draft):
    draft.open("a", PROMPT, GREEDY, CONTEXT)
    advice = iter([everything()] * 2)
    _, kept = draft.draft([Stem("a", (1,), K), Stem("a", (2,), K)], lambda: next(advice, Advice({1}, borrow=True)))
    assert kept.tokens == plain(target, (*PROMPT, 2), K)


def test_the_last_branches_give_way_when_kv_is_short(target, engine_plan):
    draft = load_draft(replace(engine_plan, capacity=replace(engine_plan.capacity, kv_tokens=len(PROMPT) + 2 * K + 3)))
    draft.open("a", PROMPT, GREEDY, CONTEXT)
    proposals = draft.draft([Stem("a", (token,), K) for token in (1, 2, 3)], everything)
    assert [each.tokens for each in proposals] == [*(plain(target, (*PROMPT, token), K) for token in (1, 2)), ()]


def test_a_proposal_ends_at_the_drafts_context(draft):
    draft.open("a", (3,) * (CONTEXT - 1), GREEDY, 2 * CONTEXT)
    assert len(draft.draft([Stem("a", (), K)], everything)[0].tokens) <= 2
    draft.extend("a", (3, 3, VOCAB_SIZE))
    assert draft.draft([Stem("a", (), K)], everything)[0].tokens == ()
