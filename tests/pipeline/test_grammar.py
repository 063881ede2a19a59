"""Under a grammar every mode gives the tokens of plain decoding, and what they spell is valid."""

import threading

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from tests.support.models import END_TOKEN, VOCAB_SIZE, oracle_logits
from tests.support.pipeline import CLASSICAL, decoder
from tests.support.schemas import BRIEF, HERMES_TEMPLATE, MARKER_TOKENS, SCHEMAS, assert_valid, write_tool_user
from tests.support.simulation import forking
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError, StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.grammar import Grammars, grammars_for
from triton_ssd.sampling.masks import GrammarMatcher
from triton_ssd.sampling.settings import Acceptance, ProcessorSettings, Sampling
from triton_ssd.speculation.config import Fallback, Mode, SpeculationConfig
from triton_ssd.text.chat.formats.grammar import Form, write_grammar
from triton_ssd.text.chat.tokenizer import Tokenizer

PROMPT = tuple(range(40, 50))
WAYS = [
    {"mode": Mode.SD},
    {"mode": Mode.SSD},
    {"mode": Mode.SSD, "speculation": SpeculationConfig(fallback=Fallback.NGRAM, long_match=2, branches=2)},
    {"mode": Mode.AUTO},
]


@pytest.fixture(scope="module")
def grammars(tiny):
    return grammars_for(tiny() / "tokenizer.json")


@pytest.fixture(scope="module")
def make_pipeline(tiny, sibling, grammars):
    decode = Tokenizer(Checkpoint("tiny", tiny())).decode

    def make(draft=sibling(tiny()), **options):  # noqa: B008
        options = {"decode": decode, "end_tokens": frozenset({END_TOKEN}), "grammars": grammars} | options
        return forking(decoder(tiny()), decoder(draft, role="draft"), **options)

    return make


@pytest.fixture
def gated(tiny, monkeypatch):
    """Grammars of their own, for whose masks no pass waits long, and a gate that holds a grammar's thread up."""
    monkeypatch.setattr("triton_ssd.engines.local.engine.LEAST_PATIENCE_SECONDS", 0.002)
    grammars, gate = Grammars(tiny() / "tokenizer.json"), threading.Event()
    yield grammars, gate
    gate.set()


def grammar_of(name):
    return write_grammar(Form(SCHEMAS[name]), {"<|end|>": END_TOKEN}).text


def request(grammar, temperature=0.0, **options):
    processors = ProcessorSettings(logit_bias=tuple(BRIEF.items()), grammar=grammar)
    return Request(PROMPT, 200, Sampling(temperature, seed=5, processors=processors), **options)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_mode_gives_the_same_valid_answer(make_pipeline, name):
    pipeline, grammar = make_pipeline(), grammar_of(name)
    for temperature in (0.0, 1.0):
        plain = pipeline.run_one(request(grammar, temperature, mode=Mode.AR))
        assert plain.finish_reason == "stop"
        assert_valid(plain.text, SCHEMAS[name])
        answers = pipeline.run(*(pipeline.answer(request(grammar, temperature, **way)) for way in WAYS))
        assert [answer.tokens for answer in answers] == [plain.tokens] * len(WAYS)


def test_each_token_is_the_best_that_a_fresh_matcher_allows(tiny, make_pipeline, grammars):
    grammar = grammar_of("records")
    tokens = make_pipeline().run_one(request(grammar)).tokens
    logits = oracle_logits(tiny(), PROMPT + tokens)[len(PROMPT) - 1 :]
    logits[:, list(BRIEF)] += list(BRIEF.values())
    for at, token in enumerate(tokens[:-1]):
        matcher = grammars.compiled(grammar).matcher()
        assert matcher.consume_tokens(list(tokens[:at]))
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB_SIZE] > 0
        assert token == np.where(allowed, logits[at], -np.inf).argmax()


def test_the_draft_follows_the_grammar_too(tiny, make_pipeline):
    stats = make_pipeline(draft=tiny(seed=1), spread=None, **CLASSICAL).run_one(request(grammar_of("nested"))).stats
    assert stats.accepted / stats.drafted > 0.5  # A stranger is right only where the grammar leaves no choice.
    assert stats.cache_hits > stats.cache_misses


