"""Under a grammar every mode gives the tokens of plain decoding, and what they spell is valid."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from tests.support.models import END_TOKEN, VOCAB_SIZE, oracle_logits
from tests.support.pipeline import CLASSICAL, decoder
from tests.support.schemas import BRIEF, HERMES_TEMPLATE, MARKER_TOKENS, SCHEMAS, assert_valid, write_tool_user
from tests.support.simulation import forking
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.grammar import GrammarMatcher, Grammars, grammars_for
from triton_ssd.sampling.settings import Acceptance, ProcessorSettings, Sampling
from triton_ssd.speculation.config import Fallback, Mode, SpeculationConfig
from triton_ssd.text.grammar_writer import Form, GrammarWriter
from triton_ssd.text.markers import HERMES
from triton_ssd.text.tokenizer import Tokenizer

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


def grammar_of(name):
    return GrammarWriter(HERMES, {"<|end|>": END_TOKEN})(Form(SCHEMAS[name]))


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
        matcher = grammars.compiled(grammar).result().deep_copy()
        assert matcher.consume_tokens(list(tokens[:at]))
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB_SIZE] > 0
        assert token == np.where(allowed, logits[at], -np.inf).argmax()


def test_the_draft_follows_the_grammar_too(tiny, make_pipeline):
    stats = make_pipeline(draft=tiny(seed=1), spread=None, **CLASSICAL).run_one(request(grammar_of("nested"))).stats
    assert stats.accepted / stats.drafted > 0.5  # A stranger is right only where the grammar leaves no choice.
    assert stats.cache_hits > stats.cache_misses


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


def test_others_go_on_while_a_grammar_compiles(tiny, make_pipeline, grammars):
    slow, compiled, grammar = Grammars(tiny() / "tokenizer.json"), Future(), grammar_of("boolean")
    slow.compiled = lambda grammar: compiled
    pipeline = make_pipeline(grammars=slow)
    rescue = threading.Timer(60, compiled.set_exception, [TimeoutError()])

    async def other():
        answer = await pipeline.answer(Request(PROMPT, 20, ignore_eos=True))
        compiled.set_result(grammars.compiled(grammar).result())
        return answer

    rescue.start()
    guided, free = pipeline.run(pipeline.answer(request(grammar)), other())
    rescue.cancel()
    assert guided.text in ("true", "false")
    assert len(free.tokens) == 20


def test_a_lone_request_waits_for_its_grammar_without_a_failed_call(tiny, make_pipeline, grammars, caplog):
    slow, compiled = Grammars(tiny() / "tokenizer.json"), Future()
    slow.compiled = lambda grammar: compiled
    pipeline, calls = make_pipeline(grammars=slow), iter(range(1000))
    target = pipeline.target

    def counting(call):
        if next(calls) == 5:
            compiled.set_result(grammars.compiled(grammar_of("null")).result())
        return target(call)

    pipeline.target = counting
    assert (pipeline.run_one(request("any")).text, caplog.text) == ("null", "")


def test_a_grammar_that_fails_in_the_engine_fails_only_its_own_request(make_pipeline):
    pipeline = make_pipeline()
    broken, good = pipeline.run(*(pipeline.answer(request(each)) for each in ("start: nothing", grammar_of("null"))))
    assert isinstance(broken, GenerationError)
    assert "the grammar cannot go on" in str(broken)
    assert good.text == "null"


def test_an_error_on_one_path_harms_no_other(tiny, monkeypatch):
    """All matchers of a grammar share one lexer. Here it has room for a few dozen characters."""

    def cramped(tokenizer, grammar):
        return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(max_lexer_states=50))

    monkeypatch.setattr("triton_ssd.sampling.grammar.matcher_for", cramped)
    grammars, a = Grammars(tiny() / "tokenizer.json"), 64
    grammar = "start: /a{0,900}b/"
    earlier = GrammarMatcher(grammars, grammar, (END_TOKEN,), VOCAB_SIZE)
    assert earlier.allowed(())[a]
    spoiler, victim = (grammars.compiled(grammar).result().deep_copy() for _ in range(2))
    for matcher, length in ((spoiler, 800), (victim, 3)):
        matcher.try_consume_tokens([a] * length)
        matcher.compute_bitmask()
        assert matcher.is_error()
    later = GrammarMatcher(grammars, grammar, (END_TOKEN,), VOCAB_SIZE)
    assert earlier.allowed((a,) * 3)[a] and later.allowed((a,) * 3)[a]


def test_an_added_token_that_is_text_may_stand_in_a_string(tmp_path):
    grammars = Grammars(write_tool_user(tmp_path, HERMES_TEMPLATE) / "tokenizer.json")
    grammar = GrammarWriter(HERMES, grammars.special)(Form({"type": "string"}))
    guide, quote = GrammarMatcher(grammars, grammar, (END_TOKEN,), 270), 1
    text = [marker for marker, token in MARKER_TOKENS.items() if guide.allowed((quote,))[token]]
    assert text == ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    assert guide.allowed((quote, MARKER_TOKENS["<think>"], quote))[END_TOKEN]


def test_end_tokens_are_allowed_just_where_the_text_is_complete(grammars):
    one, two = 16, 17
    guide = GrammarMatcher(grammars, "start: /12?/", (END_TOKEN, 70, 9999), VOCAB_SIZE + 6)
    allowed = [set(np.flatnonzero(guide.allowed(suffix))) for suffix in ((one, two), (), (one,), (two,), (one, 70))]
    assert allowed == [{END_TOKEN, 70}, {one}, {two, END_TOKEN, 70}, set(), set()]


def test_a_tokenizer_that_llguidance_cannot_read_gives_no_grammars(tmp_path):
    (tmp_path / "odd.json").write_text('{"model": {"vocab": {}}, "added_tokens": []}')
    assert grammars_for(tmp_path / "odd.json") is grammars_for(tmp_path / "none.json") is None
