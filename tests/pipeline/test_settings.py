"""Each setting of a request acts as in plain decoding at every position of a proposal. Transformers is the oracle."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support.models import oracle_generate, oracle_greedy, oracle_logits
from tests.support.pipeline import decoder
from tests.support.simulation import forking
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import WAITS, Mode, SpeculationConfig
from triton_ssd.text.chat.tokenizer import Tokenizer

PROMPT = (70, 78, 220) * 5  # "go go go go go "
LENGTH, K = 24, 4
POSITIONS = range(1, 2 * K + 3)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint("tiny", tiny()))


@pytest.fixture(scope="module")
def greedy(tiny):
    return oracle_greedy(tiny(), PROMPT, LENGTH)


@pytest.fixture(params=["twin", "stranger"])
def answers(request, tiny, tokenizer):
    """Runs requests side by side in `ssd`, with each fallback in turn, streamed and not."""
    twin = request.param == "twin"
    draft = decoder(tiny() if twin else tiny(seed=1), role="draft")
    pipeline = forking(
        decoder(tiny()), draft, decode=tokenizer.decode, prefill_chunk=32, max_sequences=16, cache_capacity=16
    )

    def run(requests):
        ways = zip(requests, cycle(WAITS), cycle((False, True, True)), strict=False)
        varied = [
            replace(each, speculation=SpeculationConfig(fallback=fallback, long_match=0), stream=on)
            for each, fallback, on in ways
        ]
        results = pipeline.run(*map(pipeline.answer, varied))
        redrafted = [each.stats for each in results[:: len(WAITS)]]
        accepted, drafted = (sum(getattr(stats, name) for stats in redrafted) for name in ("accepted", "drafted"))
        assert accepted > 0.7 * drafted if twin else accepted < 0.6 * drafted
        return results

    return run


def shaped(length=LENGTH, **fields):
    return Request(PROMPT, length, Sampling(processors=ProcessorSettings(**fields)))


def tokens(answers):
    return [answer.tokens for answer in answers]


def test_any_lookahead_gives_the_greedy_text(answers, greedy):
    assert tokens(answers([Request(PROMPT, LENGTH, lookahead=lookahead) for lookahead in (1, 4, 7)])) == [greedy] * 3


def test_the_repetition_penalty(answers, tiny, greedy):
    expected = [oracle_generate(tiny(), PROMPT, LENGTH, repetition_penalty=penalty) for penalty in (1.3, 0.7)]
    assert greedy not in expected
    assert tokens(answers([shaped(repetition_penalty=1.3), shaped(repetition_penalty=0.7)])) == expected


def test_the_frequency_and_presence_penalties_count_the_output_alone(answers, tiny, greedy):
    def expect(frequency, presence):  # Transformers lacks these two.
        def penalise(ids, scores):
            uses = ids[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
            return scores - frequency * uses - presence * (uses > 0)

        return oracle_generate(tiny(), PROMPT, LENGTH, logits_processor=[penalise])

    pairs = [(2.0, 0.0), (-0.3, 0.0), (0.0, -1.0), (-0.6, 1.5)]
    expected = [expect(*pair) for pair in pairs]
    assert greedy not in expected
    assert tokens(answers([shaped(frequency_penalty=f, presence_penalty=p) for f, p in pairs])) == expected


def test_biases_come_before_the_repetition_penalty(answers, tiny, greedy):
    biases = {greedy[1]: -100.0, PROMPT[0]: 4.0}
    stock = [[[token], bias] for token, bias in biases.items()]
    expected = oracle_generate(tiny(), PROMPT, LENGTH, sequence_bias=stock, repetition_penalty=1.3)
    assert PROMPT[0] in expected
    assert tokens(answers([shaped(logit_bias=tuple(biases.items()), repetition_penalty=1.3)])) == [expected]


def test_a_bad_word_may_end_anywhere_and_start_in_the_prompt(answers, tiny, greedy):
    words = [(*PROMPT, *greedy[:end])[-1 - end % 3 :] for end in POSITIONS]
    expected = [oracle_generate(tiny(), PROMPT, 12, bad_words_ids=[list(word)]) for word in words]
    assert greedy[:12] not in expected
    assert tokens(answers([shaped(12, bad_words=(word,)) for word in words])) == expected


def test_min_tokens_bans_a_stop_up_to_the_last_position_that_it_covers(answers, tiny, greedy):
    cases = [(greedy[end - 1], least) for end in POSITIONS for least in (end - 1, end)]
    expected = [oracle_generate(tiny(), PROMPT, 12, eos_token_id=stop, min_new_tokens=least) for stop, least in cases]
    requests = [Request(PROMPT, 12, stop_tokens=(stop,), min_tokens=least) for stop, least in cases]
    assert tokens(answers(requests)) == expected


def test_logprobs_are_the_targets_own_whatever_the_settings(answers, tiny):
    sampled = Sampling(0.7, top_k=5, seed=1, processors=ProcessorSettings(repetition_penalty=1.3), logprobs=3)
    for answer in answers([Request(PROMPT, 16, sampling) for sampling in (Sampling(logprobs=3), sampled)]):
        rows = log_softmax(oracle_logits(tiny(), (*PROMPT, *answer.tokens))[len(PROMPT) - 1 : -1], axis=1)
        for token, entry, row in zip(answer.tokens, answer.logprobs, rows, strict=True):
            assert entry.picked == pytest.approx(row[token], abs=1e-4)
            assert dict(entry.top) == pytest.approx({best: row[best] for best in np.argsort(-row)[:3]}, abs=1e-4)


def test_a_cut_alone_samples_and_gives_the_same_text_without_speculation(answers, greedy):
    cuts = [Sampling.from_request(top_k=50, seed=seed) for seed in (1, 2)] + [Sampling.from_request(min_p=0.1, seed=1)]
    texts = tokens(answers([Request(PROMPT, LENGTH, cut, mode) for mode in (Mode.SSD, Mode.AR) for cut in cuts]))
    assert texts[:3] == texts[3:]
    assert len({greedy, *texts}) == 4


def test_the_text_is_that_of_the_tokens_wherever_it_is_cut(answers, tokenizer, greedy):
    assert "\N{REPLACEMENT CHARACTER}" in tokenizer.decode(greedy[:12])  # A random model writes broken characters.
    lengths = [length for length in range(1, 13) for _ in ("unstreamed", "streamed")]
    texts = [answer.text for answer in answers([Request(PROMPT, length) for length in lengths])]
    assert texts == [tokenizer.decode(greedy[:length]) for length in lengths]