def test_forced_tokens_save_rounds_on_the_transformers_engine_too(tiny, grammars):
    pair = decoder(tiny(), "transformers"), decoder(tiny(seed=1), "transformers", role="draft")
    pipeline, grammar = forking(*pair, end_tokens=frozenset({END_TOKEN}), grammars=grammars), grammar_of("nested")
    off = {"speculation": SpeculationConfig(fast_forward=False)}
    plain, slow, fast = (pipeline.run_one(request(grammar, **way)) for way in ({"mode": Mode.AR}, off, {}))
    assert plain.tokens == slow.tokens == fast.tokens
    assert fast.stats.rounds < slow.stats.rounds


def test_the_rejection_rule_keeps_to_the_grammar(make_pipeline):
    answer = make_pipeline(acceptance=Acceptance.REJECTION).run_one(request(grammar_of("records"), 1.0))
    assert answer.stats.accepted > 0
    assert_valid(answer.text, SCHEMAS["records"])


def test_a_recomputed_request_finds_its_place_again(make_pipeline):
    pipeline, asked = make_pipeline(), request(grammar_of("person"))
    expected, target, calls = pipeline.run_one(asked).tokens, pipeline.target, iter(range(1000))

    def forgetful(call):
        if next(calls) == 4:
            target(type(call)())
        return target(call)

    pipeline.target = forgetful
    assert pipeline.run_one(asked).tokens == expected
    assert next(calls) > 4


def test_others_go_on_while_a_mask_is_late(make_pipeline, gated):
    (grammars, gate), grammar = gated, grammar_of("boolean")
    grammars.compiled(grammar).thread.submit(gate.wait)
    pipeline = make_pipeline(grammars=grammars)

    async def other():
        answer = await pipeline.answer(Request(PROMPT, 20, ignore_eos=True))
        gate.set()
        return answer

    guided, free = pipeline.run(pipeline.answer(request(grammar)), other())
    assert guided.text in ("true", "false")
    assert len(free.tokens) == 20


@pytest.mark.parametrize("way", WAYS[:2], ids=["sd", "ssd"])
def test_masks_that_are_late_now_and_then_change_no_token(make_pipeline, gated, caplog, way):
    (grammars, _), grammar = gated, grammar_of("records")
    pipeline, asked = make_pipeline(grammars=grammars), request(grammar, 1.0, **way)
    expected, target, calls = pipeline.run_one(asked).tokens, pipeline.target, iter(range(10**6))
    sat_out = []

    def holding_up(call):
        gate = threading.Event()
        if next(calls) % 3 == 0:
            grammars.compiled(grammar).thread.submit(gate.wait)
        reply = target(call)
        gate.set()
        sat_out.extend(verdict.prefilling for verdict in reply.verdicts)
        return reply

    pipeline.target = holding_up
    assert (pipeline.run_one(asked).tokens, caplog.text) == (expected, "")
    assert any(sat_out)


def test_a_grammar_that_is_known_to_be_slow_is_asked_for_no_drafted_row(gated):
    grammars, gate = gated
    guide, one = GrammarMatcher(grammars, "start: /12/", (END_TOKEN,), VOCAB_SIZE), 16
    assert guide.allowed(())[one]
    grammars.compiled("start: /12/").mask_seconds = 7200
    guide.set_patience(3600)
    grammars.compiled("start: /12/").thread.submit(gate.wait)
    assert guide.is_ready() and not guide.allowed((one,)).any()
    guide.extend((one,))
    assert not guide.is_ready()
    gate.set()
    assert guide.is_ready(timeout=60) and guide.allowed(())[one + 1]


