"""With a budget for thought, every mode and every draft gives the tokens of plain decoding."""

from dataclasses import replace

import pytest

from tests.support.models import END_TOKEN
from tests.support.pipeline import CAPACITY, decoder, plan
from tests.support.simulation import forking
from triton_ssd.api.thinking import thought_budget
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.loading import load_decoder
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import Mode
from triton_ssd.text.chat.formats.declaration import THINK
from triton_ssd.text.chat.formats.grammar import Form, write_grammar
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.tokenizer import Tokenizer

LAYOUT = Layout(THINK, start=Start.IN_THOUGHT)
DIGITS = write_grammar(Form(regex="[0-9]{12}", layout=LAYOUT), {"<|end|>": END_TOKEN}).text
LETTERS = tuple((token, 20.0) for token in range(64, 90))  # Each token of the thought is then a character.


@pytest.fixture(scope="module")
def options(tiny):
    decode = Tokenizer(Checkpoint("tiny", tiny())).decode
    return {"decode": decode, "end_tokens": frozenset({END_TOKEN}), "grammars": grammars_for(tiny() / "tokenizer.json")}


def request(budget, grammar="", temperature=0.0, first=40):
    thought = thought_budget(budget, LAYOUT, "\n", bool(grammar))
    processors = ProcessorSettings(logit_bias=LETTERS, grammar=grammar, thought=thought)
    sampling = Sampling(temperature, seed=5, processors=processors)
    return Request(tuple(range(first, first + 10)), 50, sampling, Mode.AR, layout=LAYOUT)


@pytest.mark.parametrize("grammar", ["", DIGITS], ids=["text", "pattern"])
@pytest.mark.parametrize("draft", ["sibling", "itself", "ngram"])
def test_every_mode_closes_the_thought_at_the_same_token(tiny, sibling, options, grammar, draft):
    folder = {"sibling": sibling(tiny()), "itself": tiny(), "ngram": None}[draft]
    pipeline = forking(decoder(tiny()), folder and decoder(folder, role="draft"), **options)
    for budget, temperature in ((1, 0.0), (14, 1.0)):
        asked = request(budget, grammar, temperature)
        plain = pipeline.run_one(asked)
        assert plain.text.index("\n</think>") == budget - 1
        assert plain.text.partition("</think>")[2].strip().isdigit() == bool(grammar)
        answers = pipeline.run(*(pipeline.answer(replace(asked, mode=mode)) for mode in (Mode.SD, Mode.SSD, Mode.AUTO)))
        assert [answer.tokens for answer in answers] == [plain.tokens] * 3


def test_the_closing_takes_one_round_without_a_draft(tiny, options):
    pipeline = forking(decoder(tiny()), None, long_match=0, **options)
    answer = pipeline.run_one(replace(request(3), mode=Mode.AUTO, max_tokens=12))
    assert (answer.text[2:11], len(answer.tokens), answer.stats.rounds) == ("\n</think>", 12, 3)


def test_a_preempted_request_keeps_its_count(tiny, sibling, options):
    requests = [replace(request(70, first=first), max_tokens=90) for first in (20, 30)]
    roomy = forking(decoder(tiny()), None, **options)
    tight = load_decoder(plan(tiny(), capacity=replace(CAPACITY, context=128, kv_tokens=128)))
    pipeline = forking(tight, decoder(sibling(tiny()), role="draft"), **options)
    answers = pipeline.run(*(pipeline.answer(replace(each, mode=Mode.SSD)) for each in requests))
    assert any(answer.stats.preemptions for answer in answers)
    assert [answer.tokens for answer in answers] == [roomy.run_one(each).tokens for each in requests]
    assert {answer.text.index("\n</think>") for answer in answers} == {69}
