"""Which thread tokenizes a prompt, and how often."""

import json
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support.commands import TIMEOUT
from tests.support.models import VOCAB_SIZE
from tests.support.schemas import CLOCK
from triton_ssd.api.intake import Intake
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.text.chat.tokenizer import Tokenizer

TOOLS = {"tools": json.dumps([CLOCK]).encode()}


class WatchedTokenizer(Tokenizer):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.threads, self.gate = [], threading.Event()

    def encode_chat(self, messages, *rest):
        self.threads.append(threading.get_ident())
        assert len(messages[0]["content"]) < 2**15 or self.gate.wait(TIMEOUT)
        return super().encode_chat(messages, *rest)


@pytest.fixture
def tokenizer(tiny):
    return WatchedTokenizer(Checkpoint("tiny", tiny()))


@pytest.fixture
def ask(tiny, tokenizer):
    def ask(content, answer="", turns=1, **values):
        made = Future()
        messages = json.dumps([{"role": "user", "content": content}] * turns).encode()
        intake.take({"messages": messages, **values}, answer, lambda make: made.set_result(make()))
        return made

    prompter = Prompter(tokenizer, 2**16, grammars=grammars_for(tiny() / "tokenizer.json"))
    with closing(Intake(RequestMaker(prompter, VOCAB_SIZE))) as intake:
        yield ask
        tokenizer.gate.set()


def test_large_prompts_take_turns_on_one_thread_whatever_they_have_and_hold_up_no_small_one(ask, tokenizer):
    large = [ask("a" * 2**15, max_tokens=0, **values) for values in (TOOLS, {}, TOOLS, TOOLS, {})]
    assert all(ask("a", **values).result(TIMEOUT).prompt for values in (TOOLS, {}))
    assert not any(each.done() for each in large)
    tokenizer.gate.set()
    assert all(each.result(TIMEOUT).prompt for each in large)
    assert sorted(map(tokenizer.threads.count, set(tokenizer.threads))) == [1, 1, 5]


def test_a_long_prediction_counts_as_large(ask, tokenizer):
    assert len(ask("a", prediction=b"b" * 2**15).result(TIMEOUT).prediction) == 2**15
    assert tokenizer.threads != [threading.get_ident()]


def test_a_chat_of_many_short_messages_counts_as_large(ask, tokenizer):
    assert all(ask("a", turns=turns).result(TIMEOUT).prompt for turns in (3, 401))
    assert [thread == threading.get_ident() for thread in tokenizer.threads] == [True, False]


def test_the_choices_of_an_answer_are_templated_once(ask, tokenizer):
    sampled = {"temperature": 1.0, "stream": True, "stop_words": [b"x"], "logit_bias": b'{"1": 2}', **TOOLS}
    first = ask("a", "answer", seed=1, return_admission=True, **sampled).result(TIMEOUT)
    second, *unseeded = (ask("a", "answer", **sampled, **own).result(TIMEOUT) for own in ({"seed": 2}, {}, {}))
    assert len(tokenizer.threads) == 1
    assert second == ask("a", seed=2, **sampled).result(TIMEOUT)
    assert second == replace(first, sampling=replace(first.sampling, seed=2), return_admission=False)
    assert len({each.sampling.seed for each in (first, second, *unseeded)}) == 4


def test_no_other_answer_or_prompt_gets_a_kept_request_and_old_ones_are_dropped(ask, tokenizer, monkeypatch):
    monkeypatch.setattr("triton_ssd.api.intake.KEPT_BYTES", 5000)
    for content, answer in (("a", "one"), ("b", "one"), ("a", "other"), ("c" * 4000, "one"), ("a", "one")):
        ask(content, answer).result(TIMEOUT)
    assert len(tokenizer.threads) == 5