@pytest.mark.parametrize(
    ("processors", "options", "reason"),
    [
        ({"grammar": "start: nothing"}, {}, "the grammar cannot go on"),
        ({"grammar": "start: /123/", "bad_words": ((16, 17),)}, {}, "bad_words: they ban every token that the schema"),
        ({"grammar": "start: /123/"}, {"stop_tokens": (17,)}, "stop_token_ids: "),
        ({"allowed_tokens": (16,), "bad_words": ((16, 16),)}, {}, "bad_words: they ban every token that the request"),
        ({"allowed_tokens": (END_TOKEN,)}, {"min_tokens": 1}, "min_tokens: "),
    ],
)
def test_a_request_that_allows_no_token_is_told_why_and_harms_no_other(make_pipeline, processors, options, reason):
    pipeline = make_pipeline()
    stuck = Request(PROMPT, 9, Sampling(processors=ProcessorSettings(**processors)), **options)
    refusal, good = pipeline.run(pipeline.answer(stuck), pipeline.answer(request(grammar_of("null"))))
    assert (type(refusal), str(refusal)[: len(reason)], good.text) == (RequestError, reason, "null")


def test_only_allowed_tokens_are_picked_in_every_mode(make_pipeline):
    pipeline, sampling = make_pipeline(), Sampling(1.0, processors=ProcessorSettings(allowed_tokens=(16, 17, 99)))
    plain, *others = (
        pipeline.run_one(Request(PROMPT, 30, sampling, **way)).tokens for way in [{"mode": Mode.AR}, *WAYS]
    )
    assert (set(plain), others) == ({16, 17, 99}, [plain] * len(WAYS))


def test_an_error_on_one_path_harms_no_other(tiny, monkeypatch):
    """All matchers of a grammar share one lexer. Here it has room for a few dozen characters."""

    def cramped(tokenizer, grammar):
        return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(max_lexer_states=50))

    monkeypatch.setattr("triton_ssd.sampling.grammar.matcher_for", cramped)
    grammars, a = Grammars(tiny() / "tokenizer.json"), 64
    grammar = "start: /a{0,900}b/"
    earlier = GrammarMatcher(grammars, grammar, (END_TOKEN,), VOCAB_SIZE)
    assert earlier.allowed(())[a]
    spoiler, victim = (grammars.compiled(grammar).matcher() for _ in range(2))
    for matcher, length in ((spoiler, 800), (victim, 3)):
        matcher.try_consume_tokens([a] * length)
        matcher.compute_bitmask()
        assert matcher.is_error()
    later = GrammarMatcher(grammars, grammar, (END_TOKEN,), VOCAB_SIZE)
    assert earlier.allowed((a,) * 3)[a] and later.allowed((a,) * 3)[a]


def test_an_added_token_that_is_text_may_stand_in_a_string(tmp_path):
    grammars = Grammars(write_tool_user(tmp_path, HERMES_TEMPLATE) / "tokenizer.json")
    grammar = write_grammar(Form({"type": "string"}), grammars.special).text
    guide, quote = GrammarMatcher(grammars, grammar, (END_TOKEN,), 270), 1
    text = [marker for marker, token in MARKER_TOKENS.items() if guide.allowed((quote,))[token]]
    assert text == ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    assert guide.allowed((quote, MARKER_TOKENS["<think>"], quote))[END_TOKEN]


def test_end_tokens_are_allowed_just_where_the_text_is_complete(grammars):
    one, two = 16, 17
    guide = GrammarMatcher(grammars, "start: /12?/", (END_TOKEN, 70, 9999), VOCAB_SIZE + 6)
    allowed = [set(np.flatnonzero(guide.allowed(suffix))) for suffix in ((one, two), (), (one,), (two,), (one, 70))]
    assert allowed == [{END_TOKEN, 70}, {one}, {two, END_TOKEN, 70}, set(), set()]


def test_the_llguidance_that_tensorrt_llm_pins_stops_the_start_and_names_the_cure(tmp_path, monkeypatch):
    monkeypatch.setattr("triton_ssd.sampling.grammar.version", lambda package: "0.7.29")
    with pytest.raises(StartupError, match=r"0\.7\.29 is too old.*\n.*pip install --upgrade llguidance"):
        grammars_for(tmp_path / "tokenizer.json")


def test_a_tokenizer_that_llguidance_cannot_read_gives_no_grammars(tmp_path):
    (tmp_path / "odd.json").write_text('{"model": {"vocab": {}}, "added_tokens": []}')
    assert grammars_for(tmp_path / "odd.json") is grammars_for(tmp_path / "none.json") is None
